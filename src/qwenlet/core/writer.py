"""The one safe writer. A file is written whole or not at all, and a user's file is theirs.

`replacing` is for the files that qwenlet keeps for itself. The rest adds what every `-o` needs: it replaces
only what qwenlet wrote and nobody has changed since.
"""

import itertools
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import xxhash

from qwenlet.core.errors import RequestError, ResourceError
from qwenlet.core.files import writing_to
from qwenlet.core.report import notice

OTHER_OUTPUT = "choose another -o"
DIGESTS = ".qwenlet-files-v1.json"
MAX_NAME_BYTES = 247  # file systems allow 255, and SQLite adds "-journal"
PIECE_BYTES = 1 << 20
SCRATCH = re.compile(r"\.qwenlet-(?P<process>\d+)-[0-9a-f]{8}\.tmp")
SCRATCH_MODE = 0o777 if os.name == "nt" else 0o700  # there, a file would take a private folder's rights with it
OPEN_FILES_ARE_LOCKED = os.name == "nt"
REPLACE_WAITS_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)  # a virus scanner lets go within moments

NewFile = Callable[[str], Path]  # given a file's name, the path at which to write it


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
    path: Path, written: Collection[str] = (), record: Callable[[str], object] | None = None
) -> Iterator[Path]:
    """Yields a path to write to, whose file then becomes a user's output. Raises as `require_replaceable` does.

    That is checked again at the end, so an edit that is saved meanwhile stays. `record` is given the new file's digest
    before it takes its place. Whoever stores that knows the output after a kill, whether it is the old or the new.
    """

    def prepare(files: dict[str, Path]) -> list[Path]:
        if record:
            record(file_digest(files[path.name]))
        require_replaceable(path, written)
        return []

    require_replaceable(path, written)
    with writing_together(path, prepare) as new_file:
        yield new_file(path.name)


@contextmanager
def writing_together(main: Path, prepare: Callable[[dict[str, Path]], list[Path]]) -> Iterator[NewFile]:
    """Yields the maker of an output's new files, which take their places only when all of them are whole.

    `prepare` is given them first. It may raise to keep the old ones, and returns those to delete. The `main` file is
    absent while any others move, so a mixture of old and new is never taken for a whole output.
    """
    files: dict[str, Path] = {}
    with writing_to(main.parent, OTHER_OUTPUT), ExitStack() as stack:

        def new_file(name: str) -> Path:
            path = main.with_name(name)
            if path.exists() and not path.is_file():
                raise RequestError(f"{path} is not an ordinary file, so it cannot be replaced. Choose another -o.")
            if name not in files:
                files[name] = stack.enter_context(_temporary(path))
            return files[name]

        new_file(main.name)  # the first to be opened is the last to move
        yield new_file
        for name, temporary in files.items():
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            _copy_mode(main.with_name(name), temporary)
        stale = prepare(files)
        for path in [main.resolve(), *stale] if stale or len(files) > 1 else ():
            path.unlink(missing_ok=True)
        for name, temporary in reversed(files.items()):
            _replace(temporary, main.with_name(name))


class OutputFiles:
    """A main file and those that go with it. A hidden file beside them has the digests of what qwenlet wrote."""

    def __init__(self, main: Path, digests: Path | None = None) -> None:
        self.main = main
        self.digests = digests or main.with_name(fitting_name(f".{main.name}", DIGESTS))
        self.written: dict[str, list[str]] = {}
        with suppress(OSError, ValueError, TypeError, AttributeError):  # then no file counts as qwenlet's
            self.written = {name: list(known) for name, known in json.loads(self.digests.read_bytes()).items()}

    def is_unchanged(self, path: Path) -> bool:
        """Whether a file is there as qwenlet wrote it."""
        return path.name in self.written and path.is_file() and file_digest(path) in self.written[path.name]

    def require_free(self, names: Collection[str], fix: str = OTHER_OUTPUT) -> None:
        """Raises if a user's file has one of these names."""
        for name in names:
            require_replaceable(self.main.with_name(name), self.written.get(name, ()), fix)

    def stale(self, names: Collection[str]) -> list[Path]:
        """Returns the files of the earlier output that one with these names leaves over."""
        return [path for path in self._earlier() if path.name not in names and self.is_unchanged(path)]

    def claim(self, path: Path) -> None:
        """Lets a file be replaced. Unless it is as qwenlet wrote it, a copy is kept."""
        if path.is_file() and not self.is_unchanged(path):
            digest = file_digest(path)
            notice("%s may have edits of yours, so it is kept as %s.", path, keep_copy(path))
            self._record(self.written | {path.name: [digest]})

    @contextmanager
    def writing(self) -> Iterator[NewFile]:
        """Yields the maker of new files. They replace the earlier output, and any file that is the same as they are."""
        digests: dict[str, list[str]] = {}

        def prepare(files: dict[str, Path]) -> list[Path]:
            digests.update({name: [file_digest(path)] for name, path in files.items()})
            for name in files.keys() - self.written:
                if (path := self.main.with_name(name)).is_file() and [file_digest(path)] == digests[name]:
                    self.written[name] = digests[name]
            self.require_free(files)
            # After a kill, each file may be the old or the new.
            self._record(self.written | {name: self.written.get(name, []) + digests[name] for name in files})
            return self.stale(files)

        with writing_together(self.main, prepare) as new_file:
            yield new_file
        self._record(digests)

    def _earlier(self) -> list[Path]:
        return [self.main.with_name(name) for name in self.written if name and name == Path(name).name]

    def _record(self, digests: dict[str, list[str]]) -> None:
        write_text(self.digests, json.dumps(digests, indent=1))
        self.written = digests


def keep_copy(path: Path) -> Path:
    """Copies a file to `NAME.edited-1`, or to the next number that is free, and returns the copy."""
    names = (fitting_name(path.stem, f".edited-{number}{path.suffix}") for number in itertools.count(1))
    copy = next(candidate for candidate in map(path.with_name, names) if not candidate.exists())
    with writing_output(copy) as temporary:
        shutil.copy2(path, temporary)
    return copy


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, whose file takes the place and the mode of `path` if the block succeeds."""
    with _temporary(path) as temporary:
        yield temporary
        _copy_mode(path, temporary)
        _replace(temporary, path)


def write_text(path: Path, text: str) -> None:
    """Writes a UTF-8 file whole or not at all."""
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


@contextmanager
def _temporary(path: Path) -> Iterator[Path]:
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


def _copy_mode(path: Path, temporary: Path) -> None:
    with suppress(OSError):  # there is no such file yet, or its file system has no modes
        shutil.copymode(path, temporary)
        if os.name != "nt":
            shutil.chown(temporary, group=path.stat().st_gid)


def _replace(temporary: Path, path: Path) -> None:
    """Moves a file into place. A link stays a link, and what it points to is replaced."""
    for seconds in (0, *REPLACE_WAITS_SECONDS):
        if seconds:
            time.sleep(seconds)
        try:
            temporary.replace(path.resolve())
            return
        except PermissionError:
            if not OPEN_FILES_ARE_LOCKED:
                raise
    raise FileInUse(f"{path} is open in another program, or read-only. Close that program, and run the command again.")
