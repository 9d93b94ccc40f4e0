"""Measures how often the MTP head's first draft is right, without the speculator's choice of when to draft."""

from collections.abc import Sequence, Set
from dataclasses import dataclass

from qwenlet.core.batch import Span
from qwenlet.engine.loop import Engine


@dataclass(frozen=True)
class DraftCheck:
    """A greedy reply, and how many of its tokens the MTP head foresaw."""

    tokens: list[int]
    num_drafts: int  # one before each token but the first, if the model has an MTP head
    num_accepted: int


def check_drafts(
    engine: Engine, prompt: Sequence[int], max_tokens: int, end_ids: Set[int], num_tokens: int
) -> DraftCheck:
    """Decodes greedily, one step at a time. The engine must not be stepping meanwhile."""
    decoder = engine.decoder
    vocabulary = engine.speculator.vocabulary if engine.speculator else None
    state = engine.pool.new_sequence()
    engine.pool.grow(state, len(prompt) + max_tokens + 1)
    tokens: list[int] = []
    drafts: list[int] = []
    pending = list(prompt)  # not yet through the model
    while len(tokens) < max_tokens and end_ids.isdisjoint(tokens[-1:]):
        if vocabulary:
            vocabulary.observe(pending)
            chosen = vocabulary.update()
            if chosen is not None:
                decoder.choose_draft_tokens(chosen)
            if tokens:
                drafts += decoder.draft([state], pending, 1)[0]
        span = Span(state, pending, num_logits=1)
        (output,) = decoder.forward([span])
        decoder.commit(span, output)
        pending = [int(output.logits[0, :num_tokens].argmax())]
        tokens += pending
    num_accepted = sum(draft == token for draft, token in zip(drafts, tokens[1:]))
    return DraftCheck(tokens, len(drafts), num_accepted)
