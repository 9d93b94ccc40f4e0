"""The models that a server offers, and which of them a client's name for one means."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from qwenlet.core.errors import RequestError
from qwenlet.core.ops import Backend
from qwenlet.hub.catalog import LocalModel, find_local, local_models
from qwenlet.hub.locate import existing_path, locate_embedder
from qwenlet.hub.names import DEFAULT_MODEL
from qwenlet.media.sources import MediaAccess
from qwenlet.runtime.embedder import DEFAULT_EMBEDDER, DEFAULT_RERANKER, LoadedEmbedder, holds_embedder, holds_reranker
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.loading import fetch, predict_memory
from qwenlet.runtime.models import Closable, Loader
from qwenlet.runtime.settings import Settings

ROOM_TOKENS = 4096  # a model is loaded beside others only if a conversation of this length fits too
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

    def offers(self) -> list[AvailableModel]:
        """Every model that a name reaches, the first model first."""
        offers = [*self.named, *self._defaults.values()]
        if self.on_demand:
            offers += map(self._offer_downloaded, local_models())
        by_path: dict[Path, AvailableModel] = {}
        for offer in offers:
            by_path.setdefault(offer.path, offer)
        return list(by_path.values())

    def find(self, name: str) -> AvailableModel | None:
        """The model with this name. A name is never taken for a path."""
        wanted = name.lower().removesuffix(":latest")
        known = [*self.named, *self._defaults.values()]
        for offer in known:
            if wanted in offer.aliases:
                return offer
        downloaded = find_local(name, self.source) if self.on_demand and name else None
        if not downloaded:
            return None
        offer = self._offer_downloaded(downloaded)
        return next((same for same in known if same.path == offer.path), offer)

    def choose(self, name: str, kind: ModelKind) -> AvailableModel:
        """The model with this name, or else the first of its kind. It may download the default embedder or reranker."""
        found = self.find(name)
        if found and found.kind is kind:
            return found
        if found and kind is ModelKind.CHAT:
            raise RequestError(f"{found.name} embeds or reranks, and cannot generate text. Name a chat model.")
        for offer in self.named:
            if offer.kind is kind:
                return offer
        if kind is ModelKind.CHAT:
            return self._first_downloaded(name)
        return self._default(kind)

    def forget(self, path: Path) -> None:
        """Stops offering a default embedder or reranker whose files are about to be deleted."""
        self._defaults = {kind: offer for kind, offer in self._defaults.items() if offer.path != path}

    def loader(self, offer: AvailableModel) -> Loader[Closable]:
        """How to load a model of any kind."""
        return self.chat_loader(offer) if offer.kind is ModelKind.CHAT else self.embedder_loader(offer)

    def chat_loader(self, offer: AvailableModel) -> Loader[LoadedModel]:
        """How to load a chat model."""

        def size_bytes() -> int:
            plan = predict_memory(offer.settings, self._backend)
            return plan.weights + plan.runtime + plan.sequence(ROOM_TOKENS)

        def load(backend: Backend) -> LoadedModel:
            model = LoadedModel(offer.settings, self._access, backend)
            model.warm_up()
            return model

        return Loader(offer.path, size_bytes, load)

    def embedder_loader(self, offer: AvailableModel) -> Loader[LoadedEmbedder]:
        """How to load an embedder or a reranker, which run on the CPU."""

        def size_bytes() -> int:
            return sum(file.stat().st_size for file in offer.path.glob("*.safetensors"))

        def load(backend: Backend) -> LoadedEmbedder:
            return LoadedEmbedder(offer.path, backend, exact=offer.settings.exact)

        return Loader(offer.path, size_bytes, load)

    def _add(self, given: str, settings: Settings) -> None:
        path = fetch(settings.model_copy(update={"model": given}), self._backend)
        own_path = existing_path(given)
        name = own_path.resolve().name.removesuffix(".gguf") if own_path else given
        downloaded = next((model for model in local_models() if model.path == path), None)
        offer = _offer(name, path, settings, downloaded, given)
        for other in self.named:
            if name.lower() == other.name.lower() or offer.path == other.path:
                raise RequestError(f"Two of the models are called {name}, or are one file. Rename or leave out one.")
        self.named.append(offer)

    def _offer_downloaded(self, model: LocalModel) -> AvailableModel:
        return _offer(model.aliases[0] if model.aliases else model.name, model.path, self._settings, model)

    def _default(self, kind: ModelKind) -> AvailableModel:
        if kind not in self._defaults:
            name = DEFAULT_EMBEDDER if kind is ModelKind.EMBEDDER else DEFAULT_RERANKER
            offer = _offer(name, locate_embedder(name, self.source), self._settings)
            self._defaults = self._defaults | {kind: offer}  # other threads may be reading the old one
        return self._defaults[kind]

    def _first_downloaded(self, asked: str) -> AvailableModel:
        """Without a named chat model, the default one stands in, or else the first that is downloaded."""
        for offer in (self.find(DEFAULT_MODEL), *self.offers()):
            if offer and offer.kind is ModelKind.CHAT:
                return offer
        fix = "Download one with qwenlet pull" if self.on_demand else "Start the server with -m and a chat model"
        raise NoSuchModel(f"The model {asked!r:.80} is not found, and there is no other that can chat. {fix}.")


def _offer(
    name: str, path: Path, settings: Settings, downloaded: LocalModel | None = None, *more: str
) -> AvailableModel:
    aliases = [name, path.name, path.name.removesuffix(".gguf"), *more]
    if downloaded:
        aliases += [downloaded.name, downloaded.repo, *downloaded.aliases]
    kind = ModelKind.CHAT
    if holds_embedder(path):
        kind = ModelKind.RERANKER if holds_reranker(path) else ModelKind.EMBEDDER
    own = settings.model_copy(update={"model": str(path.absolute())})
    return AvailableModel(name, frozenset(alias.lower() for alias in aliases), path.resolve(), kind, own)
