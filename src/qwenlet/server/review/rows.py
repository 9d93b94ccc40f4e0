"""A row as the page shows it: a line in the list, and a form with each value's evidence."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from qwenlet.core.json import Json
from qwenlet.extract.evidence import ABSENT, Evidence, Reading
from qwenlet.extract.results import Form
from qwenlet.jobs.batch.records import OutputRow
from qwenlet.jobs.typed import kind_of_field, map_values
from qwenlet.schema.shapes import Field
from qwenlet.server.review.changes import AS_IN_JSON, Steps, choices_of, path_of, shaped, shown
from qwenlet.tables.results import ATTACHMENT_COLUMN, FOLDER_COLUMN, NUMBER_COLUMN, is_marked
from qwenlet.tables.rows import Row, as_text

TITLE_CHARACTERS = 120


@dataclass(frozen=True)
class Problem:
    """A sentence, and the values that it is about."""

    text: str
    paths: list[str]


def values_of(row: OutputRow, form: Form) -> Json:
    """Returns a row's fields with their corrections."""
    return {name: row.corrections.get(name, row.record.get(name)) for name in form.fields.members}


def summary(row: OutputRow, form: Form) -> Json:
    """Returns a row's line in the list."""
    is_checked = bool(row.corrections) and is_marked(Row("", row.corrections)) and not row.unchecked
    problems = [] if is_checked else _sentences(row, form)
    return {
        "key": row.key,
        "number": row.record[NUMBER_COLUMN],
        "title": _title(row),
        "state": "checked" if is_checked else "doubtful" if problems else "open",
        "problem": problems[0][:TITLE_CHARACTERS] if problems else "",
    }


def details(row: OutputRow, form: Form) -> Json:
    """Returns all that the page shows of a row, apart from its document."""
    values = shaped(values_of(row, form), form.fields)
    evidence = row.record["evidence"]
    return summary(row, form) | {
        "values": values,
        "nodes": list(_nodes(values, form.fields, [], 0, evidence)),
        "problems": [asdict(Problem(text, _paths_in(text, form, evidence))) for text in _sentences(row, form)],
        "notices": row.record.get("notices") or "",
    }


def _title(row: OutputRow) -> str:
    names = [name for name in row.inputs if name != FOLDER_COLUMN]
    names = [name for name in ("file", ATTACHMENT_COLUMN) if name in names] or names[:1]
    cells = [as_text(row.record.get(name))[:TITLE_CHARACTERS] for name in names]
    return " › ".join(filter(None, cells)) or f"Row {row.record[NUMBER_COLUMN]}"


def _sentences(row: OutputRow, form: Form) -> list[str]:
    """Returns a row's problems. Once it is corrected, its values are checked again, and what is mended goes."""
    stored: list[str] = row.record["problems"]
    if not (row.corrections and row.corrections.keys() & form.fields.members):
        return stored
    evidence = row.record["evidence"]
    rechecked = tuple(f"The check {check.text} " for check in form.checks if not check.is_unique)
    standing = []
    for text in stored:
        path = text.partition(": ")[0]
        is_about_value = path in evidence or path.partition("[")[0] in form.fields.members
        if evidence.get(path, {}).get("status") == "doubtful" if is_about_value else not text.startswith(rechecked):
            standing.append(text)
    values = values_of(row, form)
    for name, field in form.fields.members.items():
        if (field.item or field.members) and values[name] and not isinstance(values[name], list | dict):
            standing.append(f"{name}: its cell in the file, {values[name]!r:.80}, is no valid JSON.")
    found = form.filled(map_values(_reading, shaped(values, form.fields), form.fields), AS_IN_JSON).problems
    told = {text.partition(": ")[0] for text in standing}
    return standing + [text for text in found if text.partition(": ")[0] not in told]


def _reading(_: str, value: Any, field: Field) -> Reading:
    if value is None:
        return ABSENT
    return Reading(as_text(value) if field.is_date else value, Evidence("corrected"))


def _paths_in(problem: str, form: Form, evidence: Json) -> list[str]:
    for check in form.checks:
        if problem.startswith(f"The check {check.text} "):
            return check.names
    starts = (problem.partition(": ")[0], problem.partition(" ")[0])
    return [start for start in starts if start in evidence or start in form.fields.members][:1]


def _nodes(value: Any, field: Field, steps: Steps, depth: int, evidence: Json) -> Iterator[Json]:
    """Yields a box for each value, and lists of them. The first `depth` steps are left out of the labels."""
    if field.members:
        for name, inner in field.members.items():
            yield from _nodes(value[name], inner, [*steps, name], depth, evidence)
        return
    path = path_of(steps)
    node = {"steps": steps, "path": path, "label": path_of(steps[depth:]), "description": field.description}
    if field.item:
        places = enumerate(value)
        items = [list(_nodes(item, field.item, [*steps, index], len(steps) + 1, evidence)) for index, item in places]
        yield node | {"items": items}
    else:
        yield node | {
            "text": shown(value),
            "kind": kind_of_field(field) or "text",
            "choices": [shown(choice) for choice in choices_of(field)],
            "evidence": evidence.get(path) or asdict(ABSENT.evidence),
        }
