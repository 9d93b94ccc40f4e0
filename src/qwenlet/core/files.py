"""Where downloads live, and writing files whole or not at all."""

import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qwenlet.core.errors import ResourceError
from qwenlet.core.report import human_bytes

OTHER_HOME = "set QWENLET_HOME to a folder on another disk"
OPEN_FILES_ARE_LOCKED = os.name == "nt"
REPLACE_WAITS_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)  # a virus scanner lets go within moments


class FileInUse(ResourceError, PermissionError):
    """Another program keeps a file from being replaced."""


def home() -> Path:
    """The folder for downloads, quantized copies and search indexes."""
    chosen = os.environ.get("QWENLET_HOME")
    if chosen:
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("qwenlet", appauthor=False)


@contextmanager
def writing_to(folder: Path, fix: str = OTHER_HOME) -> Iterator[None]:
    """Makes the folder, and explains a failure to write in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ResourceError(
            f"Cannot write in {folder}: {error.strerror or error}. Free some space there, check its permissions, "
            f"or {fix}."
        ) from error


def require_space(folder: Path, size_bytes: int, fix: str = OTHER_HOME) -> None:
    """Raises ResourceError unless the folder's disk has this much free."""
    free = shutil.disk_usage(folder).free
    if size_bytes > free:
        raise ResourceError(
            f"{human_bytes(size_bytes)} are needed in {folder}, and {human_bytes(free)} are free. "
            f"Free some space, or {fix}."
        )


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path that takes the place of `path` if the block succeeds.

    If another program keeps `path` open on Windows, FileInUse says where the new content was left.
    """
    temporary = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
    try:
        _replace(temporary, path)
    except FileInUse:
        raise
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


def _replace(temporary: Path, path: Path) -> None:
    for seconds in (0, *REPLACE_WAITS_SECONDS):
        if seconds:
            time.sleep(seconds)
        try:
            temporary.replace(path)
            return
        except PermissionError:
            if not OPEN_FILES_ARE_LOCKED:
                raise
    raise FileInUse(
        f"{path} is open in another program, or read-only. Close that program and run the command again, or rename "
        f"{temporary.name}, which lies beside it and has the new content."
    )


def write_text(path: Path, text: str) -> None:
    """Writes a UTF-8 file whole or not at all."""
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")
