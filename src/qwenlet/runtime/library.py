"""The models that a server offers, and which of them a client's name for one means.

No model is passed off as another. A name from a client is never taken for a path.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache, partial
from pathlib import Path

from qwenlet.chat.options import Options
from qwenlet.checkpoint.embedder import DEFAULT_EMBEDDER, DEFAULT_RERANKER, holds_embedder, holds_reranker
from qwenlet.core.errors import Error, RequestError
from qwenlet.core.ops import Backend
from qwenlet.core.report import listed
from qwenlet.hub.catalog import LocalModel, download_for, find_local, local_models
from qwenlet.hub.copies import quantized_copies
from qwenlet.hub.locate import DownloadOptions, existing_path, locate_on_hub, open_checkpoint
from qwenlet.hub.names import DEFAULT_MODEL, HubName, name_key, names_a_model, split_spec
from qwenlet.hub.presets import Preset, all_presets, find_preset, preset_file
from qwenlet.hub.versions import chosen_source, discard_copies
from qwenlet.media.sources import MediaAccess
from qwenlet.runtime.embedder import LoadedEmbedder
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.loading import fetch, predict_memory
from qwenlet.runtime.models import AnyLoadedModel, ModelLoader
from qwenlet.runtime.presets import check_preset, preset_for, storable
from qwenlet.runtime.settings import PER_MODEL, PER_REPLY, Settings, reply_options

RESERVED_TOKENS = 4096  # a model is loaded beside others only if a conversation of this length fits too
FIRST_MODEL_ONLY = {"adapter": None, "mmproj": None}


class ModelKind(Enum):
    CHAT = "chat model"
    EMBEDDER = "embedder"
    RERANKER = "reranker"


DEFAULT_NAMES = {
    ModelKind.CHAT: DEFAULT_MODEL,
    ModelKind.EMBEDDER: DEFAULT_EMBEDDER,
    ModelKind.RERANKER: DEFAULT_RERANKER,
}


class NoSuchModel(RequestError):
    """A request names no model that the server has."""


@dataclass(frozen=True)
class AvailableModel:
    """A model that is on this machine, under a name that clients may ask for."""

    preset: Preset  # its name, system text and defaults; for a plain model, no more than its name
    aliases: frozenset[str]  # every name that it answers to, as `name_key` spells them
    path: Path
    kind: ModelKind
    settings: Settings  # with which its weights are loaded
    context: int | None  # which may be shorter than that of those weights
    yields_to_flags: frozenset[str] = frozenset()  # those of the preset's options that the server's flags go before

    @property
    def name(self) -> str:
        return self.preset.name

    @property
    def variant(self) -> Hashable:
        """Two names for one path share its loaded weights if this is equal too."""
        settings = self.settings
        return settings.quant, settings.context, settings.kv_type, settings.adapter, settings.mmproj

    def defaults(self, flags: Options) -> Options:
        """The options for what a request leaves out, given the server's own."""
        flagged = self.yields_to_flags & flags.model_fields_set
        return Options.of({key: value for key, value in self.preset.options.items() if key not in flagged}).over(flags)


class ModelLibrary:
    """Offers the models that the operator named, and with `on_demand` every download and preset."""

    def __init__(
        self, specs: Sequence[str], settings: Settings, access: MediaAccess, backend: Backend, on_demand: bool
    ) -> None:
        """Downloads the named models that are not here. An adapter or an mmproj file belongs to the first."""
        self.on_demand = on_demand
        self.source = settings.source
        self._settings = settings.model_copy(update=FIRST_MODEL_ONLY)
        self._access = access
        self._backend = backend
        self._named: list[AvailableModel] = []
        self._fetched_defaults: tuple[str, ...] = ()  # the default embedder and reranker, once they were asked for
        for spec in specs:
            self._add(spec, self._settings if self._named else settings)
        if settings.quant and not (settings.exact or on_demand or _of_kind(self._named, ModelKind.CHAT)):
            raise RequestError("--quant is for chat models. For an embedder, leave it out or give --quant none.")

    @property
    def named(self) -> list[AvailableModel]:
        """The models that the operator named, each in its latest version."""
        self._named = list(map(self._updated, self._named))
        return self._named

    def available(self) -> list[AvailableModel]:
        """Every model under each name that it is listed by. Chat models come first, and in each kind the default."""
        named = self.named
        others = [*self._downloads(), *self._presets()] if self.on_demand else list(self._defaults())
        default_paths = [model.path for model in map(self._download, DEFAULT_NAMES.values()) if model]
        others.sort(key=lambda model: model.path not in default_paths or not model.preset.is_only_a_name)
        by_name: dict[str, AvailableModel] = {}
        for model in (*named, *others):
            by_name.setdefault(name_key(model.name), model)
        return sorted(by_name.values(), key=lambda model: model.kind is not ModelKind.CHAT)

    def find(self, name: str) -> AvailableModel | None:
        """The model that answers to this name."""
        wanted = name_key(name)
        named = self.named
        if model := next((model for model in named if name_key(model.name) == wanted), None):
            return model
        if self.on_demand and (preset := find_preset(name)):
            return self.of_preset(preset)
        if model := next((model for model in (*named, *self._defaults()) if wanted in model.aliases), None):
            return model
        model = self._download(name) if self.on_demand else None
        if not model:
            return None
        return next((same for same in named if same.path == model.path and same.aliases & model.aliases), model)

    def choose(self, name: str, kind: ModelKind) -> AvailableModel:
        """The model of this kind that a request means. It may download the default embedder or reranker."""
        found = self.find(name)
        if found and found.kind is kind:
            return found
        if found and kind is ModelKind.CHAT:
            raise RequestError(f"{found.name} embeds or reranks, and cannot generate text. Name a chat model.")
        candidates = _of_kind(self.available(), kind)
        if candidates and not name:
            return candidates[0]
        if kind is not ModelKind.CHAT and name_key(name) in ("", DEFAULT_NAMES[kind].lower()):
            return self._fetch_default(kind)
        is_the_only_one = kind is ModelKind.CHAT and len(candidates) == 1 and not self.on_demand
        if is_the_only_one and not (names_a_model(name) or find_preset(name)):
            return candidates[0]
        raise self.not_found(name, kind)

    def not_found(self, name: str, kind: ModelKind | None = None) -> NoSuchModel:
        """The error for a name that no model has, which lists those that there are."""
        models = _of_kind(self.available(), kind) if kind else self.available()
        noun = kind.value if kind else "model"
        there = listed([model.name for model in models], 20) or f"no {noun}"
        fix = "Pull it first" if self.on_demand else "Start the server with it after -m"
        asked = f"The {noun} {name!r:.80} is not found." if name else "A model is not found for this request."
        return NoSuchModel(f"{asked} This server has {there}. {fix}, or give a model that name with `qwenlet create`.")

    def of_preset(self, preset: Preset) -> AvailableModel | None:
        """A preset as this server would run it, or None if its files are not here."""
        downloaded = download_for(preset, self.source, self._settings.quant)
        path = downloaded.path if downloaded else preset.own_path
        if not (path and all(map(Path.exists, preset.paths))):
            return None
        settings = Settings.of({**preset.settings, "model": path}).over(self._settings)
        return self._sharing(_available_model(preset, path, settings))

    def loader(self, model: AvailableModel) -> ModelLoader[AnyLoadedModel]:
        """How to load a model of any kind."""
        return self.chat_loader(model) if model.kind is ModelKind.CHAT else self.embedder_loader(model)

    def chat_loader(self, model: AvailableModel) -> ModelLoader[LoadedModel]:
        """How to load a chat model."""

        def size_bytes() -> int:
            plan = predict_memory(model.settings, self._backend)
            return plan.weights + plan.runtime + plan.sequence(RESERVED_TOKENS)

        def load(backend: Backend) -> LoadedModel:
            try:
                loaded = LoadedModel(model.settings, self._access, backend)
            finally:
                if not model.path.exists():  # it was deleted or updated while its copy was being written
                    discard_copies(quantized_copies(model.path))
            loaded.tokenizer.build_index()  # which would otherwise stop every thread during some later request
            return loaded

        return ModelLoader(model.path, size_bytes, load, model.variant)

    def embedder_loader(self, model: AvailableModel) -> ModelLoader[LoadedEmbedder]:
        """How to load an embedder or a reranker, which run on the CPU."""
        load = partial(LoadedEmbedder, model.path, exact=model.settings.exact)
        return ModelLoader(model.path, partial(safetensors_bytes, model.path), load, model.variant)

    def _add(self, spec: str, flags: Settings) -> None:
        """The settings after a name go before the flags, and those before a preset's."""
        given, own = split_spec(spec, ("name", *PER_REPLY, *PER_MODEL))
        own_settings = {key: own[key] for key in PER_MODEL if key in own}
        flagged = flags.model_dump(exclude_unset=True, exclude={"model"})
        settings = Settings.of(flagged | own_settings | {"model": given or None})
        path = fetch(settings, self._backend)
        own_path = None if settings.preset else existing_path(settings.model)
        name = own.get("name") or (
            own_path.resolve().name.removesuffix(".gguf") if own_path else given or settings.model
        )
        if any(name_key(name) == name_key(other.name) for other in self._named):
            raise RequestError(f"Two of the models are called {name}. Leave out one, or add ,name=OTHER to its -m.")

        base = preset_for(settings, name)
        deciding = ("adapter", "mmproj") if holds_embedder(path) else (*PER_MODEL, "source")
        kept = {key: getattr(settings, key) for key in deciding if getattr(settings, key)} | own_settings
        options = reply_options(own)
        preset = base.changed(options, storable(kept), model=str(path.absolute()) if base.own_path else base.model)
        Options.of(preset.options)
        if holds_embedder(path):
            check_preset(preset, path)
        aliases = []
        if not (settings.preset or "name" in own):
            downloaded = next((local for local in local_models() if local.path.resolve() == path.resolve()), None)
            aliases = [given, *_names_of(path, downloaded)]
        model = _available_model(preset, path, settings, aliases)
        model = replace(model, yields_to_flags=frozenset(base.options.keys() - options.keys()))
        self._named.append(self._sharing(model))

    def _updated(self, model: AvailableModel) -> AvailableModel:
        """Follows a download that a pull has replaced by a later version."""
        downloaded = download_for(model.preset, self.source) if self.on_demand or not model.path.exists() else None
        if not downloaded or downloaded.path.resolve() == model.path:
            return model
        settings = model.settings.model_copy(update={"model": str(downloaded.path.absolute())})
        return replace(model, path=downloaded.path.resolve(), settings=settings)

    def _sharing(self, model: AvailableModel) -> AvailableModel:
        """A context that is shorter than the server's is kept to for each request, and needs no weights of its own."""
        if model.kind is ModelKind.CHAT and model.context and model.context != self._settings.context:
            with suppress(Error, OSError):  # loading says what is wrong with it
                trained = _own_context(model.path, model.path.stat().st_mtime)
                if model.context <= (self._settings.context or trained) <= trained:
                    return replace(
                        model, settings=model.settings.model_copy(update={"context": self._settings.context})
                    )
        return model

    def _download(self, name: str) -> AvailableModel | None:
        downloaded = find_local(name, self.source, self._settings.quant)
        if not downloaded:
            return None
        spellings = (own for own in downloaded.listed_names if name_key(own) == name_key(name))
        return self._of_download(downloaded, next(spellings, downloaded.listed_names[0]))

    def _downloads(self) -> Iterator[AvailableModel]:
        """Those that the operator named are left out, except under a name that they were pulled by."""
        named = {alias for model in self._named for alias in model.aliases}
        for downloaded in local_models():
            is_named = name_key(downloaded.name) in named
            for name in downloaded.pulled_as if is_named else downloaded.listed_names:
                yield self._of_download(downloaded, downloaded.name if preset_file(name).exists() else name)

    def _of_download(self, downloaded: LocalModel, name: str) -> AvailableModel:
        source = downloaded.version.source
        settings = {} if source == chosen_source(None) else {"source": source}
        preset = Preset(name=name, model=downloaded.name, settings=settings)
        return _available_model(preset, downloaded.path, self._settings, _names_of(downloaded.path, downloaded))

    def _presets(self) -> Iterator[AvailableModel]:
        for preset in all_presets():
            with suppress(Error):  # a request for it says what is wrong
                if model := self.of_preset(preset):
                    yield model

    def _defaults(self) -> Iterator[AvailableModel]:
        return filter(None, map(self._download, self._fetched_defaults))

    def _fetch_default(self, kind: ModelKind) -> AvailableModel:
        name = DEFAULT_NAMES[kind]
        locate_on_hub(HubName((name,)), None, self.source, DownloadOptions(encoders=True))
        self._fetched_defaults = tuple({*self._fetched_defaults, name})  # other threads may be reading the old one
        model = self._download(name)
        if not model:
            raise self.not_found(name, kind)
        return model


def _of_kind(models: Sequence[AvailableModel], kind: ModelKind) -> list[AvailableModel]:
    return [model for model in models if model.kind is kind]


def _names_of(path: Path, downloaded: LocalModel | None) -> list[str]:
    """The names that a model has by its files."""
    own = path.name.partition("@")[0] if downloaded else path.name
    names = [own, own.removesuffix(".gguf")]
    if downloaded:
        names += [downloaded.name, downloaded.version.name, *downloaded.aliases, *downloaded.pulled_as]
    return names


def _available_model(preset: Preset, path: Path, settings: Settings, aliases: Sequence[str] = ()) -> AvailableModel:
    kind = ModelKind.CHAT
    if holds_embedder(path):
        kind = ModelKind.RERANKER if holds_reranker(path) else ModelKind.EMBEDDER
    # Made anew, so that the weights which several names share carry no preset.
    own = Settings.of(settings.model_dump(exclude_unset=True) | {"model": path.absolute()})
    names = frozenset(name_key(name) for name in (preset.name, *aliases) if name)
    return AvailableModel(preset, names, path.resolve(), kind, own, settings.context)


@lru_cache(256)
def _own_context(path: Path, modified: float) -> int:
    return open_checkpoint(path).config.context


def safetensors_bytes(folder: Path) -> int:
    """The size of the weights in a folder."""
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))
