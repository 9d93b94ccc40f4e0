"""Finds the model that an adapter was trained on, for a user who has named only the adapter."""

import re
from pathlib import Path

from qwenlet.checkpoint.adapter_config import adapter_folder, named_base
from qwenlet.core.errors import ModelError
from qwenlet.core.report import notice
from qwenlet.hub.catalog import find_local
from qwenlet.hub.locate import existing_path
from qwenlet.hub.names import DEFAULT_MODEL, read_name

IN_HUB_CACHE = re.compile(r"models--(?P<owner>[\w.-]+?)--(?P<name>[\w.-]+)[/\\]snapshots[/\\]")


def base_model(adapter: Path, may_guess: bool = True) -> str:
    """The name or path of an adapter's base, or the default model if it names none.

    With `may_guess`, a base that is not here gives way to the default model, if that is.
    """
    folder = adapter_folder(adapter)
    base = named_base(folder)
    if not base:
        return DEFAULT_MODEL
    if existing_path(base) or read_name(base):
        return base
    cached = IN_HUB_CACHE.search(base)  # of the machine that trained it
    if cached:
        return f"{cached['owner']}/{cached['name']}"
    problem = f"The adapter in {folder} was trained on {base!r:.200}, which is not on this machine."
    if not (may_guess and find_local(DEFAULT_MODEL)):
        raise ModelError(f"{problem} Name that model with -m.")
    notice("%s Trying %s; -m names another.", problem, DEFAULT_MODEL)
    return DEFAULT_MODEL
