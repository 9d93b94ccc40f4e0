"""The review's routes, as an ASGI application. They serve its own page only, and are no public API."""

import hmac
import secrets
from collections.abc import Callable
from functools import partial

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from qwenlet.core.errors import Error
from qwenlet.core.json import Json
from qwenlet.jobs.keys import key_of
from qwenlet.protocols.errors import HttpError
from qwenlet.server.call import HttpCall, json_response
from qwenlet.server.dispatcher import RequestDispatcher, ServerRoute
from qwenlet.server.guard import AccessPolicy
from qwenlet.server.review.changes import Change, Refusal
from qwenlet.server.review.documents import document_of
from qwenlet.server.review.page_views import ViewedDocument
from qwenlet.server.review.rows import details
from qwenlet.server.review.session import ReviewSession
from qwenlet.server.web_chat.pages import pages

NUM_WORKERS = 8


class PageRequest(BaseModel):
    """A page of a row's document. No request names a file."""

    key: str
    part: int
    index: int


class ReviewApp:
    """Every route but the page's own files needs `key`. A `ticket` is exchanged for it, once."""

    def __init__(self, session: ReviewSession) -> None:
        self.key = secrets.token_urlsafe(24)
        self.ticket: str | None = secrets.token_urlsafe(24)
        self.job = key_of(str(session.path.resolve()))  # under which a browser keeps what it has not sent yet
        self._session = session
        self._dispatcher = RequestDispatcher(AccessPolicy(self.key), NUM_WORKERS)
        answers: dict[str, Callable[[Json], Json]] = {
            "/review/overview": lambda body: session.overview(body.get("revision")) | {"job": self.job},
            "/review/row": self._row,
            "/review/outline": lambda body: {"pages": self._document(body.get("key")).outline()},
            "/review/page": self._page,
        }
        routes = [ServerRoute("POST", path, partial(_post, one), routine=True) for path, one in answers.items()]
        routes.append(ServerRoute("POST", "/review/change", partial(_post, self._change), routine=True))
        routes.append(ServerRoute("POST", "/review/key", self._redeem, needs_key=False, routine=True))
        for path, page in pages("review/index.html").items():
            routes.append(ServerRoute("GET", path, partial(_send, page), needs_key=False, routine=True))
        self._routes = {(route.method, route.path): route for route in routes}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self._routes.get((scope["method"], scope["path"])) or ServerRoute("", "", _no_such_route)
        await self._dispatcher.answer(route, Request(scope, receive), send)

    def _row(self, body: Json) -> Json:
        return {"row": details(self._session.row(body.get("key")), self._session.snapshot.form)}

    def _document(self, key: object) -> ViewedDocument:
        snapshot = self._session.snapshot
        return document_of(self._session.row(key), snapshot.rows.values(), snapshot.form, self._session.path.parent)

    def _page(self, body: Json) -> Json:
        asked = PageRequest.model_validate(body)
        return self._document(asked.key).page(asked.part, asked.index)

    def _change(self, body: Json) -> Json:
        if body.get("job") != self.job:
            raise HttpError(409, "Another table is being reviewed at this address now.")
        try:
            return {"row": self._session.save(Change.model_validate(body))}
        except Refusal as refusal:
            return {"refusal": {"message": str(refusal), "choices": refusal.choices}}

    async def _redeem(self, call: HttpCall) -> None:
        offered = call.request.headers.get("x-ticket", "").encode("latin-1")
        if not (self.ticket and hmac.compare_digest(offered, self.ticket.encode())):
            raise HttpError(401, "This link has been used. Open the one that qwenlet review printed.")
        self.ticket = None
        await call.respond(json_response({"key": self.key}))


async def _post(answer: Callable[[Json], Json], call: HttpCall) -> None:
    """A missing file or a busy journal is news for the page to show, and no failure to log."""

    def answered(body: Json) -> Json:
        try:
            return answer(body)
        except (Error, OSError) as error:
            return {"error": {"message": str(error)}}

    async with call.body() as body:
        await call.respond_in_thread(partial(answered, body))


async def _send(page: Callable[[], Response], call: HttpCall) -> None:
    await call.respond(page())


async def _no_such_route(call: HttpCall) -> None:
    raise HttpError(404, f"There is no route {call.path[:100]!r}.")
