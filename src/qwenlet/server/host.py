"""What the routes of one server share."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from qwenlet.chat.options import Options
from qwenlet.core.errors import Error, ModelError, RequestError
from qwenlet.core.files import home
from qwenlet.core.json import Json
from qwenlet.core.report import notice
from qwenlet.core.validation import parse_duration
from qwenlet.hub.names import name_key
from qwenlet.protocols.errors import HttpError
from qwenlet.protocols.exchange import ServedModel
from qwenlet.protocols.history import ResponseStore
from qwenlet.protocols.limits import MAX_NAME_LENGTH
from qwenlet.runtime.embedder import LoadedEmbedder
from qwenlet.runtime.library import AvailableModel, ModelKind, ModelLibrary
from qwenlet.runtime.models import Loaded, ModelLoader, ModelRemoved, ModelSet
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


@contextmanager
def hiding_paths(paths: Iterable[Path], as_request_error: bool = False) -> Iterator[None]:
    """Takes the folders of these paths, and qwenlet's home, out of an error's words. The log gets them all.

    With `as_request_error`, a model that cannot run is the fault of the request, which brought or named it.
    """
    try:
        yield
    except RequestError:  # it may quote the client's own words, and names no path of the server's
        raise
    except Error as error:
        places = {place for path in (*paths, home()) for place in (path.absolute(), path.resolve())}
        folders = {str(place.parent) for place in places if place.parent.name}
        message = str(error)
        for folder in sorted(folders, key=len, reverse=True):
            message = message.replace(folder + os.sep, "").replace(folder, "its folder")
        if message != str(error):
            notice("%s", error)
            error.args = (message,)
        if as_request_error and type(error) is ModelError:
            raise RequestError(message) from error
        raise


@dataclass(frozen=True)
class ModelHost:
    """The models, and the operator's defaults. Its methods block, so they belong on a worker thread."""

    library: ModelLibrary
    models: ModelSet
    defaults: Options  # for what a request leaves out; its max_tokens is also a ceiling
    history: ResponseStore = field(default_factory=ResponseStore)
    last_asked: dict[tuple[Path, Hashable], str] = field(default_factory=dict)  # the name, for each set of weights

    def served(self, call: HttpCall, body: Json) -> ServedModel:
        """The chat model that a request means. It stays loaded until the call is answered.

        If it answers in place of another, the body's `model` is changed to its name, which the reply then gives.
        """
        available, loaded = self._use(call, body, ModelKind.CHAT, self.library.chat_loader)
        if name_key(model_name(body)) not in available.aliases:
            body["model"] = available.name
        model = loaded.as_preset(available.preset, available.context)
        return ServedModel(available.name, model, available.defaults(self.defaults), self.history)

    def embedder(self, call: HttpCall, body: Json, kind: ModelKind) -> tuple[LoadedEmbedder, str]:
        """The embedder or reranker that a request means, with its name. It stays loaded until the call is answered."""
        available, embedder = self._use(call, body, kind, self.library.embedder_loader)
        return embedder, available.name

    def require_on_demand(self, route: str, command: str) -> None:
        """Refuses a route that changes which models there are, unless the operator allows that."""
        if not self.library.on_demand:
            raise HttpError(403, f"{route} needs a server that was started with --on-demand. Or run `{command}` there.")

    def unload_unused(self) -> None:
        """Unloads the weights that no name leads to any more. Replies in progress go on to their end."""
        wanted = list(map(self.library.loader, self.library.available()))
        for resident in self.models.residents():
            if not any(map(resident.is_of, wanted)):
                self.models.dismiss(resident)

    def _use(
        self, call: HttpCall, body: Json, kind: ModelKind, loader_of: Callable[[AvailableModel], ModelLoader[Loaded]]
    ) -> tuple[AvailableModel, Loaded]:
        def attempt() -> tuple[AvailableModel, Loaded]:
            available = self.library.choose(model_name(body), kind)
            call.log.model = available.name
            call.resources.enter_context(hiding_paths([available.path, *available.preset.paths]))
            weights = available.path, available.variant
            if weights not in self.last_asked:  # they may be a new version's
                self.unload_unused()
            self.last_asked[weights] = available.name
            return available, call.resources.enter_context(self.models.using(loader_of(available), keep_alive(body)))

        with suppress(ModelRemoved):  # a pull may have brought a later version meanwhile
            return attempt()
        return attempt()
