"""A hub's repo, as far as it is on this machine. Files that are here are served with no network."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from qwenlet.core.errors import DownloadError
from qwenlet.core.files import home, require_space, writing_to
from qwenlet.core.writer import write_text

SOURCES = ("huggingface", "modelscope")
LISTING = ".qwenlet-listing-v1.json"
INSIDE_THE_FOLDER = re.compile(r"(\w[\w. +()=,-]*/)*\w[\w. +()=,-]*")
SHA256_LENGTH = 64


@dataclass(frozen=True)
class RemoteFile:
    size: int
    digest: str  # SHA-256 where the hub gives one, else another id of the content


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


def chosen_source(source: str | None) -> str:
    """The hub that the argument or the environment names."""
    source = source or os.environ.get("QWENLET_SOURCE") or SOURCES[0]
    if source not in SOURCES:
        raise DownloadError(f"The source {source!r} is unknown. Choose {' or '.join(SOURCES)}.")
    return source


def cached_repos() -> Iterator["Repo"]:
    """Every repo from which a model has been downloaded."""
    for source in SOURCES:
        for listing in sorted((home() / "models" / source).glob(f"*/*/{LISTING}")):
            owner, name = listing.parts[-3:-1]
            yield Repo(f"{owner}/{name}", source)


class Repo:
    """The folder of one repo. A file has its own name only when it is whole; until then it is a `.part` file."""

    def __init__(self, name: str, source: str | None = None, on_progress: OnProgress | None = None) -> None:
        self.name = name
        self.source = chosen_source(source)
        self.folder = home() / "models" / self.source / name
        self.files = self._read_listing()  # what the hub held when it was last asked
        self._stale: set[str] = set()  # changed on the hub since they were fetched
        self._on_progress = on_progress

    def has(self, name: str) -> bool:
        """Whether a file is here. A link that does not lead to the whole file does not count."""
        path = self.folder / name
        if path.is_symlink() and name in self.files:
            return path.exists() and path.stat().st_size == self.files[name].size
        return path.exists()

    def is_current(self, name: str) -> bool:
        """Whether a file is here, and the hub is not known to have a newer one."""
        return name not in self._stale and self.has(name)

    def refresh(self) -> None:
        """Asks the hub what the repo holds now. Call `save_listing` once the files that matter are here."""
        from qwenlet.hub.connection import connect

        with connect(self.name, self.source) as hub:
            listed = hub.list_files()
        self._stale = {name for name, file in self.files.items() if listed.get(name, file) != file}
        self.files = {name: file for name, file in listed.items() if INSIDE_THE_FOLDER.fullmatch(name)}

    def fetch(self, name: str) -> Path:
        """Returns the path of a file, after downloading it if it is missing or outdated."""
        from filelock import FileLock

        if name not in self.files:
            raise DownloadError(f"{self.name} has no file {name}. Check that it holds a whole model.")
        path = self.folder / name
        if not self.is_current(name):
            with writing_to(path.parent), FileLock(f"{path}.lock"):
                if not self.is_current(name):  # another process may have fetched it meanwhile
                    self._obtain(name)
        self._report(name, self.files[name].size)
        return path

    def save_listing(self) -> None:
        """Records the repo's files, so that later runs need no network."""
        for name in self._stale & self.files.keys():  # not asked for this time: remember that it is outdated
            self.files[name] = replace(self.files[name], digest="outdated")
        with writing_to(self.folder):
            write_text(self.folder / LISTING, json.dumps({name: asdict(file) for name, file in self.files.items()}))

    def _read_listing(self) -> dict[str, RemoteFile]:
        """A listing that is missing or damaged is empty, and is then asked for again."""
        with suppress(OSError, ValueError, TypeError, AttributeError):
            listing = json.loads((self.folder / LISTING).read_bytes())
            return {name: RemoteFile(**file) for name, file in listing.items() if INSIDE_THE_FOLDER.fullmatch(name)}
        return {}

    def _report(self, name: str, done_bytes: int) -> None:
        if self._on_progress:
            file = self.files[name]
            self._on_progress(FileProgress(name, file.digest, min(done_bytes, file.size), file.size))

    def _obtain(self, name: str) -> None:
        content = hashlib.sha256(self.files[name].digest.encode()).hexdigest()[:8]
        part = self.folder / f"{name}.{content}.part"  # so that a file which changed on the hub is not resumed
        if not self._link_from_hub_cache(self.files[name], part):
            if part.is_symlink():
                part.unlink()
            self._download(name, part)
        part.replace(self.folder / name)
        self._stale.discard(name)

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

    def _download(self, name: str, part: Path) -> None:
        from qwenlet.hub.connection import connect

        file = self.files[name]
        part.touch()
        try:
            require_space(part.parent, file.size - part.stat().st_size)
            with connect(self.name, self.source) as hub:
                hub.download(name, file.size, part, partial(self._report, name))
        finally:
            if file.size and not part.stat().st_size:
                part.unlink()
        if not _is_intact(part, file):
            part.unlink()
            raise DownloadError(f"{name} arrived damaged and was discarded. Run the command again.")


def fetch_mmproj(model: Path) -> Path | None:
    """The vision file of the repo that a model came from: one that is here already, or else the one in F16."""
    files = mmproj_files(model)
    if not files:
        return None
    name = max(files, key=lambda name: (files[name].has(name), "-f16" in name.lower()))
    return files[name].fetch(name)


def mmproj_files(model: Path) -> dict[str, Repo]:
    """The vision files that are listed in the repo that a model came from."""
    repos = [repo for repo in cached_repos() if repo.folder in model.parents]
    return {name: repo for repo in repos for name in repo.files if "mmproj" in name and name.endswith(".gguf")}


def _is_intact(path: Path, file: RemoteFile) -> bool:
    if path.stat().st_size != file.size:
        return False
    if len(file.digest) != SHA256_LENGTH:
        return True
    with path.open("rb") as data:
        return hashlib.file_digest(data, "sha256").hexdigest() == file.digest
