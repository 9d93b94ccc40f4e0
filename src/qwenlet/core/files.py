"""Where downloads live, and whether a folder can be written in."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qwenlet.core.errors import ResourceError
from qwenlet.core.report import human_bytes

OTHER_HOME = "set QWENLET_HOME to a folder on another disk"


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
    except ResourceError:
        raise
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
