"""The files in a ZIP archive. They are unpacked one at a time, into memory and never onto the disk."""

import re
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

from qwenlet.core.errors import RequestError
from qwenlet.documents.folders import CLUTTER, HIDDEN
from qwenlet.documents.office_package import archive_errors
from qwenlet.documents.pages import InnerFile
from qwenlet.media.sources import printable_name

MAX_FILES = 10_000
MAX_UNPACKED_BYTES = 2 << 30
MAX_FILE_BYTES = 128 << 20
ENCRYPTED = 0x1  # among an entry's flags
UTF8_NAME = 0x800
# Parts by which an Office, OpenDocument or EPUB file is known.
PACKAGE_PARTS = re.compile(
    r"\[Content_Types\]\.xml|_rels/\.rels|mimetype|META-INF/(container|manifest)\.xml"
    r"|word/document\.xml|xl/workbook\.xml|ppt/presentation\.xml",
    re.IGNORECASE,
)


@dataclass
class UnpackingBudget:
    """What is left to the archives of one file, however they are nested."""

    num_files: int = MAX_FILES
    size_bytes: int = MAX_UNPACKED_BYTES


def is_plain_archive(file: BinaryIO) -> bool:
    """Whether a ZIP file is whole, and is not one document."""
    with suppress(RequestError), archive_errors("It"):
        return not any(map(PACKAGE_PARTS.fullmatch, zipfile.ZipFile(file).namelist()))
    return False


def archive_entries(file: BinaryIO, name: str, budget: UnpackingBudget) -> list[InnerFile]:
    """An archive's files in order of name, without those that are passed over in a folder too."""
    with archive_errors(name):
        archive = zipfile.ZipFile(file)
    named = sorted(((_path(entry), entry) for entry in archive.infolist()), key=lambda pair: pair[0])
    shown = [(path, entry) for path, entry in named if path and not entry.is_dir() and _is_shown(path)]
    if not shown:
        raise RequestError(f"{name} is an archive with no files to read. Check the file.")
    size_bytes = sum(entry.file_size for _, entry in shown if entry.file_size <= MAX_FILE_BYTES)
    if len(shown) > budget.num_files or size_bytes > budget.size_bytes:
        raise RequestError(
            f"{name} holds too much: the limit is {MAX_FILES:,} files and {MAX_UNPACKED_BYTES >> 30} GiB, "
            "with the archives around it. Unpack it, and name its folder."
        )
    budget.num_files -= len(shown)
    budget.size_bytes -= size_bytes
    return [InnerFile("/".join(path), partial(_unpacked, archive, entry)) for path, entry in shown]


def _path(entry: zipfile.ZipInfo) -> list[str]:
    name = entry.filename
    if not entry.flag_bits & UTF8_NAME:
        with suppress(UnicodeError):  # macOS and Linux write UTF-8 without saying so
            name = name.encode("cp437").decode()
    return [printable_name(step) for step in re.split(r"[/\\]", name) if step not in ("", ".", "..")]


def _is_shown(path: list[str]) -> bool:
    return not any(step.startswith(HIDDEN) or step.lower() in CLUTTER for step in path)


def _unpacked(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    if entry.flag_bits & ENCRYPTED:
        raise RequestError("It is encrypted. Unpack it with its password.")
    if entry.file_size > MAX_FILE_BYTES:
        raise RequestError(f"It is larger than {MAX_FILE_BYTES >> 20} MiB. Unpack it, and name it by itself.")
    with archive_errors("It"), archive.open(entry) as file:
        return file.read(entry.file_size)
