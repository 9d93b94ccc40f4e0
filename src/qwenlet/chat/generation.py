"""Listens to the engine: turns a reply's tokens into events, or gathers a prompt's scores."""

import codecs
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from qwenlet.chat.parser import PlainTextParser, ReplyParser
from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.repetition import PromptText, RepetitionDetector
from qwenlet.chat.reply import Event, Reply, TokenChance
from qwenlet.chat.steering import TokenSteering, unpacked
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.core.batch import TokenMask
from qwenlet.core.tensors import Floats
from qwenlet.engine.request import Listener, Steering
from qwenlet.engine.sampling import log_softmax

LOOP_TOKENS = 256  # of repetition, after which an answer is ended

Sink = Callable[[Event | Exception], object]
# Takes the index of a token and the logits from that token on, [rows, vocabulary]. They are valid during the call.
LogitsConsumer = Callable[[int, Floats], object]


class Generation(Listener):
    """Listens to the engine for one request, and gives the sink its events, or its error."""

    def __init__(self, tokenizer: Tokenizer, prepared: PreparedRequest, sink: Sink) -> None:
        prompt = prepared.prompt
        options = prepared.options
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._options = options
        self._check = prepared.format.check
        self._sink = sink
        self._end_ids = tokenizer.end_ids | prepared.more_end_ids

        self._parser: ReplyParser | PlainTextParser = PlainTextParser()
        if not prompt.raw:
            in_thought = prompt.thinking and not prompt.opens_thought
            may_open_thought = prompt.opens_thought or not options.constrained
            self._parser = ReplyParser(prepared.format.signatures, in_thought, may_open_thought)
        self.reply = self._parser.reply
        self.reply.usage.prompt_tokens = len(prompt.ids)
        self.reply.notices = list(prepared.notices)

        prompt_text = PromptText(tokenizer, prompt.ids)
        self._steering = TokenSteering(tokenizer, prepared, prompt_text)
        self._loops = None
        if options.loop_guard and not options.ignore_eos:
            self._loops = RepetitionDetector(prompt_text, LOOP_TOKENS, prepared.format.least_items)
        self._stops = StopStrings(options.stops)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._logprobs = LogprobBuffer(self.reply.logprobs)
        self._logits: Floats | None = None  # untouched by penalties, for the logprobs of the token being chosen
        self._num_decoded = 0  # characters
        self._num_parsed = 0  # of those, the ones that have passed the stop strings
        self._started = time.perf_counter()

    def on_progress(self, num_read: int, num_cached: int) -> None:
        self.reply.usage.cached_tokens = num_cached
        self._sink(Event("progress", num_read=num_read, usage=self.reply.usage))

    def on_logits(self, logits: Floats) -> None:
        following = self._prompt.ids[len(self.reply.logprobs) + 1 :]
        for row, token in zip(logits[:, : self._tokenizer.num_tokens], following):
            self.reply.logprobs.append(_token_chance(row, min(token, len(row) - 1), self._options.logprobs or 0))

    def forced_token(self) -> int | None:
        self._logits = None
        return self._steering.forced_token(self._parser.in_reasoning)

    def likely_tokens(self) -> list[int]:
        return self._steering.likely_tokens(self._parser.in_reasoning)

    def masks(self, drafts: Sequence[int] = ()) -> list[TokenMask | None]:
        return self._steering.masks(drafts, self._parser.in_reasoning)

    def steer(self, logits: Floats) -> Steering:
        self._logits = None if self._options.logprobs is None else logits.copy()
        steering = self._steering.steer(logits, self._parser.in_reasoning, self._parser.in_call)
        self.reply.thinking_cut = self._steering.thinking_cut
        if steering.allowed is not None and self._logits is not None:
            self._logits[unpacked(steering.allowed, len(logits)) == 0] = -np.inf
        return steering

    def on_token(self, token: int) -> bool:
        self._count_token()
        if token in self._end_ids:
            return True
        in_reasoning = self._parser.in_reasoning or self._opens_thought(token)
        self._steering.advance(token, in_reasoning)
        spelled = b"" if token in self._tokenizer.control_ids else self._tokenizer.token_bytes(token)
        text = self._utf8.decode(spelled)
        in_gap = self._is_gap(text)
        if in_reasoning:
            self.reply.usage.reasoning_tokens += 1
        elif self._options.logprobs is not None and not (in_gap and text.endswith("\n")):
            self._logprobs.add(self._chance(token, self._options.logprobs), len(spelled), self._num_decoded, text)
        self._num_decoded += len(text)

        if in_reasoning or in_gap or self._parser.in_call:  # stop strings apply to the answer's text alone
            self._parse(self._stops.release() + text)
        else:
            self._parse(self._stops.feed(text))
        if self._stops.found is not None:
            return True
        if not in_reasoning and self._loops and self._loops.add(token):
            self.reply.answer_cut = "repetition"
            return True
        return False

    def on_finish(self, reason: str, error: Exception | None) -> None:
        if error:
            self._sink(error)
            return
        self.reply.stop = self._stops.found
        self._parse(self._stops.release())  # a character that was cut in half is left out
        for event in self._parser.finish("length" if self.reply.answer_cut else reason):
            self._sink(event)
        cut = None if self.reply.stop is None else self._num_shown
        done = Event("done", reply=self.reply, logprobs=self._logprobs.rest(cut))
        if self._check and self.reply.finish_reason in ("stop", "tool_calls"):
            arguments = (self._check, done)
            threading.Thread(target=self._check_and_send, args=arguments, name="qwenlet-check", daemon=True).start()
        else:
            self._sink(done)

    def _check_and_send(self, check: Callable[[Reply], None], done: Event) -> None:
        """Runs on a thread of its own, since a schema or the caller's own validators may be slow."""
        try:
            check(self.reply)
        except Exception as error:  # from the caller's validators, which is where it belongs
            self._sink(error)
        else:
            self._sink(done)

    def _chance(self, token: int, num_top: int) -> TokenChance:
        if self._logits is None:  # it was forced
            return TokenChance(token, 0.0, [(token, 0.0)] if num_top else [])
        return _token_chance(self._logits, token, num_top)

    def _count_token(self) -> None:
        usage = self.reply.usage
        elapsed = time.perf_counter() - self._started
        if not usage.completion_tokens:
            usage.prompt_seconds = elapsed
        usage.completion_tokens += 1
        usage.completion_seconds = elapsed - usage.prompt_seconds

    def _opens_thought(self, token: int) -> bool:
        is_first = self.reply.usage.completion_tokens == 1
        return is_first and self._prompt.opens_thought and token == self._tokenizer.added.get("<think>")

    def _is_gap(self, text: str) -> bool:
        """Whether this is white space between the reasoning and the answer."""
        answer_has_begun = self.reply.content or self.reply.tool_calls or self._parser.in_call or self._stops.held
        return bool(self.reply.usage.reasoning_tokens) and not answer_has_begun and text.isspace()

    @property
    def _num_shown(self) -> int:
        return self._num_parsed - self._parser.num_held

    def _parse(self, text: str) -> None:
        if not text:
            return
        self._num_parsed += len(text)
        for event in self._parser.feed(text):
            if event.kind == "content":
                event.logprobs = self._logprobs.up_to(self._num_shown)
            self._sink(event)


class StopStrings:
    """Holds back text that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.found: str | None = None

    def feed(self, text: str) -> str:
        """Returns the text that is now known to come before any stop string."""
        text = self.release() + text
        hits = [(text.find(stop), stop) for stop in self._stops if stop in text]
        if hits:
            at, self.found = min(hits)
            return text[:at]
        at = min((_start_of_overlap(text, stop) for stop in self._stops), default=len(text))
        self.held = text[at:]
        return text[:at]

    def release(self) -> str:
        """Gives up the text that was held back."""
        held = self.held
        self.held = ""
        return held


def _start_of_overlap(text: str, stop: str) -> int:
    """Where the longest end of the text begins that is a start of the stop string."""
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)


def _token_chance(logits: Floats, token: int, num_top: int) -> TokenChance:
    """A token's log probability, with the likeliest tokens at its place."""
    logprobs = log_softmax(logits)
    likeliest = np.argpartition(-logprobs, num_top)[:num_top].tolist() if num_top else []
    top = [(other, float(logprobs[other])) for other in likeliest if logprobs[other] > -np.inf]
    top.sort(key=lambda pair: -pair[1])
    return TokenChance(token, float(logprobs[token]), top)


@dataclass
class _Pending:
    chance: TokenChance
    num_bytes: int
    start: int  # of its text, in characters of all that was generated
    text: str  # the characters that it completed


class LogprobBuffer:
    """Holds each token's chance back until its text is shown, so that none of a stop string's is streamed."""

    def __init__(self, settled: list[TokenChance]) -> None:
        self._settled = settled
        self._num_sent = 0
        self._pending = deque[_Pending]()

    def add(self, chance: TokenChance, num_bytes: int, start: int, text: str) -> None:
        self._pending.append(_Pending(chance, num_bytes, start, text))

    def up_to(self, end: int) -> list[TokenChance]:
        """The chances not yet returned whose text is all among the first `end` characters."""
        while self._pending and self._pending[0].start + max(len(self._pending[0].text), 1) <= end:
            self._settled.append(self._pending.popleft().chance)
        return self._unsent()

    def rest(self, cut: int | None) -> list[TokenChance]:
        """The chances not yet returned, without those of the text from character `cut` on."""
        for pending in self._pending:
            if cut is not None and pending.start >= cut:
                break
            if cut is not None and (lost := pending.text[cut - pending.start :]):
                pending.chance.kept_bytes = pending.num_bytes - len(lost.encode())
            self._settled.append(pending.chance)
        return self._unsent()

    def _unsent(self) -> list[TokenChance]:
        unsent = self._settled[self._num_sent :]
        self._num_sent = len(self._settled)
        return unsent


class Scoring(Listener):
    """Listens to a request that only scores its prompt."""

    def __init__(self, consume: LogitsConsumer, first: int, sink: Sink) -> None:
        self._consume = consume
        self._next = first
        self._sink = sink

    def on_logits(self, logits: Floats) -> None:
        self._consume(self._next, logits)
        self._next += len(logits)

    def on_finish(self, reason: str, error: Exception | None) -> None:
        self._sink(error or _done(reason))


class ContinuationScoring(Listener):
    """Makes a request decode the given tokens, and adds up their log probabilities."""

    def __init__(self, tokens: Sequence[int], sink: Sink) -> None:
        self.logprob = 0.0
        self._tokens = iter(tokens)
        self._sink = sink

    def steer(self, logits: Floats) -> Steering:
        token = next(self._tokens)
        self.logprob += float(log_softmax(logits)[token])
        return Steering(forced=token)

    def on_finish(self, reason: str, error: Exception | None) -> None:
        self._sink(error or _done(reason))


def _done(reason: str) -> Event:
    return Event("done", reply=Reply(finish_reason=reason))
