"""Works out, before the engine, what form a reply must have."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from qwenlet.chat.options import Options
from qwenlet.chat.prepared import Constraint
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json

if TYPE_CHECKING:
    from qwenlet.chat.grammar import Grammars


class Formats:
    """Prepares the formats of one model's replies."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._num_tokens = min(tokenizer.num_tokens, vocab_size)

    def prepare(self, tools: Sequence[Json], options: Options, after_reasoning: bool) -> Constraint | None:
        """The grammar for the answer and its calls, if the request needs one."""
        choice = options.tool_choice or "auto"
        known = ["auto", "none"]
        if tools:
            known += ["required", *(tool["function"]["name"] for tool in tools)]
        if choice not in known:
            raise RequestError(f"tool_choice is {choice!r:.80}, which asks for a tool that is not among the tools.")
        strict = any(tool["function"].get("strict") for tool in tools)
        limits_calls = choice != "auto" or strict or not options.parallel_tool_calls
        if options.constrained or (tools and limits_calls):
            return self._grammars.constraint(tools, options, after_reasoning)
        return None

    @cached_property
    def _grammars(self) -> "Grammars":
        from qwenlet.chat.grammar import Grammars

        return Grammars(self._tokenizer, self._num_tokens)
