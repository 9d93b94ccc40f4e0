"""Writes the grammar of a whole turn: an answer, or calls."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import llguidance

from qwenlet.chat.grammar.calls import CALL_RULES
from qwenlet.chat.grammar.rules import Rules
from qwenlet.chat.grammar.values import ValueRules
from qwenlet.chat.options import Options
from qwenlet.chat.qwen_format import CallForm
from qwenlet.core.errors import RequestError
from qwenlet.schema.normal import NormalizedSchema
from qwenlet.schema.shapes import Shapes


@dataclass(frozen=True)
class TurnGrammar:
    """What the model may write after its reasoning."""

    options: Options
    schema: NormalizedSchema | None  # of the answer
    tools: Mapping[str, NormalizedSchema]  # the parameters of those that may be called, by name
    call_forms: Sequence[CallForm]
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
            call = self._call(rules, with_schemas)
            may_talk_first = not (options.must_call or options.constrained)
            opening = rules.terminal('NO_CALL "<tool_call>"') if may_talk_first else f'{gap}"<tool_call>"'
            further = f' ("\\n<tool_call>" {call})*' if options.parallel_tool_calls else ""
            ways.append(f"{opening} {call}{further}")
        return rules.grammar(" | ".join(ways))

    def _call(self, rules: Rules, with_schemas: bool) -> str:
        ways = [
            CALL_RULES[form](rules, name, parameters).call(with_schemas)
            for form in self.call_forms
            for name, parameters in self.tools.items()
        ]
        return rules.rule(" | ".join(ways))

    def _answer(self, rules: Rules, with_schemas: bool) -> str:
        if self.options.regex is not None:
            return _regex(rules, self.options.regex)
        if self.options.choices is not None:
            return rules.terminal(" | ".join(map(rules.literal, self.options.choices)))
        if not (self.schema and with_schemas):
            return "any"
        shapes = Shapes(self.schema)
        values = ValueRules(rules, shapes)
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
