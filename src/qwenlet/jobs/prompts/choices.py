"""Multiple-choice rows: their choices, and the letter of the right one."""

import string
import unicodedata
from collections.abc import Sequence
from typing import Any

from qwenlet.core.errors import RequestError
from qwenlet.tables.rows import Row, as_text, structured

CHOICE_COLUMNS = ("choices", "options")
LETTERS = string.ascii_uppercase
LETTERS_WITHOUT_CHOICES = 10  # that an answer may pick when the choices are part of the question's text


def normal(value: Any) -> str:
    """Returns a text without letter case, spacing, emphasis, or quotes and stops at its ends."""
    text = unicodedata.normalize("NFKC", as_text(value)).casefold().replace("’", "'").replace("−", "-")
    return " ".join(text.split()).strip(" \"'`*_").rstrip(" \"'`*_.!。")


def read_choices(row: Row) -> list[str]:
    """Returns the list under `choices` or `options`, or else the columns named A, B and so on."""
    column = row.first_filled(CHOICE_COLUMNS)
    if not column:
        return _lettered_columns(row)
    listed = row.get(column)
    if isinstance(listed, str):
        listed = structured(listed, "choices") if listed.lstrip().startswith("[") else listed.split("|")
    if not isinstance(listed, list) or len(listed) > len(LETTERS):
        raise RequestError("Its choices are not a list of up to 26. Write a JSON list, or put | between them.")
    return [as_text(choice).strip() for choice in listed]


def _lettered_columns(row: Row) -> list[str]:
    choices = []
    for letter in LETTERS:
        choice = as_text(row.get(letter))
        if not choice:
            break
        choices.append(choice)
    return choices if len(choices) > 1 else []


def listed_choices(choices: Sequence[str]) -> str:
    """Returns what follows a question that has these choices."""
    if not choices:
        return ""
    lines = "\n".join(f"{letter}. {choice}" for letter, choice in zip(LETTERS, choices))
    return f"\n\n{lines}\n\nAnswer with the letter only."


def letters_for(choices: Sequence[str]) -> str:
    """Returns the letters that an answer may pick."""
    return LETTERS[: len(choices) or LETTERS_WITHOUT_CHOICES]


def right_letter(expected: Any, choices: Sequence[str]) -> str | None:
    """Returns the letter for an expected answer that is a letter, a choice's text, or a JSON number from 0."""
    letters = list(letters_for(choices))
    texts = list(map(normal, choices))
    given = as_text(expected).strip()
    if given.strip("()") in letters:
        return given.strip("()")
    if normal(given) in texts:
        return letters[texts.index(normal(given))]
    if type(expected) is int and 0 <= expected < len(texts):
        return letters[expected]
    return given.upper() if given.upper() in letters else None
