"""Turns the bytes of a text file into text."""

import codecs
import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO

from qwenlet.core.errors import RequestError
from qwenlet.core.report import notice

MAX_BYTES = 64 << 20  # some sixteen times the longest context
PIECE_BYTES = 1 << 20
SAMPLE_BYTES = 16 << 10  # what chardet is shown of a file that is not UTF-8
MARKED_ENCODINGS = ("utf-16", "utf-32")  # their byte order is told by a mark
LEAST_CONFIDENCE = 0.85  # below it chardet 6 often takes one code page for another; docs/media.md has the figures

Notify = Callable[[str], object]


def checked_encoding(encoding: str) -> str:
    """Returns Python's name for an encoding that a user named. UTF-8 may begin with a byte order mark."""
    try:
        b" ".decode(encoding, "replace")  # also refuses codecs that give no text, such as zlib
        known = codecs.lookup(encoding).name
    except (LookupError, ValueError):
        known = None
    if known in (None, "punycode", "unicode-escape", "raw-unicode-escape"):
        raise RequestError(f"{encoding!r:.40} is not a text encoding. Give one such as utf-8, cp1252 or shift_jis.")
    return "utf-8-sig" if known == "utf-8" else str(known)


def encoding_of(file: BinaryIO, name: object, encoding: str | None = None, notify: Notify = notice) -> str:
    """Returns the encoding to open a seekable file with, using errors="replace". It reads the file in pieces.

    That is `encoding`, or UTF-8 if the file is that, or what chardet is sure of. `notify` is told of what chardet
    chose, and of bytes that do not fit `encoding`.
    """
    chosen = checked_encoding(encoding or "utf-8")
    if _fits(file, chosen):
        return chosen
    if chosen in MARKED_ENCODINGS and not file.read(4).startswith((codecs.BOM_LE, codecs.BOM_BE, codecs.BOM_UTF32_BE)):
        raise RequestError(f"{name} has no byte order mark. Give --encoding {chosen}-le or -be.")
    if encoding:
        notify(
            f"{name} has NULs, or bytes that do not fit {chosen.removesuffix('-sig')} and so become \ufffd. "
            "Save it again as UTF-8, or give another --encoding."
        )
        return chosen
    import chardet

    sample = _sample(file)
    guess = chardet.detect(sample)
    chosen = checked_encoding(guess["encoding"] or "utf-8")
    if guess["confidence"] < LEAST_CONFIDENCE or not _fits(file, chosen):
        if b"\0" in sample:
            raise RequestError(
                f"{name} is neither text nor a PDF or another document that can be read: it has NUL bytes. "
                "Save it as one of those first, or give --encoding if it is text."
            )
        raise RequestError(
            f"{name} is not all UTF-8, and its encoding is not sure. It may be {chosen.removesuffix('-sig')}. "
            "Save it as UTF-8, or give --encoding, such as cp1252 for Western Europe or cp1250 for Central Europe."
        )
    if chosen not in MARKED_ENCODINGS:
        notify(f"{name} is not UTF-8, and is read as {chosen}, which is a guess. If it is wrong, give --encoding.")
    return chosen


def _fits(file: BinaryIO, encoding: str) -> bool:
    """Whether all of a file decodes, to text that has no NUL."""
    file.seek(0)
    try:
        pieces = iter(partial(file.read, PIECE_BYTES), b"")
        return not any("\0" in text for text in codecs.iterdecode(pieces, encoding))
    except UnicodeError:
        return False
    finally:
        file.seek(0)


def _sample(file: BinaryIO) -> bytes:
    """The lines that tell encodings apart, since a file's first accent may come late."""
    file.seek(0)
    sample = file.read(SAMPLE_BYTES)
    if b"\0" in sample:  # characters of several bytes, which lines would cut
        return sample
    file.seek(0)
    sample = b""
    while len(sample) < SAMPLE_BYTES and (line := file.readline(SAMPLE_BYTES)):
        if not line.isascii() or b"\0" in line:
            sample += line
    return sample


def read_bytes(file: BinaryIO, name: object) -> bytes:
    """Reads a whole file or pipe, unless it is too large for any context."""
    data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise RequestError(f"{name} is larger than {MAX_BYTES >> 20} MiB, which no context holds. Send a part of it.")
    return data


def read_text(file: BinaryIO, name: object, encoding: str | None = None, notify: Notify = notice) -> str:
    """Reads a whole file or pipe, and makes its line endings \\n."""
    data = read_bytes(file, name)
    text = data.decode(encoding_of(io.BytesIO(data), name, encoding, notify), "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_file(path: Path, encoding: str | None = None) -> str:
    """Reads the text file at a path."""
    try:
        with path.open("rb") as file:
            return read_text(file, path, encoding)
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
