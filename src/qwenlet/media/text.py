"""Text files, as people save them."""

import codecs
import io
import re
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from qwenlet.core.errors import RequestError

MAX_BYTES = 64 << 20  # some sixteen times the longest context
PIECE_BYTES = 1 << 20
BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def encoding_of(file: BinaryIO, name: object) -> str:
    """Reads the file through in pieces, since its first accent may come late."""
    file.seek(0)
    piece = file.read(PIECE_BYTES)
    encoding = next((encoding for bom, encoding in BOMS.items() if piece.startswith(bom)), "utf-8-sig")
    decoder = codecs.getincrementaldecoder(encoding)()
    with suppress(UnicodeError):
        while "\0" not in decoder.decode(piece, final=not piece):
            if not piece:
                return encoding
            piece = file.read(PIECE_BYTES)
    if not (legacy := _legacy_encoding(piece or b"\xff")):
        raise RequestError(f"{name} is neither text nor a PDF. Save it as one of those first.")
    return legacy


def _legacy_encoding(data: bytes) -> str | None:
    if b"\0" in data:  # UTF-16 without its mark, or no text at all
        wide = "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
        text = data.decode(wide, "replace")
        return wide if "\0" not in text and sum(map(str.isascii, text)) > 0.5 * len(text) else None
    # Accents that stand alone among ASCII are too little for statistics, and nearly always Western European.
    runs = re.findall(rb"[\x80-\xff]+", data)
    if sum(len(run) for run in runs if len(run) > 2) <= 0.3 * sum(map(len, runs)):
        return "cp1252"
    import charset_normalizer

    best = charset_normalizer.from_bytes(b"\n".join(line for line in data.splitlines() if not line.isascii())).best()
    return best.encoding if best else None


def read_text(file: BinaryIO, name: object) -> str:
    if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise RequestError(f"{name} is larger than {MAX_BYTES >> 20} MiB, which no context holds. Send a part of it.")
    return data.decode(encoding_of(io.BytesIO(data), name), "replace").replace("\r\n", "\n").replace("\r", "\n")


def read_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return read_text(file, path)
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
