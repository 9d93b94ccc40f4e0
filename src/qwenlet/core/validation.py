"""Typed records for what users give, validated once by pydantic, with errors that name the value and the fix."""

import math
import numbers
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator
from pydantic_core import CoreSchema, core_schema

from qwenlet.core.errors import RequestError

UNMET = "unmet_requirement"  # the type of the errors that `Must` and `Between` raise
UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}
NUMBER = r"\d{1,20}(?:\.\d{1,20})?"
PART = re.compile(rf"({NUMBER})({'|'.join(UNIT_SECONDS)})")


@dataclass(frozen=True)
class Must:
    """Annotates a field with what it must be, in words. They replace pydantic's errors for that field."""

    be: str

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.custom_error_schema(handler(source), UNMET, custom_error_message=self.be)


@dataclass(frozen=True)
class Between:
    """Annotates an int or a float with its range, ends included. NumPy's numbers count as numbers."""

    low: float = -math.inf
    high: float = math.inf

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(source)
        requirement = "a whole number" if source is int else "a number"
        if self.low > -math.inf:
            schema["ge"] = self.low  # type: ignore[index]
            requirement += f" from {self.low} up" if self.high == math.inf else f" from {self.low}"
        if self.high < math.inf:
            schema["le"] = self.high  # type: ignore[index]
            requirement += f" to {self.high}"
        checked = core_schema.custom_error_schema(schema, UNMET, custom_error_message=requirement)
        return core_schema.no_info_before_validator_function(_as_python_number, checked)


def _as_python_number(value: object) -> object:
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    return value


def explain(error: ValidationError) -> str:
    """Describes the first fault in one sentence."""
    fault = error.errors(include_url=False)[0]
    place = ".".join(map(str, fault["loc"]))[:200]
    if fault["type"] == UNMET:
        return f"{place} must be {fault['msg']}, not {reprlib.repr(fault['input']):.40}."
    if isinstance(cause := fault.get("ctx", {}).get("error"), RequestError):
        return str(cause)
    return f"{place or 'The body'}: {fault['msg']}."


class Record(BaseModel):
    """Cannot be changed once it is made. A field that is given as None keeps its default."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=(), defer_build=True)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Validates what a user gave, and raises RequestError for the first fault."""
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for name in given:
            if name not in known:
                raise RequestError(f"{name} is not a setting. These are: {', '.join(known)}.")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise RequestError(explain(error)) from None

    def is_given(self, name: str) -> bool:
        """Whether a field was set, as opposed to left at its default."""
        return name in self.model_fields_set

    def over(self, defaults: Self) -> Self:
        """Returns a copy that takes from `defaults` the fields that were not given."""
        return defaults.model_copy(update={name: getattr(self, name) for name in self.model_fields_set})

    @model_validator(mode="before")
    @classmethod
    def _drop_nones(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        return {name: value for name, value in data.items() if value is not None}


def parse_duration(given: object, what: str) -> float:
    """Returns the seconds in a number, or in a text such as 90s or 1h30m. Less than zero, or `never`, is infinity."""
    if isinstance(given, int | float) and not isinstance(given, bool):
        return math.inf if not 0 <= given < 1e18 else float(given)
    text = given.strip().lower() if isinstance(given, str) else ""
    if text == "never":
        return math.inf
    unsigned = text.removeprefix("-")
    if re.fullmatch(NUMBER, unsigned):
        seconds = float(unsigned)
    elif len(unsigned) < 100 and re.fullmatch(f"(?:{PART.pattern})+", unsigned):
        seconds = sum(float(number) * UNIT_SECONDS[unit] for number, unit in PART.findall(unsigned))
    else:
        raise RequestError(f"{what} must be a number of seconds or a time such as 30m or 1h30m, or -1 for never.")
    return math.inf if seconds and unsigned != text else seconds
