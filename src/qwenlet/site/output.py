"""A site's folder, under the safe writer's rule: only what qwenlet wrote, and nobody has changed, is replaced."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import xxhash

from qwenlet.core.errors import RequestError
from qwenlet.core.files import writing_to
from qwenlet.core.report import listed, notice
from qwenlet.core.writer import DIGESTS, OTHER_OUTPUT, file_digest, require_replaceable, write_text, writing_output


class SiteFolder:
    """Files are named by their paths within it, with `/`. A hidden one has the digests of what qwenlet wrote."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise RequestError(f"{path} is a file, and a site is a folder. Choose another -o.")
        self.path = path
        self._known: dict[str, list[str]] = {}  # after a kill, a file may have its old digest or its new one
        self._current: dict[str, list[str]] = {}  # the files of the site that is being written
        with suppress(OSError, ValueError, TypeError, AttributeError):  # then no file counts as qwenlet's
            self._known = {name: list(known) for name, known in json.loads((path / DIGESTS).read_bytes()).items()}

    def require_free(self, files: Mapping[str, bytes | None]) -> None:
        """Raises if a user's file has one of these names, unless it has that very content."""
        for name, content in files.items():
            if content is None or not self._holds(name, content):
                require_replaceable(self.path / name, self._known.get(name, ()))

    def write(self, name: str, content: bytes) -> None:
        """Writes a file whole or not at all. One that has this content already is not touched."""
        self._current[name] = [xxhash.xxh3_128_hexdigest(content)]
        earlier = self._known.get(name, [])
        if self._holds(name, content):
            self._known[name] = self._current[name]
            return
        with writing_output(self.path / name, earlier, lambda new: self._record({name: [*earlier, new]})) as temporary:
            temporary.write_bytes(content)

    def finish(self) -> None:
        """Removes what earlier sites left over, but for the files that were changed since."""
        changed = []
        with writing_to(self.path, OTHER_OUTPUT):
            for name in sorted(self._known.keys() - self._current.keys()):
                if not self._remove(self.path / name, self._known[name]):
                    changed.append(name)
            self._known = {}
            self._record(self._current)
        if changed:
            notice("The site no longer uses %s, which you changed. They stay in %s.", listed(changed), self.path)

    def _holds(self, name: str, content: bytes) -> bool:
        path = self.path / name
        return path.is_file() and file_digest(path) == xxhash.xxh3_128_hexdigest(content)

    def _remove(self, path: Path, digests: Collection[str]) -> bool:
        """Removes a file and the folders that this empties, or returns False if it is not as qwenlet wrote it."""
        root = self.path.resolve()
        if not (path.is_file() and path.parent.resolve().is_relative_to(root)):
            return True
        if file_digest(path) not in digests:
            return False
        path.unlink()
        with suppress(OSError):
            for folder in path.parent.resolve().relative_to(root).joinpath(path.name).parents[:-1]:
                (root / folder).rmdir()
        return True

    def _record(self, digests: dict[str, list[str]]) -> None:
        self._known |= digests
        write_text(self.path / DIGESTS, json.dumps(self._known, indent=1))
