"""The server's routes, as an ASGI application."""

from collections.abc import Callable, Iterator
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from qwenlet.core.json import Json
from qwenlet.protocols import embeddings, routes
from qwenlet.protocols.catalog import OLLAMA_VERSION
from qwenlet.protocols.errors import HttpError
from qwenlet.protocols.exchange import ServedModel
from qwenlet.protocols.history import ResponseStore
from qwenlet.runtime.embedder import LoadedEmbedder
from qwenlet.runtime.library import ModelKind
from qwenlet.server import listing
from qwenlet.server.call import Call, json_response
from qwenlet.server.door import Door, Endpoint, Handler
from qwenlet.server.generating import generate
from qwenlet.server.guard import AccessPolicy
from qwenlet.server.host import ModelHost
from qwenlet.server.metrics import Metrics
from qwenlet.server.web_chat.routes import WebChat

Entry = tuple[str, str, Endpoint]  # a method, a path and what answers it


def create_app(host: ModelHost, door: Door, access: AccessPolicy) -> ASGIApp:
    """Routes every API and the web chat."""
    metrics = Metrics(host.models)
    web_chat = WebChat()
    entries = [
        *_listing_routes(host, door),
        *_model_routes(host, door, metrics, web_chat),
        *_other_routes(host, door, metrics, web_chat),
    ]
    table = [Route(path, endpoint, methods=[method]) for method, path, endpoint in entries]
    table += [Route(path, Endpoint(door, partial(_wrong_method, method))) for method, path, _ in entries]
    router = Router(table, redirect_slashes=False, default=Endpoint(door, _no_such_route))

    async def without_trailing_slash(scope: Scope, receive: Receive, send: Send) -> None:
        await router({**scope, "path": scope["path"].rstrip("/") or "/"}, receive, send)

    return _CrossOrigin(without_trailing_slash, access)


def _model_routes(host: ModelHost, door: Door, metrics: Metrics, web_chat: WebChat) -> Iterator[Entry]:
    """Those that load a model."""
    for path, open_exchange in (routes.GENERATING | web_chat.generating).items():
        yield "POST", path, Endpoint(door, partial(generate, host, metrics, open_exchange), queues=True)
    for path, answer in (routes.POSTS | web_chat.posts).items():
        yield "POST", path, Endpoint(door, partial(_post_to_model, host, answer), queues=True)
    for path, describe in routes.GETS.items():
        yield "GET", path, Endpoint(door, partial(_get_from_model, host, describe), routine=True)
    for kind, table in ((ModelKind.EMBEDDER, embeddings.EMBEDDING), (ModelKind.RERANKER, embeddings.RERANKING)):
        for path, embed in table.items():
            yield "POST", path, Endpoint(door, partial(_post_to_embedder, host, kind, embed), queues=True)


def _listing_routes(host: ModelHost, door: Door) -> Iterator[Entry]:
    """Those about which models there are."""

    async def one_model(call: Call) -> None:
        await call.respond_in_thread(lambda: listing.one_openai_model(host, call.request.path_params["name"]))

    lists = {
        "/v1/models": listing.openai_models,
        "/models": listing.openai_models,
        "/api/tags": listing.tags,
        "/api/ps": listing.processes,
    }
    for path, list_models in lists.items():
        yield "GET", path, Endpoint(door, partial(_get, partial(list_models, host)), routine=True)
    yield "GET", "/v1/models/{name:path}", Endpoint(door, one_model, routine=True)
    yield "POST", "/api/show", Endpoint(door, partial(_post, partial(listing.show, host)), routine=True)
    yield "POST", "/api/pull", Endpoint(door, partial(listing.pull, host), queues=True)
    yield "DELETE", "/api/delete", Endpoint(door, partial(listing.delete, host), queues=True)


def _other_routes(host: ModelHost, door: Door, metrics: Metrics, web_chat: WebChat) -> Iterator[Entry]:
    def report() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    health = partial(json_response, {"status": "ok"})
    version = partial(json_response, {"version": OLLAMA_VERSION})
    yield "GET", "/health", Endpoint(door, _at_once(health), needs_key=False, routine=True)
    yield "GET", "/api/version", Endpoint(door, _at_once(version), routine=True)
    yield "GET", "/metrics", Endpoint(door, _at_once(report), routine=True)
    for (method, path), about_item in routes.ITEM_ROUTES.items():
        yield method, path, Endpoint(door, partial(_stored_item, host.history, about_item))
    for path, answer in web_chat.plain_posts.items():
        yield "POST", path, Endpoint(door, partial(_post, answer), routine=True)
    for path, page in web_chat.pages.items():
        yield "GET", path, Endpoint(door, _at_once(page), needs_key=False, routine=True)


def _at_once(respond: Callable[[], Response]) -> Handler:
    """For an answer that is too quick to need a thread."""
    return lambda call: call.respond(respond())


async def _get(answer: Callable[[], Json], call: Call) -> None:
    await call.respond_in_thread(answer)


async def _post(answer: Callable[[Json], Json], call: Call) -> None:
    async with call.body() as body:
        response = await call.in_thread(lambda: json_response(answer(body)))
    await call.respond(response)


async def _post_to_model(host: ModelHost, answer: Callable[[ServedModel, Json], Json], call: Call) -> None:
    await _post(lambda body: answer(host.served(call, body), body), call)


async def _post_to_embedder(
    host: ModelHost, kind: ModelKind, answer: Callable[[LoadedEmbedder, str, Json], Json], call: Call
) -> None:
    await _post(lambda body: answer(*host.embedder(call, body, kind), body), call)


async def _get_from_model(host: ModelHost, answer: Callable[[ServedModel], Json], call: Call) -> None:
    call.watch_the_client()
    query = {"model": call.request.query_params.get("model")}
    await call.respond_in_thread(lambda: answer(host.served(call, query)))


async def _stored_item(history: ResponseStore, answer: Callable[[ResponseStore, str], Json], call: Call) -> None:
    await call.respond_in_thread(lambda: answer(history, call.request.path_params["id"]))


async def _wrong_method(method: str, call: Call) -> None:
    raise HttpError(405, f"This route takes {method}.")


async def _no_such_route(call: Call) -> None:
    raise HttpError(404, f"There is no route {call.path[:100]!r}. The APIs are under /v1 and /api.")


class _CrossOrigin(CORSMiddleware):
    """Tells browsers which origins the guard allows."""

    def __init__(self, app: ASGIApp, access: AccessPolicy) -> None:
        super().__init__(app, allow_methods=["GET", "POST", "DELETE"], allow_headers=["*"])
        self._access = access

    def is_allowed_origin(self, origin: str) -> bool:
        return self._access.allows_origin(origin)
