"""The files that Ollama's client sends for `ollama create`. They are kept for as long as a preset uses them."""

import hashlib
import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from qwenlet.core.errors import RequestError
from qwenlet.core.files import writing_to
from qwenlet.core.writer import replacing
from qwenlet.hub.copies import quantized_copies
from qwenlet.hub.presets import Preset, presets_folder
from qwenlet.hub.repo import INSIDE_THE_FOLDER, link_or_copy
from qwenlet.hub.versions import delete, discard_copies

DIGEST = re.compile(r"sha256[:-](?P<hash>[0-9a-fA-F]{64})")
UNUSED_BLOB_SECONDS = 24 * 3600  # for its preset to be created


def blob_name(digest: str) -> str:
    """What Ollama calls the file that has this digest."""
    match = DIGEST.fullmatch(digest)
    if not match:
        raise RequestError("A digest must be sha256: and 64 hexadecimal digits.")
    return f"sha256-{match['hash'].lower()}"


def blob_path(digest: str) -> Path:
    return presets_folder() / "blobs" / blob_name(digest)


@contextmanager
def receiving_blob(digest: str) -> Iterator[Callable[[bytes], None]]:
    """Yields the function that takes a file's pieces. The file is kept only if it has this digest."""
    path = blob_path(digest)
    arrived = hashlib.sha256()
    with writing_to(path.parent), replacing(path) as temporary, temporary.open("wb") as file:

        def add(piece: bytes) -> None:
            arrived.update(piece)
            file.write(piece)

        yield add
        if blob_name(f"sha256:{arrived.hexdigest()}") != path.name:
            raise RequestError("The file that arrived has another digest. Send it again.")


def uploaded_folder(files: Mapping[str, str]) -> Path:
    """A folder that has these blobs under these names."""
    identity = hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()[:16]
    folder = (presets_folder() / "files" / identity).absolute()
    for name, digest in files.items():
        if not INSIDE_THE_FOLDER.fullmatch(name):
            raise RequestError(f"{name!r:.80} cannot be a file's name. Use letters, digits, dots and dashes.")
        if not ((folder / name).exists() or blob_path(digest).exists()):
            raise RequestError(f"{name} has not been sent. Post it to /api/blobs first.")
    for name, digest in files.items():
        if not (folder / name).exists():
            with writing_to((folder / name).parent), replacing(folder / name) as temporary:
                link_or_copy(blob_path(digest), temporary)
    return folder


def discard_uploads(unused: Preset, presets: list[Preset]) -> int:
    """Deletes those of a preset's uploaded files that none of the others uses, and returns their bytes."""
    kept = {folder for preset in presets for folder in _folders_of(preset)}
    stamps = set()
    size_bytes = 0
    for folder in _folders_of(unused) - kept:
        stamps |= {_stamp(file) for file in folder.rglob("*")}
        for model in (folder, *folder.rglob("*")):
            discard_copies(quantized_copies(model))
        size_bytes += delete(folder)
    for blob in (presets_folder() / "blobs").glob("sha256-*"):
        if _stamp(blob) in stamps or time.time() - blob.stat().st_mtime > UNUSED_BLOB_SECONDS:
            delete(blob)
    return size_bytes


def _folders_of(preset: Preset) -> set[Path]:
    uploads = (presets_folder() / "files").absolute()
    return {place for path in preset.paths for place in (path, *path.parents) if place.parent == uploads}


def _stamp(file: Path) -> tuple[int, int]:
    """What a blob has in common with a link to it, or a copy of it."""
    return file.stat().st_size, file.stat().st_mtime_ns
