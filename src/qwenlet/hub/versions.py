"""The versions of a repo that are on this machine, and the switch from one to the next.

A model is one commit of its repo. An update is downloaded into a folder of its own, and the newest folder that has the
whole model is the one in use. So the last file to arrive switches versions, and a failed update changes nothing.
"""

import glob
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from qwenlet.checkpoint.gguf_file import part_names
from qwenlet.checkpoint.safetensors_model import INDEX, SIDE_FILES, shard_names
from qwenlet.core.errors import DownloadError, ModelError, RequestError, ResourceError
from qwenlet.core.files import home, writing_to
from qwenlet.core.parallel import raise_if_cancelled
from qwenlet.core.report import notice
from qwenlet.hub.copies import QuantizedCopy, quantized_copies, seal_path
from qwenlet.hub.repo import LISTING, Listing, NoSuchRepo, RepoVersion

SOURCES = ("huggingface", "modelscope")
# What sentence-transformers adds to a model: its modules, each in a numbered folder, and a WordPiece vocabulary.
EMBEDDER_FILES = re.compile(
    r"(modules|sentence_bert_config|config_sentence_transformers|special_tokens_map)\.json|vocab\.txt"
    r"|\d+_\w+/(config\.json|model\.safetensors)"
)
LOCK_POLL_SECONDS = 0.2  # how soon a request that waits for a repo notices that its client has left
DELETED = ".deleted-"


def require_still_here(model: Path) -> None:
    """Raises if a loaded model's files have gone, before more of them is read."""
    if not model.exists():
        raise RequestError("The model was updated or deleted after it was loaded. Load it again.")


def chosen_source(source: str | None) -> str:
    """The hub that the argument or the environment names."""
    source = source or os.environ.get("QWENLET_SOURCE") or SOURCES[0]
    if source not in SOURCES:
        raise DownloadError(f"The source {source!r} is unknown. Choose {' or '.join(SOURCES)}.")
    return source


class Repo:
    """A repo on one hub. Its first version here is the folder `OWNER/NAME`, and a later one is `OWNER/NAME@ID`."""

    def __init__(self, name: str, source: str | None = None) -> None:
        self.name = name
        self.source = chosen_source(source)
        self._first_folder = home() / "models" / self.source / name

    def versions(self) -> list[RepoVersion]:
        """Those that are here in whole or in part, the newest first."""
        first = self._first_folder
        folders = [first, *first.parent.glob(f"{glob.escape(first.name)}@*")]
        versions = [RepoVersion(self.name, self.source, folder) for folder in folders if os.path.isdir(folder)]  # noqa: PTH112
        return sorted(versions, key=lambda version: -version.listing.rank)

    def ask_hub(self) -> Listing:
        """What the repo holds now."""
        from qwenlet.hub.connection import connect

        with connect(self.name, self.source) as hub:
            return hub.latest()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Waits until no other thread or process is changing the repo's folders, and keeps them out."""
        from filelock import FileLock, Timeout

        lock = FileLock(f"{self._first_folder}.lock")
        has_said = False
        with writing_to(self._first_folder.parent):
            while not lock.is_locked:
                try:
                    lock.acquire(LOCK_POLL_SECONDS)
                except Timeout:
                    raise_if_cancelled()
                    if not has_said:
                        notice("Waiting for another download from %s.", self.name)
                    has_said = True
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def updating(self) -> Iterator[tuple[RepoVersion, list[RepoVersion]]]:
        """Asks the hub for its latest commit, and yields the version that is to hold it, with the other versions."""
        listing = self.ask_hub()
        with self.locked():
            versions = self.versions()
            latest = next((version for version in versions if _may_become(version, listing)), None)
            if not latest:
                suffix = f"@{uuid.uuid4().hex[:8]}" if versions else ""
                latest = RepoVersion(self.name, self.source, Path(f"{self._first_folder}{suffix}"))
            if not latest.files:
                latest.discard_strays(listing)
            rank = max((version.listing.rank for version in versions), default=0) + 1
            names = dict.fromkeys(name for version in versions for name in version.listing.pulled_as)
            latest.save(replace(listing, rank=rank, pulled_as=list(names)))
            try:
                yield latest, [version for version in versions if version is not latest]
            finally:
                if [path.name for path in latest.folder.rglob("*") if not path.is_dir()] == [LISTING]:
                    delete(latest.folder)

    def retire(self, latest: RepoVersion, model: Path) -> None:
        """Deletes the earlier versions of a model that is now whole in the latest."""
        for version in self.versions():
            if version.folder == latest.folder:
                continue
            earlier = version.folder / model.relative_to(latest.folder)
            models = whole_models(version).values()
            try:
                if not models:
                    delete(version.folder)
                elif earlier in models:
                    discard_model(version, earlier)
            except ResourceError as error:
                notice("The earlier version stays until the next pull. %s", error)


def stored_repos() -> Iterator[Repo]:
    """Every repo from which something has been downloaded."""
    for source in SOURCES:
        folders = (home() / "models" / source).glob("*/[!.]*/")
        for name in sorted({f"{folder.parent.name}/{folder.name.partition('@')[0]}" for folder in folders}):
            yield Repo(name, source)


def version_of(model: Path) -> RepoVersion | None:
    """The version that a GGUF file lies in, if it was downloaded."""
    versions = (version for repo in stored_repos() for version in repo.versions())
    return next((version for version in versions if version.folder.absolute() in model.absolute().parents), None)


def gguf_models(names: Iterable[str]) -> list[str]:
    """The files that start a model: no vision towers, lone MTP heads or later parts."""
    first_parts = [name for name in names if name.endswith(".gguf") and part_names(name)[0] == name]
    return sorted(name for name in first_parts if not re.search(r"mmproj|imatrix|(^|/)mtp-", name))


def mmproj_names(version: RepoVersion) -> list[str]:
    """The vision files that a version lists."""
    return [name for name in version.files if "mmproj" in name and name.endswith(".gguf")]


def has_safetensors(version: RepoVersion) -> bool:
    """Whether a version lists a model in safetensors."""
    return INDEX in version.files or "model.safetensors" in version.files


def weight_files(version: RepoVersion, model: Path) -> list[Path]:
    """The files that hold a model's weights."""
    if model != version.folder:
        return [model.with_name(name) for name in part_names(model.name)]
    if "model.safetensors" in version.files:
        return [model / "model.safetensors"]
    return [model / name for name in shard_names(model)]


def whole_models(version: RepoVersion) -> dict[str, Path]:
    """The models whose weights are all here, by their names: `owner/repo`, or `owner/repo:FILE.gguf`."""
    paths = {f"{version.name}:{name}": version.folder / name for name in gguf_models(version.files)}
    if has_safetensors(version):
        paths = {version.name: version.folder} | paths
    whole = {}
    for name, path in paths.items():
        with suppress(OSError, ModelError):  # its index is not here
            if all(file.exists() for file in weight_files(version, path)):
                whole[name] = path
    return whole


def fetch_mmproj(model: Path) -> Path | None:
    """The vision file that was published with a downloaded model: one that is here already, or else the one in F16."""
    version = version_of(model)
    name = _chosen_mmproj(version) if version else None
    if not (version and name):
        return None
    if version.has(name):
        return version.folder / name
    repo = Repo(version.name, version.source)
    with repo.locked():
        require_still_here(model)
        version = RepoVersion(version.name, version.source, version.folder)
        if version.listing.commit:
            with suppress(NoSuchRepo):  # a publisher may squash the history
                return version.fetch(name)
        return _fetch_latest_mmproj(version, name, repo.ask_hub())


def _fetch_latest_mmproj(version: RepoVersion, name: str, listing: Listing) -> Path | None:
    """Where a model's own commit cannot be asked for, the latest serves if it has the same weights or vision file."""
    if _may_become(version, listing):
        version.save(replace(version.listing, files=listing.files, commit=listing.commit))
        chosen = _chosen_mmproj(version)
        return version.fetch(chosen) if chosen else None
    if listing.files.get(name) != version.files.get(name):
        raise DownloadError(
            f"{version.name} has changed since the model was downloaded, and no longer has its vision file. Update "
            "the model with `qwenlet pull`."
        )
    version.listing = replace(version.listing, commit=listing.commit)
    return version.fetch(name)


def _chosen_mmproj(version: RepoVersion) -> str | None:
    return max(mmproj_names(version), key=lambda name: (version.has(name), "-f16" in name.lower()), default=None)


def _may_become(version: RepoVersion, listing: Listing) -> bool:
    """Whether all that a version holds is the same in another commit, which gives its model no further file."""
    if not version.files:
        return True
    for name in version.files.keys() | listing.files.keys():
        if version.files.get(name) == listing.files.get(name):
            continue
        is_side_file = name in (*SIDE_FILES, INDEX, "model.safetensors") or EMBEDDER_FILES.fullmatch(name)
        if version.has(name) or (is_side_file and version.has("config.json")):
            return False
    return True


def discard_model(version: RepoVersion, model: Path) -> int:
    """Deletes a model and its quantized copies, and returns the model's bytes. The last takes the folder with it."""
    place = model.resolve()
    is_last = len(whole_models(version)) == 1
    size_bytes = sum(map(delete, [version.folder] if is_last else weight_files(version, model)))
    discard_copies(quantized_copies(place))
    return size_bytes


def discard_copies(copies: Iterable[QuantizedCopy]) -> None:
    """Deletes quantized copies."""
    for copy in copies:
        delete(copy.path)
        delete(seal_path(copy.path))


def delete(path: Path) -> int:
    """Deletes a file or a folder in one step, and returns the bytes that it held. Of a link, only the link goes."""
    try:
        if path.is_symlink() or not path.is_dir():
            size_bytes = path.lstat().st_size
            path.unlink()
            return size_bytes
        size_bytes = sum(file.lstat().st_size for file in path.rglob("*") if file.is_file())
        path.rename(path.with_name(DELETED + uuid.uuid4().hex))
    except FileNotFoundError:
        return 0
    except OSError as error:
        raise ResourceError(
            f"Cannot delete {path}: {error.strerror}. Stop any program that runs the model, and check the permissions."
        ) from error
    for deleted in path.parent.glob(f"{DELETED}*"):  # also what a kill has left
        shutil.rmtree(deleted, ignore_errors=True)
    return size_bytes
