"""The server's routes, as an ASGI application."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from qwenlet.core.json import Json
from qwenlet.protocols import embeddings, routes
from qwenlet.protocols.catalog import OLLAMA_VERSION
from qwenlet.protocols.errors import HttpError
from qwenlet.protocols.exchange import ServedModel
from qwenlet.protocols.llama_cpp import props
from qwenlet.runtime.library import ModelKind
from qwenlet.server import listing, presets
from qwenlet.server.call import HttpCall, json_response
from qwenlet.server.dispatcher import Handler, RequestDispatcher, ServerRoute
from qwenlet.server.documents.routes import DocumentRoutes
from qwenlet.server.generating import generate
from qwenlet.server.guard import AccessPolicy
from qwenlet.server.host import ModelHost
from qwenlet.server.metrics import Metrics
from qwenlet.server.web_chat.pages import pages


def create_app(
    host: ModelHost, dispatcher: RequestDispatcher, access: AccessPolicy, documents: DocumentRoutes
) -> ASGIApp:
    """Routes every API and the web chat."""
    metrics = Metrics(host.models)
    table = [
        *_listing_routes(host),
        *_model_routes(host, metrics),
        *_other_routes(host, metrics),
        *_web_chat_routes(host, metrics, documents),
    ]
    router = Router(redirect_slashes=False, default=_AsgiRoute(dispatcher, ServerRoute("", "", _no_such_route)))
    for route in table:
        router.routes.append(Route(route.path, _AsgiRoute(dispatcher, route), methods=[route.method]))
    for route in table:  # any other method
        refusal = ServerRoute(route.method, route.path, partial(_wrong_method, route.method))
        router.routes.append(Route(route.path, _AsgiRoute(dispatcher, refusal)))

    async def without_trailing_slash(scope: Scope, receive: Receive, send: Send) -> None:
        await router({**scope, "path": scope["path"].rstrip("/") or "/"}, receive, send)

    return _CrossOrigin(without_trailing_slash, access)


def _model_routes(host: ModelHost, metrics: Metrics) -> Iterator[ServerRoute]:
    """Those that load a model."""
    for path, open_exchange in routes.GENERATING.items():
        yield ServerRoute("POST", path, partial(generate, host, metrics, open_exchange), queues=True)
    for path, answer in routes.POSTS.items():
        yield ServerRoute("POST", path, partial(_post_to_model, host, answer), queues=True)
    yield ServerRoute("GET", "/props", partial(_props, host), routine=True)
    for kind, table in ((ModelKind.EMBEDDER, embeddings.EMBEDDING), (ModelKind.RERANKER, embeddings.RERANKING)):
        for path, embed in table.items():
            yield ServerRoute("POST", path, partial(_post_to_embedder, host, kind, embed), queues=True)


def _listing_routes(host: ModelHost) -> Iterator[ServerRoute]:
    """Those about which models there are."""
    lists: dict[str, Callable[..., Json]] = {
        "/v1/models": listing.openai_models,
        "/models": listing.openai_models,
        "/v1/models/{name:path}": listing.one_openai_model,
        "/api/tags": listing.tags,
        "/api/ps": listing.processes,
    }
    for path, list_models in lists.items():
        yield ServerRoute("GET", path, partial(_by_path, partial(list_models, host)), routine=True)
    yield ServerRoute("POST", "/api/show", partial(_post, partial(listing.show, host)), routine=True)
    yield ServerRoute("POST", "/api/pull", partial(listing.pull, host), queues=True)
    yield ServerRoute("DELETE", "/api/delete", partial(listing.delete, host), queues=True)
    yield ServerRoute("POST", "/api/create", partial(presets.create, host), queues=True)
    yield ServerRoute("POST", "/api/copy", partial(presets.copy, host), queues=True)
    yield ServerRoute("POST", "/api/blobs/{digest}", partial(presets.add_blob, host), queues=True)
    yield ServerRoute("HEAD", "/api/blobs/{digest}", partial(presets.has_blob, host), routine=True)


def _other_routes(host: ModelHost, metrics: Metrics) -> Iterator[ServerRoute]:
    def report() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    health = partial(json_response, {"status": "ok"})
    version = partial(json_response, {"version": OLLAMA_VERSION})
    yield ServerRoute("GET", "/health", _at_once(health), needs_key=False, routine=True)
    yield ServerRoute("GET", "/api/version", _at_once(version), routine=True)
    yield ServerRoute("GET", "/metrics", _at_once(report), routine=True)
    for path in ("/v1/responses/{response_id}", "/responses/{response_id}"):
        yield ServerRoute("GET", path, partial(_by_path, host.history.fetch))
        yield ServerRoute("DELETE", path, partial(_by_path, host.history.delete))


def _web_chat_routes(host: ModelHost, metrics: Metrics, documents: DocumentRoutes) -> Iterator[ServerRoute]:
    """They serve the web chat's own page only, and are no public API."""
    uploads = documents.uploads
    yield ServerRoute(
        "POST", "/web/v1/chat/completions", partial(generate, host, metrics, uploads.exchange), queues=True
    )
    yield ServerRoute("POST", "/web/files/check", partial(_post_to_model, host, uploads.check), queues=True)
    yield ServerRoute("POST", "/web/files/view", partial(_post_to_model, host, uploads.view), queues=True)
    yield ServerRoute("POST", "/web/files", partial(_post, uploads.add), routine=True)
    yield ServerRoute("POST", "/web/files/missing", partial(_post, uploads.missing), routine=True)
    yield ServerRoute("GET", "/web/documents", partial(_by_path, documents.status), routine=True)
    yield ServerRoute("POST", "/web/documents/ask", documents.ask, queues=True)
    yield ServerRoute("POST", "/web/documents/outline", partial(_post, documents.outline), queues=True)
    yield ServerRoute("POST", "/web/documents/page", partial(_post, documents.page), queues=True)
    for path, page in pages().items():
        yield ServerRoute("GET", path, _at_once(page), needs_key=False, routine=True)


def _at_once(respond: Callable[[], Response]) -> Handler:
    """For an answer that is too quick to need a thread."""
    return lambda call: call.respond(respond())


async def _by_path(answer: Callable[..., Json], call: HttpCall) -> None:
    """For an answer that takes the path's parameters as its keywords."""
    await call.respond_in_thread(lambda: answer(**call.request.path_params))


async def _post(answer: Callable[[Json], Json], call: HttpCall) -> None:
    async with call.body() as body:
        response = await call.in_thread(lambda: json_response(answer(body)))
    await call.respond(response)


async def _post_to_model(host: ModelHost, answer: Callable[[ServedModel, Json], Json], call: HttpCall) -> None:
    await _post(lambda body: answer(host.served(call, body), body), call)


async def _post_to_embedder(host: ModelHost, kind: ModelKind, answer: embeddings.EmbedderRoute, call: HttpCall) -> None:
    await _post(lambda body: answer(*host.embedder(call, body, kind), body), call)


async def _props(host: ModelHost, call: HttpCall) -> None:
    call.watch_the_client()
    query = {"model": call.request.query_params.get("model")}
    await call.respond_in_thread(lambda: props(host.served(call, query)))


async def _wrong_method(method: str, call: HttpCall) -> None:
    raise HttpError(405, f"This route takes {method}.")


async def _no_such_route(call: HttpCall) -> None:
    raise HttpError(404, f"There is no route {call.path[:100]!r}. The APIs are under /v1 and /api.")


@dataclass(frozen=True)
class _AsgiRoute:
    """A route as an ASGI application, for Starlette to route to."""

    dispatcher: RequestDispatcher
    route: ServerRoute

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.dispatcher.answer(self.route, Request(scope, receive), send)


class _CrossOrigin(CORSMiddleware):
    """Tells browsers which origins the guard allows."""

    def __init__(self, app: ASGIApp, access: AccessPolicy) -> None:
        super().__init__(app, allow_methods=["GET", "POST", "DELETE"], allow_headers=["*"])
        self._access = access

    def is_allowed_origin(self, origin: str) -> bool:
        return self._access.allows_origin(origin)
