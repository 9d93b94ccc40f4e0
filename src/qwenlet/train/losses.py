"""Losses over a vocabulary of a quarter of a million, computed a few rows at a time."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from qwenlet.core.tensors import Floats
from qwenlet.train.examples import Example
from qwenlet.train.student import Student

PIECE_LOGITS = 1 << 25  # 128 MiB, of which a few copies are alive at once

Totals = Counter[str]  # sums over tokens or examples; `loss` and `kl` are floats


class Teacher(Protocol):
    num_tokens: int

    def logits(self, example: Example, consume: Callable[[Floats], None]) -> None:
        """Passes on the rows for the example's trained tokens, in order and a few at a time."""


@dataclass(frozen=True)
class Objective:
    """Cross-entropy, or with a teacher KL(teacher || student), or reversed KL(student || teacher)."""

    teacher: Teacher | None = None
    reverse: bool = False
    drafts: bool = True  # whether the MTP head learns to pick the student's likeliest token


def micro_batches(examples: Sequence[Example], most_tokens: int) -> Iterator[list[Example]]:
    """Examples of like length go together, up to this many tokens with their padding."""
    batch: list[Example] = []
    for example in sorted(examples, key=lambda example: len(example.ids)):
        if batch and (len(batch) + 1) * len(example.ids) > most_tokens:
            yield batch
            batch = []
        batch.append(example)
    if batch:
        yield batch


def accumulate(student: Student, examples: Sequence[Example], objective: Objective, training: bool) -> Totals:
    """When training, adds the gradient of the loss summed over the examples' trained tokens."""
    with torch.set_grad_enabled(training):
        whole = [output for output in student.outputs(examples, objective.drafts) if output is not None]
    # Each piece's gradient stops here, and its logits are freed before the layers see any of it.
    gradients, totals, done = [torch.zeros_like(output) for output in whole], Totals(), 0
    labels = torch.tensor(np.concatenate([e.ids[e.trained] for e in examples]), device=student.device).long()
    right = torch.zeros_like(labels, dtype=torch.bool)

    def take(count: int, taught: Floats | None = None) -> None:
        nonlocal done
        rows, done = slice(done, done + count), done + count
        with torch.set_grad_enabled(training):  # a teacher calls from its own thread
            inputs = [output[rows].detach().requires_grad_(output.requires_grad) for output in whole]
            logits = student.logits(inputs[0])
            best = logits.argmax(1)
            if taught is None:
                loss = torch.nn.functional.cross_entropy(logits, labels[rows], reduction="sum")
            else:
                ours, theirs = (
                    logits[:, : taught.shape[1]].log_softmax(1),
                    torch.tensor(taught).to(logits).log_softmax(1),
                )
                first, second = (ours, theirs) if objective.reverse else (theirs, ours)
                loss = (first.exp() * (first - second)).sum()
            totals.update({"loss": loss.item()})
            right[rows] = best == labels[rows]
            del logits
            if loss.requires_grad:
                loss.backward()  # type: ignore[no-untyped-call]
            for drafted in inputs[1:]:
                guesses = student.logits(drafted, train_head=False)
                totals.update(accepted=int((guesses.argmax(1) == best).sum()))
                if training:
                    torch.nn.functional.cross_entropy(guesses, best, reduction="sum").backward()  # type: ignore[no-untyped-call]
        for gradient, piece in zip(gradients, inputs):
            if piece.grad is not None:
                gradient[rows] = piece.grad

    if teacher := objective.teacher:
        for example in examples:
            teacher.logits(example, lambda rows: take(len(rows), rows))
    while done < len(labels):
        take(min(max(1, PIECE_LOGITS // len(student.head.weight)), len(labels) - done))
    for output, gradient in zip(whole, gradients):
        if output.requires_grad:
            output.backward(gradient)  # type: ignore[no-untyped-call]
    replies = right.split([int(example.trained.sum()) for example in examples])  # type: ignore[no-untyped-call]
    totals.update(tokens=len(labels), right=int(right.sum()), examples=len(examples))
    totals.update(exact=sum(bool(reply.all()) for reply in replies))
    return totals
