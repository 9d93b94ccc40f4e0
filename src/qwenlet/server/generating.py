"""Carries an exchange between a socket and the engine."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.reply import Event
from qwenlet.core.json import Json
from qwenlet.core.parallel import Cancelled, raise_if_cancelled
from qwenlet.protocols.catalog import ollama_unloaded
from qwenlet.protocols.exchange import Exchange, ServedModel
from qwenlet.runtime.library import ModelKind
from qwenlet.runtime.submission import Submission
from qwenlet.server.call import HttpCall
from qwenlet.server.host import ModelHost, keep_alive, model_name
from qwenlet.server.metrics import Metrics

KEEP_ALIVE_SECONDS = 5.0

OpenExchange = Callable[[ServedModel, Json], Exchange]


async def generate(host: ModelHost, metrics: Metrics, open_exchange: OpenExchange, call: HttpCall) -> None:
    """Answers a request that generates, whole or as a stream."""
    async with call.body() as body:
        if _only_unloads(call, body):
            await call.respond_in_thread(lambda: _unload(host, call, body))
            return
        exchange, requests, submission = await call.in_thread(_start, host, metrics, open_exchange, call, body)
    call.on_cancel(submission.cancel)
    if exchange.stream:
        await _stream(exchange, requests, submission, call)
        return
    async for _, event in submission:
        _note_reply(event, call)
    await call.respond_in_thread(lambda: exchange.whole(submission.replies()))


def _only_unloads(call: HttpCall, body: Json) -> bool:
    """Whether this is how `ollama stop` asks."""
    asks_something = any(body.get(field) for field in ("messages", "prompt", "images", "suffix"))
    return call.path in ("/api/chat", "/api/generate") and not asks_something and keep_alive(body) == 0


def _unload(host: ModelHost, call: HttpCall, body: Json) -> Json:
    name = model_name(body)
    available = host.library.find(name) or host.library.choose(name, ModelKind.CHAT)
    call.log.model = available.name
    host.models.unload(available.path)
    return ollama_unloaded(call.path, name or available.name)


def _start(
    host: ModelHost, metrics: Metrics, open_exchange: OpenExchange, call: HttpCall, body: Json
) -> tuple[Exchange, list[PreparedRequest], Submission]:
    served = host.served(call, body)
    exchange = open_exchange(served, body)
    requests = exchange.prepare()
    if ceiling := host.defaults.max_tokens:
        requests = [replace(request, max_tokens=min(request.max_tokens, ceiling)) for request in requests]
    raise_if_cancelled()
    submission = served.model.submit(requests, exchange.events, metrics.record)
    return exchange, requests, call.resources.enter_context(submission)


def _note_reply(event: Event, call: HttpCall) -> None:
    """Notes a finished reply for the log. One that was cancelled must not pass for an answer."""
    if not event.reply:
        return
    call.log.replies.append(event.reply)
    if event.reply.finish_reason == "cancelled":
        raise Cancelled


async def _stream(exchange: Exchange, requests: list[PreparedRequest], submission: Submission, call: HttpCall) -> None:
    """Sends events as they come. A failure after the stream has begun becomes its last event."""
    await call.start_stream(exchange.media_type)
    try:
        await call.write(exchange.opening(requests))
        await _relay_events(exchange, submission, call)
        await call.write(exchange.closing(submission.replies()))
    except (Exception, Cancelled) as error:
        _, body = call.failure(error)
        await call.write([exchange.broken(body)])
    await call.end_stream()


async def _relay_events(exchange: Exchange, submission: Submission, call: HttpCall) -> None:
    """Until every request is done, with a keep-alive after each silence."""
    clock = asyncio.get_running_loop().time
    last_written = clock()
    while True:
        try:
            async with asyncio.timeout_at(last_written + KEEP_ALIVE_SECONDS):
                index, event = await anext(submission)
        except StopAsyncIteration:
            return
        except TimeoutError:
            await call.write([exchange.keep_alive()])
            last_written = clock()
            continue
        _note_reply(event, call)
        if await call.write(exchange.chunks(index, event)):
            last_written = clock()
