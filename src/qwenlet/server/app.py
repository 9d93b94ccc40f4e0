"""Routes requests, after checking who sent them and how large they are."""

import asyncio
import json
from collections.abc import Callable
from importlib.resources import files
from typing import NoReturn

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from qwenlet.core.json import Json, require_shallow
from qwenlet.protocols import ollama, openai_chat
from qwenlet.protocols.errors import Refusal, describe
from qwenlet.protocols.exchange import Served
from qwenlet.protocols.routes import GENERATING, POSTS
from qwenlet.server.driver import Driver, json_response
from qwenlet.server.guard import Access

MAX_BODY_BYTES = 32 << 20
MAX_BODY_NESTING = 100
BODY_SECONDS = 120

GETS: dict[str, Callable[[Served], Json]] = {
    "/health": lambda _: {"status": "ok"},
    "/v1/models": openai_chat.models,
    "/api/tags": ollama.tags,
    "/api/ps": ollama.tags,
    "/api/version": ollama.version,
}
PAGES = {
    "/": "text/html",
    "/chat.js": "text/javascript",
    "/markdown.js": "text/javascript",
    "/attachments.js": "text/javascript",
    "/chat.css": "text/css",
}
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; media-src data:; "
    "frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


async def _read_body(request: Request) -> Json:
    too_large = Refusal(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB. Send less.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.stream():
                data += piece
                if len(data) > MAX_BODY_BYTES:
                    raise too_large
        body = json.loads(data, parse_constant=_no_constant)
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, "The body did not arrive. Send the request again.") from None
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"The body is not valid JSON: {error!s:.200}.") from None
    if not isinstance(body, dict):
        raise Refusal(400, "The body must be a JSON object.")
    await asyncio.to_thread(require_shallow, body, "The body", MAX_BODY_NESTING)
    return body


def create_app(served: Served, access: Access, max_queue: int) -> ASGIApp:
    driver = Driver(served, max_queue)

    async def respond(request: Request, path: str, send: Send) -> Response | None:
        """None if the answer is sent already."""
        known = path in GETS or path in PAGES or path == "/metrics" or path.startswith("/v1/models/")
        if not (known or path in GENERATING or path in POSTS):
            raise Refusal(404, f"There is no route {path[:100]!r}. The APIs are under /v1 and /api.")
        if request.method not in (("GET", "HEAD") if known else ("POST",)):
            raise Refusal(405, f"This route takes {'GET' if known else 'POST'}.")
        if path in PAGES:
            page = files("qwenlet.server") / "web" / (path[1:] or "index.html")
            return Response(page.read_bytes(), headers=PAGE_HEADERS, media_type=PAGES[path])
        if path == "/metrics":
            return Response(generate_latest(driver.metrics.registry), media_type=CONTENT_TYPE_LATEST)
        if known:
            return json_response(GETS[path](served) if path in GETS else openai_chat.models(served)["data"][0])
        if path in POSTS:
            return json_response(await asyncio.to_thread(POSTS[path], served, await _read_body(request)))
        await driver.run(GENERATING[path], await _read_body(request), request.scope, request.receive, send)
        return None

    async def routes(scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope, receive), scope["path"].rstrip("/") or "/"
        try:
            access.check(request.headers, needs_key=path not in PAGES and path != "/health")
            response = await respond(request, path, send)
        except Exception as error:
            status, body = describe(path, error)
            response = json_response(body, status)
        if response:
            await response(scope, receive, send)

    if not access.origins:
        return routes
    return CORSMiddleware(routes, allow_origins=access.origins, allow_methods=["GET", "POST"], allow_headers=["*"])
