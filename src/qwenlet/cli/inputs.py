"""Text from files and pipes, as people save it."""

import codecs
import os
import stat
import sys
import threading
from pathlib import Path
from typing import BinaryIO

from qwenlet.core.errors import RequestError
from qwenlet.core.report import notice

MAX_BYTES = 64 << 20  # some sixteen times the longest context
BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def decode_text(data: bytes, name: object) -> str:
    encoding = next((encoding for bom, encoding in BOMS.items() if data.startswith(bom)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        text = _in_legacy_encoding(data)
    if "\0" in text or text.startswith("%PDF-"):
        raise RequestError(f"{name} is not text. Save it as plain text first.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _in_legacy_encoding(data: bytes) -> str:
    # A few accents among ASCII are too little for statistics, and nearly always Western European.
    if b"\0" not in data and sum(byte > 127 for byte in data[:65536]) < 0.2 * len(data[:65536]):
        return data.decode("cp1252", "replace")
    import charset_normalizer

    best = charset_normalizer.from_bytes(data).best()
    return "\0" if best is None else str(best)


def _read(file: BinaryIO, name: object) -> str:
    if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise RequestError(f"{name} is larger than {MAX_BYTES >> 20} MiB, which no context holds. Send a part of it.")
    return decode_text(data, name)


def read_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return _read(file, path)
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_piped() -> str:
    """What a pipe or a redirected file holds; nothing if stdin is anything else."""
    mode = os.fstat(sys.stdin.fileno()).st_mode if sys.stdin else 0
    if not (stat.S_ISFIFO(mode) or stat.S_ISREG(mode)):
        return ""
    reminder = threading.Timer(5, notice, ["Waiting for stdin to end. If there is no input, add < /dev/null."])
    reminder.start()
    try:
        return _read(sys.stdin.buffer, "The piped input")
    finally:
        reminder.cancel()
