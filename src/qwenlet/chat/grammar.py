"""Holds an answer to a schema, a regex, some choices or the tools' formats, through llguidance."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import llguidance
import numpy as np

from qwenlet.chat.options import Options
from qwenlet.chat.values import allowed_types, referenced, without_other_keys
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json, require_shallow
from qwenlet.core.ops import TokenMask

MAX_GRAMMAR_CHARACTERS = 2 << 20
MAX_REORDERED = 6  # parameters that may come in any order; the grammar has a rule for each subset of them
# Fixed white space, since a small model that may add more tends to do so for ever.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
VALUE_END = json.dumps("\n</parameter>\n")
TERMINALS = r"""
GAP: /\n{1,2}/
ANYTHING: /(?s:.*)/
NO_CALL: ANYTHING & ~/(?s:.*)(<tool_call>|<function=)(?s:.*)/
BARE: ANYTHING & ~/(?s:.*)(<\/parameter>\s*<|\n<\/parameter>|\n<\/function>|\n<parameter=)(?s:.*)/
"""


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _regex(pattern: str) -> str:
    return str(
        json.loads(llguidance.LLMatcher.grammar_from_regex(pattern))["grammars"][0]["lark_grammar"]
    ).removeprefix("start: ")


def _json(schema: Json, lenient: bool) -> str:
    return f"%json {json.dumps(without_other_keys(schema) | {'x-guidance': JSON_STYLE | {'lenient': lenient}})}"


class _Rules:
    """Writes a grammar in llguidance's Lark dialect."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def add(self, body: str, terminal: bool = False) -> str:
        name = f"{'T' if terminal else 'r'}{len(self.lines)}"
        self.lines.append(f"{name}: {body}")
        return name

    def answer(self, options: Options) -> str:
        if options.regex is not None:
            if not isinstance(options.regex, str):
                raise RequestError("regex must be a string.")
            return self.add(
                _regex(options.regex.removeprefix("^").removesuffix("$" * (not options.regex.endswith("\\$"))))
            )
        if (choices := options.choices) is not None:
            if isinstance(choices, str) or not isinstance(choices, Sequence) or {type(c) for c in choices} != {str}:
                raise RequestError("choices must be a list of at least one string.")
            return self.add(" | ".join(map(_literal, choices)))
        schema = (
            options.answer_schema.model_json_schema()
            if hasattr(options.answer_schema, "model_json_schema")
            else options.answer_schema
        )
        if not isinstance(schema, dict):
            raise RequestError("The schema must be a JSON Schema object or a pydantic model.")
        require_shallow(schema, "The schema")
        return self.add(_json(schema, lenient=False))

    def call(self, function: Json, typed: bool) -> str:
        """From after `<tool_call>` to the end of the call."""
        root = function.get("parameters") or {}
        properties = root["properties"] if isinstance(root.get("properties"), dict) else {}
        required = [key for key in properties if isinstance(root.get("required"), list) and key in root["required"]]
        rules = {}
        for key, schema in properties.items():
            values = " | ".join(self._values(schema if typed else {}, root, 0))
            rules[key] = self.add(f"{_literal(f'<parameter={key}>' + chr(10))} ({values})")
        # Each rule stands for a set of parameters that are still to come. Those not counted may come anywhere.
        counted = list(properties) if len(properties) <= MAX_REORDERED else required
        free = [rules[key] for key in properties if key not in counted]
        if "properties" not in root and root.get("additionalProperties", bool(root)):
            free.append(self.add(f'"<parameter=" /[^<>\\n]{{1,64}}/ ">\\n" {self.add(f"BARE {VALUE_END}", True)}'))
        between = f"({' | '.join(free)})* " if free else ""
        states: dict[tuple[str, ...], str] = {}
        for size in range(len(counted) + 1):
            any_order = len(counted) <= MAX_REORDERED
            for left in itertools.combinations(counted, size) if any_order else [tuple(counted[len(counted) - size :])]:
                ways = [
                    f"{rules[key]} {states[tuple(k for k in left if k != key)]}"
                    for key in (left if any_order else left[:1])
                ]
                ways += [] if set(left) & set(required) else [_literal("</function>\n</tool_call>")]
                states[left] = self.add(f"{between}({' | '.join(ways)})")
        return self.add(
            f"{_literal(chr(10) + '<function=' + function['name'] + '>' + chr(10))} {states[tuple(counted)]}"
        )

    def _values(self, schema: Any, root: Json, depth: int) -> Iterator[str]:
        """The ways to write a value, with its closing tag. Strings are bare, and the rest is JSON or Python's words."""
        schema = schema if isinstance(schema, dict) and depth < 8 else {}
        types = allowed_types(schema, root)
        if "string" in types and "$ref" in schema:
            yield from self._values(referenced(schema, root), root, depth + 1)
        elif "string" in types and isinstance(branches := schema.get("anyOf") or schema.get("oneOf"), list):
            for branch in branches:
                yield from self._values(branch, root, depth + 1)
        elif isinstance(options := [schema["const"]] if "const" in schema else schema.get("enum"), list):
            words = (json.dumps(o, ensure_ascii=False) if isinstance(o, dict | list) else str(o) for o in options)
            yield from (f"{_literal(word)} {VALUE_END}" for word in words)
        elif "string" in types:
            limits = ["BARE"]
            if "minLength" in schema or "maxLength" in schema:
                limits.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{int(schema.get('maxLength', 1 << 30))}}})/")
            if isinstance(pattern := schema.get("pattern"), str):
                before, after = (
                    "" if anchored else "(?s:.*)" for anchored in (pattern.startswith("^"), pattern.endswith("$"))
                )
                limits.append(_regex(f"{before}(?:{pattern.removeprefix('^').removesuffix('$')}){after}"))
            yield self.add(f"({' & '.join(limits)}) {VALUE_END}", terminal=True)
            yield from [f'"None" {VALUE_END}'] * ("null" in types)
        else:
            definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
            yield f"{self.add(_json(schema | definitions, lenient=True))} {VALUE_END}"
            words_of = {"boolean": ("True", "False"), "null": ("None",)}
            yield from (f'"{word}" {VALUE_END}' for kind in sorted(types) for word in words_of.get(kind, ()))


def _grammar(tools: Sequence[Json], options: Options, after_reasoning: bool, loose: bool) -> str:
    """With `loose`, the values of tools that are not strict may be any text."""
    rules, choice, gap = _Rules(), options.tool_choice or "auto", "GAP? " * after_reasoning
    ways = []
    if choice in ("auto", "none"):
        ways.append(gap + rules.answer(options) if options.constrained else "NO_CALL")
    if functions := [t["function"] for t in tools if choice in ("auto", "required", t["function"]["name"])]:
        call = rules.add(" | ".join(rules.call(f, typed=not loose or bool(f.get("strict"))) for f in functions))
        opening = f'{gap}"<tool_call>"'
        if choice == "auto" and not options.constrained:
            opening = rules.add('NO_CALL "<tool_call>"', terminal=True)
        ways.append(
            f"{opening} {call}" + ("" if options.parallel_tool_calls is False else f' ("\\n<tool_call>" {call})*')
        )
    return "\n".join([f"start: {' | '.join(ways)}", *rules.lines, TERMINALS])


class _Vocabulary:
    """What llguidance asks of a tokenizer."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, num_tokens: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(tokenizer.end_ids)
        self.tokens = list(map(tokenizer.token_bytes, range(num_tokens)))
        # Think tags are kept out of an answer along with the control tokens.
        tags = {token for text, token in tokenizer.added.items() if text in ("<think>", "</think>")}
        self.special_token_ids = sorted(tokenizer.control_ids | tokenizer.end_ids | tags)

    def __call__(self, text: str | bytes) -> list[int]:
        return self._tokenizer.encode_exactly(text.decode(errors="replace") if isinstance(text, bytes) else text)


class Matcher:
    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def allowed(self) -> TokenMask:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        if self._matcher.is_error():
            raise RequestError(f"The answer's format became too complex to enforce: {self._matcher.get_error()[:200]}.")
        return mask

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())


class Grammars:
    def __init__(self, tokenizer: Tokenizer, num_tokens: int) -> None:
        vocabulary = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, num_tokens))
        self._tokenizer = llguidance.LLTokenizer(vocabulary, eos_token=sorted(tokenizer.end_ids))

    def constraint(self, tools: Sequence[Json], options: Options, after_reasoning: bool) -> Matcher:
        for loose in (False, True):
            try:
                grammar = _grammar(tools, options, after_reasoning, loose)
                if len(grammar.encode()) > MAX_GRAMMAR_CHARACTERS:
                    raise RequestError(f"The schemas take over {MAX_GRAMMAR_CHARACTERS >> 20} MiB. Shorten them.")
            except RequestError:
                raise
            except (TypeError, ValueError, OverflowError) as error:
                problem = str(error)
                continue
            limits = llguidance.LLParserLimits(verbose_errors=False)
            matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
            matcher.compute_bitmask()  # a schema that nothing fits shows here
            if not matcher.is_error():
                return Matcher(matcher)
            problem = matcher.get_error().split("\n")[0]
        raise RequestError(f"The schema or regex cannot be enforced: {problem[:300]}. Simplify that part.")
