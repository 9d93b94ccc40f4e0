"""What the flags say about turning a row into a question."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from propcache import cached_property

from qwenlet.chat.options import Options
from qwenlet.core.json import Json
from qwenlet.schema.reading import read_schema
from qwenlet.schema.shapes import Field, Shapes

# Braces around quotes, colons or line breaks are an example of JSON, and {{name}} is the text {name}.
PLACEHOLDER = re.compile(r"\{\{(?P<literal>[^{}\n]*)\}\}|\{(?P<column>[^{}\"':\n]*[^\W_][^{}\"':\n]*)\}")

MAX_FIELD_DEPTH = 6

Piece = str | Json  # text, or the part that attaches a file


@dataclass(frozen=True)
class RowFormat:
    """The same format gives the same messages in `batch`, `eval`, `finetune` and `distill`."""

    prompt: str | None = None  # a template; without one, the columns' names say what is asked
    system: str | None = None
    media: Sequence[str] = ()  # the columns that name files, or `none`; by default they are guessed
    expected: Sequence[str] = ()  # the columns with the right answer; by default they are guessed
    options: Options = field(default_factory=Options)  # with the schema, the labels and the tools
    show_schema: bool | None = None  # by default, if there is a prompt
    row_tools: bool = True  # whether a column `tools` is offered to the model
    needs_question: bool = True  # answers that are only graded need none
    decimal_mark: str | None = None  # in the right answers; by default their cells tell
    dates: str | None = None  # likewise, the order in their dates
    date_order: str | None = None  # in the dates of the input; by default the input tells

    @cached_property
    def answer(self) -> Field:
        """What the schema says of the answer and of its fields."""
        shapes = Shapes(read_schema(self.options.answer_schema or True).normal)
        return shapes.outline(shapes.root, MAX_FIELD_DEPTH)

    @property
    def shows_schema(self) -> bool:
        """Whether the model is told the schema or the labels."""
        if self.show_schema is None:
            return self.prompt is not None or self.options.choices is not None
        return self.show_schema

    @property
    def guidance(self) -> str:
        """What the system message says about the form of the answer. Stored answers depend on its wording."""
        if not self.shows_schema:
            return ""
        if self.options.choices is not None:
            return "Answer with exactly one of these labels:\n" + "\n".join(self.options.choices)
        if self.options.answer_schema is not None:
            schema = json.dumps(read_schema(self.options.answer_schema).standard, ensure_ascii=False)
            return f"Answer with JSON that fits this schema:\n{schema}"
        return ""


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


def without_placeholders(template: str) -> str:
    """Returns what a template says beside its columns."""
    return "".join(map(str, filled(template, lambda _: []))).strip()
