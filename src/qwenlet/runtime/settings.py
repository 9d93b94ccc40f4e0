"""The settings with which a model is loaded, and those that may follow its name."""

import os
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self, TypedDict

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ModelWrapValidatorHandler,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from qwenlet.core.config import KV_TYPES
from qwenlet.core.errors import RequestError
from qwenlet.core.validation import Between, Must, Record
from qwenlet.engine.sampling import Sampling
from qwenlet.hub.catalog import base_model
from qwenlet.hub.locate import named_preset
from qwenlet.hub.names import DEFAULT_MODEL
from qwenlet.hub.presets import Preset
from qwenlet.quantize.convert import RECIPES

CHOICES = {"quant": (*RECIPES, "none"), "kv_cache": KV_TYPES}
SWITCH = {"on": True, "true": True, "yes": True, "off": False, "false": False, "no": False}
SAMPLED = [name for name in Sampling.model_fields if name != "logit_bias"]
# What may follow a model's name, as in `4b,think=off`.
PER_REPLY = ("think", "think_budget", "max_tokens", *SAMPLED)
PER_MODEL = ("quant", "context", "adapter", "kv_cache", "mmproj")


def _name_of(model: object) -> object:
    return os.fspath(model) if isinstance(model, PathLike) else model


def _path_or_none(given: object) -> object:
    """An empty string, as from an unset shell variable, names no path."""
    return _name_of(given) or None


def _expand_user(path: Path | None) -> Path | None:
    return path.expanduser() if path else None


Count = Annotated[int, Between(1)]
Switch = Annotated[bool, Must("true or false")]
OptionalPath = Annotated[Path | None, Must("a path"), BeforeValidator(_path_or_none), AfterValidator(_expand_user)]


class LoadKeywords(TypedDict, total=False):
    """The keyword arguments of `qwenlet.load`, for editors and type checkers. None means the default."""

    context: int | None
    kv_cache: str | None
    speculate: bool
    prefix_cache: bool
    cache_memory: int | None
    cache_dir: str | PathLike[str] | None
    cache_dir_size: int
    cache_openings: bool
    max_streams: int
    file_template: bool
    source: str | None
    mmproj: str | PathLike[str] | None
    exact_vision: bool
    adapter: str | PathLike[str] | None
    device: str | None


class Settings(Record):
    """Which model to load, and how. docs/python.md explains each setting. Sizes are in bytes.

    With an adapter and no model, the model is the one that the adapter names. If the model is a preset's name, it
    becomes the preset's model, and the preset supplies the settings that are not given.
    """

    model: Annotated[str, Must("a name or a path"), BeforeValidator(_name_of)] = DEFAULT_MODEL
    quant: str | None = None
    threads: int | None = None
    context: Count | None = None
    kv_cache: str | None = None
    speculate: Switch = True
    prefix_cache: Switch = True
    cache_memory: Count | None = None
    cache_dir: OptionalPath = None
    cache_dir_size: Count = 10 * 10**9
    cache_openings: Switch = False
    max_streams: Count = 16
    file_template: Switch = False
    source: str | None = None
    mmproj: OptionalPath = None
    exact_vision: Switch = False
    adapter: OptionalPath = None
    device: str | None = None

    _preset: Preset | None = PrivateAttr(None)

    @model_validator(mode="wrap")
    @classmethod
    def _resolve_a_preset(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        name = given.get("model") if isinstance(given, Mapping) else None
        preset = named_preset(name) if isinstance(name, str) else None
        if not preset:
            return validate(given)
        own = {key: value for key, value in given.items() if value is not None}
        settings = validate(preset.settings | own | {"model": preset.model})
        settings._preset = preset
        return settings

    @model_validator(mode="before")
    @classmethod
    def _default_to_the_adapter_s_base(cls, given: Any) -> Any:
        if not isinstance(given, Mapping) or given.get("model") is not None:
            return given
        adapter = _path_or_none(given.get("adapter"))
        if not isinstance(adapter, str):
            return given
        return {**given, "model": base_model(Path(adapter))}

    @field_validator("quant", "kv_cache", mode="before")
    @classmethod
    def _one_of_the_choices(cls, value: Any, info: ValidationInfo) -> str:
        choices = CHOICES[str(info.field_name)]
        if str(value).lower() not in choices:
            raise RequestError(f"{info.field_name} must be one of {', '.join(choices)}, not {value!r}.")
        return str(value).lower()

    @property
    def preset(self) -> Preset | None:
        """The preset by which the model was named. It has the system text, and the defaults for replies."""
        return self._preset

    @property
    def exact(self) -> bool:
        """Whether everything runs at the stored precision."""
        return self.quant == "none"

    @property
    def kv_type(self) -> str:
        """The type of the KV cache."""
        return self.kv_cache or ("f32" if self.exact else "f16")


def reply_options(written: Mapping[str, str]) -> dict[str, Any]:
    """The options for replies among the settings that follow a model's name."""
    return {name: _reply_option(name, written[name]) for name in PER_REPLY if name in written}


def _reply_option(name: str, text: str) -> object:
    try:
        if name == "think":
            return SWITCH[text.lower()]
        if name in SAMPLED and Sampling.model_fields[name].annotation is float:
            return float(text)
        return int(text)
    except (KeyError, ValueError):
        raise RequestError("A model's settings look like think=off,max_tokens=500,temperature=0.7. Check -m.") from None
