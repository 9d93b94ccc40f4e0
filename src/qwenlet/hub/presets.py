"""Presets: names for models, each with its system text and settings. One is a JSON file in qwenlet's home."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import xxhash
from pydantic import ValidationError

from qwenlet.core.errors import ModelError, RequestError
from qwenlet.core.files import home, writing_to
from qwenlet.core.json import Json
from qwenlet.core.report import notice
from qwenlet.core.validation import Record
from qwenlet.core.writer import write_text
from qwenlet.hub.names import SIZES, name_key

VALID_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*(:\w[\w.-]*)?")
MAX_NAME_LENGTH = 200
PATH_SETTINGS = ("adapter", "mmproj")
SYSTEM_ROLES = ("system", "developer")


class Preset(Record):
    """One that is made from another gets a copy of its values, so that neither depends on the other."""

    version: Literal[1] = 1
    name: str
    model: str  # a name on a hub, or an absolute path; never a preset's name
    system: str = ""
    messages: list[dict[str, str]] = []  # example turns, each with its role and content
    options: Json = {}  # of a reply, such as `temperature` and `think`
    settings: Json = {}  # of loading, such as `context` and `adapter`
    license: str = ""

    @property
    def own_path(self) -> Path | None:
        """The model's file or folder, unless it is a download."""
        return Path(self.model) if Path(self.model).is_absolute() else None

    @property
    def paths(self) -> list[Path]:
        """Every file and folder that it names."""
        named = [Path(self.settings[name]) for name in PATH_SETTINGS if name in self.settings]
        return [self.own_path, *named] if self.own_path else named

    @property
    def is_only_a_name(self) -> bool:
        """Whether it changes nothing about its model."""
        return not (self.system or self.messages or self.options or self.settings)

    def changed(self, options: Mapping[str, Any], settings: Mapping[str, Any], **fields: Any) -> "Preset":
        """A copy with these options and settings over its own, and these fields in place of its own."""
        merged = {"options": {**self.options, **options}, "settings": {**self.settings, **settings}}
        return self.model_copy(update=fields | merged)

    def conversation(self, messages: str | Sequence[Mapping[str, Any]]) -> str | Sequence[Mapping[str, Any]]:
        """Opens a conversation with the system text, unless it has its own, and then with the example turns."""
        if not (self.system or self.messages):
            return messages
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        if not (isinstance(messages, Sequence) and messages):
            return messages  # for the reader of messages to refuse
        start = 0
        while start < len(messages) and isinstance(first := messages[start], Mapping):
            if first.get("role") not in SYSTEM_ROLES:
                break
            start += 1
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*(messages[:start] or system), *self.messages, *messages[start:]]


def presets_folder() -> Path:
    return home() / "presets-v1"


def preset_file(name: str) -> Path:
    """Where the preset of this name is kept. No part of a name can lead out of the folder."""
    key = name_key(name)
    readable = re.sub(r"[^a-z0-9]+", "-", key)[:60]
    return presets_folder() / f"{readable}-{xxhash.xxh3_64_hexdigest(ascii(key).encode())}.json"


def find_preset(name: str) -> Preset | None:
    """The preset with this name, in any case and with or without `:latest`."""
    return _read(preset_file(name), name)


def all_presets() -> list[Preset]:
    """Every preset, by name. One that cannot be read must not hide the others, so it is left out with a notice."""
    presets = []
    for path in sorted(presets_folder().glob("*.json")):
        try:
            presets.append(_read(path, path.name))
        except ModelError as error:
            notice("%s It is in %s.", error, path.parent)
    return [preset for preset in presets if preset]


def check_name(name: str) -> None:
    """Raises RequestError unless a preset may have this name."""
    if len(name) > MAX_NAME_LENGTH or not VALID_NAME.fullmatch(name):
        raise RequestError(
            f"{name!r:.80} cannot be a preset's name. Use at most {MAX_NAME_LENGTH} letters, digits, dots and dashes, "
            "as in mario or team/mario:v2."
        )
    if name.lower().partition(":")[0] in SIZES:
        raise RequestError(f"{name} is a size of Qwen3.5. Give the preset another name.")


def save_preset(preset: Preset) -> None:
    """Stores a preset, in place of any of the same name."""
    check_name(preset.name)
    with writing_to(presets_folder()):
        write_text(preset_file(preset.name), json.dumps(preset.model_dump(), indent=1))


def _read(path: Path, name: str) -> Preset | None:
    try:
        return Preset.model_validate(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, ValidationError):
        raise ModelError(
            f"The preset {name!r:.80} is damaged, or was made by a later qwenlet. Create it again, or upgrade."
        ) from None
