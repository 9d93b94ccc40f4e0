"""The one owner of a loaded model."""

import copy
import threading
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from qwenlet.chat.content import AttachmentContent
from qwenlet.chat.generation import ContinuationScoring, Generation, LogitsConsumer, Scoring, Sink
from qwenlet.chat.messages import Message, Messages
from qwenlet.chat.options import Options
from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.preparer import RequestPreparer
from qwenlet.chat.prompt import Prompt
from qwenlet.chat.reply import Event, Reply
from qwenlet.chat.steering import may_rule_out
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.core.errors import ClosedError, ContextError, RequestError
from qwenlet.core.ops import Backend
from qwenlet.core.parallel import Cancelled, cancelled_by
from qwenlet.engine.draft_check import DraftCheck, check_drafts
from qwenlet.engine.pictures import PromptPictures
from qwenlet.engine.request import Request
from qwenlet.engine.scheduler import MOST_IDLE
from qwenlet.hub.presets import Preset
from qwenlet.media.sources import Attachment, MediaAccess
from qwenlet.runtime.loading import EngineStats, ModelParts, assemble
from qwenlet.runtime.ownership import PartsOwner
from qwenlet.runtime.settings import Settings
from qwenlet.runtime.submission import NO_EVENTS, EventQueue, Submission


class BackgroundQueue:
    """Runs optional tasks, on a thread that exists only while there are some. Safe from any thread.

    When it is full, the oldest is dropped.
    """

    def __init__(self, most_waiting: int) -> None:
        self._tasks = deque[Callable[[], object]](maxlen=most_waiting)
        self._thread: threading.Thread | None = None
        self._closed = threading.Event()
        self._lock = threading.Lock()

    @property
    def busy(self) -> bool:
        return self._thread is not None

    def add(self, task: Callable[[], object]) -> None:
        """Queues a task, and returns at once."""
        with self._lock:
            if self._closed.is_set():
                return
            self._tasks.append(task)
            if self._thread:
                return
            thread = threading.Thread(target=self._serve, name="qwenlet-background", daemon=True)
            with suppress(RuntimeError):  # the interpreter is exiting
                thread.start()
                self._thread = thread

    def close(self) -> None:
        """Drops the waiting tasks, cancels the one in progress, and waits for that to end."""
        with self._lock:
            self._closed.set()
            self._tasks.clear()
            thread = self._thread
        if thread and thread is not threading.current_thread():
            thread.join()

    def _serve(self) -> None:
        with cancelled_by(self._closed):
            while self._run_next():
                pass

    def _run_next(self) -> bool:
        with self._lock:
            if not self._tasks:
                self._thread = None
                return False
            task = self._tasks.popleft()
        with suppress(Exception, Cancelled):  # a task only saves time, and whoever needs its result meets the error
            task()
        return True


class LoadedModel(PartsOwner[ModelParts]):
    """Owns a model's weights, caches and engine thread, until it is closed or dropped. Safe from any thread.

    A request is first prepared, which validates it and may take a while, and then submitted.
    """

    def __init__(self, settings: Settings, access: MediaAccess, backend: Backend | None = None) -> None:
        """Loads the model. `access` says which files and URLs its messages may name."""
        parts = assemble(settings, access, backend)
        self.facts = parts.facts
        self.preset = settings.preset or Preset(name="", model=settings.model)
        self.defaults = Options.of(self.preset.options)  # for what a request leaves out
        self._background = BackgroundQueue(MOST_IDLE)
        parts.engine.start()
        super().__init__(parts, partial(_stop, parts, self._background))

    def as_preset(self, preset: Preset, context: int | None) -> "LoadedModel":
        """The model with a preset's system text and a shorter context. It shares every part: do not close it."""
        view = copy.copy(self)
        view.preset = preset
        view.facts = replace(self.facts, context=min(context or self.facts.context, self.facts.context))
        return view

    @property
    def preparer(self) -> RequestPreparer:
        return self._parts_in_any_process.preparer

    @property
    def tokenizer(self) -> Tokenizer:
        return self.preparer.prompter.tokenizer

    def thinks(self, options: Options) -> bool:
        """Whether a reply with these options begins by reasoning."""
        return self._parts_in_any_process.preparer.thinks(options.over(self.defaults))

    def encode(self, text: str) -> list[int]:
        """Tokenizes text as it is, control tokens included. Text that is far past the context is refused."""
        return self._parts.preparer.prompter.encode(text)

    def encode_text(self, text: str) -> list[int]:
        """Like `encode`, but the name of every added token stays plain text."""
        return self._parts.preparer.prompter.encode_quoted(text, markup=True)

    def read_attachment(self, attachment: Attachment, options: Options) -> AttachmentContent:
        """What one attachment would put in a prompt, and the notices about it."""
        return self._parts.preparer.attachments.read(attachment, options)

    def prompt(self, messages: Messages, options: Options) -> Prompt:
        """The prompt that `prepare_chat` would build."""
        return self._parts.preparer.prompt(self.preset.conversation(messages), options.over(self.defaults))

    def prepare_chat(self, messages: Messages, options: Options) -> PreparedRequest:
        """Prepares the next reply of a conversation."""
        conversation = self.preset.conversation(messages)
        return self._within_context(self._parts.preparer.chat(conversation, options.over(self.defaults)))

    def prepare_completion(self, prompt: Prompt, options: Options) -> PreparedRequest:
        """Prepares the continuation of tokens. `Prompt(ids, raw=True)` continues them as plain text."""
        return self._within_context(self._parts.preparer.completion(prompt, options.over(self.defaults)))

    def _within_context(self, prepared: PreparedRequest) -> PreparedRequest:
        """Holds a request to a preset's context, where that is shorter than the engine's."""
        if self.facts.context == self._parts.facts.context:
            return prepared
        room = self.facts.context - len(prepared.prompt.ids)
        if room < 1:
            raise ContextError(len(prepared.prompt.ids), self.facts.context)
        return replace(prepared, max_tokens=min(prepared.max_tokens, room))

    def submit(
        self,
        prepared: Sequence[PreparedRequest],
        events: Collection[str] = NO_EVENTS,
        on_reply: Callable[[Reply], object] | None = None,
    ) -> Submission:
        """Starts requests in the same step. The submission gives these kinds of event, and each request's `done`.

        Together they get one caller's part of the streams. `on_reply` is called for each reply, mostly on the engine's
        thread, even if nobody reads the submission any more.
        """
        parts = self._parts
        queue = EventQueue(events)
        prompts = {id(request.prompt): request.prompt for request in prepared}  # several choices have just one
        pictures = {key: _pictures(parts, prompt) for key, prompt in prompts.items()}
        requests = []
        for index, request in enumerate(prepared):
            sink = queue.sink(index)
            if request.tool_loop and parts.engine.cache.enabled:
                sink = _with_reply_hook(sink, partial(_after_tool_loop, parts, self._background, request))
            if on_reply:
                sink = _with_reply_hook(sink, on_reply)
            requests.append(_engine_request(parts, request, sink, pictures[id(request.prompt)]))
        parts.engine.submit(*requests)
        return Submission(requests, queue)

    def generate(self, prepared: Sequence[PreparedRequest]) -> list[Reply]:
        """Submits requests, and waits for their whole replies."""
        with self.submit(prepared) as submission:
            return _whole(submission.replies())

    def score(self, prompt: Prompt, consume: LogitsConsumer, first: int = 0) -> None:
        """Prefills a prompt, and passes `consume` the logits of its tokens from `first` on, a few at a time."""
        parts = self._parts
        queue = EventQueue(NO_EVENTS)
        listener = Scoring(consume, first, queue.sink(0))
        request = Request(prompt.ids, listener, score=True, score_from=first, pictures=_pictures(parts, prompt))
        parts.engine.check(request)
        parts.engine.submit(request)
        with Submission([request], queue) as submission:
            _whole(submission.replies())

    def score_continuations(self, prompt: Prompt, continuations: Sequence[Sequence[int]]) -> list[float]:
        """The log probability of each continuation after the prompt, summed over its tokens.

        The continuations run as one batch, and share the prompt's prefill through the prefix cache.
        """
        parts = self._parts
        queue = EventQueue(NO_EVENTS)
        pictures = _pictures(parts, prompt)
        parts.engine.check(Request(prompt.ids))
        listeners = []
        requests = []
        for index, tokens in enumerate(continuations):
            self._check_continuation(prompt, tokens)
            listener = ContinuationScoring(tokens, queue.sink(index))
            listeners.append(listener)
            requests.append(
                Request(
                    prompt.ids,
                    listener,
                    max_tokens=len(tokens),
                    marks=prompt.marks,
                    keep_reply=False,
                    pictures=pictures,
                )
            )
        parts.engine.submit(*requests)
        with Submission(requests, queue) as submission:
            _whole(submission.replies())
        return [listener.logprob for listener in listeners]

    def _check_continuation(self, prompt: Prompt, tokens: Sequence[int]) -> None:
        require_token_ids(tokens, self.facts.num_tokens)
        if len(prompt.ids) + len(tokens) > self.facts.context:
            raise ContextError(len(prompt.ids) + len(tokens), self.facts.context)

    def stats(self) -> EngineStats:
        """What the engine is doing now, and has done so far."""
        engine = self._parts.engine
        speculator = engine.speculator
        return EngineStats(
            num_running=len(engine.scheduler.running),
            num_waiting=len(engine.scheduler.waiting),
            cache_bytes=engine.pool.used_bytes,
            num_drafted=speculator.num_drafted if speculator else 0,
            num_accepted=speculator.num_accepted if speculator else 0,
            kernel_seconds=engine.decoder.backend.kernel_seconds,
        )

    def check_drafts(self, prompt: Prompt, max_tokens: int) -> DraftCheck:
        """Decodes greedily while other requests wait, and tries the MTP head's first draft at every token."""
        engine = self._parts.engine
        with engine.paused():
            return check_drafts(engine, prompt.ids, max_tokens, self.tokenizer.end_ids, self.facts.num_tokens)

    def measure_limits(self) -> tuple[float, float]:
        """The most bytes that the device reads from memory, and multiply-adds that it does, in a second."""
        engine = self._parts.engine
        with engine.paused():
            return engine.decoder.backend.measure_limits()


def require_token_ids(ids: Sequence[int], num_tokens: int) -> None:
    """Refuses ids that lie outside a vocabulary of this size."""
    if not all(0 <= token < num_tokens for token in ids):
        raise RequestError(f"Token ids must be from 0 to {num_tokens - 1}.")


def _stop(parts: ModelParts, background: BackgroundQueue) -> None:
    """Cancels what is running, and finishes writing saved prefixes."""
    background.close()
    parts.engine.close()


def _whole(replies: list[Reply]) -> list[Reply]:
    if any(reply.finish_reason == "cancelled" for reply in replies):
        raise ClosedError
    return replies


def _with_reply_hook(sink: Sink, hook: Callable[[Reply], object]) -> Sink:
    def hooked(item: Event | Exception) -> None:
        if isinstance(item, Event) and item.reply:
            hook(item.reply)
        sink(item)

    return hooked


def _pictures(parts: ModelParts, prompt: Prompt) -> PromptPictures | None:
    if not prompt.pictures:
        return None
    return PromptPictures(parts.tower.get(), prompt.pictures, len(prompt.ids))


def _engine_request(
    parts: ModelParts, prepared: PreparedRequest, sink: Sink, pictures: PromptPictures | None
) -> Request:
    """Gives a prepared request the state of one reply."""
    tokenizer = parts.preparer.prompter.tokenizer
    return Request(
        prepared.prompt.ids,
        Generation(tokenizer, prepared, sink),
        prepared.sampling,
        prepared.max_tokens,
        marks=prepared.prompt.marks,
        opening=prepared.prompt.opening,
        keep_reply=prepared.keep_reply,
        pictures=pictures,
        score=prepared.score_prompt,
        may_rule_out=may_rule_out(tokenizer, prepared),
    )


def _after_tool_loop(parts: ModelParts, background: BackgroundQueue, prepared: PreparedRequest, reply: Reply) -> None:
    if reply.finish_reason == "stop":
        background.add(partial(_prefill_next_turn, parts, prepared, reply.content, reply.reasoning))


def _prefill_next_turn(parts: ModelParts, prepared: PreparedRequest, answer: str, reasoning: str) -> None:
    """The next user message makes the chat format rewrite a finished tool loop, so this prefills that while idle."""
    returns_reasoning = any(message.reasoning for message in prepared.tool_loop)  # as the client has done so far
    messages = [*prepared.tool_loop, Message("assistant", answer, reasoning if returns_reasoning else None)]
    arguments = prepared.options.chat_template_kwargs
    thinks = parts.preparer.thinks(prepared.options)
    start = parts.preparer.prompter.next_turn_start(messages, prepared.tools, arguments, thinks)
    marks = prepared.prompt.marks[:-1]
    parts.engine.submit(Request(start.ids, marks=marks, pictures=_pictures(parts, start), idle=True))
