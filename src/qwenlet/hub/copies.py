"""Where the quantized copies of models are kept, and how they are named.

A copy is `SOURCE-RECIPE-PLACE-CONTENT.gguf`: the name of its source's folder or GGUF file, the recipe, a hash of that
one's path, and a hash of the weights.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import xxhash

from qwenlet.core.files import home

CACHE_VERSION = 1
COPY_NAME = re.compile(r"(?P<name>.*)-(?P<place>[0-9a-f]{8})-[0-9a-f]{16}\.gguf", re.DOTALL)


@dataclass(frozen=True)
class QuantizedCopy:
    name: str  # of its source's folder, and the recipe
    path: Path
    size_bytes: int


def copies_folder() -> Path:
    return home() / f"quantized-v{CACHE_VERSION}"


def copy_stem(source: Path, recipe: str) -> str:
    """How the names begin of all copies that this folder has had in this recipe."""
    return f"{source.resolve().name[:80]}-{recipe}-{_place(source)}"


def seal_path(copy: Path) -> Path:
    """The file beside a copy that holds its checksums."""
    return copy.with_suffix(".seal")


def quantized_copies(source: Path | None = None) -> list[QuantizedCopy]:
    """All the copies, or those of one folder."""
    copies = []
    for path in sorted(copies_folder().glob("*.gguf")):
        match = COPY_NAME.fullmatch(path.name)
        if match and (source is None or match["place"] == _place(source)):
            copies.append(QuantizedCopy(match["name"], path, path.stat().st_size))
    return copies


def _place(source: Path) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(source.resolve()))[:8]
