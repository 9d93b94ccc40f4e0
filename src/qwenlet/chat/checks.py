"""Checks a finished reply against all that the request asked of it, of which the grammar may have enforced less."""

from collections.abc import Mapping
from dataclasses import dataclass

from qwenlet.chat.options import Options
from qwenlet.chat.reply import Reply, ToolCall
from qwenlet.schema import Schema
from qwenlet.schema.normal import NormalizedSchema


@dataclass(frozen=True)
class ReplyChecks:
    """What was promised of a reply."""

    options: Options
    schema: Schema | None
    tools: Mapping[
        str, NormalizedSchema | None
    ]  # those that may be called, with the parameters of the strict or forced ones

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
        if parameters := self.tools[call.name]:
            from qwenlet.schema.validation import why_not

            if reason := why_not(parameters, call.arguments):
                raise ValueError(f"The call of {call.name} does not fit its schema: {reason}.")

    def _check_answer(self, reply: Reply) -> None:
        options = self.options
        if options.must_call:
            raise ValueError("The model was to call a tool, and did not.")
        if self.schema:
            reply.parsed = self.schema.parse(reply.content)
        if options.choices is not None and reply.content.strip() not in {choice.strip() for choice in options.choices}:
            raise ValueError(f"The answer {reply.content!r:.80} is not among the choices.")
