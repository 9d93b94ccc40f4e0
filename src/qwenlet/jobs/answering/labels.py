"""Gives each of some labels its probability of being a model's whole answer."""

import math
from collections.abc import Iterable, Sequence

from qwenlet.chat.messages import Messages
from qwenlet.chat.options import Options
from qwenlet.checkpoint.tokenizer import valid_text
from qwenlet.core.errors import RequestError
from qwenlet.jobs.tasks import Answer
from qwenlet.runtime.loaded import LoadedModel

MAX_LABELS = 1000
END_OF_TURN = "<|im_end|>"


def checked_labels(given: Iterable[str]) -> list[str]:
    """Returns labels as a list, and raises unless they are two or more different texts."""
    labels = [] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(label, str) and label.strip() for label in labels) or not 2 <= len(labels) <= MAX_LABELS:
        raise RequestError(f"The choices must be a list of 2 to {MAX_LABELS:,} labels, each a text that is not empty.")
    if len(set(labels)) < len(labels):
        raise RequestError("A label comes twice among the choices. Give each once.")
    return list(map(str, labels))


def score_labels(model: LoadedModel, messages: Messages, labels: Sequence[str], options: Options) -> Answer:
    """Returns the likeliest label, with the probabilities of all, which add up to 1.

    A label is scored with the token that ends the turn, so one that begins another is not favoured.
    """
    if options.think:
        raise RequestError("Choices are scored without reasoning. Leave out --think, or use a schema with an enum.")
    prompt = model.prompt(messages, options.model_copy(update={"think": False}))
    tokenizer = model.tokenizer
    start = "\n\n" if prompt.raw else ""
    end = END_OF_TURN if END_OF_TURN in tokenizer.added and not prompt.raw else tokenizer.eos
    continuations = [tokenizer.encode(start + tokenizer.quote(valid_text(label)) + end) for label in labels]
    logprobs = model.score_continuations(prompt, continuations)
    highest = max(logprobs)
    weights = [math.exp(logprob - highest) for logprob in logprobs]
    total = sum(weights)
    best = logprobs.index(highest)
    return Answer(
        labels[best],
        finish_reason="stop",
        prompt_tokens=len(prompt.ids),
        completion_tokens=len(continuations[best]),
        confidence=round(1 / total, 4),
        probabilities={label: weight / total for label, weight in zip(labels, weights)},
    )
