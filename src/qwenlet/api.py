"""`load` and `Model`."""

import asyncio
import operator
import os
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from qwenlet.agent.functions import function_loop, noting_no_answer
from qwenlet.agent.loop import DEFAULT_MAX_STEPS
from qwenlet.agent.results import ResultFitter
from qwenlet.chat.messages import Messages, Tools
from qwenlet.chat.options import ChatKeywords, Options
from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.prompt import Prompt
from qwenlet.chat.reply import Event, Reply
from qwenlet.checkpoint.embedder import DEFAULT_EMBEDDER
from qwenlet.checkpoint.tokenizer import valid_text
from qwenlet.core.errors import ContextError, RequestError
from qwenlet.core.json import Json
from qwenlet.core.tensors import Floats
from qwenlet.media.sources import OWN_MESSAGES
from qwenlet.runtime.loaded import LoadedModel, require_token_ids
from qwenlet.runtime.ownership import ClosedByWith
from qwenlet.runtime.settings import LoadKeywords, Settings
from qwenlet.runtime.submission import ALL_EVENTS

if TYPE_CHECKING:
    from qwenlet.extract.results import Extraction
    from qwenlet.jobs.in_memory import Results, RowReply
    from qwenlet.retrieval.asking import SourcedAnswer


def load(
    model: str | os.PathLike[str] | None = None,
    quant: str | None = None,
    threads: int | None = None,
    **settings: Unpack[LoadKeywords],
) -> "Model":
    """Loads a model by size (`"9b"`), Hub repo, folder or GGUF file, downloading and quantizing it if need be.

    The default is `"4b"`, or with `adapter=` the model that the adapter was trained on.
    """
    checked = Settings.of({"model": model, "quant": quant, "threads": threads, **settings})
    return Model(LoadedModel(checked, OWN_MESSAGES), checked)


class Model(ClosedByWith):
    """A model that `load` returned. It is safe to call from many threads or tasks, whose requests run as one batch."""

    def __init__(self, loaded: LoadedModel, settings: Settings | None = None) -> None:
        self._loaded = loaded
        self._settings = settings or Settings()

    @property
    def thinks(self) -> bool:
        """Whether the model reasons before it answers when `think` is not given."""
        return self._loaded.thinks(Options())

    def close(self) -> None:
        """Cancels what is running, finishes writing saved prefixes, and frees the model's memory."""
        self._loaded.close()

    def chat(self, messages: Messages, tools: Tools | None = None, **options: Unpack[ChatKeywords]) -> Reply:
        """Returns the reply to a conversation in OpenAI's shape, or to a string, which is one user message."""
        with self._loaded.submit([self._prepare(messages, tools, options)]) as submission:
            return submission.replies()[0]

    def stream(
        self, messages: Messages, tools: Tools | None = None, **options: Unpack[ChatKeywords]
    ) -> Generator[Event, None, None]:
        """Like `chat`, but yields the reply as it is written. The last event has the whole reply.

        A bad request raises at once. Closing or dropping the iterator cancels the request.
        """
        return self._events(self._prepare(messages, tools, options))

    async def achat(self, messages: Messages, tools: Tools | None = None, **options: Unpack[ChatKeywords]) -> Reply:
        """The async form of `chat`."""
        prepared = await asyncio.to_thread(self._prepare, messages, tools, options)
        with self._loaded.submit([prepared]) as submission:
            _, done = await anext(submission)
        assert done.reply
        return done.reply

    async def astream(
        self, messages: Messages, tools: Tools | None = None, **options: Unpack[ChatKeywords]
    ) -> AsyncGenerator[Event, None]:
        """The async form of `stream`."""
        prepared = await asyncio.to_thread(self._prepare, messages, tools, options)
        with self._loaded.submit([prepared], ALL_EVENTS) as submission:
            async for _, event in submission:
                yield event

    def act(
        self,
        messages: Messages,
        tools: Iterable[Callable[..., Any]],
        max_steps: int = DEFAULT_MAX_STEPS,
        **options: Unpack[ChatKeywords],
    ) -> Reply:
        """Lets the model call these Python functions until it answers, and returns its last reply.

        The reply's `messages` are what was added to the conversation. A function's exception goes back to the model as
        text, and into the reply's `notices`. If `max_steps` replies bring no answer, the last one is returned with its
        calls not run.
        """
        loop = function_loop(messages, tools, max_steps, options, result_fitter(self))
        return noting_no_answer(loop.run(self.chat), max_steps)

    async def aact(
        self,
        messages: Messages,
        tools: Iterable[Callable[..., Any]],
        max_steps: int = DEFAULT_MAX_STEPS,
        **options: Unpack[ChatKeywords],
    ) -> Reply:
        """The async form of `act`. Async functions run on the caller's event loop, and others on a thread."""
        loop = function_loop(messages, tools, max_steps, options, result_fitter(self))
        return noting_no_answer(await loop.arun(self.achat), max_steps)

    def batch(
        self,
        rows: Any,
        prompt: str | None = None,
        *,
        system: str | None = None,
        media: str | Sequence[str] = (),
        tools: Tools | None = None,
        show_schema: bool | None = None,
        progress: bool | None = None,
        date_order: str | None = None,
        output: str | os.PathLike[str] | None = None,
        **options: Unpack[ChatKeywords],
    ) -> "Results[RowReply]":
        """Answers each row of a list of dicts, a data frame, a table's file or a folder, in order.

        A row that fails has an `error`. With an `output`, it writes that as `qwenlet batch` does, and can resume.
        """
        from qwenlet.jobs.in_memory import answer_rows, plan_for
        from qwenlet.jobs.prompts.format import RowFormat

        named = [media] if isinstance(media, str) else list(media)
        checked = Options.of({**options, "tools": tools})
        given = RowFormat(prompt, system, named, (), checked, show_schema, date_order=date_order)
        plan = plan_for(rows, given, self._settings, output, bare_paths=bool(prompt))
        return answer_rows(self._loaded, plan, bool(output), progress)

    def extract(
        self,
        documents: Any,
        fields: Any,
        *,
        checks: str | Sequence[str] = (),
        prompt: str | None = None,
        date_order: str | None = None,
        output: str | os.PathLike[str] | None = None,
        **options: Unpack[ChatKeywords],
    ) -> "Extraction | Results[Extraction]":
        """Returns a document's values with their evidence, or a list of those for a folder, several paths or rows.

        `fields` is a schema in any form. With an `output`, it writes that as the command does, and can resume.
        """
        from qwenlet.extract.in_memory import extract
        from qwenlet.jobs.in_memory import plan_for
        from qwenlet.jobs.prompts.format import RowFormat

        given = RowFormat(prompt, options=Options.of({**options, "schema": fields}), date_order=date_order)
        plan = plan_for(documents, given, self._settings, output, bare_paths=True)
        rules = [checks] if isinstance(checks, str) else list(checks)
        return extract(self._loaded, replace(plan, rules=rules), bool(output), documents)

    def ask(
        self,
        path: str | os.PathLike[str],
        question: str,
        top: int = 5,
        *,
        only: str | Sequence[str] = (),
        system: str | None = None,
        embedder: str | os.PathLike[str] = DEFAULT_EMBEDDER,
        reranker: str | os.PathLike[str] | None = None,
        ocr: bool = False,
        **options: Unpack[ChatKeywords],
    ) -> "SourcedAnswer":
        """Answers from the `top` passages of a folder or a file, with quotes, or says that the documents do not say.

        The index is made or updated first, as by `qwenlet.search`.
        """
        from qwenlet.retrieval.asking import Answerer, open_reranker
        from qwenlet.retrieval.index import checked_search, open_documents

        patterns = checked_search(path, question, top, only)
        checked = Options.of(options)
        with open_documents(
            Path(path),
            self._settings,
            embedder=os.fspath(embedder),
            ocr=ocr,
            image_tokens=checked.image_tokens,
            encoding=checked.encoding,
            loaded_model=self._loaded,
        ) as (index, _):
            sources = index.search(question, top, patterns)
        with open_reranker(os.fspath(reranker) if reranker else None, self._settings) as judge:
            return Answerer(self._loaded, judge, checked, system).answer(valid_text(question), sources)

    def classify(
        self, messages: Messages, labels: Iterable[str], *, show_labels: bool = True, **options: Unpack[ChatKeywords]
    ) -> dict[str, float]:
        """Returns each label's probability of being the whole answer, the likeliest first."""
        from qwenlet.jobs.in_memory import classify

        return classify(self._loaded, messages, labels, Options.of(options), show_labels)

    def tokenize(self, text: str) -> list[int]:
        """Returns the token ids of a text. Control tokens in it, such as `<|im_end|>`, become their ids."""
        if not isinstance(text, str):
            raise RequestError("tokenize takes a string.")
        return self._loaded.tokenizer.encode(valid_text(text))

    def detokenize(self, ids: Sequence[int]) -> str:
        """Returns the text of token ids."""
        return self._loaded.tokenizer.decode(self._token_ids(ids))

    def logits(self, ids: Sequence[int]) -> Floats:
        """Returns float32 [len(ids), vocabulary], whose row i scores the token that follows ids[i]."""
        config = self._loaded.facts.config
        prompt = Prompt(self._token_ids(ids))
        if len(ids) > config.context:  # before the rows for it are allocated
            raise ContextError(len(ids), config.context)
        logits = np.empty((len(ids), config.vocab_size), np.float32)

        def keep(first: int, rows: Floats) -> None:
            logits[first : first + len(rows)] = rows

        self._loaded.score(prompt, keep)
        return logits

    def _token_ids(self, ids: Sequence[int]) -> list[int]:
        try:
            whole = [operator.index(token) for token in ids]
        except TypeError:
            raise RequestError("Token ids must be whole numbers.") from None
        require_token_ids(whole, self._loaded.facts.config.vocab_size)
        return whole

    def _prepare(self, messages: Messages, tools: Tools | None, options: ChatKeywords) -> PreparedRequest:
        return self._loaded.prepare_chat(messages, Options.of({**options, "tools": tools}))

    def _events(self, prepared: PreparedRequest) -> Generator[Event, None, None]:
        with self._loaded.submit([prepared], ALL_EVENTS) as submission:
            for _, event in submission:
                yield event


def sampled_for_documents(model: Model, messages: Sequence[Json], options: dict[str, Any]) -> dict[str, Any]:
    """Returns a reply's options, with the sampling for copying if a document is attached to the conversation."""
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    if not any(isinstance(part, dict) and part["type"] == "file" for part in parts):
        return options
    from qwenlet.retrieval.asking import for_copying

    return options | for_copying(model._loaded, Options.of(options)).given_sampling()


def result_fitter(model: Model) -> ResultFitter:
    """Returns what fits tools' results to a model, for a tool loop."""
    return ResultFitter(model._loaded)
