"""One version of a hub's repo, as far as it is on this machine. Files that are here are served with no network."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

from qwenlet.core.errors import DownloadError
from qwenlet.core.files import require_space, writing_to
from qwenlet.core.writer import write_text

LISTING = ".qwenlet-listing-v2.json"
FIRST_LISTING = ".qwenlet-listing-v1.json"  # it has only the files
INSIDE_THE_FOLDER = re.compile(r"(\w[\w. +()=,-]*/)*\w[\w. +()=,-]*")
SHA256_LENGTH = 64


@dataclass(frozen=True)
class RemoteFile:
    size: int
    digest: str  # SHA-256 where the hub gives one, else another id of the content


@dataclass(frozen=True)
class Listing:
    """The files of one commit."""

    files: dict[str, RemoteFile] = field(default_factory=dict)
    commit: str = ""  # empty where the hub names none, so that only the digests hold the files together
    rank: int = 0  # among a repo's versions on this machine, the newest has the highest
    pulled_as: Sequence[str] = ()  # the names under which its models were asked for


@dataclass(frozen=True)
class FileProgress:
    """How much of one file has arrived."""

    name: str
    digest: str
    done_bytes: int
    total_bytes: int


OnProgress = Callable[[FileProgress], object]


class NoSuchRepo(DownloadError):
    """The hub does not have the repo, or does not let this user see it."""


class RepoVersion:
    """A folder of files that all belong to its listing's commit. None is ever replaced by other content.

    A file has its own name only when it is whole; until then it is a `.part` file.
    """

    def __init__(self, name: str, source: str, folder: Path) -> None:
        self.name = name
        self.source = source
        self.folder = folder
        self.listing = _read_listing(folder)

    @property
    def files(self) -> dict[str, RemoteFile]:
        """All that the commit has, whether it is here or not."""
        return self.listing.files

    def has(self, name: str) -> bool:
        """Whether a file is here. A link that does not lead to the whole file does not count."""
        path = self.folder / name
        if path.is_symlink() and name in self.files:
            return path.exists() and path.stat().st_size == self.files[name].size
        return path.exists()

    def save(self, listing: Listing) -> None:
        """Records the listing, so that later runs need no network."""
        with writing_to(self.folder):
            write_text(self.folder / LISTING, json.dumps(asdict(listing)))
        self.listing = listing

    def discard_strays(self, listing: Listing) -> None:
        """Of a folder with no listing, deletes the files that cannot be shown to belong to this one."""
        for name, file in listing.files.items():
            path = self.folder / name
            if path.is_file() and not (len(file.digest) == SHA256_LENGTH and _is_intact(path, file)):
                path.unlink()

    def fetch(self, name: str, others: Sequence["RepoVersion"] = (), on_progress: OnProgress | None = None) -> Path:
        """Returns the path of a file. If it is missing, it is taken from one of the other versions, or downloaded."""
        if name not in self.files:
            raise DownloadError(f"{self.name} has no file {name}. Check that it holds a whole model.")
        path = self.folder / name
        report = partial(self._report, on_progress, name)
        if not self.has(name):
            part = self._part(name)
            with writing_to(path.parent):
                if not (self._take_from(others, name) or self._link_from_hub_cache(self.files[name], part)):
                    self._download(name, report)
                part.replace(path)
        report(self.files[name].size)
        return path

    def _report(self, on_progress: OnProgress | None, name: str, done_bytes: int) -> None:
        if on_progress:
            file = self.files[name]
            on_progress(FileProgress(name, file.digest, min(done_bytes, file.size), file.size))

    def _part(self, name: str) -> Path:
        """Its name depends on the content, so that a file which changed on the hub is not resumed."""
        content = hashlib.sha256(self.files[name].digest.encode()).hexdigest()[:8]
        return self.folder / f"{name}.{content}.part"

    def _take_from(self, others: Sequence["RepoVersion"], name: str) -> bool:
        """Takes what other versions have of the same file, and says whether that is all of it."""
        part = self._part(name)
        for other in others:
            if other.files.get(name) != self.files[name]:
                continue
            if other.has(name):
                part.unlink(missing_ok=True)
                link_or_copy(other.folder / name, part)
                return True
            if other._part(name).exists() and not part.exists():
                other._part(name).replace(part)
        return False

    def _link_from_hub_cache(self, file: RemoteFile, part: Path) -> bool:
        """Makes a hard link to the file, if huggingface_hub has already downloaded it to the same disk."""
        from huggingface_hub import constants

        blob = Path(constants.HF_HUB_CACHE) / f"models--{self.name.replace('/', '--')}" / "blobs" / file.digest
        with suppress(OSError):
            if file.digest.isalnum() and blob.stat().st_size == file.size:
                part.unlink(missing_ok=True)
                os.link(blob.resolve(), part)  # a blob can be a relative link, which leads nowhere from here
                return True
        return False

    def _download(self, name: str, report: Callable[[int], object]) -> None:
        from qwenlet.hub.connection import connect

        file = self.files[name]
        part = self._part(name)
        if part.is_symlink():
            part.unlink()
        part.touch()
        try:
            require_space(part.parent, file.size - part.stat().st_size)
            with connect(self.name, self.source) as hub:
                hub.download(name, self.listing.commit, file.size, part, report)
        finally:
            if file.size and not part.stat().st_size:
                part.unlink()
        if not _is_intact(part, file):
            part.unlink()
            raise DownloadError(f"{name} arrived damaged and was discarded. Run the command again.")


def link_or_copy(source: Path, target: Path) -> None:
    """Gives a file a second name, or copies it where the file system has no hard links."""
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copy2(source, target)


def _read_listing(folder: Path) -> Listing:
    """A listing that is missing or damaged is empty, and is then asked for again."""
    with suppress(OSError, ValueError, TypeError, AttributeError, KeyError):
        if (folder / LISTING).exists():
            stored = json.loads((folder / LISTING).read_bytes())
        else:
            stored = {"files": json.loads((folder / FIRST_LISTING).read_bytes())}
        files = stored["files"].items()
        stored["files"] = {name: RemoteFile(**file) for name, file in files if INSIDE_THE_FOLDER.fullmatch(name)}
        return Listing(**stored)
    return Listing()


def _is_intact(path: Path, file: RemoteFile) -> bool:
    if path.stat().st_size != file.size:
        return False
    if len(file.digest) != SHA256_LENGTH:
        return True
    with path.open("rb") as data:
        return hashlib.file_digest(data, "sha256").hexdigest() == file.digest
