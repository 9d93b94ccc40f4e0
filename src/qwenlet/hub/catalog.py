"""The models that have been downloaded to this machine: listing, finding, pulling and removing them."""

import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from qwenlet.checkpoint.adapter_config import adapter_folder, named_base
from qwenlet.checkpoint.embedder import holds_embedder, holds_reranker
from qwenlet.checkpoint.gguf_file import part_names
from qwenlet.checkpoint.safetensors_model import shard_names
from qwenlet.core.errors import ModelError, ResourceError
from qwenlet.core.report import notice
from qwenlet.hub.copies import QuantizedCopy, quantized_copies, seal_path
from qwenlet.hub.locate import (
    DownloadOptions,
    choose_gguf,
    existing_path,
    gguf_models,
    has_safetensors,
    locate,
    with_quant,
)
from qwenlet.hub.names import (
    ALIASES,
    DEFAULT_MODEL,
    OLLAMA_ALIASES,
    OLLAMA_FAMILY,
    SIZES,
    HubName,
    gguf_repos,
    read_name,
)
from qwenlet.hub.repo import OnProgress, Repo, cached_repos, chosen_source

COPY_LABEL = "(quantized copy) "
TYPE_IN_NAME = re.compile(r"[-._]((?:UD-)?(?:I?Q\d\w*|BF16|F16|F32))(?:-\d+-of-\d+)?\.gguf$", re.IGNORECASE)
IN_HUB_CACHE = re.compile(r"models--(?P<owner>[\w.-]+?)--(?P<name>[\w.-]+)[/\\]snapshots[/\\]")


class NotDownloaded(ModelError):
    """Nothing on this machine has that name."""


@dataclass(frozen=True)
class LocalModel:
    """A model whose weights are all here."""

    name: str  # `owner/repo`, or `owner/repo:FILE.gguf`
    aliases: tuple[str, ...]  # its other names, the one to show Ollama's clients first
    path: Path  # its GGUF file or its folder
    size_bytes: int
    modified: float  # in seconds since 1970
    is_embedder: bool  # it embeds or reranks, and does not chat
    repo: str
    source: str


@dataclass(frozen=True)
class StoredItem:
    """Something that qwenlet keeps in its home. The fields are the keys of `qwenlet list --json`."""

    name: str
    size_bytes: int
    path: str
    kind: str  # model, embedder, reranker, copy or index
    aliases: tuple[str, ...] = ()
    indexed: str | None = None  # the folder or file that an index is of


@dataclass(frozen=True)
class RemovedItem:
    """Something that `remove` deleted."""

    name: str
    size_bytes: int


def local_models() -> list[LocalModel]:
    """Every downloaded model, by hub and then by name."""
    models = [model for repo in cached_repos() for model in _models_in(repo)]
    return [replace(model, aliases=_aliases(model, models)) for model in models]


def stored_models() -> Iterator[StoredItem]:
    """Every download, and then every quantized copy."""
    for model in local_models():
        kind = "model"
        if model.is_embedder:
            kind = "reranker" if holds_reranker(model.path) else "embedder"
        yield StoredItem(model.name, model.size_bytes, str(model.path), kind, model.aliases)
    for copy in quantized_copies():
        yield StoredItem(COPY_LABEL + copy.name, copy.size_bytes, str(copy.path), "copy")


def find_local(name: str, source: str | None = None) -> LocalModel | None:
    """The downloaded model that a name means. It never uses the network, and never takes the name for a path."""
    return _find(name, source, local_models())


def pull(name: str, on_progress: OnProgress | None = None, source: str | None = None) -> Path:
    """Downloads or updates a model of any kind from a hub, and returns its file or folder."""
    if existing_path(name):
        raise ModelError(f"{name} is a path on this machine, so there is nothing to pull. Name a model on a hub.")
    return locate(name, None, source, DownloadOptions(update=True, encoders=True, on_progress=on_progress))


def remove(name: str, source: str | None = None) -> list[RemovedItem]:
    """Deletes a downloaded model with its quantized copies, or what an unfinished download of it left.

    The name of a quantized copy deletes that copy. No file outside qwenlet's home is touched.
    """
    model = find_local(name, source)
    if model:
        return _remove_model(model)
    copies = [copy for copy in quantized_copies() if copy.name == name.removeprefix(COPY_LABEL)]
    removed = _remove_copies(copies) or _remove_unfinished(name, source)
    if not removed:
        raise NotDownloaded(f"No downloaded model is called {name!r}. `qwenlet list` shows their names.")
    return removed


def remove_name_or_path(given: str, source: str | None = None) -> list[RemovedItem]:
    """Deletes what `remove` would, or the download or copy at a path. Of a user's own folder, only its copies go."""
    path = existing_path(given)
    if not path:
        try:
            return remove(given, source)
        except NotDownloaded:
            return []
    path = path.resolve()
    for model in local_models():
        if model.path.parent.resolve() / model.path.name == path:
            return _remove_model(model)
    copies = [copy for copy in quantized_copies() if copy.path.resolve() == path]
    return _remove_copies(copies or quantized_copies(path))


def _remove_model(model: LocalModel) -> list[RemovedItem]:
    """Deletes a model and its quantized copies. A repo's last model takes the vision file and the folder with it."""
    repo = Repo(model.repo, model.source)
    removed = _remove_copies(quantized_copies(model.path))
    if len(list(_models_in(repo))) == 1:
        return [RemovedItem(model.name, _delete(repo.folder)), *removed]
    return [RemovedItem(model.name, sum(map(_delete, _weight_files(model.path)))), *removed]


def _remove_copies(copies: list[QuantizedCopy]) -> list[RemovedItem]:
    """Deletes quantized copies. Each is made again if its model is run."""
    removed = []
    for copy in copies:
        removed.append(RemovedItem(COPY_LABEL + copy.name, _delete(copy.path)))
        seal_path(copy.path).unlink(missing_ok=True)
    return removed


def _weight_files(path: Path) -> list[Path]:
    if path.suffix == ".gguf" and not path.is_dir():
        return [path.with_name(name) for name in part_names(path.name)]
    if (path / "model.safetensors").exists():
        return [path / "model.safetensors"]
    return [path / name for name in shard_names(path)]


def _models_in(repo: Repo) -> Iterator[LocalModel]:
    paths = {f"{repo.name}:{name}": repo.folder / name for name in gguf_models(repo.files)}
    if has_safetensors(repo):
        paths = {repo.name: repo.folder} | paths
    for name, path in paths.items():
        with suppress(OSError, ModelError):  # one of its files is not here
            stats = [file.stat() for file in _weight_files(path)]
            yield LocalModel(
                name=name,
                aliases=(),
                path=path,
                size_bytes=sum(stat.st_size for stat in stats),
                modified=max((stat.st_mtime for stat in stats), default=0),
                is_embedder=path.is_dir() and ("modules.json" in repo.files or holds_embedder(path)),
                repo=repo.name,
                source=repo.source,
            )


def _aliases(model: LocalModel, models: list[LocalModel]) -> tuple[str, ...]:
    """Those of the names that could mean this model which do."""
    gguf_type = TYPE_IN_NAME.search(model.name)
    names = []
    for size in SIZES:
        if model.repo in gguf_repos(size):
            names.append(f"{OLLAMA_FAMILY}:{size}")
            if gguf_type:
                names.append(f"{OLLAMA_FAMILY}:{size}-{gguf_type[1].lower()}")
            names.append(size)
    names += [alias for alias, repo in (ALIASES | OLLAMA_ALIASES).items() if repo == model.repo]
    if gguf_type:
        names.append(f"{model.repo}:{gguf_type[1]}")
    return tuple(name for name in names if _find(name, model.source, models) is model)


def _find(name: str, source: str | None, models: list[LocalModel]) -> LocalModel | None:
    wanted = read_name(name)
    if not wanted:
        return None
    repos = [repo.lower() for repo in wanted.repos]
    preferred = chosen_source(wanted.source or source)
    candidates = [model for model in models if model.repo.lower() in repos]
    candidates.sort(key=lambda model: (model.source != preferred, repos.index(model.repo.lower())))
    for model in candidates:
        if _is_picked(model, with_quant(wanted, None)):
            return model
    if len(candidates) == 1 and not wanted.tag:
        return candidates[0]
    return None


def _is_picked(model: LocalModel, wanted: HubName) -> bool:
    """Whether `locate` would take this model from its repo."""
    repo = Repo(model.repo, model.source)
    if has_safetensors(repo) and not wanted.tag:
        return model.path == repo.folder
    try:
        return model.path == repo.folder / choose_gguf(repo.name, gguf_models(repo.files), wanted.tag)
    except ModelError:
        return False


def _remove_unfinished(name: str, source: str | None) -> list[RemovedItem]:
    wanted = read_name(name)
    if not wanted:
        return []
    removed = []
    for repo_name in wanted.repos:
        repo = Repo(repo_name, wanted.source or source)
        leftovers = list(repo.folder.rglob("*.part"))
        if repo.folder.exists() and not any(_models_in(repo)):
            leftovers = [repo.folder]
        if leftovers:
            removed.append(RemovedItem(f"(unfinished download) {repo.name}", sum(map(_delete, leftovers))))
    return removed


def _delete(path: Path) -> int:
    """Deletes a file or a folder, and returns the bytes that it held. Of a link, only the link goes."""
    try:
        if path.is_symlink() or not path.is_dir():
            size_bytes = path.lstat().st_size
            path.unlink()
        else:
            size_bytes = sum(file.lstat().st_size for file in path.rglob("*") if file.is_file())
            shutil.rmtree(path)
    except OSError as error:
        raise ResourceError(
            f"Cannot delete {path}: {error.strerror}. Stop any program that runs the model, and check the permissions."
        ) from error
    return size_bytes


def base_model(adapter: Path, may_guess: bool = True) -> str:
    """The name or path of an adapter's base, or the default model if it names none.

    With `may_guess`, a base that is not here gives way to the default model, if that is.
    """
    folder = adapter_folder(adapter)
    base = named_base(folder)
    if not base:
        return DEFAULT_MODEL
    if existing_path(base) or read_name(base):
        return base
    cached = IN_HUB_CACHE.search(base)  # of the machine that trained it
    if cached:
        return f"{cached['owner']}/{cached['name']}"
    problem = f"The adapter in {folder} was trained on {base!r:.200}, which is not on this machine."
    if not (may_guess and find_local(DEFAULT_MODEL)):
        raise ModelError(f"{problem} Name that model with -m.")
    notice("%s Trying %s; -m names another.", problem, DEFAULT_MODEL)
    return DEFAULT_MODEL
