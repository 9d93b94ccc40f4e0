"""Turns the bytes of a text file into text."""

import codecs
import io
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from qwenlet.core.errors import RequestError
from qwenlet.core.report import notice

MAX_BYTES = 64 << 20  # some sixteen times the longest context
PIECE_BYTES = 1 << 20
SAMPLE_BYTES = 16 << 10  # what chardet is shown of a file that is not UTF-8
MARKED_ENCODINGS = ("utf-16", "utf-32")  # chardet's names for a file that begins with a byte order mark
LEADS = {"WINDOWS-1252": 0.05}  # a few accents fit many encodings, so the commonest wins a near tie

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

    `encoding` overrules the detection. `notify` is told of a guess, and of bytes that do not fit the encoding.
    """
    chosen = checked_encoding(encoding or "utf-8")
    num_good, num_bad = _count_non_ascii(file, chosen)
    if not encoding and num_bad > num_good:
        chosen = _detect(file, name)
        _, num_bad = _count_non_ascii(file, chosen)
        if chosen not in MARKED_ENCODINGS:
            notify(f"{name} is not UTF-8, and is read as {chosen}, which is a guess. If it is wrong, give --encoding.")
    if num_bad:
        notify(
            f"{name} is read as {chosen.removesuffix('-sig')}, which does not fit it in {num_bad:,} place(s). "
            "Save it again as UTF-8, or give --encoding."
        )
    file.seek(0)
    return chosen


def _count_non_ascii(file: BinaryIO, encoding: str) -> tuple[int, int]:
    """Counts the characters beyond ASCII that decode, and the places that do not or that hold a NUL."""
    file.seek(0)
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    num_good = 0
    num_bad = 0
    while True:
        piece = file.read(PIECE_BYTES)
        try:
            text = decoder.decode(piece, final=not piece)
        except UnicodeError:  # UTF-16 and UTF-32 without their mark
            raise RequestError(f"The text has no byte order mark. Give --encoding {encoding}-le or -be.") from None
        num_replaced = text.count("\ufffd") - piece.count("\ufffd".encode())
        num_good += len(text) - len(text.encode("ascii", "ignore")) - num_replaced
        num_bad += max(num_replaced, 0) + text.count("\0")
        if not piece:
            return num_good, num_bad


def _detect(file: BinaryIO, name: object) -> str:
    import chardet

    sample = _sample(file)
    candidates = chardet.detect_all(sample, ignore_threshold=True)
    found = max(candidates, key=lambda guess: guess["confidence"] + LEADS.get(str(guess["encoding"]), 0))["encoding"]
    if not found or "\0" in sample.decode(found, "replace"):
        raise RequestError(
            f"{name} is neither text nor a PDF or another document that can be read. "
            "Save it as one of those first, or give --encoding if it is text."
        )
    return checked_encoding(found)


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


def read_text(file: BinaryIO, name: object, encoding: str | None = None, notify: Notify = notice) -> str:
    """Reads a whole file or pipe, and makes its line endings \\n."""
    data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise RequestError(f"{name} is larger than {MAX_BYTES >> 20} MiB, which no context holds. Send a part of it.")
    text = data.decode(encoding_of(io.BytesIO(data), name, encoding, notify), "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_file(path: Path, encoding: str | None = None) -> str:
    """Reads the text file at a path."""
    try:
        with path.open("rb") as file:
            return read_text(file, path, encoding)
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
