"""An output of several files, such as a model or an adapter, which is replaced as a whole or not at all."""

import json
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pydantic import TypeAdapter

from qwenlet.checkpoint.adapter import MTP_HEAD, SETTINGS, TEMPLATE, WEIGHTS
from qwenlet.checkpoint.safetensors_model import INDEX, SIDE_FILES
from qwenlet.core.errors import RequestError
from qwenlet.core.writer import OTHER_OUTPUT, file_digest, require_replaceable, write_text, writing_output

CONFIG = "config.json"
DIGESTS = ".qwenlet-files-v1.json"
FORCE = f"{OTHER_OUTPUT}, or add --force to replace it"
SHARD = re.compile(r"model((\.safetensors)?-\d+-of-\d+)?\.safetensors")

NewFile = Callable[[str], Path]  # given a file's name, the path at which to write it


@contextmanager
def writing_together(folder: Path, main: str, prepare: Callable[[dict[str, Path]], list[Path]]) -> Iterator[NewFile]:
    """Yields the maker of new files, which take their places in the folder only when all of them are whole.

    `prepare` is given them first. It may raise to keep the old ones, and returns those to delete. The file `main` is
    absent while the others move, so a mixture of old and new is never taken for a model.
    """
    files: dict[str, Path] = {}
    with ExitStack() as stack:

        def new_file(name: str) -> Path:
            if name not in files:
                files[name] = stack.enter_context(writing_output(folder / name, force=True))
            return files[name]

        new_file(main)  # the first to be opened is the last to move
        yield new_file
        stale = prepare(files)
        with suppress(OSError):  # there is no such file yet, or its file system has no modes
            shutil.copymode(folder / main, files[main])
        for path in ((folder / main).resolve(), *stale):
            path.unlink(missing_ok=True)


class OutputFolder:
    """The folder for a model or an adapter. A hidden file in it has the digests of what qwenlet wrote there."""

    def __init__(self, path: Path, main: str, force: bool = False) -> None:
        """`main` is the model's or the adapter's settings. `force` also replaces files that are not qwenlet's."""
        if path.exists() and not path.is_dir():
            raise RequestError(f"{path} is a file, and the output is a folder. Choose another -o.")
        self.path = path
        self._main = main
        self._force = force
        self._written: dict[str, list[str]] = {}
        with suppress(OSError, ValueError):
            self._written = TypeAdapter(dict[str, list[str]]).validate_json((path / DIGESTS).read_bytes())

    def require_free(self, names: Collection[str], fix: str = OTHER_OUTPUT) -> None:
        """Raises if a user's file has one of these names, or would be read as a part of the new output."""
        for path in self._contents():
            name = path.name
            can_force = name in names or name in (INDEX, WEIGHTS, MTP_HEAD) or SHARD.fullmatch(name)
            if (name in names or self._is_part(path)) and not (can_force and self._force):
                require_replaceable(path, self._written.get(name, ()), fix if can_force else OTHER_OUTPUT)

    @contextmanager
    def writing(self) -> Iterator[NewFile]:
        """Yields the maker of new files. They replace the earlier output, of which no other file stays."""
        digests: dict[str, list[str]] = {}

        def prepare(files: dict[str, Path]) -> list[Path]:
            digests.update({name: [file_digest(path)] for name, path in files.items()})
            stale = [path for path in self._contents() if path.name not in files and self._is_stale(path)]
            self.require_free(files)
            # After a kill, each file may be the old or the new.
            self._record(self._written | {name: self._written.get(name, []) + digests[name] for name in files})
            return stale

        with writing_together(self.path, self._main, prepare) as new_file:
            yield new_file
        self._record(digests)

    def _contents(self) -> list[Path]:
        return sorted(self.path.glob("*"))

    def _is_part(self, path: Path) -> bool:
        """Whether qwenlet or transformers would read the file along with the new output."""
        if self._main == SETTINGS:
            return path.name in (SETTINGS, WEIGHTS, MTP_HEAD, TEMPLATE, CONFIG)
        return path.name in (*SIDE_FILES, INDEX, SETTINGS) or path.match("model*.safetensors")

    def _is_stale(self, path: Path) -> bool:
        if self._is_part(path):
            return True
        return path.name in self._written and path.is_file() and file_digest(path) in self._written[path.name]

    def _record(self, digests: dict[str, list[str]]) -> None:
        write_text(self.path / DIGESTS, json.dumps(digests, indent=1))
        self._written = digests
