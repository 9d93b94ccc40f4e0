"""A TOML file in place of a command's flags."""

import tomllib
from pathlib import Path
from typing import Any

import typer

from qwenlet.core.errors import RequestError


def load_config(ctx: typer.Context, path: Path | None) -> Path | None:
    """Makes the file's values the defaults of the flags that its keys name, so that a flag still wins."""
    if path is None or ctx.resilient_parsing:
        return path
    flags = {
        spelling.removeprefix("--"): parameter
        for parameter in ctx.command.params
        for spelling in parameter.opts
        if spelling.startswith("--") and spelling != "--config"
    }
    defaults = {}
    for key, value in _read(path).items():
        parameter = flags.get(key.replace("_", "-"))
        if parameter is None:
            raise RequestError(f"{path} sets {key!r}, which is no flag of this command. These are: {', '.join(flags)}.")
        defaults[str(parameter.name)] = _as_typed(path, key, value, parameter.multiple)
    ctx.default_map = defaults
    return path


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.expanduser().read_text("utf-8-sig"))
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Check --config.") from error
    except UnicodeDecodeError as error:
        raise RequestError(f"{path} is not UTF-8, which TOML must be. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise RequestError(f'{path} is not valid TOML: {error}. Write lines such as model = "4b".') from error


def _as_typed(path: Path, key: str, value: object, repeatable: bool) -> str | list[str]:
    """The value as it would be typed after its flag, so that the flag's own checks apply to it."""
    values = value if isinstance(value, list) and repeatable else [value]
    if not all(isinstance(item, str | int | float) for item in values):
        wanted = "a value or a list of values" if repeatable else "one value"
        raise RequestError(f"In {path}, {key} must be {wanted}. Change it.")
    return list(map(str, values)) if repeatable else str(value)
