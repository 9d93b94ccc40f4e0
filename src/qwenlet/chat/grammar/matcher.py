"""Compiles grammars for a model's vocabulary, and follows a reply through one."""

import time

import llguidance
import numpy as np

from qwenlet.chat.grammar.rules import LIMITS, MAX_CHARACTERS, TooLarge
from qwenlet.chat.grammar.turn import TurnGrammar
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.core.cancellation import raise_if_cancelled
from qwenlet.core.errors import RequestError
from qwenlet.core.ops import TokenMask

# Masks are computed on the engine's thread, where every stream waits for them. A reply's may take this much CPU time.
SPARE_SECONDS = 1.0
SECONDS_PER_TOKEN = 0.1
MOST_COUNTED_SECONDS = 0.5  # of one mask, which may have had to wait for the tokenizer to index its vocabulary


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
            except TooLarge:
                problem = f"its grammar takes over {MAX_CHARACTERS >> 20} MiB"
                continue
            raise_if_cancelled()
            matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)
            matcher.compute_bitmask()  # some faults show only here
            if not matcher.is_error():
                return Matcher(matcher, checked_later=turn.options.regex is None)
            problem = _first_line(matcher.get_error())
        raise RequestError(f"The answer's format cannot be enforced: {problem}. Correct or simplify it.")


def _first_line(error: str) -> str:
    return error.partition("\n")[0][:300]
