"""One reply in the making: turns tokens into events, and steers the engine's next choice."""

import codecs
import time
from collections.abc import Callable, Sequence

import numpy as np

from qwenlet.chat.parser import ReplyParser
from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.reply import Event, Reply, TokenChance
from qwenlet.chat.thinking import ThoughtWatch, default_budget
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.core.tensors import Floats
from qwenlet.engine.request import Listener, Steering
from qwenlet.engine.sampling import log_softmax

CLOSING, CLOSING_TOKENS = "\n</think>\n\n", 3

Sink = Callable[[Event | Exception], object]


class StopStrings:
    """Holds back text that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self.held = stops, ""
        self.found: str | None = None

    def feed(self, text: str) -> str:
        text = self.held + text
        if hits := [(text.find(stop), stop) for stop in self._stops if stop in text]:
            (at, self.found), self.held = min(hits), ""
            return text[:at]
        starts = range(max(0, len(text) + 1 - max(map(len, self._stops), default=0)), len(text))
        at = next((at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
        self.held = text[at:]
        return text[:at]


def token_chance(logits: Floats, token: int, num_top: int) -> TokenChance:
    logprobs = log_softmax(logits)
    top = (
        [t for t in np.argpartition(-logprobs, num_top)[:num_top].tolist() if logprobs[t] > -np.inf] if num_top else []
    )
    return TokenChance(
        token, float(logprobs[token]), sorted(((t, float(logprobs[t])) for t in top), key=lambda p: -p[1])
    )


class Generation(Listener):
    def __init__(self, tokenizer: Tokenizer, prepared: PreparedRequest, sink: Sink) -> None:
        prompt = prepared.prompt
        options = prepared.options
        max_tokens = prepared.max_tokens
        tools = [] if options.tool_choice == "none" else prepared.tools
        constraint = prepared.constraint.copy() if prepared.constraint else None
        self._tokenizer, self._options, self._constraint, self._sink = tokenizer, options, constraint, sink
        self._parser = (
            None if prompt.raw else ReplyParser(tools, prompt.thinking, may_open_thought=not options.constrained)
        )
        self.reply = self._parser.reply if self._parser else Reply()
        self.reply.usage.prompt_tokens = len(prompt.ids)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = StopStrings(options.stops)
        self._forced: list[int] = []  # the rest of the tokens that close the reasoning
        self._watch = None
        if options.think_budget != -1:
            room = default_budget(max_tokens) if options.think_budget is None else options.think_budget
            self._watch = ThoughtWatch(min(room, max_tokens - min(max_tokens // 2, 64) - CLOSING_TOKENS))
        self._logits: Floats | None = None  # untouched by penalties, for the logprobs of the token being chosen
        self._prompt, self._num_chances_sent = prompt, 0
        self._end_ids = [token for token in tokenizer.end_ids if 0 <= token < tokenizer.num_tokens]
        self._leaving_ids = self._end_ids + [token for text, token in tokenizer.added.items() if text == "<tool_call>"]
        self._started = time.perf_counter()

    @property
    def _reasoning(self) -> bool:
        return bool(self._parser and self._parser.in_reasoning)

    def on_progress(self, num_read: int, num_cached: int) -> None:
        self.reply.usage.cached_tokens = num_cached
        self._sink(Event("progress", num_read=num_read, usage=self.reply.usage))

    def steer(self, logits: Floats) -> Steering:
        self._logits = None if self._options.logprobs is None else logits.copy()
        if self._reasoning and self._watch and not self._forced and (verdict := self._watch.verdict()):
            self.reply.thinking_cut, self._forced = verdict, self._tokenizer.encode(CLOSING)
        if self._forced:
            return Steering(forced=self._forced[0])
        if self._options.ignore_eos:
            logits[self._end_ids] = -np.inf
        if self._constraint and self._reasoning:
            # The grammar starts with the answer, so the turn may neither end nor call a tool in its reasoning.
            if logits.argmax() in self._leaving_ids:
                self._forced = self._tokenizer.encode(CLOSING)
                return Steering(forced=self._forced[0])
            logits[self._leaving_ids] = -np.inf
        copying = self._parser and self._parser.in_call and not self._options.is_given("presence_penalty")
        allowed = self._constraint.allowed() if self._constraint and not self._reasoning else None
        if allowed is not None and self._logits is not None:
            self._logits[np.unpackbits(allowed.view(np.uint8), count=len(logits), bitorder="little") == 0] = -np.inf
        return Steering(allowed=allowed, penalize=not copying)

    def on_logits(self, logits: Floats) -> None:
        following = self._prompt.ids[len(self.reply.logprobs) + 1 :]
        for row, token in zip(logits[:, : self._tokenizer.num_tokens], following):
            self.reply.logprobs.append(token_chance(row, min(token, len(row) - 1), self._options.logprobs or 0))

    def on_token(self, token: int) -> bool:
        usage, elapsed, reasoning = self.reply.usage, time.perf_counter() - self._started, self._reasoning
        if not usage.completion_tokens:
            usage.prompt_seconds = elapsed
        usage.completion_tokens += 1
        usage.completion_seconds = elapsed - usage.prompt_seconds
        if token in self._tokenizer.end_ids:
            return True
        if reasoning:
            usage.reasoning_tokens += 1
            if self._watch:
                self._watch.add(token)
        elif self._constraint and not self._forced:
            self._constraint.advance(token)
        del self._forced[:1]
        if self._logits is not None and not reasoning:
            self.reply.logprobs.append(token_chance(self._logits, token, self._options.logprobs or 0))
        text = "" if token in self._tokenizer.control_ids else self._utf8.decode(self._tokenizer.token_bytes(token))
        # Stop strings apply to the answer's text: not to reasoning, a call, or the gap before the answer.
        in_gap = usage.reasoning_tokens and not (self.reply.content or self._stops.held) and text.isspace()
        if not (reasoning or in_gap or (self._parser and self._parser.in_call)):
            text = self._stops.feed(text)
        else:
            text, self._stops.held = self._stops.held + text, ""
        self._emit(text)
        return self._stops.found is not None

    def on_finish(self, reason: str, error: Exception | None) -> None:
        if error:
            self._sink(error)
            return
        self.reply.stop, self.reply.finish_reason = self._stops.found, reason
        if self._stops.found is None:  # a character that was cut in half is left out
            self._emit(self._stops.held)
        for event in self._parser.finish(reason) if self._parser else ():
            self._sink(event)
        self._sink(Event("done", reply=self.reply, logprobs=self.reply.logprobs[self._num_chances_sent :]))

    def _emit(self, text: str) -> None:
        if not text:
            return
        if not self._parser:
            self.reply.content += text
        for event in self._parser.feed(text) if self._parser else [Event("content", text)]:
            if event.kind == "content":
                event.logprobs = self.reply.logprobs[self._num_chances_sent :]
                self._num_chances_sent = len(self.reply.logprobs)
            self._sink(event)
