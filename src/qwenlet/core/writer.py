"""The one safe writer. A file is written whole or not at all, and a user's file is theirs.

`replacing` is for the files that qwenlet keeps for itself. `writing_output` adds what every `-o` needs: it replaces
only what qwenlet wrote and nobody has changed since.
"""

import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import xxhash

from qwenlet.core.errors import RequestError, ResourceError
from qwenlet.core.files import writing_to

OTHER_OUTPUT = "choose another -o"
MAX_NAME_BYTES = 247  # file systems allow 255, and SQLite adds "-journal"
PIECE_BYTES = 1 << 20
SCRATCH = re.compile(r"\.qwenlet-(?P<process>\d+)-[0-9a-f]{8}\.tmp")
SCRATCH_MODE = 0o777 if os.name == "nt" else 0o700  # there, a file would take a private folder's rights with it
OPEN_FILES_ARE_LOCKED = os.name == "nt"
REPLACE_WAITS_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)  # a virus scanner lets go within moments


class FileInUse(ResourceError, PermissionError):
    """Another program keeps a file from being replaced."""


class OutputChanged(RequestError):
    """An output holds something that qwenlet did not write."""


def file_digest(path: Path) -> str:
    """Returns a hash of a file's bytes."""
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while piece := file.read(PIECE_BYTES):
            digest.update(piece)
    return digest.hexdigest()


def fitting_name(stem: str, ending: str) -> str:
    """Joins the two into a file's name. A stem that is too long for that is cut, and told apart by its hash."""
    encoded = os.fsencode(stem)
    room = MAX_NAME_BYTES - len(os.fsencode(ending))
    if len(encoded) <= room:
        return stem + ending
    mark = f"~{xxhash.xxh32_hexdigest(encoded)}"
    return encoded[: room - len(mark)].decode(errors="ignore") + mark + ending


def require_replaceable(path: Path, written: Collection[str] = (), fix: str = OTHER_OUTPUT) -> None:
    """Raises OutputChanged if there is something at `path` other than a file with one of the `written` digests."""
    if not path.exists() or (written and path.is_file() and file_digest(path) in written):
        return
    state = "was changed after qwenlet wrote it" if written else "exists"
    raise OutputChanged(f"{path} {state}, so it is left as it is. Move it away, or {fix}.")


@contextmanager
def writing_output(
    path: Path,
    written: Collection[str] = (),
    *,
    force: bool = False,
    fix: str = OTHER_OUTPUT,
    record: Callable[[str], object] | None = None,
) -> Iterator[Path]:
    """Yields a path to write to, whose file then becomes a user's output. Raises as `require_replaceable` does.

    That is checked again at the end, so an edit that is saved meanwhile stays. `record` is given the new file's digest
    before it takes its place. Whoever stores that knows the output after a kill, whether it is the old or the new.
    """
    with writing_to(path.parent, OTHER_OUTPUT):
        if not force:
            require_replaceable(path, written, fix)
        elif path.exists() and not path.is_file():
            raise RequestError(f"{path} is not an ordinary file, so it cannot be replaced. Choose another -o.")
        with temporary_beside(path) as temporary:
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            if record:
                record(file_digest(temporary))
            if not force:
                require_replaceable(path, written, fix)
            _replace(temporary, path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, whose file takes the place and the mode of `path` if the block succeeds."""
    with temporary_beside(path) as temporary:
        yield temporary
        _replace(temporary, path)


def write_text(path: Path, text: str) -> None:
    """Writes a UTF-8 file whole or not at all."""
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


@contextmanager
def temporary_beside(path: Path) -> Iterator[Path]:
    """Yields a path of the same name in a private folder beside it. A writer may keep other files there too."""
    folder = path.resolve().parent
    _remove_leftovers(folder)
    scratch = folder / f".qwenlet-{os.getpid()}-{uuid.uuid4().hex[:8]}.tmp"
    scratch.mkdir(SCRATCH_MODE)
    try:
        yield scratch / path.name
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@cache
def _remove_leftovers(folder: Path) -> None:
    """Deletes the private folders of writers that were killed. It looks once, since a folder may be large."""
    for path in folder.glob(".qwenlet-*.tmp"):
        with suppress(OSError):
            match = SCRATCH.fullmatch(path.name)
            if match and not _has_run_since(int(match["process"]), path.stat().st_mtime):
                shutil.rmtree(path)


def _has_run_since(process_id: int, moment: float) -> bool:
    import psutil

    try:
        process = psutil.Process(process_id)
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() <= moment + 2  # FAT rounds times
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)


def _replace(temporary: Path, path: Path) -> None:
    """Moves a file into place. A link stays a link, and what it points to is replaced."""
    target = path.resolve()
    with suppress(OSError):  # there is no such file yet, or its file system has no modes
        shutil.copymode(target, temporary)
        if os.name != "nt":
            shutil.chown(temporary, group=target.stat().st_gid)
    for seconds in (0, *REPLACE_WAITS_SECONDS):
        if seconds:
            time.sleep(seconds)
        try:
            temporary.replace(target)
            return
        except PermissionError:
            if not OPEN_FILES_ARE_LOCKED:
                raise
    raise FileInUse(f"{path} is open in another program, or read-only. Close that program, and run the command again.")
