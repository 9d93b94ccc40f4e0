"""What the routes of one server share."""

from dataclasses import dataclass, field

from qwenlet.chat.options import Options
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.validation import parse_duration
from qwenlet.protocols.exchange import ServedModel
from qwenlet.protocols.history import ResponseStore
from qwenlet.protocols.limits import MAX_NAME_LENGTH
from qwenlet.runtime.embedder import LoadedEmbedder
from qwenlet.runtime.library import AvailableModel, ModelKind, ModelLibrary
from qwenlet.runtime.models import ModelSet
from qwenlet.server.call import HttpCall


def model_name(body: Json) -> str:
    """The model that a request names, or an empty string. Ollama's older clients say `name`."""
    name = body.get("model") or body.get("name") or ""
    if not isinstance(name, str) or len(name) > MAX_NAME_LENGTH:
        raise RequestError(f"model must be a name of at most {MAX_NAME_LENGTH} characters.")
    return name


def keep_alive(body: Json) -> float | None:
    """For how many seconds a request wants its model to stay loaded afterwards, if it says."""
    given = body.get("keep_alive")
    return None if given in (None, "") else parse_duration(given, "keep_alive")


@dataclass(frozen=True)
class ModelHost:
    """The models, and the operator's defaults. Its methods block, so they belong on a worker thread."""

    library: ModelLibrary
    models: ModelSet
    defaults: Options  # for what a request leaves out; its max_tokens is also a ceiling
    history: ResponseStore = field(default_factory=ResponseStore)

    def served(self, call: HttpCall, body: Json) -> ServedModel:
        """The chat model that a request means. It stays loaded until the call is answered."""
        available = self._choose(call, body, ModelKind.CHAT)
        model = call.resources.enter_context(self.models.using(self.library.chat_loader(available), keep_alive(body)))
        return ServedModel(available.name, model, self.defaults, self.history)

    def embedder(self, call: HttpCall, body: Json, kind: ModelKind) -> tuple[LoadedEmbedder, str]:
        """The embedder or reranker that a request means, with its name. It stays loaded until the call is answered."""
        available = self._choose(call, body, kind)
        lease = self.models.using(self.library.embedder_loader(available), keep_alive(body))
        return call.resources.enter_context(lease), available.name

    def _choose(self, call: HttpCall, body: Json, kind: ModelKind) -> AvailableModel:
        available = self.library.choose(model_name(body), kind)
        call.log.model = available.name
        return available
