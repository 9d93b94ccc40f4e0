"""Losses over a vocabulary of a quarter of a million, computed a few rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Protocol

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from qwenlet.core.tensors import Floats
from qwenlet.train.examples import Example
from qwenlet.train.student import Student

PIECE_LOGITS = 1 << 25  # 128 MiB, of which a few copies are alive at once


class Teacher(Protocol):
    """A model whose distribution the student learns."""

    num_tokens: int

    def logits(self, example: Example, consume: Callable[[Floats], None]) -> None:
        """Passes on the rows for the example's trained tokens, in order and a few at a time."""


@dataclass(frozen=True)
class Objective:
    """Cross-entropy, or with a teacher KL(teacher || student), or reversed KL(student || teacher)."""

    teacher: Teacher | None = None
    reverse: bool = False
    drafts: bool = True  # whether the MTP head learns to pick the student's likeliest token


@dataclass(frozen=True)
class LossSums:
    """Sums over some examples. The counts are floats too, since processes add them up in one tensor."""

    loss: float = 0
    num_tokens: float = 0  # that are trained
    num_right: float = 0  # of those, that the student ranks first
    num_accepted: float = 0  # of those, where the MTP head agrees with the student
    num_examples: float = 0
    num_exact: float = 0  # examples whose tokens are all right

    def __add__(self, other: "LossSums") -> "LossSums":
        return LossSums(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other))))


def micro_batches(examples: Sequence[Example], most_tokens: int) -> Iterator[list[Example]]:
    """Groups examples of like length, up to this many tokens with their padding."""
    batch: list[Example] = []
    for example in sorted(examples, key=lambda example: len(example.ids)):
        if batch and (len(batch) + 1) * len(example.ids) > most_tokens:
            yield batch
            batch = []
        batch.append(example)
    if batch:
        yield batch


def accumulate(student: Student, examples: Sequence[Example], objective: Objective, training: bool) -> LossSums:
    """Sums the loss over the examples' trained tokens, and when training adds its gradient to the parameters'."""
    pieces = _Pieces(student, examples, objective, training)
    if objective.teacher:
        for example in examples:
            objective.teacher.logits(example, lambda taught: pieces.take(len(taught), taught))
    rows_per_piece = max(1, PIECE_LOGITS // len(student.head.weight))
    while pieces.num_left:
        pieces.take(min(rows_per_piece, pieces.num_left))
    pieces.backpropagate()
    replies = pieces.is_right.split([int(example.trained.sum()) for example in examples])  # type: ignore[no-untyped-call]
    return LossSums(
        loss=pieces.loss,
        num_tokens=len(pieces.is_right),
        num_right=int(pieces.is_right.sum()),
        num_accepted=pieces.num_accepted,
        num_examples=len(examples),
        num_exact=sum(bool(reply.all()) for reply in replies),
    )


class _CutOutput:
    """A [trained tokens, width] output at which gradients stop until all its rows have theirs."""

    def __init__(self, output: torch.Tensor) -> None:
        self._output = output
        self._gradient = torch.zeros_like(output)

    def piece(self, rows: slice) -> torch.Tensor:
        return self._output[rows].detach().requires_grad_(self._output.requires_grad)

    def keep_gradient(self, rows: slice, piece: torch.Tensor) -> None:
        if piece.grad is not None:
            self._gradient[rows] = piece.grad

    def backpropagate(self) -> None:
        if self._output.requires_grad:
            self._output.backward(self._gradient)  # type: ignore[no-untyped-call]


class _Pieces:
    """Takes one micro-batch's trained tokens through the output head, a piece at a time.

    Each piece's logits are freed before the next are made, and before the layers see any gradient.
    """

    def __init__(self, student: Student, examples: Sequence[Example], objective: Objective, training: bool) -> None:
        self._student = student
        self._reverse = objective.reverse
        self._training = training
        with torch.set_grad_enabled(training):
            hidden, drafted = student.outputs(examples, objective.drafts)
        self._hidden = _CutOutput(hidden)
        self._drafted = None if drafted is None else _CutOutput(drafted)
        labels = np.concatenate([example.ids[example.trained] for example in examples])
        self._labels = torch.tensor(labels, device=student.device).long()
        self.num_left = len(labels)
        self.is_right = torch.zeros_like(self._labels, dtype=torch.bool)
        self.loss = 0.0
        self.num_accepted = 0

    def take(self, num_rows: int, taught: Floats | None = None) -> None:
        """Handles the next rows, against the teacher's logits for them or else against the labels."""
        first = len(self._labels) - self.num_left
        rows = slice(first, first + num_rows)
        self.num_left -= num_rows
        with torch.set_grad_enabled(self._training):  # a teacher calls from its own thread
            best = self._take_student(rows, taught)
            if self._drafted:
                self._take_drafts(self._drafted, rows, best)

    def backpropagate(self) -> None:
        """Sends the gradients that the pieces left through the layers."""
        self._hidden.backpropagate()
        if self._drafted:
            self._drafted.backpropagate()

    def _take_student(self, rows: slice, taught: Floats | None) -> torch.Tensor:
        """Returns the student's likeliest tokens."""
        piece = self._hidden.piece(rows)
        logits = self._student.logits(piece)
        best = logits.argmax(1)
        if taught is None:
            loss = cross_entropy(logits, self._labels[rows], reduction="sum")
        else:
            loss = _divergence(logits, taught, self._reverse)
        del logits
        self.loss += loss.item()
        self.is_right[rows] = best == self._labels[rows]
        if loss.requires_grad:
            loss.backward()  # type: ignore[no-untyped-call]
        self._hidden.keep_gradient(rows, piece)
        return best

    def _take_drafts(self, drafted: _CutOutput, rows: slice, best: torch.Tensor) -> None:
        piece = drafted.piece(rows)
        logits = self._student.logits(piece, train_head=False)
        self.num_accepted += int((logits.argmax(1) == best).sum())
        if self._training:
            cross_entropy(logits, best, reduction="sum").backward()  # type: ignore[no-untyped-call]
        drafted.keep_gradient(rows, piece)


def _divergence(logits: torch.Tensor, taught: Floats, reverse: bool) -> torch.Tensor:
    """KL over the tokens that the teacher scores, summed over the rows."""
    student = logits[:, : taught.shape[1]].log_softmax(1)
    teacher = torch.tensor(taught).to(logits).log_softmax(1)
    if reverse:
        return (student.exp() * (student - teacher)).sum()
    return (teacher.exp() * (teacher - student)).sum()
