"""HEIC photos. FFmpeg decodes their tiles, but PyAV does not say how those fit together, so that is read here.

The layout is that of ISO/IEC 14496-12 and 23008-12. An EXIF orientation does not apply: the file's own turns do.
"""

import io
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from PIL import Image, ImageFile

ALPHA_NAMES = (b"urn:mpeg:hevc:2015:auxid:1", b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha")
MATRICES = {1: "ITU709", 5: "ITU601", 6: "ITU601", 9: "BT2020"}  # by their numbers in ITU-T H.273
TURNS = {1: Image.Transpose.ROTATE_90, 2: Image.Transpose.ROTATE_180, 3: Image.Transpose.ROTATE_270}
MAX_TILE_PIXELS = 70_000_000


class _Fields(io.BytesIO):
    """Reads the big-endian fields of a box."""

    def number(self, size_bytes: int, signed: bool = False) -> int:
        data = self.read(size_bytes)
        if len(data) < size_bytes:
            raise ValueError("it is truncated")
        return int.from_bytes(data, signed=signed)

    def version(self) -> int:
        """Reads the version and the flags that many boxes begin with."""
        return self.number(4) >> 24

    def boxes(self) -> Iterator[tuple[bytes, "_Fields"]]:
        """The kind and the content of each box from here on."""
        while len(header := self.read(8)) == 8:
            size_bytes = int.from_bytes(header[:4])
            content_bytes = self.number(8) - 16 if size_bytes == 1 else size_bytes - 8
            yield header[4:], _Fields(self.read(content_bytes if content_bytes >= 0 else -1))


@dataclass
class _Item:
    """A coded picture, or a grid of them."""

    kind: bytes = b""
    extents: list[memoryview] = field(default_factory=list)
    properties: list[tuple[bytes, bytes]] = field(default_factory=list)  # in the order in which they apply
    tiles: list["_Item"] = field(default_factory=list)
    auxiliaries: list["_Item"] = field(default_factory=list)

    def find(self, kind: bytes, start: bytes = b"") -> bytes:
        """The content of a property, or nothing."""
        return next((data for name, data in self.properties if name == kind and data.startswith(start)), b"")

    @property
    def coded_size(self) -> tuple[int, int]:
        fields = _Fields(self.find(b"ispe")[4:])
        return fields.number(4), fields.number(4)

    @property
    def alpha(self) -> "_Item | None":
        named = (item for item in self.auxiliaries if item.find(b"auxC")[4:].split(b"\0")[0] in ALPHA_NAMES)
        return next(named, None)


def _primary_item(data: bytes) -> _Item:
    meta = next(content for kind, content in _Fields(data).boxes() if kind == b"meta")
    meta.version()
    boxes = dict(meta.boxes())
    items = defaultdict[int, _Item](_Item)
    _read_kinds(boxes[b"iinf"], items)
    _read_places(boxes[b"iloc"], items, data, boxes.get(b"idat", _Fields()).getvalue())
    _read_properties(boxes[b"iprp"], items)
    if b"iref" in boxes:
        _read_references(boxes[b"iref"], items)
    primary = boxes[b"pitm"]
    return items[primary.number(4 if primary.version() else 2)]


def _read_kinds(box: _Fields, items: dict[int, _Item]) -> None:
    box.number(4 if box.version() else 2)  # their count
    for _, entry in box.boxes():
        item = items[entry.number(4 if entry.version() > 2 else 2)]
        entry.number(2)  # its protection
        item.kind = entry.read(4)


def _read_places(box: _Fields, items: dict[int, _Item], file: bytes, inline: bytes) -> None:
    version = box.version()
    offset_bytes, length_bytes = divmod(box.number(1), 16)
    base_bytes, index_bytes = divmod(box.number(1), 16)
    id_bytes = 4 if version > 1 else 2
    for _ in range(box.number(id_bytes)):
        item = items[box.number(id_bytes)]
        is_inline = version > 0 and box.number(2) & 15 == 1
        source = memoryview(inline if is_inline else file)
        if box.number(2):
            raise ValueError("it refers to another file")
        base = box.number(base_bytes)
        num_extents = box.number(2)
        for _ in range(num_extents if length_bytes else 1):
            box.number(index_bytes if version else 0)
            start = base + box.number(offset_bytes)
            length = box.number(length_bytes)
            item.extents.append(source[start : start + length] if length else source[start:])


def _read_properties(box: _Fields, items: dict[int, _Item]) -> None:
    (_, container), *associations = box.boxes()
    properties = [(kind, content.getvalue()) for kind, content in container.boxes()]
    for _, table in associations:
        version, flags = divmod(table.number(4), 1 << 24)
        index_bytes, index_mask = (2, 0x7FFF) if flags & 1 else (1, 0x7F)
        for _ in range(table.number(4)):
            item = items[table.number(4 if version else 2)]
            indices = [table.number(index_bytes) & index_mask for _ in range(table.number(1))]
            item.properties += [properties[index - 1] for index in indices if index]


def _read_references(box: _Fields, items: dict[int, _Item]) -> None:
    id_bytes = 4 if box.version() else 2
    for kind, entry in box.boxes():
        item = items[entry.number(id_bytes)]
        targets = [items[entry.number(id_bytes)] for _ in range(entry.number(2))]
        if kind == b"dimg":
            item.tiles = targets
        elif kind == b"auxl":
            for target in targets:
                target.auxiliaries.append(item)


def _decode_tile(item: _Item, colour: bytes, mode: str) -> Image.Image:
    """`colour` is the nclx property, which overrules what the bitstream says of its colours."""
    import av

    if item.kind != b"hvc1":
        raise ValueError(f"its pictures are coded as {item.kind.decode('latin-1')!r}")
    decoder = av.CodecContext.create("hevc", "r")
    decoder.extradata = item.find(b"hvcC")
    decoder.options = {"max_pixels": str(MAX_TILE_PIXELS)}
    frames = decoder.decode(av.Packet(b"".join(item.extents))) + decoder.decode(None)
    if not frames:
        raise ValueError("a tile is damaged")
    settings: dict[str, Any] = {"interpolation": "BICUBIC"}
    if len(colour) > 10:
        settings["src_colorspace"] = MATRICES.get(int.from_bytes(colour[8:10]), "ITU601")
        settings["src_color_range"] = "JPEG" if colour[10] & 0x80 else "MPEG"
    pixels = frames[0].reformat(format="rgb24", dst_color_range="JPEG", **settings).to_ndarray()
    return Image.fromarray(pixels).convert(mode).crop((0, 0, *item.coded_size))


def _decode(item: _Item, mode: str, shrink: int) -> Image.Image:
    """An item as it is coded, with its sides divided by `shrink`."""
    colour = item.find(b"colr", b"nclx")
    if any(math.prod(each.coded_size) > MAX_TILE_PIXELS for each in [item, *item.tiles]):
        raise Image.DecompressionBombError
    if item.kind != b"grid":
        return _decode_tile(item, colour, mode).reduce(shrink)
    _, _, last_row, last_column = b"".join(item.extents)[:4]
    if len(item.tiles) != (last_row + 1) * (last_column + 1):
        raise ValueError("some of its tiles are missing")
    width, height = item.coded_size
    whole = Image.new(mode, (math.ceil(width / shrink), math.ceil(height / shrink)))
    for index, tile in enumerate(item.tiles):
        row, column = divmod(index, last_column + 1)
        decoded = _decode_tile(tile, colour or tile.find(b"colr", b"nclx"), mode).reduce(shrink)
        whole.paste(decoded, (column * decoded.width, row * decoded.height))
    return whole


def _crop_box(aperture: bytes, size: tuple[int, int]) -> tuple[int, int, int, int]:
    """A clean aperture has a width, a height, and how far its centre is from the picture's, each as a fraction."""
    fields = _Fields(aperture)
    width, height, across, down = (fields.number(4, signed=True) / fields.number(4) for _ in range(4))
    left = max(0, math.floor((size[0] - width) / 2 + across))
    top = max(0, math.floor((size[1] - height) / 2 + down))
    return left, top, min(size[0], left + round(width)), min(size[1], top + round(height))


def _size_after(kind: bytes, data: bytes, size: tuple[int, int]) -> tuple[int, int]:
    if kind == b"irot" and data[0] & 1:
        return size[1], size[0]
    if kind == b"clap":
        left, top, right, bottom = _crop_box(data, size)
        return right - left, bottom - top
    return size


def _upright(item: _Item, mode: str, shrink: int) -> Image.Image:
    """An item, decoded, cropped, turned and mirrored."""
    image = _decode(item, mode, shrink)
    size = item.coded_size
    for kind, data in item.properties:
        if kind == b"clap":
            left, top, right, bottom = (edge // shrink for edge in _crop_box(data, size))
            image = image.crop((left, top, right, bottom))
        elif kind == b"irot" and data[0] & 3:
            image = image.transpose(TURNS[data[0] & 3])
        elif kind == b"imir":
            flip = Image.Transpose.FLIP_LEFT_RIGHT if data[0] & 1 else Image.Transpose.FLIP_TOP_BOTTOM
            image = image.transpose(flip)
        size = _size_after(kind, data, size)
    return image


class HeifImage(ImageFile.ImageFile):
    """A HEIC file's main picture, as a Pillow image that is decoded when it is first used."""

    format = "HEIF"

    def _open(self) -> None:
        assert self.fp
        try:
            self._item = _primary_item(self.fp.read())
        except (KeyError, IndexError, StopIteration):
            raise ValueError("its list of pictures is damaged") from None
        size = self._item.coded_size
        for kind, data in self._item.properties:
            size = _size_after(kind, data, size)
        self._size = size
        self._mode = "RGBA" if self._item.alpha else "RGB"
        self._shrink = 1
        self._is_decoded = False

    def draft(self, mode: str | None, size: tuple[int, int] | None) -> None:
        """Halves the picture as it is decoded, if it is then still of `size`."""
        if size and self.width >= 2 * size[0] and self.height >= 2 * size[1]:
            self._shrink = 2

    def load(self) -> Any:
        if not self._is_decoded:
            image = _upright(self._item, "RGB", self._shrink)
            if alpha := self._item.alpha:
                image.putalpha(_upright(alpha, "L", self._shrink).resize(image.size))
            self.im = image.im
            self._size = image.size
            self._is_decoded = True
        return Image.Image.load(self)
