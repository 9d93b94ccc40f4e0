"""Compiles the grammar of a whole turn, which is an answer or calls, and follows a reply through it."""

import json
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import llguidance
import numpy as np

from qwenlet.chat.grammar.calls import CALL_RULES
from qwenlet.chat.grammar.rules import LIMITS, MAX_CHARACTERS, NO_FORCING, GrammarTooLarge, Rules
from qwenlet.chat.grammar.values import ValueRules
from qwenlet.chat.options import Options
from qwenlet.chat.qwen_format import CallForm
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.core.batch import TokenMask
from qwenlet.core.errors import RequestError
from qwenlet.core.parallel import process_lock, raise_if_cancelled
from qwenlet.schema.normal import NormalizedSchema
from qwenlet.schema.shapes import Shapes

# Masks are computed on the engine's thread, where every stream waits for them. A reply's may take this much CPU time.
SPARE_SECONDS = 1.0
SECONDS_PER_TOKEN = 0.1
MOST_COUNTED_SECONDS = 0.5  # of one mask, which may have had to wait for the tokenizer to index its vocabulary

# A tokenizer takes milliseconds for each of its first texts, so dictated text is tokenized as seldom as may be.
KEPT_SPELLINGS = 256
FORCED_AT_ONCE = 16  # tokens

# llguidance compiles a rule by recursion into those that it names, and the keys of an object are one chain of rules.
MAX_LINES_ON_ANY_STACK = 150
STACK_BYTES = 255 << 20  # the most that Windows gives a thread
_stack_size_lock = process_lock()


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
        self.eos_token_id = min(tokenizer.end_ids)
        self.tokens = list(map(tokenizer.token_bytes, range(num_tokens)))
        single_bytes = {spelled[0]: token for token, spelled in enumerate(self.tokens) if len(spelled) == 1}
        self._spell = lru_cache(KEPT_SPELLINGS)(partial(_spell, tokenizer, single_bytes))
        # Think tags are kept out of an answer along with the control tokens.
        tags = {token for text, token in tokenizer.added.items() if text in ("<think>", "</think>")}
        self.special_token_ids = sorted(tokenizer.control_ids | tokenizer.end_ids | tags)

    def __call__(self, text: str | bytes) -> list[int]:
        return self._spell(text.decode(errors="replace") if isinstance(text, bytes) else text)


def _spell(tokenizer: Tokenizer, single_bytes: Mapping[int, int], text: str) -> list[int]:
    """Spells text exactly. Where the tokenizer would normalize it, the pieces get shorter, down to bytes."""
    if tokens := tokenizer.encode_exactly(text):
        return tokens
    if len(text) > 1:
        middle = len(text) // 2
        return _spell(tokenizer, single_bytes, text[:middle]) + _spell(tokenizer, single_bytes, text[middle:])
    return [single_bytes[byte] for byte in text.encode() if byte in single_bytes]


class _Compiled(NamedTuple):
    """What the matchers of one grammar share."""

    tokenizer: llguidance.LLTokenizer
    end_ids: frozenset[int]
    first_mask: TokenMask
    forces_text: bool
    checked_later: bool


class Matcher:
    """A place in a grammar.

    Where the grammar dictates text, a mask allows only the next of its usual tokens. llguidance leaves the last few
    bytes to the model if a longer token could begin with them, since forcing that cut would mislead the model.
    """

    def __init__(self, matcher: llguidance.LLMatcher, grammar: _Compiled) -> None:
        """`matcher` is at the start."""
        self._matcher = matcher
        self._grammar = grammar
        self._spare_seconds = SPARE_SECONDS
        self._gave_up = False
        # The masks that are known, by the tokens that lead to them from here.
        self._masks: dict[tuple[int, ...], TokenMask] = {(): grammar.first_mask}

    def allowed(self) -> TokenMask | None:
        """The tokens that may come next.

        If the grammar proves too costly, the reply goes on without it and the final check decides. A regex has no such
        check, so there it is an error.
        """
        if self._gave_up:
            return None
        if () in self._masks:
            return self._masks[()]
        mask = self._mask_after((), self._matcher)
        if mask is not None and self._spare_seconds > 0:
            return mask
        if not self._grammar.checked_later:
            problem = _first_line(self._matcher.get_error()) or "it takes too long"
            raise RequestError(f"The regex became too complex to enforce: {problem}. Simplify it.")
        self._gave_up = True
        return None

    def forced_token(self) -> int | None:
        """The next token, if there is no choice."""
        mask = self.allowed()
        return None if mask is None else self._only_choice(mask)

    def likely_tokens(self) -> list[int]:
        """The usual tokens of the dictated text that is left to the model, such as the quote before a string."""
        if self._gave_up or not self._grammar.forces_text:
            return []
        dictated = self._matcher.compute_ff_bytes()
        return self._grammar.tokenizer.tokenize_bytes(dictated) if dictated else []

    def masks(self, drafts: Sequence[int]) -> list[TokenMask | None]:
        """What `allowed` gives now, and after each draft.

        They end at a draft that is forbidden, or that a forced token follows, since checking that saves no step.
        """
        mask = self.allowed()
        if mask is None:
            return [None] * (len(drafts) + 1)
        masks: list[TokenMask | None] = [mask]
        ahead = None  # a copy, since an error is for good
        for count, draft in enumerate(drafts, 1):
            if not _allows(mask, draft) or self._spare_seconds < SPARE_SECONDS / 2:
                break
            ahead = ahead or self._matcher.deep_copy()
            ahead.consume_token(draft)
            mask = self._mask_after(tuple(drafts[:count]), ahead)
            if mask is None or self._only_choice(mask) is not None:
                break
            masks.append(mask)
        return masks

    def advance(self, token: int) -> None:
        if self._gave_up:
            return
        self._matcher.consume_token(token)
        self._masks = {path[1:]: mask for path, mask in self._masks.items() if path[:1] == (token,)}
        self._spare_seconds = min(self._spare_seconds + SECONDS_PER_TOKEN, SPARE_SECONDS)

    def copy(self) -> "Matcher":
        """Another matcher at the start, where this one must be."""
        return Matcher(self._matcher.deep_copy(), self._grammar)

    def _mask_after(self, path: tuple[int, ...], matcher: llguidance.LLMatcher) -> TokenMask | None:
        """The mask of a matcher that is these tokens ahead, or None if it fails. Keeps those of a forced run too."""
        if path in self._masks:
            return self._masks[path]
        started = time.thread_time()
        forced = tuple(matcher.compute_ff_tokens()[:FORCED_AT_ONCE]) if self._grammar.forces_text else ()
        masks = [self._mask_for(token) for token in forced] or [_mask_of(matcher)]
        self._spare_seconds -= min(time.thread_time() - started, MOST_COUNTED_SECONDS)
        if matcher.is_error():
            return None
        self._masks |= {path + forced[:count]: mask for count, mask in enumerate(masks)}
        return masks[0]

    def _mask_for(self, token: int) -> TokenMask:
        """A mask that allows just this token."""
        mask = np.zeros_like(self._grammar.first_mask)
        mask[token // 32] = 1 << token % 32
        return mask

    def _only_choice(self, mask: TokenMask) -> int | None:
        """The one token that a mask allows. Tokens that end the reply count as one."""
        end_ids = self._grammar.end_ids
        if np.count_nonzero(mask) > len(end_ids):
            return None
        in_words = (range(32 * word, 32 * word + 32) for word in np.flatnonzero(mask).tolist())
        tokens = [token for word in in_words for token in word if _allows(mask, token)]
        return tokens[0] if len(tokens) == 1 or (tokens and end_ids.issuperset(tokens)) else None


def _mask_of(matcher: llguidance.LLMatcher) -> TokenMask:
    return np.frombuffer(matcher.compute_bitmask(), np.uint32)


def _allows(mask: TokenMask, token: int) -> bool:
    word, bit = divmod(token, 32)
    return word < len(mask) and bool(mask.item(word) >> bit & 1)


class GrammarCompiler:
    """Compiles grammars for one vocabulary."""

    def __init__(self, tokenizer: Tokenizer, num_tokens: int) -> None:
        vocabulary = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, num_tokens))
        self._end_ids = frozenset(tokenizer.end_ids)
        self._tokenizer = llguidance.LLTokenizer(vocabulary, eos_token=sorted(self._end_ids))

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
            mask = _mask_of(matcher)  # some faults show only here
            if not matcher.is_error():
                forces_text = not grammar.startswith(NO_FORCING)
                checked_later = turn.options.regex is None
                return Matcher(matcher, _Compiled(self._tokenizer, self._end_ids, mask, forces_text, checked_later))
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
