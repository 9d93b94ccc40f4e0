"""What is asked of a document, and the values, evidence and problems that its readings come to."""

import datetime
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from propcache import cached_property
from pydantic import TypeAdapter

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.extract.checks import Check, is_iban, is_plausible
from qwenlet.extract.evidence import Evidence, Reading, Readings
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.jobs.typed import kind_of_field, map_values
from qwenlet.schema.reading import Schema, read_schema
from qwenlet.schema.shapes import Field
from qwenlet.tables.printed import Kind, only_printed, parse_printed
from qwenlet.tables.rows import is_among
from qwenlet.tables.spelling import Spelling

OWN_COLUMNS = ("row", "answer", "error", "notices", "finish_reason", "needs_review", "problems", "checked", "evidence")
_READING = TypeAdapter(Reading)


@dataclass
class Extraction:
    """One document's values."""

    value: Any  # a dict, or the type that was given as the schema if the values fit it
    evidence: dict[str, Evidence] = field(default_factory=dict)  # by a field's name or path
    problems: list[str] = field(default_factory=list)
    file: str | None = None
    checked: bool = False  # by a person
    notices: list[str] = field(default_factory=list)  # about what the model was not given

    @property
    def needs_review(self) -> bool:
        """Whether it has a problem."""
        return bool(self.problems)

    def doubt(self, names: Iterable[str], problem: str) -> None:
        """Notes a problem with some fields."""
        self.problems.append(problem)
        for name in names:
            if name in self.evidence:
                self.evidence[name] = replace(self.evidence[name], status="doubtful")


@dataclass(frozen=True)
class Form:
    """The fields to fill in, and the rules that they must keep."""

    format: RowFormat  # whose prompt says more of what is wanted
    rules: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not self.fields.members:
            raise RequestError('extract needs a schema with fields, such as --schema "supplier, total float".')
        if taken := [name for name in self.fields.members if is_among(name, OWN_COLUMNS)]:
            raise RequestError(f"extract has a column {taken[0]} of its own. Give that field another name.")
        self.checks  # noqa: B018  (a bad rule is refused at once)

    def __getstate__(self) -> Json:
        return {"format": self.format, "rules": self.rules}

    @property
    def fields(self) -> Field:
        """What the schema says."""
        return self.format.answer

    @cached_property
    def schema(self) -> Schema:
        """The schema itself."""
        return read_schema(self.format.options.answer_schema)

    @cached_property
    def checks(self) -> list[Check]:
        """The rules, parsed."""
        return [Check(rule, self.fields) for rule in self.rules]

    def filled(self, readings: Readings, spelling: Spelling | None) -> Extraction:
        """Parses and checks the readings. Without a `spelling`, what could be read in two ways is no problem yet."""
        result = Extraction(None)
        known = Spelling(None, self.format.date_order).over(spelling or Spelling(None))

        def parsed(path: str, reading: Reading, field: Field) -> Any:
            result.evidence[path] = reading.evidence
            if reading.problem:
                result.doubt([path], f"{path}: {reading.problem}.")
            kind = kind_of_field(field)
            try:
                value = _parse(reading.text, kind, known)
            except ValueError as error:
                is_ambiguous = kind and only_printed(str(reading.text), kind)
                if spelling or not is_ambiguous:
                    result.doubt([path], f"{path}: {error}.")
                return None
            if fault := _fault(path, value, field):
                result.doubt([path], f"{path}: {fault}.")
            return value

        result.value = map_values(parsed, readings, self.fields)
        self._settle_objects(result, result.value, self.fields, "")
        for check in self.checks:
            if fault := check.fault(result.value):
                result.doubt(check.names, fault)
        if (
            spelling
            and not result.problems
            and (reason := self.schema.why_not(without_omitted(result.value, self.fields)))
        ):
            result.problems.append(reason)
        return result

    def _settle_objects(self, result: Extraction, value: Json, field: Field, path: str) -> None:
        """Names what is required and absent. An optional object of which nothing was found is null."""
        for name, inner in field.members.items():
            place = f"{path}.{name}" if path else name
            is_optional = "null" in inner.types or name not in field.required
            if inner.members and is_optional and all(item is None for item in value[name].values()):
                value[name] = None
            elif inner.members:
                self._settle_objects(result, value[name], inner, place)
            elif inner.item:
                if not value[name]:
                    result.evidence[place] = Evidence("absent")
                for index, item in enumerate(value[name] if inner.item.members else ()):
                    self._settle_objects(result, item, inner.item, f"{place}[{index}]")
            if place in result.evidence and result.evidence[place].status == "absent" and not is_optional:
                result.doubt([place], f"{place}: it was not found.")


def _parse(text: Any, kind: Kind | None, spelling: Spelling) -> Any:
    return parse_printed(text, kind, spelling) if kind and isinstance(text, str) else text


def _fault(path: str, value: Any, field: Field) -> str | None:
    """The checks that need no rule."""
    if value is not None and field.is_date and not is_plausible(datetime.date.fromisoformat(value)):
        return f"{value} is no plausible date"
    if isinstance(value, str) and "iban" in path.rpartition(".")[2].lower().split("_") and not is_iban(value):
        return f"{value!r:.80} is no valid IBAN"
    return None


def without_omitted(value: Any, field: Field) -> Any:
    """Returns a value without the nulls of fields that may be left out, but may not be null."""
    if isinstance(value, list) and field.item:
        return [without_omitted(item, field.item) for item in value]
    if not (isinstance(value, dict) and field.members):
        return value
    kept = (name for name, inner in field.members.items() if value.get(name) is not None or "null" in inner.types)
    return {name: without_omitted(value.get(name), field.members[name]) for name in kept}


def stored_readings(readings: Readings, fields: Field) -> Json:
    """Returns readings as JSON data."""
    stored: Json = map_values(lambda _, reading, __: asdict(reading), readings, fields)
    return stored


def loaded_readings(stored: Json, fields: Field) -> Readings:
    """Undoes `stored_readings`."""
    return map_values(lambda _, reading, __: _READING.validate_python(reading), stored, fields)
