"""Collects a grammar in llguidance's Lark dialect."""

import json
import time
from contextlib import suppress

import llguidance

from qwenlet.chat.grammar.spacing import SPACING_RULES
from qwenlet.core.parallel import raise_if_cancelled
from qwenlet.schema.patterns import Pattern, translate

MAX_CHARACTERS = 4 << 20
MAX_TRIAL_SECONDS = 5.0  # of CPU time, for compiling single rules to see whether llguidance takes them
MAX_FORCED = 2_000  # characters in a row that leave the model no choice
MAX_FORCING_GRAMMAR = 200_000
NO_FORCING = '%llguidance {"no_forcing": true}'
LIMITS = llguidance.LLParserLimits(max_items_in_row=50_000, verbose_errors=False)


def _line_not_starting_with(words: list[str]) -> str:
    """A regex for such a line. A negation would say it in fewer words, but beside a length it exhausts llguidance."""
    firsts = sorted({word[0] for word in words})
    ways = ["", rf"[^\n{''.join(firsts)}][^\n]*"]
    for first in firsts:
        rests = [word[1:] for word in words if word[0] == first]
        if all(rests):
            ways.append(first + _line_not_starting_with(rests))
    return f"(?:{'|'.join(ways)})"


VALUE_LINE = _line_not_starting_with(["</parameter>", "</function>", "<parameter="]).replace("/", r"\/")
PRELUDE = rf"""
GAP: /\n{{1,2}}/
CALL_END: /\n?<\/tool_call>/
NO_CALL: /(?s:.*)/ & ~/(?s:.*)(<tool_call>|<function=)(?s:.*)/
BARE: /{VALUE_LINE}(?:\n{VALUE_LINE})*/
STRING: /"(?:[^"\\\x00-\x1f\x7f]|\\["\\bfnrt]|\\u00[01][0-9a-fA-F])*"/
PLAIN_KEY: /[^"\\\x00-\x1f\x7f]*/
INTEGER: /-?(?:0|[1-9][0-9]{{0,63}})/
NUMBER: INTEGER /(?:\.[0-9]{{1,64}})?(?:[eE](?:-[0-9]{{1,3}}|\+?[01]?[0-9]{{1,2}}))?/
"""
ANY_JSON = """
any: STRING | NUMBER | "true" | "false" | "null" | any_list | any_object
any_list: OPEN_LIST (any (COMMA any)*)? CLOSE_LIST
any_object: OPEN_OBJECT (STRING COLON any (COMMA STRING COLON any)*)? CLOSE_OBJECT
"""


class GrammarTooLarge(Exception):
    """The grammar has outgrown its limit."""


class Rules:
    """A grammar in the making."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[str, str] = {}  # by body
        self._trials: dict[str, bool] = {}  # likewise
        self._trial_seconds = 0.0
        self._patterns: dict[str, Pattern | None] = {}  # by source
        self._num_names = 0
        self._num_characters = 0
        self._longest_forced = 0

    def new_name(self) -> str:
        """A name for a rule that is defined later."""
        self._num_names += 1
        return f"r{self._num_names}"

    def define(self, name: str, body: str) -> str:
        self._num_characters += len(body)
        if self._num_characters > MAX_CHARACTERS:
            raise GrammarTooLarge
        self._lines.append(f"{name}: {body}")
        return name

    def rule(self, body: str) -> str:
        """The name of a rule with this body."""
        if body not in self._names:
            self._names[body] = self.define(self.new_name(), body)
        return self._names[body]

    def styled_rule(self, body: str) -> str:
        """The name of a rule with this body, whose parameter is an object's style."""
        if body not in self._names:
            self._names[body] = self.new_name()
            self.define(f"{self._names[body]}::_", body)
        return self._names[body]

    def terminal(self, body: str) -> str:
        """The name of a terminal with this body, which is matched as one regex."""
        key = f"terminal {body}"
        if key not in self._names:
            self._names[key] = self.define(self.new_name().upper(), body)
        return self._names[key]

    def literal(self, text: str) -> str:
        self._longest_forced = max(self._longest_forced, len(text))
        return json.dumps(text.encode(errors="replace").decode(), ensure_ascii=False).replace("\x7f", r"\u007f")

    def pattern(self, source: str) -> Pattern | None:
        """Translates a schema's pattern that is about to be used, if it can be."""
        if source not in self._patterns:
            raise_if_cancelled()
            self._patterns[source] = None
            with suppress(ValueError):
                pattern = translate(source)
                self._patterns[source] = pattern
                self._longest_forced = max(self._longest_forced, pattern.size)
        return self._patterns[source]

    def compiles(self, body: str, terminal: bool = False) -> bool:
        """Whether llguidance takes this body, so that one that it refuses need not spoil the whole grammar."""
        if body not in self._trials:
            if self._trial_seconds > MAX_TRIAL_SECONDS:
                return False
            raise_if_cancelled()
            grammar = f"start: TRIAL\nTRIAL: {body}\n{PRELUDE}" if terminal else f"start: {body}"
            started = time.thread_time()
            failed, _ = llguidance.LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
            self._trial_seconds += time.thread_time() - started
            self._trials[body] = not failed
        return self._trials[body]

    def grammar(self, start: str) -> str:
        """The whole text."""
        lines = [f"start: {start}", *self._lines, PRELUDE, SPACING_RULES, ANY_JSON]
        # Text that leaves no choice is forced in its usual tokens, for which all of it is tokenized at every step.
        if self._longest_forced > MAX_FORCED or self._num_characters > MAX_FORCING_GRAMMAR:
            lines.insert(0, NO_FORCING)
        return "\n".join(lines)
