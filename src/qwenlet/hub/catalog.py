"""The downloads and the presets on this machine: listing, finding, pulling and removing them."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from qwenlet.checkpoint.adapter_config import adapter_folder, named_base
from qwenlet.checkpoint.embedder import holds_embedder, holds_reranker
from qwenlet.core.errors import ModelError, RequestError
from qwenlet.core.report import listed
from qwenlet.hub.copies import QuantizedCopy, quantized_copies
from qwenlet.hub.locate import TYPE_IN_NAME, DownloadOptions, choose_gguf, existing_path, locate_on_hub, with_quant
from qwenlet.hub.names import (
    ALIASES,
    OLLAMA_ALIASES,
    OLLAMA_FAMILY,
    SIZES,
    HubName,
    gguf_repos,
    name_key,
    read_name,
)
from qwenlet.hub.presets import Preset, all_presets, find_preset, preset_file, save_preset
from qwenlet.hub.repo import OnProgress, RepoVersion
from qwenlet.hub.uploads import discard_uploads
from qwenlet.hub.versions import (
    Repo,
    chosen_source,
    delete,
    discard_copies,
    discard_model,
    gguf_models,
    has_safetensors,
    stored_repos,
    weight_files,
    whole_models,
)

COPY_LABEL = "(quantized copy) "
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
    version: RepoVersion
    pulled_as: tuple[str, ...] = ()  # those of its names that a pull was given

    @property
    def listed_names(self) -> tuple[str, ...]:
        """The names under which a server lists it."""
        return self.pulled_as or self.aliases[:1] or (self.name,)


@dataclass(frozen=True)
class StoredItem:
    """Something that qwenlet keeps in its home. The fields are the keys of `qwenlet list --json`."""

    name: str
    size_bytes: int
    path: str
    kind: str  # model, embedder, reranker, preset, copy or index
    aliases: tuple[str, ...] = ()
    indexed: str | None = None  # the folder or file that an index is of
    base: str | None = None  # the model that a preset is for


@dataclass(frozen=True)
class RemovedItem:
    """Something that `remove` deleted."""

    name: str
    size_bytes: int


def local_models() -> list[LocalModel]:
    """Every downloaded model, by hub and then by name."""
    models = [model for repo in stored_repos() for model in _models_in(repo)]
    return [_with_names(model, models) for model in models]


def stored_models() -> Iterator[StoredItem]:
    """Every download, every preset, and then every quantized copy."""
    for model in local_models():
        kind = "model"
        if model.is_embedder:
            kind = "reranker" if holds_reranker(model.path) else "embedder"
        yield StoredItem(model.name, model.size_bytes, str(model.path), kind, model.aliases)
    for preset in all_presets():
        file = preset_file(preset.name)
        yield StoredItem(preset.name, file.stat().st_size, str(file), "preset", base=preset.model)
    for copy in quantized_copies():
        yield StoredItem(COPY_LABEL + copy.name, copy.size_bytes, str(copy.path), "copy")


def find_local(name: str, source: str | None = None, quant: str | None = None) -> LocalModel | None:
    """The downloaded model that a name means. It never uses the network, and never takes the name for a path."""
    return _find(name, source, local_models(), quant)


def pull(name: str, on_progress: OnProgress | None = None, source: str | None = None) -> Path:
    """Downloads or updates a model of any kind, and returns its file or folder. The name is never taken for a path."""
    wanted = read_name(name)
    if not wanted:
        raise NotDownloaded(
            "A model of that name is not found on a hub, and nothing is fetched from Ollama's registry. Name a size "
            "such as qwen3.5:4b, or a repo such as hf.co/OWNER/REPO:Q4_K_M."
        )
    before = find_local(name, source)
    path = locate_on_hub(wanted, None, source, DownloadOptions(update=True, encoders=True, on_progress=on_progress))
    note_pulled_name(name, source, before)
    return path


def note_pulled_name(name: str, source: str | None, before: LocalModel | None) -> None:
    """Has a download listed under this name, beside those that it had `before`."""
    model = find_local(name, source)
    if not model:
        return
    with Repo(model.version.name, model.version.source).locked():
        version = RepoVersion(model.version.name, model.version.source, model.version.folder)
        names = [*version.listing.pulled_as, *(before.listed_names if before else ()), name]
        if version.files:
            distinct = {name_key(name): name for name in names}
            version.save(replace(version.listing, pulled_as=list(distinct.values())))


def store_preset(preset: Preset) -> None:
    """Stores a preset, and deletes the uploaded files that only the one it replaces has used."""
    replaced = _preset_unless_damaged(preset.name)
    save_preset(preset)
    if replaced:
        discard_uploads(replaced, all_presets())


def remove_preset(name: str) -> list[RemovedItem]:
    """Deletes the preset of this name, if there is one. Its model stays, unless it was uploaded for it."""
    preset = _preset_unless_damaged(name)
    size_bytes = delete(preset_file(name))
    if preset:
        size_bytes += discard_uploads(preset, all_presets())
    return [RemovedItem(name, size_bytes)] if size_bytes else []


def _preset_unless_damaged(name: str) -> Preset | None:
    with suppress(ModelError):
        return find_preset(name)
    return None


def download_for(preset: Preset, source: str | None = None, quant: str | None = None) -> LocalModel | None:
    """The downloaded model that a preset is for. The arguments serve where it has no such setting."""
    if preset.own_path:
        return None
    return find_local(preset.model, preset.settings.get("source", source), preset.settings.get("quant", quant))


def remove(name: str, source: str | None = None) -> list[RemovedItem]:
    """Deletes a preset, a downloaded model with its quantized copies, or what an unfinished download of it left.

    The name of a quantized copy deletes that copy. No file outside qwenlet's home is touched.
    """
    if removed := remove_preset(name):
        return removed
    model = find_local(name, source)
    if model:
        return remove_model(model)
    copies = [copy for copy in quantized_copies() if copy.name == name.removeprefix(COPY_LABEL)]
    removed = _remove_copies(copies) or _remove_unfinished(name, source)
    if not removed:
        raise NotDownloaded(f"No downloaded model or preset is called {name!r}. `qwenlet list` shows their names.")
    return removed


def remove_name_or_path(given: str, source: str | None = None) -> list[RemovedItem]:
    """Deletes what `remove` would, or the download, preset or copy at a path.

    Of a user's own file or folder, only its copies and the names that `pull` gave it go.
    """
    path = existing_path(given)
    if not path or preset_file(given).exists():
        try:
            return remove(given, source)
        except NotDownloaded:
            return []
    path = path.resolve()
    for model in local_models():
        if model.path.parent.resolve() / model.path.name == path:
            return remove_model(model)
    copies = [copy for copy in quantized_copies() if copy.path.resolve() == path]
    removed = _remove_copies(copies or quantized_copies(path))
    for preset in all_presets():
        is_its_name = preset.is_only_a_name and preset.own_path and preset.own_path.resolve() == path
        if is_its_name or preset_file(preset.name).resolve() == path:
            removed += remove_preset(preset.name)
    return removed


def remove_model(model: LocalModel) -> list[RemovedItem]:
    """Deletes every version of a model, with its quantized copies. It waits for a download from the same repo."""
    users = [preset.name for preset in all_presets() if (base := download_for(preset)) and base.path == model.path]
    if users:
        raise RequestError(f"{model.name} is the model of these presets: {listed(users)}. Remove them first.")
    repo = Repo(model.version.name, model.version.source)
    size_bytes = 0
    copies = []
    with repo.locked():
        for version in reversed(repo.versions()):  # an older one must not come to light meanwhile
            if path := whole_models(version).get(model.name):
                copies += quantized_copies(path)
                size_bytes += discard_model(version, path)
        for version in repo.versions():
            if not whole_models(version):
                size_bytes += delete(version.folder)
    return [RemovedItem(model.name, size_bytes), *map(_removed_copy, copies)]


def _removed_copy(copy: QuantizedCopy) -> RemovedItem:
    return RemovedItem(COPY_LABEL + copy.name, copy.size_bytes)


def _remove_copies(copies: list[QuantizedCopy]) -> list[RemovedItem]:
    """Deletes quantized copies. Each is made again if its model is run."""
    discard_copies(copies)
    return list(map(_removed_copy, copies))


def _models_in(repo: Repo) -> list[LocalModel]:
    """Each in the newest version that has all of it."""
    models: dict[str, LocalModel] = {}
    for version in repo.versions():
        for name, path in whole_models(version).items():
            with suppress(OSError, ModelError):  # it is being deleted
                stats = [file.stat() for file in weight_files(version, path)]
                model = LocalModel(
                    name=name,
                    aliases=(),
                    path=path,
                    size_bytes=sum(stat.st_size for stat in stats),
                    modified=max((stat.st_mtime for stat in stats), default=0),
                    is_embedder=path.is_dir() and ("modules.json" in version.files or holds_embedder(path)),
                    version=version,
                )
                models.setdefault(name, model)
    return list(models.values())


def _with_names(model: LocalModel, models: list[LocalModel]) -> LocalModel:
    """Gives a model those of the names that could mean it which do."""

    def own(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(name for name in names if _find(name, model.version.source, models) is model)

    return replace(model, aliases=own(_possible_aliases(model)), pulled_as=own(model.version.listing.pulled_as))


def _possible_aliases(model: LocalModel) -> list[str]:
    gguf_type = TYPE_IN_NAME.search(model.name)
    names = []
    for size in SIZES:
        if model.version.name in gguf_repos(size):
            names.append(f"{OLLAMA_FAMILY}:{size}")
            if gguf_type:
                names.append(f"{OLLAMA_FAMILY}:{size}-{gguf_type[1].lower()}")
            names.append(size)
    names += [alias for alias, repo in (ALIASES | OLLAMA_ALIASES).items() if repo == model.version.name]
    if gguf_type:
        names.append(f"{model.version.name}:{gguf_type[1]}")
    return names


def _find(name: str, source: str | None, models: list[LocalModel], quant: str | None = None) -> LocalModel | None:
    wanted = read_name(name)
    if not wanted:
        return None
    picking = with_quant(wanted, quant)
    repos = [repo.lower() for repo in picking.repos]
    preferred = chosen_source(wanted.source or source)
    candidates = [model for model in models if model.version.name.lower() in repos]
    candidates.sort(key=lambda model: (model.version.source != preferred, repos.index(model.version.name.lower())))
    for model in candidates:
        if _is_picked(model, picking):
            return model
    if len(candidates) == 1 and not wanted.tag:
        return candidates[0]
    return None


def _is_picked(model: LocalModel, wanted: HubName) -> bool:
    """Whether `locate` would take this model from its repo."""
    version = model.version
    if has_safetensors(version) and not wanted.tag:
        return model.path == version.folder
    try:
        return model.path == version.folder / choose_gguf(version.name, gguf_models(version.files), wanted.tag)
    except ModelError:
        return False


def _remove_unfinished(name: str, source: str | None) -> list[RemovedItem]:
    wanted = read_name(name)
    if not wanted:
        return []
    removed = []
    for repo in (Repo(repo_name, wanted.source or source) for repo_name in wanted.repos):
        if not repo.versions():
            continue
        with repo.locked():
            leftovers: list[Path] = []
            for version in repo.versions():
                leftovers += version.folder.rglob("*.part") if whole_models(version) else [version.folder]
            if leftovers:
                removed.append(RemovedItem(f"(unfinished download) {repo.name}", sum(map(delete, leftovers))))
    return removed


def base_model(adapter: Path) -> str:
    """The name or path of the model that an adapter was trained on. It is never guessed."""
    folder = adapter_folder(adapter)
    base = named_base(folder)
    if not base:
        raise RequestError(f"The adapter in {folder} does not name its model. Name that model with -m.")
    if existing_path(base) or read_name(base):
        return base
    cached = IN_HUB_CACHE.search(base)  # of the machine that trained it
    if cached:
        return f"{cached['owner']}/{cached['name']}"
    raise ModelError(
        f"The adapter in {folder} was trained on {base!r:.200}, which is not on this machine. Name that model with -m."
    )
