"""Text files, as people save them."""

import codecs
from typing import BinaryIO

from qwenlet.core.errors import RequestError

MAX_BYTES = 64 << 20  # some sixteen times the longest context
BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _decode(data: bytes, name: object) -> str:
    encoding = next((encoding for bom, encoding in BOMS.items() if data.startswith(bom)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        text = _in_legacy_encoding(data)
    if "\0" in text:
        raise RequestError(f"{name} is neither text nor a PDF. Save it as one of those first.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _in_legacy_encoding(data: bytes) -> str:
    # A few accents among ASCII are too little for statistics, and nearly always Western European.
    if b"\0" not in data and sum(byte > 127 for byte in data[:65536]) < 0.2 * len(data[:65536]):
        return data.decode("cp1252", "replace")
    import charset_normalizer

    best = charset_normalizer.from_bytes(data).best()
    return "\0" if best is None else str(best)


def read_text(file: BinaryIO, name: object) -> str:
    if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise RequestError(f"{name} is larger than {MAX_BYTES >> 20} MiB, which no context holds. Send a part of it.")
    return _decode(data, name)
