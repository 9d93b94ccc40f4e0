"""The one reader that turns a row into messages, so that a model is tested on exactly what it is trained on."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from qwenlet.chat.messages import read_messages, read_tools
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.report import notice
from qwenlet.jobs.prompts import chats
from qwenlet.jobs.prompts.choices import CHOICE_COLUMNS, listed_choices, read_choices
from qwenlet.jobs.prompts.expected import ANSWER_COLUMNS
from qwenlet.jobs.prompts.files import MEDIA_COLUMNS, FileColumns, entries, exists, with_files_from
from qwenlet.jobs.prompts.format import Piece, RowFormat, columns_in, content_of, filled
from qwenlet.jobs.tasks import Task
from qwenlet.tables.folders import kind_of
from qwenlet.tables.results import files_folder, input_column, is_batch_output, without_apostrophes
from qwenlet.tables.rows import Row, Table, as_text, is_among, is_filled, structured
from qwenlet.tables.spelling import read_number

CHAT_COLUMNS = ("messages", "conversations", "conversation")
QUESTION_COLUMNS = ("prompt", "question", "instruction", "input", "query", "user", "problem", "text")
BESIDE_THE_QUESTION = ("system", "history", "input")
MEANT_FOR_THE_MODEL = (
    *CHAT_COLUMNS,
    *BESIDE_THE_QUESTION,
    *MEDIA_COLUMNS,
    *CHOICE_COLUMNS,
    *("prompt", "question", "instruction", "query", "problem", "text", "tools", "functions"),
    *("system prompt", "instructions", "context", "passage", "document", "documents", "attachment", "audio"),
)
PAGE_COLUMN = "page"
TOTAL = re.compile(r"(grand |sub)?totals?:?|(sum|summe|gesamt):?", re.IGNORECASE)


def likely_columns(given: RowFormat, with_answers: bool = True) -> list[str]:
    """Returns the columns by which a table's header is recognized."""
    asking = [*CHAT_COLUMNS, *QUESTION_COLUMNS] if given.prompt is None else columns_in(given.prompt)
    if all(is_among(name, [PAGE_COLUMN]) for name in asking):
        asking += MEDIA_COLUMNS
    if not with_answers:
        return [*asking, *given.media]
    answering = given.expected or [*ANSWER_COLUMNS, *given.answer.members]
    return [*asking, *given.media, *answering]


class QuestionReader:
    """Reads the questions of one table."""

    def __init__(self, table: Table, given: RowFormat, holds_answers: bool = False) -> None:
        """Raises if the table lacks what the format names.

        In a batch output that `holds_answers` to grade or learn, a placeholder means the input's column. In one that a
        further job builds on, it means the answer's field of that name, unless this job asks for that field again.
        """
        self.table = table
        self._given = given
        self._holds_answers = holds_answers
        self._reported_total = False
        self._is_output = is_batch_output(table)
        self._guidance = given.guidance
        self._system = self._system_template()
        self._placed = [self._column(name) for name in columns_in(given.prompt or "")]
        table.require(self._placed + [self._column(name) for name in columns_in(self._system)])
        candidates = map(self._column, (*CHAT_COLUMNS, *QUESTION_COLUMNS))
        self._candidates = [name for name in candidates if not is_among(name, given.expected)]
        self._asking = self._placed if given.prompt is not None else self._asking_columns()
        self.files = FileColumns(table, list(map(self._column, given.media)), self._file_candidates())
        if given.needs_question and not (self._asking or self.files.names):
            raise RequestError(
                f"The prompt names no column, so every row would ask the same. Add one, as in {{{table.columns[0]}}}."
            )

    @property
    def columns(self) -> list[str]:
        """The columns that go into the messages."""
        used = [*self._asking, *self.files.names, *map(self._column, columns_in(self._system))]
        if self._given.prompt is None:
            used += [self._column(name) for name in (*BESIDE_THE_QUESTION, *CHOICE_COLUMNS)]
        if any(self._offers_tools(row) for row in self.table.sample):
            used.append("tools")
        return used

    def report_unused(self, also_used: Sequence[str] = (), also_meant: Sequence[str] = ()) -> None:
        """Names the columns that look meant for the model, and that it does not get, and a row of units."""
        self._report_units()
        used = [*self.columns, *also_used]
        unused = [name for name in self.table.columns if not is_among(name, used)]
        meant = [name for name in unused if self._looks_meant(name, (*MEANT_FOR_THE_MODEL, *also_meant))]
        if meant:
            notice(
                "%s: these columns are not used: %s. To use one, place it in --prompt or --system as {%s}, "
                "or name it with --media or --expected.",
                *(self.table.name, ", ".join(meant), meant[0]),
            )

    def cleaned(self, row: Row) -> Row:
        """Returns a row without what its file's format added to it."""
        if self._is_output:
            return replace(row, values=without_apostrophes(row.values))
        return row

    def read(self, row: Row) -> Task:
        """Returns a cleaned row's task, or raises RequestError with what is wrong with the row."""
        if row.error:
            raise RequestError(row.error)
        self._report_if_total(row)
        original = row
        if self.table.null_padded or chats.has_null_parameters(row.get("tools")):
            row = self._unpadded(row)
        system = content_of(list(filled(self._system, lambda name: [as_text(row.get(self._present(row, name)))])))
        if self._given.prompt is None:
            choices = read_choices(row)
            messages = self._from_columns(row, choices)
            messages = chats.with_system(messages, as_text(row.get(self._column("system"))), "")
        else:
            choices = []
            messages = [self._from_template(row, self._given.prompt)]
        messages = chats.with_system(messages, system, self._guidance)
        replies: list[Json] = []
        while len(messages) > 1 and messages[-1].get("role") == "assistant":
            replies.insert(0, messages.pop())
        options = self._given.options
        if tools := self._tools(row):
            options = options.model_copy(update={"tools": tools})
        return Task(messages, options, row=original, choices=choices, replies=replies)

    def _report_units(self) -> None:
        """Names a first row that has words wherever the next rows have numbers."""
        first, *others = self.table.sample
        numeric = [name for name in first.values if others and all(_is_number(row.get(name)) for row in others)]
        cells = [first.get(name) for name in numeric if is_filled(first.get(name))]
        if cells and not any(map(_is_number, cells)):
            notice(
                "%s, %s looks like units (%.80s), and is read as a row. Delete it if it is none.",
                *(self.table.name, first.place, ", ".join(map(as_text, cells))),
            )

    def _report_if_total(self, row: Row) -> None:
        first = next((cell for cell in row.values.values() if is_filled(cell)), None)
        if isinstance(first, str) and len(row.values) > 1 and TOTAL.fullmatch(first) and not self._reported_total:
            self._reported_total = True
            notice(
                "%s, %s looks like a total, and is read as a row. Delete it if it is none.", self.table.name, row.place
            )

    def _column(self, name: str) -> str:
        if not self._is_output:
            return name
        if self._holds_answers or is_among(name, self._given.answer.members):
            return input_column(self.table.sample[0], name)
        return name

    def _present(self, row: Row, name: str) -> str:
        """Returns the column for a placeholder, and raises if this row lacks it."""
        column = self._column(name)
        if not row.has(column):
            raise RequestError(f"It has no {name!r}. Add that to the row.")
        return column

    def _system_template(self) -> str:
        """Without a prompt, braces in the system text that name no column are only text."""
        system = self._given.system or ""
        unknown = [name for name in columns_in(system) if not self.table.has(name)]
        if self._given.prompt is None and unknown:
            notice("%s has no column %s, so that stays in --system as it is.", self.table.name, ", ".join(unknown))
            for name in dict.fromkeys(unknown):
                system = system.replace(f"{{{name}}}", f"{{{{{name}}}}}")
        return system

    def _asking_columns(self) -> list[str]:
        """Returns the columns that hold the first rows' questions."""
        asking = (row.first_filled(self._candidates) for row in self.table.sample)
        found = list(dict.fromkeys(name for name in asking if name))
        if self._given.needs_question and not found:
            raise RequestError(
                f"{self.table.name} has no column named messages, prompt or question. {self.table.listing()} "
                f'Say what to ask, as in --prompt "Summarize: {{{self.table.columns[0]}}}".'
            )
        return found

    def _file_candidates(self) -> list[str]:
        """A prompt that places columns says which may be files. Otherwise the columns' names do."""
        conventional = [self._column(name) for name in MEDIA_COLUMNS if self.table.has(name)]
        if self._given.prompt is None:
            return conventional + [name for name in self._asking if not is_among(name, CHAT_COLUMNS)]
        if any(not is_among(name, [PAGE_COLUMN, self._column(PAGE_COLUMN)]) for name in self._placed):
            return self._placed
        return conventional

    def _looks_meant(self, column: str, names: Sequence[str]) -> bool:
        rows = [row for row in self.table.sample if is_filled(row.get(column))]
        if rows and is_among(column, names):
            return True
        cells = [(files_folder(self.table, row), entry) for row in rows for entry in entries(row.get(column))]
        return any(kind_of(cell) and exists(folder, cell) for folder, cell in cells)

    def _unpadded(self, row: Row) -> Row:
        shaped = (*CHAT_COLUMNS, "tools", "history", "prompt")
        cells = row.values.items()
        return replace(row, values={n: chats.without_nulls(v) if is_among(n, shaped) else v for n, v in cells})

    def _unplaced_files(self, row: Row, placed: Sequence[str]) -> list[Piece]:
        columns = [name for name in self.files.names if not is_among(name, placed)]
        return [piece for name in columns for piece in self.files.pieces(row, name)]

    def _from_template(self, row: Row, template: str) -> Json:
        """Files that the prompt does not place come after it, so that every row starts the same."""
        pieces = list(filled(template, lambda name: self.files.pieces(row, self._present(row, name))))
        return {"role": "user", "content": content_of(pieces + self._unplaced_files(row, self._placed))}

    def _from_columns(self, row: Row, choices: Sequence[str]) -> list[Json]:
        column = row.first_filled(self._candidates)
        if not (column or self._given.needs_question):
            return [{"role": "user", "content": content_of(self._unplaced_files(row, ()))}]
        if not column:
            raise RequestError("It has no messages and no question. Fill one in, or remove the row.")
        cell = row.get(column)
        history = []
        if is_among(column, CHAT_COLUMNS):
            messages = chats.read_turns(cell)
        elif isinstance(cell, list) and not is_among(column, self.files.names):  # trl's prompt, which is only context
            messages = [turn | {"weight": 0} for turn in chats.read_turns(cell)]
        else:
            history = chats.read_history(row.get(self._column("history")))
            messages = [{"role": "user", "content": content_of(self._question_pieces(row, column, choices))}]
        files: list[Any] = self._unplaced_files(row, [column])
        if files:
            messages = chats.with_listed_files(messages, files)
        messages = with_files_from(files_folder(self.table, row), history + messages)
        read_messages(messages)
        return messages

    def _question_pieces(self, row: Row, column: str, choices: Sequence[str]) -> list[Piece]:
        pieces = self.files.pieces(row, column)
        more = self._column("input")
        if column != more and more in self._candidates and is_filled(row.get(more)):  # Alpaca's shape
            pieces += ["\n\n", *self.files.pieces(row, more)]
        return [*pieces, listed_choices(choices)]

    def _offers_tools(self, row: Row) -> bool:
        """A column `tools` may also be about hammers and saws."""
        if not self._given.row_tools or is_among("tools", self._placed):
            return False
        return "".join(as_text(row.get("tools"))[:100].split()).startswith(("[{", "{"))

    def _tools(self, row: Row) -> list[Json]:
        if self._offers_tools(row):
            return read_tools(structured(row.get("tools"), "tools"))
        return read_tools(self._given.options.tools)


def _is_number(cell: Any) -> bool:
    return any(read_number(as_text(cell), mark) is not None for mark in ".,")
