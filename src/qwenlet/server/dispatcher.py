"""Takes every request through the guard, the queue's limit, its route, errors, and the log."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from starlette.requests import Request
from starlette.types import Send

from qwenlet.core.parallel import Cancelled
from qwenlet.core.system import return_freed_memory, trim_heap
from qwenlet.protocols.embeddings import EMBEDDING, RERANKING
from qwenlet.protocols.errors import HttpError
from qwenlet.server.call import HttpCall, LargeBodyQueue, json_response
from qwenlet.server.guard import AccessPolicy

SPARE_WORKERS = 8  # for the routes that do not count towards the queue
IDLE_SECONDS = 2  # from the end of a request until free memory goes back to the system

Handler = Callable[[HttpCall], Awaitable[None]]


@dataclass(frozen=True)
class ServerRoute:
    """A handler, with the requests that it answers and how they are admitted."""

    method: str
    path: str
    handler: Handler
    queues: bool = False  # it counts towards --max-queue
    needs_key: bool = True
    routine: bool = False  # clients poll it, so success is logged only at the debug level


class RequestDispatcher:
    """Admits requests, runs their handlers, and knows those in progress."""

    def __init__(self, access: AccessPolicy, max_queue: int) -> None:
        self._access = access
        self._max_queue = max_queue
        self._queued: set[HttpCall] = set()
        self._calls: set[HttpCall] = set()
        self._large_bodies = LargeBodyQueue()
        self._large_embedding_bodies = LargeBodyQueue()  # each is held until its last text has been through the model
        # A thread for each call, so that none waits behind another's slow work. They start only when needed.
        self._workers = ThreadPoolExecutor(max_queue + SPARE_WORKERS, "qwenlet-request")
        self._trimming: asyncio.TimerHandle | None = None
        return_freed_memory()

    def cancel_all(self) -> None:
        """Ends the calls in progress, each with an error in its API's shape."""
        for call in self._calls:
            call.cancel()

    async def answer(self, route: ServerRoute, request: Request, send: Send) -> None:
        embeds = route.path in EMBEDDING or route.path in RERANKING
        call = HttpCall(request, send, self._workers, self._large_embedding_bodies if embeds else self._large_bodies)
        call.log.routine = route.routine
        self._calls.add(call)
        try:
            with call.resources:
                self._access.check(request.headers, route.needs_key)
                if route.queues:
                    self._join_queue(call)
                await route.handler(call)
        except (Exception, Cancelled) as error:
            await _send_failure(call, error)
        except asyncio.CancelledError:  # the server has given up on a client that neither sends nor reads
            call.cancel()
            await _send_failure(call, Cancelled())
        finally:
            self._calls.discard(call)
            call.log.write()
            self._trim_when_idle()

    def _trim_when_idle(self) -> None:
        """A timer that is running is not put off, so that a client's polls cannot keep the memory."""
        if not self._trimming:
            self._trimming = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._trim)

    def _trim(self) -> None:
        self._trimming = None
        if not self._queued:  # or else the end of that request starts the timer again
            self._workers.submit(trim_heap)

    def _join_queue(self, call: HttpCall) -> None:
        if len(self._queued) >= self._max_queue:
            raise HttpError(429, f"{self._max_queue} requests are in progress. Try again soon, or raise --max-queue.")
        self._queued.add(call)
        call.resources.callback(self._queued.remove, call)


async def _send_failure(call: HttpCall, error: Exception | Cancelled) -> None:
    status, body = call.failure(error)
    if not call.streaming:
        await call.respond(json_response(body, status))
