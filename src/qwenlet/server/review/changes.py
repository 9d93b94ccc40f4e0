"""One change by a reviewer, and what it makes of a field that another tab may have changed meanwhile."""

import json
from contextlib import suppress
from typing import Any, Literal

from pydantic import BaseModel

from qwenlet.core.json import Json
from qwenlet.documents.pages import PageBox
from qwenlet.extract.items import new_places
from qwenlet.jobs.typed import kind_of_field, map_values
from qwenlet.schema.shapes import Field
from qwenlet.tables.printed import Kind, only_printed, parse_printed
from qwenlet.tables.rows import as_text
from qwenlet.tables.spelling import Spelling, alternatives

Steps = list[str | int]  # from a row to one of its values, such as ["lines", 2, "amount"]

AS_IN_JSON = Spelling(".")
EXAMPLES = {"date": "2026-01-31", "number": "1234.50", "integer": "12"}


class Refusal(Exception):
    """A change that is not made. The reviewer may send one of the `choices` instead."""

    def __init__(self, message: str, choices: list[str] | None = None) -> None:
        super().__init__(message)
        self.choices = choices or []


class Picked(BaseModel):
    """Where a correction's words stand in the document."""

    quote: str
    page: int | None = None
    box: PageBox | None = None


class Change(BaseModel):
    """A page that gets no answer sends it again, so making it twice is the same as making it once."""

    key: str  # of the row
    action: Literal["set", "add", "remove", "accept", "reopen"]
    steps: Steps = []  # to the value, or to the item's place in its list
    seen: Any = None  # the whole field, as the page had it: the steps are those within that
    text: str = ""
    is_exact: bool = False  # the text is one of a refusal's choices
    replaces: list[str] = []  # what the page has sent for this value since it got `seen`
    picked: Picked | None = None
    item: Any = None  # to add; an empty one by default


def path_of(steps: Steps) -> str:
    """Returns steps as the evidence names them, such as `lines[2].amount`."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).removeprefix(".")


def shaped(value: Any, field: Field) -> Any:
    """Returns a copy of a value that has each of its objects and lists, though they be empty."""
    if field.members:
        given = value if isinstance(value, dict) else {}
        return given | {name: shaped(given.get(name), inner) for name, inner in field.members.items()}
    if field.item:
        return [shaped(item, field.item) for item in value] if isinstance(value, list) else []
    return value


def shown(value: Any) -> str:
    """Returns a value as its box on the page has it. Most numbers are amounts, so they get two decimals."""
    return f"{value:.2f}" if isinstance(value, float) and round(value, 2) == value else as_text(value)


def choices_of(field: Field) -> list[Any]:
    """Returns the values of a field that has only a few."""
    return [True, False] if field.is_bool else [value for value in dict.fromkeys(field.values) if value is not None]


def parsed(text: str, field: Field, spelling: Spelling) -> Any:
    """Returns the value that a reviewer means. An empty text is null."""
    text = text.strip()
    if not text:
        return None
    if choices := {shown(value): value for value in choices_of(field)}:
        same = [name for name in choices if name == text] or [name for name in choices if name.lower() == text.lower()]
        if not same:
            raise Refusal(f"{text!r:.80} is none of this field's choices.")
        return choices[same[0]]
    if kind := kind_of_field(field):
        return _printed(text, kind, spelling)
    if "string" in field.types:
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise Refusal(f"{text!r:.80} is no JSON, which this field holds.") from None


def _printed(text: str, kind: Kind, spelling: Spelling) -> Any:
    printed = only_printed(text, kind)
    try:
        value = parse_printed(text, kind, spelling)
    except ValueError as error:
        if printed and spelling.chosen(printed.readings) is None:
            either = alternatives(printed.readings)
            raise Refusal(f"{text!r:.80} could be {either}. Which is it?", either.split(" or ")) from None
        raise Refusal(f"{error}. Write one such as {EXAMPLES[kind]}.") from None
    value = float(value) if isinstance(value, float) else value
    before, _, after = text.partition(printed.text if printed else text)
    if before[-1:].isalpha() or after[:1].isalpha():  # a unit, or else a slip such as 12O
        raise Refusal(f"{text!r:.80} has a letter next to its digits. Is it {shown(value)}?", [shown(value)])
    return value


def changed(values: Json, change: Change, fields: Field, date_order: str | None) -> tuple[Any, Steps]:
    """Returns the whole field with the change made, and the steps to where that was. Raises Refusal."""
    name = change.steps[0] if change.steps else None
    if not (isinstance(name, str) and name in fields.members):
        raise Refusal("The job has no such field now.")
    own = fields.members[name]
    current = {name: shaped(values.get(name), own)}
    seen_holder: Any = {name: shaped(change.seen, own)}
    *outer, last = change.steps
    holder: Any = current
    field = fields
    steps: Steps = []
    for step in outer:
        place, field = _step(step, field, seen_holder, holder)
        holder, seen_holder = holder[place], seen_holder[step]
        steps.append(place)
    if change.action == "set":
        place, field = _step(last, field, seen_holder, holder)
        steps.append(place)
        _set(holder, place, seen_holder[last], change, field, Spelling(None, date_order))
    else:
        _add_or_remove(holder, seen_holder, last, change, field)
    return _without_empty_objects(current[name], own, name not in fields.required), steps


def _step(step: str | int, field: Field, seen: Any, current: Any) -> tuple[str | int, Field]:
    """Returns where a member or an item that the page saw is now, and its field."""
    if isinstance(step, str) and step in field.members:
        return step, field.members[step]
    if not (isinstance(step, int) and field.item):
        raise Refusal("The job has no such field now.")
    place = new_places(seen, current).get(step)
    if place is None:
        raise Refusal("Its line was removed elsewhere meanwhile.")
    return place, field.item


def _set(holder: Any, place: str | int, seen: Any, change: Change, field: Field, spelling: Spelling) -> None:
    if field.members or field.item:
        raise Refusal("The job has no such field now.")
    value = parsed(change.text, field, AS_IN_JSON if change.is_exact else spelling)
    expected = [seen, value]
    for text in change.replaces:
        try:
            expected.append(parsed(text, field, spelling))
        except Refusal as refusal:  # and the reviewer may have chosen among its readings
            with suppress(Refusal):
                expected += [parsed(choice, field, AS_IN_JSON) for choice in refusal.choices]
    if holder[place] not in expected:
        other = shown(holder[place])
        raise Refusal(f"It was changed to {other!r:.80} elsewhere meanwhile. Which is right?", [shown(value), other])
    holder[place] = value


def _add_or_remove(items: Any, seen: Any, index: str | int, change: Change, field: Field) -> None:
    if not (field.item and isinstance(index, int) and 0 <= index < len(seen) + (change.action == "add")):
        raise Refusal("The job has no such list now.")
    places = new_places(seen, items)
    if change.action == "remove":
        if items != seen[:index] + seen[index + 1 :] and index in places:
            del items[places[index]]
        return
    given = shaped(change.item, field.item)
    item = map_values(lambda _, leaf, own: parsed(shown(leaf), own, AS_IN_JSON), given, field.item)
    if items.count(item) <= seen.count(item):
        items.insert(places.get(index, len(items)), item)


def _without_empty_objects(value: Any, field: Field, may_be_left_out: bool) -> Any:
    """Undoes `shaped` for an optional object that has no value in it."""
    if field.item:
        return [_without_empty_objects(item, field.item, False) for item in value]
    if not field.members:
        return value
    for name, own in field.members.items():
        value[name] = _without_empty_objects(value[name], own, name not in field.required)
    is_optional = may_be_left_out or "null" in field.types
    return None if is_optional and all(cell is None for cell in value.values()) else value
