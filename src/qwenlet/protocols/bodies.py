"""What the request bodies of every API are made of.

A body is validated once and never changed. Its lists stop at their first fault, and a field that may be a string or a
list is brought to one shape before it is validated, since a union would try a list once for each of its members.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo, model_validator

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.report import listed
from qwenlet.core.validation import Record, explain
from qwenlet.protocols.limits import MAX_NAME_LENGTH, MAX_RECORDS

MOST_NAMED = 20  # unused fields in a notice


Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]
Part = str | Json  # of a message, as `chat.messages` reads it


def at_most(limit: int) -> BeforeValidator:
    """Annotates a list with the most items that it may have, which is checked before any of them."""

    def check(value: object, info: ValidationInfo) -> object:
        if isinstance(value, list) and len(value) > limit:
            raise RequestError(f"{info.field_name} has {len(value):,} items, and may have {limit:,}. Send fewer.")
        return value

    return BeforeValidator(check)


def shorthand(spell_out: Callable[[str], object]) -> BeforeValidator:
    """Annotates a field that may be given as a string, with what that string stands for."""
    return BeforeValidator(lambda value: spell_out(value) if isinstance(value, str) else value)


class Body(Record):
    """A request's body or a part of one. Null means absent, and unknown keys are passed over, as clients expect."""

    model_config = ConfigDict(extra="ignore")

    @classmethod
    def read(cls, body: Json) -> Self:
        """Validates a whole body. Raises RequestError for the first fault."""
        try:
            return cls.model_validate(body, context=itertools.count(1))
        except ValidationError as error:
            raise RequestError(explain(error)) from None

    @model_validator(mode="before")
    @classmethod
    def _count(cls, data: Any, info: ValidationInfo) -> Any:
        """The context of the validation numbers the records of one body."""
        if info.context and next(info.context) > MAX_RECORDS:
            raise RequestError(f"The body has more than {MAX_RECORDS:,} messages, blocks and items. Send fewer.")
        return data


@dataclass(frozen=True)
class Unsupported:
    """A field whose meaning this server cannot honour."""

    fix: str
    off: tuple[object, ...] = ()  # values that ask for nothing, besides false, 0 and empty ones


class AccountedBody(Body):
    """An object of which every key is accounted for: it is declared, has no effect, is refused, or gets a notice."""

    NO_EFFECT: ClassVar[frozenset[str]] = frozenset()  # docs/api.md lists them
    UNSUPPORTED: ClassVar[Mapping[str, Unsupported]] = {}

    unknown_keys: tuple[str, ...] = ()  # filled in by the validator

    @model_validator(mode="before")
    @classmethod
    def _account_for_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        declared = {field.alias or name for name, field in cls.model_fields.items()}
        unknown = []
        for key, value in data.items():
            if key in cls.UNSUPPORTED:
                unsupported = cls.UNSUPPORTED[key]
                if value and value not in unsupported.off:
                    raise RequestError(f"{key} is not supported. {unsupported.fix}")
            elif value is not None and key not in declared and key not in cls.NO_EFFECT:
                unknown.append(key)
        return data | {"unknown_keys": unknown}

    def notices(self) -> list[str]:
        """Tells the client which of its fields were not used, if any."""
        unused = self._unused()
        if not unused:
            return []
        return [f"This server does not use these fields: {listed_names(unused)}."]

    def _unused(self) -> list[str]:
        unused = list(self.unknown_keys)
        for name, value in self:
            if isinstance(value, AccountedBody):
                unused += [f"{name}.{key}" for key in value._unused()]
        return unused


class ExchangeBody(AccountedBody):
    """The body of a request that generates."""

    model: Annotated[str, Field(max_length=MAX_NAME_LENGTH)] | None = None
    stream: bool = False


def listed_names(names: list[str]) -> str:
    """Names that a client chose, shortened to fit in a sentence."""
    return listed([name[:80] for name in dict.fromkeys(names)], MOST_NAMED)


def inline(kind: str, base64: str) -> Json:
    """An image, video or file that came as base64. Its format is found from its bytes."""
    url = base64 if base64.startswith("data:") else f"data:;base64,{base64}"
    return {"type": kind, kind: url}
