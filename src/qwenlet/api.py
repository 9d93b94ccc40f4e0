"""`load` and `Model`."""

import operator
import os
import queue
import weakref
from collections.abc import AsyncGenerator, Generator, Sequence
from contextlib import aclosing, closing, suppress
from dataclasses import fields
from typing import Any, Self

import numpy as np

from qwenlet.chat.generation import Sink
from qwenlet.chat.messages import Messages, Tools
from qwenlet.chat.options import Options
from qwenlet.chat.reply import Event, Reply
from qwenlet.chat.service import ChatService
from qwenlet.checkpoint.locate import DEFAULT_MODEL
from qwenlet.checkpoint.tokenizer import valid_text
from qwenlet.core.errors import Error, RequestError
from qwenlet.core.tensors import Floats
from qwenlet.engine.request import Request
from qwenlet.engine.scoring import score
from qwenlet.runtime.loading import Settings, assemble


def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL, quant: str | None = None, threads: int | None = None, **settings: Any
) -> "Model":
    """Loads a model by size (`"9b"`), Hub repo, folder or GGUF file, downloading and quantizing it if need be."""
    known = [field.name for field in fields(Settings)]
    if unknown := set(settings) - set(known):
        raise RequestError(f"{min(unknown)} is not a setting of load. These are: {', '.join(known)}.")
    return Model(assemble(os.fspath(model), Settings(quant, threads, **settings)))


class Model:
    """Safe to call from many threads or tasks at once; their requests run as one batch."""

    def __init__(self, service: ChatService) -> None:
        self._open: ChatService | None = service
        service.engine.start()
        self._close = weakref.finalize(self, service.engine.close)

    @property
    def _service(self) -> ChatService:
        if not self._open:
            raise Error("The model is closed. Load it again.")
        return self._open

    @property
    def thinks(self) -> bool:
        """Whether the model reasons before it answers when `think` is not given."""
        return self._service.prompter.thinks_by_default

    def close(self) -> None:
        """Cancels what is running, finishes writing saved prefixes, and frees the model's memory."""
        self._open = None
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def chat(self, messages: Messages, tools: Tools | None = None, **options: Any) -> Reply:
        with closing(self.stream(messages, tools, **options)) as events:
            return next(event.reply for event in events if event.reply)

    def stream(self, messages: Messages, tools: Tools | None = None, **options: Any) -> Generator[Event, None, None]:
        """The last event has the whole reply. Closing or dropping the iterator cancels the request."""
        items: queue.SimpleQueue[Event | Exception] = queue.SimpleQueue()
        request = self._request(messages, tools, options, items.put)

        def events() -> Generator[Event, None, None]:
            self._service.engine.submit(request)
            try:
                while True:
                    yield (event := _raised(items.get()))
                    if event.reply:
                        return
            finally:
                request.cancelled = True

        return events()

    async def achat(self, messages: Messages, tools: Tools | None = None, **options: Any) -> Reply:
        async with aclosing(self.astream(messages, tools, **options)) as events:
            return await anext(event.reply async for event in events if event.reply)

    async def astream(
        self, messages: Messages, tools: Tools | None = None, **options: Any
    ) -> AsyncGenerator[Event, None]:
        import asyncio

        loop, items = asyncio.get_running_loop(), asyncio.Queue[Event | Exception]()

        def sink(item: Event | Exception) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(items.put_nowait, item)

        request = await asyncio.to_thread(self._request, messages, tools, options, sink)
        self._service.engine.submit(request)
        try:
            while True:
                yield (event := _raised(await items.get()))
                if event.reply:
                    return
        finally:
            request.cancelled = True

    def tokenize(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise RequestError("tokenize takes a string.")
        return self._service.tokenizer.encode(valid_text(text))

    def detokenize(self, ids: Sequence[int]) -> str:
        return self._service.tokenizer.decode(self._checked(ids))

    def logits(self, ids: Sequence[int]) -> Floats:
        """[len(ids), vocab]: row i scores the token that follows ids[i]."""
        engine, checked = self._service.engine, self._checked(ids)
        engine.check(Request(checked))
        logits = np.empty((len(ids), engine.decoder.config.vocab_size), np.float32)
        score(engine, checked, lambda first, rows: np.copyto(logits[first : first + len(rows)], rows))
        return logits

    def _checked(self, ids: Sequence[int]) -> list[int]:
        vocab_size = self._service.engine.decoder.config.vocab_size
        with suppress(TypeError):
            if all(0 <= token < vocab_size for token in map(operator.index, ids)):
                return list(map(int, ids))
        raise RequestError(f"Token ids must be whole numbers from 0 to {vocab_size - 1}.")

    def _request(self, messages: Messages, tools: Tools | None, options: dict[str, Any], sink: Sink) -> Request:
        return self._service.chat(messages, Options.of(options | {"tools": tools}), sink)


def _raised(item: Event | Exception) -> Event:
    if isinstance(item, Exception):
        raise item
    return item
