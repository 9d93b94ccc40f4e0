"""Fills a prompt in from a row. A cell's text stays text: it is never searched for placeholders or markup."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from qwenlet.core.json import Json

# Braces around quotes, colons or line breaks are an example of JSON, and {{name}} is the text {name}.
PLACEHOLDER = re.compile(r"\{\{(?P<literal>[^{}\n]*)\}\}|\{(?P<column>[^{}\"':\n]*[^\W_][^{}\"':\n]*)\}")

Piece = str | Json  # text, or the part that attaches a file


def columns_in(template: str) -> list[str]:
    """Returns the columns that a template places."""
    return [match["column"].strip() for match in PLACEHOLDER.finditer(template) if match["column"]]


def filled(template: str, cell: Callable[[str], Sequence[Piece]]) -> Iterator[Piece]:
    """Yields a template's text, with what `cell` gives for each column in its place."""
    done = 0
    for match in PLACEHOLDER.finditer(template):
        yield template[done : match.start()]
        if match["column"]:
            yield from cell(match["column"].strip())
        else:
            yield f"{{{match['literal']}}}"
        done = match.end()
    yield template[done:]


def content_of(pieces: Sequence[Piece]) -> Any:
    """Returns a message's content: a string, or a list of parts if a file is among the pieces."""
    if all(isinstance(piece, str) for piece in pieces):
        return "".join(map(str, pieces))
    return [{"type": "text", "text": piece} if isinstance(piece, str) else piece for piece in pieces if piece]
