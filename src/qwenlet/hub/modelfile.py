"""Ollama's description of a model, as a Modelfile or as the body of /api/create, and what it means for a preset."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field

from qwenlet.checkpoint.gguf_file import part_names, read_gguf
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.validation import Record
from qwenlet.hub.presets import Preset

SAME_NAME = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "seed", "stop", "think")
OPTIONS = {name: name for name in SAME_NAME} | {"repeat_penalty": "repetition_penalty", "num_predict": "max_tokens"}
ASKS_NOTHING = {"mirostat": 0, "typical_p": 1, "tfs_z": 1, "seed": -1, "num_ctx": 0}
PLAIN_TEMPLATE = "{{ .Prompt }}"
BUILT_IN_FORMAT = "qwen3.5"  # as Ollama's RENDERER and PARSER name it
ROLES = ("system", "user", "assistant")
TEXT_DIRECTIVES = ("system", "template", "renderer", "parser", "requires")
DIRECTIVE = re.compile(r"(?P<word>\S+)\s*(?P<rest>.*)", re.DOTALL)


class Modelfile(Record):
    """Its fields are those of /api/create."""

    model_config = ConfigDict(extra="ignore")

    base: str = Field("", alias="from")
    system: str = ""
    messages: list[Json] = []
    parameters: Json = {}
    license: str | list[str] = ""
    template: str = ""
    renderer: str = ""
    parser: str = ""
    quantize: str = ""

    def unsupported(self) -> list[str]:
        """The directives that cannot be honoured, by name."""
        names = []
        if self.template and not (self.template.strip() == PLAIN_TEMPLATE and self.renderer == BUILT_IN_FORMAT):
            names.append("TEMPLATE")
        for name, value in (("RENDERER", self.renderer), ("PARSER", self.parser)):
            if value not in ("", BUILT_IN_FORMAT):
                names.append(name)
        others = [name for name in self._asked() if name not in OPTIONS and name != "num_ctx"]
        return names + [f"PARAMETER {name:.40}" for name in others]

    def require_supported(self) -> None:
        """Raises RequestError, with the name of every directive that cannot be honoured."""
        if names := self.unsupported():
            raise RequestError(
                f"qwenlet cannot honour {', '.join(names[:20])}. Leave that out. A model has its own chat format, and "
                f"the parameters are num_ctx, {', '.join(OPTIONS)}."
            )

    def applied_to(self, base: Preset, name: str) -> Preset:
        """The preset that the supported directives make of a base."""
        asked = self._asked()
        options = {OPTIONS[key]: value for key, value in asked.items() if key in OPTIONS}
        if options.get("max_tokens") in (-2, -1, 0):  # Ollama's ways to set no limit, also over a base that has one
            options["max_tokens"] = None
        settings = {"context": asked["num_ctx"]} if "num_ctx" in asked else {}
        if self.quantize:
            settings["quant"] = self.quantize.lower()
        licenses = self.license if isinstance(self.license, str) else "\n".join(self.license)
        given = {"system": self.system, "messages": list(map(_example_turn, self.messages)), "license": licenses}
        return base.changed(options, settings, name=name, **{key: value for key, value in given.items() if value})

    def _asked(self) -> Json:
        parameters = self.parameters.items()
        return {name: value for name, value in parameters if value not in (None, ASKS_NOTHING.get(name))}


def _example_turn(message: Json) -> dict[str, str]:
    role = message.get("role")
    content = message.get("content") or ""
    if role not in ROLES or not isinstance(content, str) or message.get("images") or message.get("tool_calls"):
        raise RequestError(f"A MESSAGE must be plain text, with one of the roles {', '.join(ROLES)}.")
    return {"role": role, "content": content}


def parse_modelfile(text: str) -> tuple[Modelfile, list[str], str]:
    """Returns a Modelfile's values, what each FROM names, and what ADAPTER names."""
    fields: Json = {"parameters": {}, "messages": [], "license": []}
    sources = []
    adapter = ""
    for number, word, key, value in _directives(text):
        if word == "from":
            sources.append(value)
        elif word == "adapter" and not adapter:
            adapter = value
        elif word == "parameter" and key == "stop":
            fields["parameters"].setdefault(key, []).append(value)
        elif word == "parameter":
            fields["parameters"][key] = _parameter_value(value)
        elif word == "message":
            fields["messages"].append({"role": key, "content": value})
        elif word == "license":
            fields["license"].append(value)
        elif word in TEXT_DIRECTIVES:
            fields[word] = value
        else:
            raise RequestError(f"qwenlet cannot honour {word.upper():.40}, in line {number} of the Modelfile.")
    if not sources:
        raise RequestError("The Modelfile has no FROM line. Add one, such as FROM qwen3.5:4b.")
    return Modelfile.model_validate(fields), sources, adapter


def _directives(text: str) -> Iterator[tuple[int, str, str, str]]:
    """Each one's line number, word, key if it takes one, and value. A value in quotes may go on over several lines."""
    lines = enumerate(re.split(r"\r\n|\r|\n", text), 1)
    for number, line in lines:
        match = DIRECTIVE.fullmatch(line.lstrip())
        if not match or match["word"].startswith("#"):
            continue
        word = match["word"].lower()
        key = ""
        written = match["rest"]
        if word in ("parameter", "message") and (keyed := DIRECTIVE.fullmatch(written)):
            key, written = keyed.groups()
        while (value := _unquoted(written.strip())) is None:
            following = next(lines, None)
            if not following:
                raise RequestError(f"The quotes that open in line {number} of the Modelfile are never closed.")
            written += f"\n{following[1]}"
        yield number, word, key, value


def _unquoted(text: str) -> str | None:
    """The text without its quotes, or None while they are open."""
    for quotes in ('"""', '"'):
        if text.startswith(quotes):
            is_closed = len(text) >= 2 * len(quotes) and text.endswith(quotes)
            return text[len(quotes) : -len(quotes)] if is_closed else None
    return text


def _parameter_value(text: str) -> object:
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def parameters_of(options: Mapping[str, Any], context: int | None) -> list[tuple[str, Any]]:
    """Those of a preset's values that Ollama has parameters for, with one pair for each stop string."""
    pairs: list[tuple[str, Any]] = [("num_ctx", context)] if context else []
    for theirs, ours in OPTIONS.items():
        value = options.get(ours)
        if value is not None and theirs != "think":  # which Ollama's own reader would refuse
            pairs += [(theirs, item) for item in (value if isinstance(value, list) else [value])]
    return pairs


def write_modelfile(preset: Preset) -> str:
    """A Modelfile that gives the same preset again. It shows no path, so one that has any is made from itself."""
    is_told_in_full = preset.settings.keys() <= {"context", "source"} and "think" not in preset.options
    lines = [f"FROM {preset.model if is_told_in_full and not preset.paths else preset.name}"]
    if preset.system:
        lines.append(f'SYSTEM """{preset.system}"""')
    for name, value in parameters_of(preset.options, preset.settings.get("context")):
        shown = f'"""{value}"""' if isinstance(value, str) else json.dumps(value)
        lines.append(f"PARAMETER {name} {shown}")
    lines += [f'MESSAGE {message["role"]} """{message["content"]}"""' for message in preset.messages]
    return "\n".join(lines) + "\n"


def preset_of_files(name: str, files: Sequence[Path]) -> Preset:
    """A preset for the GGUF files of one model, among which its vision tower may be."""
    first_parts = [file for file in files if part_names(file.name)[0] == file.name]
    towers = [file for file in first_parts if read_gguf(file).metadata.get("general.architecture") == "clip"]
    models = [file for file in first_parts if file not in towers]
    if len(models) != 1 or len(towers) > 1:
        raise RequestError("FROM must name one model, and at most one vision file beside it.")
    return Preset(name=name, model=str(models[0]), settings={"mmproj": str(towers[0])} if towers else {})
