"""Ollama's `context`: the conversation so far as token ids, which a script sends back with its next prompt.

It spells the turns in ChatML, as Ollama's does for the same models. It is read back into messages, so that the next
prompt is the one that the chat format gives for the whole conversation.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from qwenlet.core.errors import ContextError, RequestError
from qwenlet.protocols.limits import MAX_MESSAGES
from qwenlet.runtime.loaded import LoadedModel

START = "<|im_start|>"
END = "<|im_end|>"
ROLES = ("system", "user", "assistant")
FOREIGN = "context is not one that this model returned. Send back the last reply's context unchanged, or use /api/chat."


@dataclass(frozen=True)
class Turn:
    role: str
    text: str


def has_context(model: LoadedModel) -> bool:
    """Whether the model's vocabulary can spell a context."""
    return START in model.tokenizer.added and END in model.tokenizer.added


def write_context(model: LoadedModel, turns: Sequence[Turn]) -> list[int]:
    """The token ids of these turns."""
    marks = model.tokenizer.added
    ids = []
    for turn in turns:
        ids += [marks[START], *model.encode_text(f"{turn.role}\n{turn.text}"), marks[END], *model.encode_text("\n")]
    return ids


def read_context(model: LoadedModel, ids: Sequence[int]) -> list[Turn]:
    """The turns that these token ids spell."""
    if not ids:
        return []
    tokenizer = model.tokenizer
    if len(ids) > model.facts.context:
        raise ContextError(len(ids), model.facts.context, at_least=True)
    if not has_context(model) or min(ids) < 0 or max(ids) >= tokenizer.num_tokens:
        raise RequestError(FOREIGN)
    starts = [index for index, token in enumerate(ids) if token == tokenizer.added[START]]
    if starts[:1] != [0] or len(starts) > MAX_MESSAGES:
        raise RequestError(FOREIGN)
    turns = []
    for start, stop in itertools.pairwise([*starts, len(ids)]):
        spelled = itertools.takewhile(lambda token: token != tokenizer.added[END], ids[start + 1 : stop])
        role, _, text = tokenizer.decode(list(spelled)).partition("\n")
        if role not in ROLES:
            raise RequestError(FOREIGN)
        turns.append(Turn(role, text))
    return turns
