"""Compiles the grammar of a whole turn, which is an answer or calls, and follows a reply through it."""

import json
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import llguidance
import numpy as np

from qwenlet.chat.grammar.calls import CALL_RULES
from qwenlet.chat.grammar.rules import LIMITS, MAX_CHARACTERS, GrammarTooLarge, Rules
from qwenlet.chat.grammar.values import ValueRules
from qwenlet.chat.options import Options
from qwenlet.chat.qwen_format import CallForm
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.core.errors import RequestError
from qwenlet.core.ops import TokenMask
from qwenlet.core.parallel import raise_if_cancelled
from qwenlet.schema.normal import NormalizedSchema
from qwenlet.schema.shapes import Shapes

# Masks are computed on the engine's thread, where every stream waits for them. A reply's may take this much CPU time.
SPARE_SECONDS = 1.0
SECONDS_PER_TOKEN = 0.1
MOST_COUNTED_SECONDS = 0.5  # of one mask, which may have had to wait for the tokenizer to index its vocabulary

# llguidance compiles a rule by recursion into those that it names, and the keys of an object are one chain of rules.
MAX_LINES_ON_ANY_STACK = 150
STACK_BYTES = 255 << 20  # the most that Windows gives a thread
_stack_size_lock = threading.Lock()


@dataclass(frozen=True)
class TurnGrammar:
    """What the model may write after its reasoning."""

    options: Options
    schema: NormalizedSchema | None  # of the answer
    tools: Mapping[str, NormalizedSchema]  # the parameters of those that may be called, by name
    call_form: CallForm
    after_reasoning: bool

    def grammar(self, with_schemas: bool = True) -> str:
        """Without the schemas, it asks only for JSON and for well-formed calls."""
        rules = Rules()
        options = self.options
        gap = "GAP? " if self.after_reasoning else ""
        ways = []
        if not options.must_call:
            ways.append(gap + self._answer(rules, with_schemas) if options.constrained else "NO_CALL")
        if self.tools:
            calls = (CALL_RULES[self.call_form](rules, name, parameters) for name, parameters in self.tools.items())
            call = rules.rule(" | ".join(each.call(with_schemas) for each in calls))
            may_talk_first = not (options.must_call or options.constrained)
            opening = rules.terminal('NO_CALL "<tool_call>"') if may_talk_first else f'{gap}"<tool_call>"'
            further = f' ("\\n<tool_call>" {call})*' if options.parallel_tool_calls else ""
            ways.append(f"{opening} {call}{further}")
        return rules.grammar(" | ".join(ways))

    def _answer(self, rules: Rules, with_schemas: bool) -> str:
        if self.options.regex is not None:
            return _regex(rules, self.options.regex)
        if self.options.choices is not None:
            return rules.terminal(" | ".join(map(rules.literal, self.options.choices)))
        if not (self.schema and with_schemas):
            return "any"
        shapes = Shapes(self.schema)
        values = ValueRules(rules, shapes, self.schema.bare_number_keys)
        ways = values.ways(shapes.root)
        if not ways:
            raise RequestError("The schema cannot be enforced, since no value fits it. Look for limits that conflict.")
        values.finish()
        return rules.rule(" | ".join(ways))


def _regex(rules: Rules, regex: str) -> str:
    """The `regex` option is in Rust's syntax, and matches the whole answer."""
    rules.pattern(regex)  # for the length of the text that it may force
    regex = regex.removeprefix("^")
    if not regex.endswith("\\$"):
        regex = regex.removesuffix("$")
    (grammar,) = json.loads(llguidance.LLMatcher.grammar_from_regex(regex))["grammars"]
    return rules.rule(grammar["lark_grammar"].removeprefix("start: "))


class _Vocabulary:
    """What llguidance asks of a tokenizer."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, num_tokens: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(tokenizer.end_ids)
        self.tokens = list(map(tokenizer.token_bytes, range(num_tokens)))
        self._single_bytes = {spelled[0]: token for token, spelled in enumerate(self.tokens) if len(spelled) == 1}
        # Think tags are kept out of an answer along with the control tokens.
        tags = {token for text, token in tokenizer.added.items() if text in ("<think>", "</think>")}
        self.special_token_ids = sorted(tokenizer.control_ids | tokenizer.end_ids | tags)

    def __call__(self, text: str | bytes) -> list[int]:
        """Spells text exactly. Where the tokenizer would normalize it, the pieces get shorter, down to bytes."""
        if isinstance(text, bytes):
            text = text.decode(errors="replace")
        if tokens := self._tokenizer.encode_exactly(text):
            return tokens
        if len(text) > 1:
            middle = len(text) // 2
            return self(text[:middle]) + self(text[middle:])
        return [self._single_bytes[byte] for byte in text.encode() if byte in self._single_bytes]


class Matcher:
    """A place in a grammar."""

    def __init__(self, matcher: llguidance.LLMatcher, checked_later: bool) -> None:
        self._matcher = matcher
        self._checked_later = checked_later
        self._spare_seconds = SPARE_SECONDS
        self._gave_up = False

    def allowed(self) -> TokenMask | None:
        """The tokens that may come next.

        If the grammar proves too costly, the reply goes on without it and the final check decides. A regex has no such
        check, so there it is an error.
        """
        if self._gave_up:
            return None
        started = time.thread_time()
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        spent = min(time.thread_time() - started, MOST_COUNTED_SECONDS)
        self._spare_seconds = min(self._spare_seconds + SECONDS_PER_TOKEN, SPARE_SECONDS) - spent
        if not self._matcher.is_error() and self._spare_seconds > 0:
            return mask
        if not self._checked_later:
            problem = _first_line(self._matcher.get_error()) or "it takes too long"
            raise RequestError(f"The regex became too complex to enforce: {problem}. Simplify it.")
        self._gave_up = True
        return None

    def advance(self, token: int) -> None:
        if not self._gave_up:
            self._matcher.consume_token(token)

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._checked_later)


class GrammarCompiler:
    """Compiles grammars for one vocabulary."""

    def __init__(self, tokenizer: Tokenizer, num_tokens: int) -> None:
        vocabulary = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, num_tokens))
        self._tokenizer = llguidance.LLTokenizer(vocabulary, eos_token=sorted(tokenizer.end_ids))

    def compile(self, turn: TurnGrammar) -> Matcher:
        """A matcher at the start of the turn. Schemas that are too much for llguidance are left to the final check."""
        for with_schemas in (True, False):
            try:
                grammar = turn.grammar(with_schemas)
            except GrammarTooLarge:
                problem = f"its grammar takes over {MAX_CHARACTERS >> 20} MiB"
                continue
            raise_if_cancelled()
            matcher = self._new_matcher(grammar)
            matcher.compute_bitmask()  # some faults show only here
            if not matcher.is_error():
                return Matcher(matcher, checked_later=turn.options.regex is None)
            problem = _first_line(matcher.get_error())
        raise RequestError(f"The answer's format cannot be enforced: {problem}. Correct or simplify it.")

    def _new_matcher(self, grammar: str) -> llguidance.LLMatcher:
        """Compiles a long grammar on a thread with a large stack, since an overflow would end the process."""
        create = partial(llguidance.LLMatcher, self._tokenizer, grammar, log_level=0, limits=LIMITS)
        if grammar.count("\n") <= MAX_LINES_ON_ANY_STACK:
            return create()
        with ThreadPoolExecutor(1) as pool:
            with _stack_size_lock:
                usual = threading.stack_size(STACK_BYTES)
                try:
                    created = pool.submit(create)
                finally:
                    threading.stack_size(usual)
            return created.result()


def _first_line(error: str) -> str:
    return error.partition("\n")[0][:300]
