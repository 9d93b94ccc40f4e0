"""Works out, before the engine, what form a reply must have, and checks the finished reply against it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from propcache import cached_property

from qwenlet.chat.functions import has_lark
from qwenlet.chat.options import Options
from qwenlet.chat.prepared import ReplyFormat
from qwenlet.chat.qwen_format import CallForm
from qwenlet.chat.reply import Reply, ToolCall
from qwenlet.chat.signatures import read_parameters, signature_of
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.schema.normal import NormalizedSchema
from qwenlet.schema.reading import Schema, read_schema, why_not

if TYPE_CHECKING:
    from qwenlet.chat.grammar.matcher import GrammarCompiler


class FormatCompiler:
    """Prepares the formats of one model's replies."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, call_form: CallForm) -> None:
        self._call_form = call_form
        self._tokenizer = tokenizer
        self._num_tokens = min(tokenizer.num_tokens, vocab_size)

    def prepare(self, tools: Sequence[Json], options: Options, after_reasoning: bool) -> ReplyFormat:
        """Reads the schemas of the answer and of the tools, and compiles a grammar if the request needs one."""
        functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        may_call = _callable(list(functions), options)
        if not (functions or options.constrained):
            return ReplyFormat()
        schema = None if options.answer_schema is None else read_schema(options.answer_schema)
        shown = {} if options.tool_choice == "none" else functions
        parameters = {name: read_parameters(function) for name, function in shown.items()}
        signatures = {name: signature_of(normal) for name, normal in parameters.items()}
        strict = {name for name in may_call if functions[name].get("strict")}
        is_free = not (options.must_call or strict) and options.parallel_tool_calls and len(may_call) == len(functions)
        if is_free and not options.constrained:
            return ReplyFormat(signatures)

        from qwenlet.chat.grammar.matcher import TurnGrammar

        normal = schema.normal if schema else None
        callable_tools = {name: parameters[name] for name in may_call}
        needs_tags = any(has_lark(functions[name]) for name in may_call)  # only they hold a Lark grammar's bare text
        form: CallForm = "tags" if needs_tags else self._call_form
        matcher = self._grammars.compile(TurnGrammar(options, normal, callable_tools, form, after_reasoning))
        promised = {name: parameters[name] if options.must_call or name in strict else None for name in may_call}
        least_items = max((each.largest_min_items for each in (normal, *callable_tools.values()) if each), default=0)
        return ReplyFormat(signatures, matcher, ReplyChecks(options, schema, promised).apply, least_items)

    @cached_property
    def _grammars(self) -> "GrammarCompiler":
        from qwenlet.chat.grammar.matcher import GrammarCompiler  # llguidance is slow to import

        return GrammarCompiler(self._tokenizer, self._num_tokens)


def _callable(names: list[str], options: Options) -> list[str]:
    """The names of the tools that the options let the model call."""
    choice = options.tool_choice or "auto"
    known = set(names)
    if choice not in ("auto", "none") and not (names and (choice == "required" or choice in known)):
        raise RequestError(f"tool_choice is {choice!r:.80}, which asks for a tool that is not among the tools.")
    allowed = known if options.allowed_tools is None else set(options.allowed_tools)
    if unknown := allowed - known:
        raise RequestError(f"allowed_tools has {min(unknown)!r:.80}, which is not among the tools.")
    chosen = [name for name in names if name in allowed and choice in ("auto", "required", name)]
    if options.must_call and not chosen:
        raise RequestError("tool_choice asks for a call that allowed_tools rules out. Change one of them.")
    return [] if choice == "none" else chosen


@dataclass(frozen=True)
class ReplyChecks:
    """All that the request asked of a reply, of which the grammar may have enforced less."""

    options: Options
    schema: Schema | None
    tools: Mapping[str, NormalizedSchema | None]  # that may be called; a strict or forced one has its parameters

    def apply(self, reply: Reply) -> None:
        """Sets the reply's `parsed`, or marks it as invalid."""
        try:
            for call in reply.tool_calls:
                self._check_call(call)
            if not reply.tool_calls:
                self._check_answer(reply)
        except ValueError as fault:
            reply.finish_reason = "invalid"
            reply.schema_error = str(fault)

    def _check_call(self, call: ToolCall) -> None:
        if call.name not in self.tools:
            raise ValueError(f"The model called {call.name}, which it was not allowed to.")
        parameters = self.tools[call.name]
        if parameters and (reason := why_not(parameters, call.arguments)):
            raise ValueError(f"The call of {call.name} does not fit its schema: {reason}.")

    def _check_answer(self, reply: Reply) -> None:
        options = self.options
        if options.must_call:
            raise ValueError("The model was to call a tool, and did not.")
        if self.schema:
            reply.content = self.schema.with_quotes(reply.content)
            reply.parsed = self.schema.parse(reply.content)
        if options.choices is not None and reply.content.strip() not in {choice.strip() for choice in options.choices}:
            raise ValueError(f"The answer {reply.content!r:.80} is not among the choices.")
