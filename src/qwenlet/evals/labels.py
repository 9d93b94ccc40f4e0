"""Recognizes tasks whose answers are labels, and counts which label is taken for which."""

from collections.abc import Iterable, Sequence
from typing import Any

from qwenlet.evals.matching import affirmed
from qwenlet.jobs.prompts.choices import normal
from qwenlet.tables.rows import as_text

MOST_LABELS = 30
LONGEST_LABEL = 60  # characters
OTHER = "(other)"  # an answer that is no one label

Confusion = dict[str, dict[str, int]]  # how often each expected label got each answer


def distinct_labels(values: Iterable[Any]) -> list[str]:
    """Returns the different values, if they are few and short, and otherwise none."""
    labels: dict[str, str] = {}
    for value in values:
        text = as_text(value)
        labels.setdefault(normal(text), text)
        if isinstance(value, dict | list | float) or text.startswith(("{", "[")):
            return []
        if len(text) > LONGEST_LABEL or len(labels) > MOST_LABELS:
            return []
    return sorted(labels.values())


def picked_label(text: str, labels: Sequence[str]) -> str:
    """Returns the one label that an answer is or names."""
    same = [label for label in labels if normal(label) == normal(text)]
    named = same or affirmed(text, labels)
    return named[0] if len(named) == 1 else OTHER


def confusion_matrix(pairs: Sequence[tuple[str, str]], labels: Sequence[str]) -> Confusion:
    """Counts pairs of an expected label and a picked one."""
    columns = [*labels, OTHER] if any(picked == OTHER for _, picked in pairs) else labels
    matrix = {label: dict.fromkeys(columns, 0) for label in labels}
    for expected, picked in pairs:
        if expected in matrix:
            matrix[expected][picked] += 1
    return matrix
