"""The folder or file that is searched: its files, those that a pattern names, and those that are only out of reach."""

import os
import stat
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PurePosixPath
from unicodedata import normalize

from qwenlet.checkpoint.tokenizer import valid_text
from qwenlet.core.errors import RequestError
from qwenlet.documents.folders import FolderListing, FoundFile, list_folder
from qwenlet.media.formats import ENDINGS, IMAGE_ENDINGS


class Source:
    """A folder or a file that can be indexed. Its files have names within it, with forward slashes."""

    def __init__(self, given: Path) -> None:
        self.given = given
        self.path = Path(os.path.realpath(given.expanduser()))
        if not self.path.exists():
            raise RequestError(f"There is no folder or file {given}. Check the path.")
        if not (self.path.is_dir() or self.path.is_file()):
            raise RequestError(f"{given} is not a folder or an ordinary file. Save its content to one first.")
        if not os.access(self.path, os.R_OK):
            raise RequestError(f"{given} cannot be read. Check its permissions.")
        self.is_folder = self.path.is_dir()

    def listing(self) -> FolderListing:
        if self.is_folder:
            return list_folder(self.path, {*ENDINGS, *IMAGE_ENDINGS, ""})
        try:
            return FolderListing([FoundFile.of(self.path.name, str(self.path), self.path.stat())])
        except OSError as error:
            raise RequestError(f"{self.given} cannot be read: {error.strerror}. Check the path.") from error

    def path_of(self, name: str) -> str:
        """A path that opens a file from where the source was named."""
        return valid_text(str(self.given / name if self.is_folder else self.given))

    def matching(self, names: Iterable[str], patterns: Sequence[str]) -> set[str]:
        """The files that a pattern names: by their name, with or without its folders, or by a folder above them."""
        spellings = {name: _spellings(name) for name in names}
        chosen = set()
        for pattern in patterns:
            wanted = self._within(pattern)
            found = {name for name, own in spellings.items() if any(_matches(text, wanted) for text in own)}
            if not found:
                raise RequestError(f"No file matches {pattern!r:.200}. Give a subfolder, or a pattern such as '*.pdf'.")
            chosen |= found
        return chosen

    def _within(self, pattern: str) -> list[str]:
        """A pattern as it is, and without the source's own path if it begins with that."""
        forms = [Path(pattern)]
        for root in (self.given, self.path):
            with suppress(ValueError):
                forms.append(Path(pattern).relative_to(root))
        texts = [_folded(form.as_posix()) for form in forms]
        return [*texts, *(text.replace("**/", "") for text in texts)]

    def folder_identities(self, names: Iterable[str]) -> dict[str, str]:
        """The device and inode of each subfolder above some files."""
        parents = {PurePosixPath(name.rpartition("/")[0]) for name in names}
        folders = {str(folder) for parent in parents for folder in (parent, *parent.parents)}
        return {folder: _identity(self.path / folder) for folder in folders}

    def out_of_reach(self, missing: Iterable[str], identities: Mapping[str, str]) -> dict[str, str]:
        """Of the files that are no longer listed, those that were not deleted, each with the folder that hides it.

        That folder cannot be listed, or an empty one has taken its place, as when a share is not mounted.
        """

        @cache
        def hides_files(folder: str) -> bool:
            path = self.path / folder
            try:
                if not stat.S_ISDIR(path.lstat().st_mode):
                    return False
                listing = list_folder(path)
            except (FileNotFoundError, NotADirectoryError):
                return False
            except (OSError, RequestError):
                return True
            cannot_be_entered = not os.access(path, os.X_OK)
            return cannot_be_entered or (not listing.files and _identity(path) != identities.get(folder))

        hidden = {}
        for name in missing:
            for folder in map(str, PurePosixPath(name).parents[:-1]):
                if hides_files(folder):
                    hidden[name] = folder
        return hidden


def without_outward_links(files: Sequence[FoundFile]) -> list[FoundFile]:
    """Leaves out each link that does not lead to another of these files."""
    links = {file.path for file in files if Path(file.path).is_symlink()}
    real = {file.path for file in files} - links
    return [file for file in files if file.path in real or os.path.realpath(file.path) in real]


def _identity(folder: Path) -> str:
    try:
        status = folder.stat()
    except OSError:
        return ""
    return f"{status.st_dev} {status.st_ino}"


def _folded(text: str) -> str:
    return normalize("NFC", valid_text(text)).casefold()


def _spellings(name: str) -> list[str]:
    path = PurePosixPath(_folded(name))
    return [str(path), path.name, *map(str, path.parents)]


def _matches(text: str, patterns: Sequence[str]) -> bool:
    return any(text == pattern or fnmatchcase(text, pattern) for pattern in patterns)
