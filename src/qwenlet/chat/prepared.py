"""A request on which all the work before the engine is done."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

from qwenlet.chat.messages import Message
from qwenlet.chat.options import Options
from qwenlet.chat.prompt import Prompt
from qwenlet.chat.reply import Reply
from qwenlet.chat.signatures import Signature
from qwenlet.core.json import Json
from qwenlet.engine.sampling import Sampling

if TYPE_CHECKING:
    from qwenlet.chat.grammar.matcher import Matcher  # llguidance is slow to import


@dataclass(frozen=True)
class ReplyFormat:
    """The form that a reply must have, and how to read its calls."""

    signatures: Mapping[str, Signature] = field(default_factory=dict)  # of the tools whose calls count, by name
    constraint: "Matcher | None" = None  # at its start; each reply advances a copy
    check: Callable[[Reply], None] | None = None  # marks a finished reply that breaks the format; it may be slow
    least_items: int = 0  # the most that a list in the schemas must have, and so may repeat


@dataclass(frozen=True)
class PreparedRequest:
    """Validated, decoded, tokenized and compiled. It never changes, so it may be submitted any number of times."""

    prompt: Prompt
    options: Options
    tools: Sequence[Json]
    sampling: Sampling
    max_tokens: int  # 0 only prefills the prompt
    format: ReplyFormat
    keep_reply: bool  # whether a later prompt is likely to go on from the end of the reply
    score_prompt: bool = False  # the reply's logprobs then begin with those of the prompt, from its second token
    tool_loop: Sequence[Message] = ()  # the conversation, if the reply may end a tool loop
    notices: Sequence[str] = ()  # of what was left out of the attachments, or guessed
    more_end_ids: frozenset[int] = frozenset()  # tokens that end this reply, besides the model's own

    def for_choice(self, index: int) -> Self:
        """The same request as one of `n` choices, each of which has its own seed."""
        if self.sampling.seed is None:
            return self
        return replace(self, sampling=self.sampling.model_copy(update={"seed": self.sampling.seed + index}))
