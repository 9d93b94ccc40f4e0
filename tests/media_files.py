"""Makes media files for tests."""

import io
import struct
import zipfile
import zlib
from fractions import Fraction

import av
import numpy as np
import pillow_heif
from helpers import DATA
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

from qwenlet.media.sizing import PictureLimits

DOCUMENTS = DATA / "documents"
LIMITS = PictureLimits((1024, 1 << 20), (4096, 1 << 23), 2.0)
UPRIGHT = np.full((64, 96, 3), 255, np.uint8)
UPRIGHT[:32, :32] = 100  # grey, so that every colour mode can hold it


def saved(image, kind, **options):
    file = io.BytesIO()
    if kind == "HEIF":
        pillow_heif.from_pillow(image).save(file, **options)
    else:
        image.save(file, kind, **options)
    return file.getvalue()


def video(container, codec, times, rotation=0, shades=None):
    file = io.BytesIO()
    with av.open(file, "w", container) as out:
        stream = out.add_stream(codec, 10, width=96, height=64, pix_fmt="yuv420p")
        pixels = np.rot90(UPRIGHT, -rotation // 90).copy()
        stream.height, stream.width = pixels.shape[:2]
        stream.codec_context.time_base, stream.codec_context.gop_size = Fraction(1, 10), 25
        if rotation:
            stream.set_display_rotation(rotation)
        for index, tenths in enumerate(times):
            frame = av.VideoFrame.from_ndarray(
                pixels if shades is None else np.full_like(pixels, shades[index]), "rgb24"
            )
            frame.pts, frame.time_base = tenths, Fraction(1, 10)
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    return file.getvalue()


def pdf(*pages, size=(400, 400), **options):
    """Each page is a line of text, an image that fills it, or a function that draws on a reportlab canvas."""
    file = io.BytesIO()
    canvas = Canvas(file, size, **options)
    for page in pages:
        if isinstance(page, str):
            canvas.drawString(9, 200, page)
        elif callable(page):
            page(canvas)
        else:
            canvas.drawImage(ImageReader(page), 0, 0, *size)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def raw_pdf(num_pages, content=b"10 10 300 300 re f", entries=b""):
    """Letter pages that share one content stream. By default each is a drawing with no text, like a scan."""
    kids = b" ".join(b"%d 0 R" % (4 + index) for index in range(num_pages))
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Count %d/Kids[%s]>>" % (num_pages, kids),
        b"<</Length %d%s>>stream\n%s\nendstream" % (len(content), entries, content),
        *[b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents 3 0 R>>"] * num_pages,
    ]
    body = b"".join(b"%d 0 obj\n%s\nendobj\n" % entry for entry in enumerate(objects, 1))
    return b"%PDF-1.4\n" + body + b"trailer<</Root 1 0 R>>\n%%EOF"


def parts_in(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(parts):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in parts.items():
            archive.writestr(name, data)
    return file.getvalue()


def compound_file(tree):
    """An OLE file (MS-CFB) of nested dicts of bytes. Each stream must be under 4,096 bytes, for the mini stream."""
    end, free = 0xFFFFFFFE, 0xFFFFFFFF
    entries, mini_chain, mini = [], [], bytearray()

    def chain(start, count):
        return [*range(start + 1, start + count), end][:count]

    def add(name, value):
        entries.append(entry := {"name": name, "kind": 1, "right": free, "child": free, "start": end, "size": 0})
        index = len(entries) - 1
        if isinstance(value, dict):
            for child in sorted(value, key=lambda key: (len(key), key.upper()), reverse=True):
                number = add(child, value[child])
                entries[number]["right"], entry["child"] = entry["child"], number
        else:
            entry.update(kind=2, start=len(mini_chain) if value else end, size=len(value))
            mini_chain.extend(chain(len(mini_chain), -(-len(value) // 64)))
            mini.extend(value + bytes(-len(value) % 64))
        return index

    def table(numbers):
        return struct.pack(f"<{len(numbers)}I", *numbers) + b"\xff" * (-4 * len(numbers) % 512)

    add("Root Entry", tree)
    entries[0].update(kind=5, start=1, size=len(mini))
    directory = b""
    for entry in entries:
        name = entry["name"].encode("utf-16-le")
        links = (free, entry["right"], entry["child"])
        directory += struct.pack(
            "<64sHBB3I36xIQ", name, len(name) + 2, entry["kind"], 1, *links, entry["start"], entry["size"]
        )
    streams = [data + bytes(-len(data) % 512) for data in (bytes(mini), table(mini_chain), directory)]
    fat, starts = [0xFFFFFFFD], []
    for data in streams:
        starts.append(len(fat))
        fat += chain(len(fat), len(data) // 512)
    fields = (0x3E, 3, 0xFFFE, 9, 6, 0, 1, starts[2], 0, 4096, starts[1], len(streams[1]) // 512, end, 0, 0)
    header = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + struct.pack("<16x5H6x10I", *fields)
    return header.ljust(512, b"\xff") + table(fat) + b"".join(streams)


def with_part(kind, source, **more):
    return [{"role": "user", "content": [{"type": kind, kind: source, **more}, "What is in the picture?"]}]


def claimed_png(side):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)) + chunk(b"IDAT", b"")
    )
