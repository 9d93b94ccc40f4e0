"""The models that a server offers, and which of them a client's name for one means."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from pathlib import Path

from qwenlet.checkpoint.embedder import DEFAULT_EMBEDDER, DEFAULT_RERANKER, holds_embedder, holds_reranker
from qwenlet.core.errors import RequestError
from qwenlet.core.ops import Backend
from qwenlet.hub.catalog import LocalModel, find_local, local_models
from qwenlet.hub.locate import existing_path, locate_embedder
from qwenlet.hub.names import DEFAULT_MODEL
from qwenlet.media.sources import MediaAccess
from qwenlet.runtime.embedder import LoadedEmbedder
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.loading import fetch, predict_memory
from qwenlet.runtime.models import AnyLoadedModel, ModelLoader
from qwenlet.runtime.settings import Settings

RESERVED_TOKENS = 4096  # a model is loaded beside others only if a conversation of this length fits too
FIRST_MODEL_ONLY = {"adapter": None, "mmproj": None}


class ModelKind(Enum):
    CHAT = "chat"
    EMBEDDER = "embedder"
    RERANKER = "reranker"


class NoSuchModel(RequestError):
    """A request names no model that the server has, and there is none to answer in its place."""


@dataclass(frozen=True)
class AvailableModel:
    """A model that is on this machine, and that clients may ask for."""

    name: str
    aliases: frozenset[str]  # every name that it answers to, in lower case
    path: Path
    kind: ModelKind
    settings: Settings


class ModelLibrary:
    """Offers the models that the operator named, and with `on_demand` every one that is downloaded."""

    def __init__(
        self, names: Sequence[str], settings: Settings, access: MediaAccess, backend: Backend, on_demand: bool
    ) -> None:
        """Downloads the named models that are not here. An adapter or an mmproj file belongs to the first."""
        self.on_demand = on_demand
        self.source = settings.source
        self._settings = settings.model_copy(update=FIRST_MODEL_ONLY)
        self._access = access
        self._backend = backend
        self._defaults: dict[ModelKind, AvailableModel] = {}  # the default embedder and reranker, once they are fetched
        self.named: list[AvailableModel] = []
        for name in names:
            self._add(name, self._settings if self.named else settings)

    def available(self) -> list[AvailableModel]:
        """Every model that a name reaches, the first model first."""
        available = [*self.named, *self._defaults.values()]
        if self.on_demand:
            available += map(self._from_downloaded, local_models())
        by_path: dict[Path, AvailableModel] = {}
        for model in available:
            by_path.setdefault(model.path, model)
        return list(by_path.values())

    def find(self, name: str) -> AvailableModel | None:
        """The model with this name. A name is never taken for a path."""
        wanted = name.lower().removesuffix(":latest")
        known = [*self.named, *self._defaults.values()]
        for model in known:
            if wanted in model.aliases:
                return model
        downloaded = find_local(name, self.source) if self.on_demand and name else None
        if not downloaded:
            return None
        model = self._from_downloaded(downloaded)
        return next((same for same in known if same.path == model.path), model)

    def choose(self, name: str, kind: ModelKind) -> AvailableModel:
        """The model with this name, or else the first of its kind. It may download the default embedder or reranker."""
        found = self.find(name)
        if found and found.kind is kind:
            return found
        if found and kind is ModelKind.CHAT:
            raise RequestError(f"{found.name} embeds or reranks, and cannot generate text. Name a chat model.")
        for model in self.named:
            if model.kind is kind:
                return model
        if kind is ModelKind.CHAT:
            return self._first_downloaded(name)
        return self._default(kind)

    def forget(self, path: Path) -> None:
        """Stops offering a default embedder or reranker whose files are about to be deleted."""
        self._defaults = {kind: model for kind, model in self._defaults.items() if model.path != path}

    def loader(self, model: AvailableModel) -> ModelLoader[AnyLoadedModel]:
        """How to load a model of any kind."""
        return self.chat_loader(model) if model.kind is ModelKind.CHAT else self.embedder_loader(model)

    def chat_loader(self, model: AvailableModel) -> ModelLoader[LoadedModel]:
        """How to load a chat model."""

        def size_bytes() -> int:
            plan = predict_memory(model.settings, self._backend)
            return plan.weights + plan.runtime + plan.sequence(RESERVED_TOKENS)

        def load(backend: Backend) -> LoadedModel:
            loaded = LoadedModel(model.settings, self._access, backend)
            loaded.tokenizer.build_index()  # which would otherwise stop every thread during some later request
            return loaded

        return ModelLoader(model.path, size_bytes, load)

    def embedder_loader(self, model: AvailableModel) -> ModelLoader[LoadedEmbedder]:
        """How to load an embedder or a reranker, which run on the CPU."""
        load = partial(LoadedEmbedder, model.path, exact=model.settings.exact)
        return ModelLoader(model.path, partial(safetensors_bytes, model.path), load)

    def _add(self, given: str, settings: Settings) -> None:
        path = fetch(settings.model_copy(update={"model": given}), self._backend)
        own_path = existing_path(given)
        name = own_path.resolve().name.removesuffix(".gguf") if own_path else given
        downloaded = next((local for local in local_models() if local.path == path), None)
        model = _available_model(name, path, settings, downloaded, given)
        for other in self.named:
            if name.lower() == other.name.lower() or model.path == other.path:
                raise RequestError(f"Two of the models are called {name}, or are one file. Rename or leave out one.")
        self.named.append(model)

    def _from_downloaded(self, downloaded: LocalModel) -> AvailableModel:
        name = downloaded.aliases[0] if downloaded.aliases else downloaded.name
        return _available_model(name, downloaded.path, self._settings, downloaded)

    def _default(self, kind: ModelKind) -> AvailableModel:
        if kind not in self._defaults:
            name = DEFAULT_EMBEDDER if kind is ModelKind.EMBEDDER else DEFAULT_RERANKER
            model = _available_model(name, locate_embedder(name, self.source), self._settings)
            self._defaults = self._defaults | {kind: model}  # other threads may be reading the old one
        return self._defaults[kind]

    def _first_downloaded(self, asked: str) -> AvailableModel:
        """Without a named chat model, the default one stands in, or else the first that is downloaded."""
        for model in (self.find(DEFAULT_MODEL), *self.available()):
            if model and model.kind is ModelKind.CHAT:
                return model
        fix = "Download one with qwenlet pull" if self.on_demand else "Start the server with -m and a chat model"
        raise NoSuchModel(f"The model {asked!r:.80} is not found, and there is no other that can chat. {fix}.")


def _available_model(
    name: str, path: Path, settings: Settings, downloaded: LocalModel | None = None, *more: str
) -> AvailableModel:
    aliases = [name, path.name, path.name.removesuffix(".gguf"), *more]
    if downloaded:
        aliases += [downloaded.name, downloaded.version.name, *downloaded.aliases]
    kind = ModelKind.CHAT
    if holds_embedder(path):
        kind = ModelKind.RERANKER if holds_reranker(path) else ModelKind.EMBEDDER
    own = settings.model_copy(update={"model": str(path.absolute())})
    return AvailableModel(name, frozenset(alias.lower() for alias in aliases), path.resolve(), kind, own)


def safetensors_bytes(folder: Path) -> int:
    """The size of the weights in a folder."""
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))
