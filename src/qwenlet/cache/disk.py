"""Snapshots that outlive the process. docs/caching.md gives the format.

A file's name is a hash of the model's identity and the tokens that it covers, and its checksum covers that
name, so a file that is damaged, renamed or another model's is a miss. Files appear by renaming and never
change, which makes the folder safe to share between processes.
"""

import hashlib
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
import xxhash

from qwenlet.cache.pool import Pool
from qwenlet.core.batch import PAGE_TOKENS, Memory, SequenceState
from qwenlet.core.errors import ResourceError
from qwenlet.core.files import replacing
from qwenlet.core.report import notice
from qwenlet.core.tensors import Bytes, Ints

FORMAT_VERSION = 1
MAGIC = b"qwenlet" + bytes([FORMAT_VERSION])
ENTRY = re.compile(r"(\d{1,9})-[0-9a-f]{64}\.(state|page)(\.[0-9a-f]{8}\.tmp)?")
MAX_QUEUED = 4  # a slow disk makes requests wait before it makes memory grow


def _checksum(name: str, parts: Iterable[Bytes]) -> bytes:
    digest = xxhash.xxh3_128(name.encode())
    for part in parts:
        digest.update(part.data)
    return digest.digest()


class DiskCache:
    def __init__(self, folder: Path, limit_bytes: int, identity: str, pool: Pool, hidden_size: int) -> None:
        """`hidden_size` is 0 for a model that carries no output for an MTP head."""
        self._folder, self._limit_bytes = folder / f"prefixes-v{FORMAT_VERSION}", limit_bytes
        self._identity, self._pool, self._hidden_size = identity, pool, hidden_size
        self._writer = ThreadPoolExecutor(1, "qwenlet-disk")
        self._writes: list[Future[None]] = []
        self._pages: WeakValueDictionary[str, Memory] = WeakValueDictionary()  # in memory already, by file name
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.chmod(0o700)
        except OSError as error:
            raise ResourceError(f"Cannot keep prefixes in {folder}: {error.strerror}. Change --cache-dir.") from error

    def load(self, tokens: Ints, longer_than: int) -> SequenceState | None:
        """The longest intact snapshot of a start of these tokens."""
        names = {entry.name for entry in self._entries() if entry.name.endswith(".state")}
        lengths = sorted(n for n in {int(name.split("-")[0]) for name in names} if longer_than < n <= len(tokens))
        for length, name in reversed(list(zip(lengths, self._names(tokens, lengths, "state")))):
            if name in names and (state := self._read_snapshot(name, tokens[:length])):
                return state
        return None

    def save(self, tokens: Ints, frozen: SequenceState) -> None:
        if self._pool.bytes_for(len(tokens)) > self._limit_bytes:
            return
        self._writes = [write for write in self._writes if not write.done()]
        if len(self._writes) >= MAX_QUEUED:
            self._writes.pop(0).result()
        page_names = self._page_names(tokens)
        self._pages.update(zip(page_names, frozen.pages))
        (name,) = self._names(tokens, [len(tokens)], "state")
        try:  # in a list that the writer empties, so that the memory is free by the time the write counts as done
            self._writes.append(self._writer.submit(self._write_snapshot, name, page_names, [frozen]))
        except RuntimeError:  # the interpreter is exiting
            self._write_snapshot(name, page_names, [frozen])

    def flush(self) -> bool:
        """Waits for the writes in progress, and says whether there were any."""
        writes, self._writes = self._writes, []
        return bool([write.result() for write in writes])

    def _names(self, tokens: Ints, ascending_lengths: Iterable[int], kind: str) -> Iterator[str]:
        digest, done = hashlib.sha256(self._identity.encode()), 0
        for length in ascending_lengths:
            digest.update(tokens[done:length].astype("<i4").tobytes())
            done = length
            yield f"{length}-{digest.hexdigest()}.{kind}"

    def _page_names(self, tokens: Ints) -> list[str]:
        return list(self._names(tokens, [*range(PAGE_TOKENS, len(tokens), PAGE_TOKENS), len(tokens)], "page"))

    @staticmethod
    def _state_parts(state: SequenceState, num_pending: Bytes) -> list[Bytes]:
        hidden = [] if state.hidden is None else [state.hidden.view(np.uint8)]
        return [num_pending, *hidden, *([state.recurrent.bytes()] if state.recurrent else [])]

    def _read_snapshot(self, name: str, tokens: Ints) -> SequenceState | None:
        state, num_pending = self._pool.new_sequence(), np.zeros(1, np.uint8)
        state.hidden = np.empty(self._hidden_size, np.float32) if self._hidden_size else None
        if not self._read(name, parts := self._state_parts(state, num_pending)):
            return None
        if state.recurrent:
            self._pool.fill(state.recurrent, parts[-1])
        state.length, state.num_pending = len(tokens), int(num_pending[0])
        for page_name in self._page_names(tokens):
            if (page := self._pages.get(page_name)) is None:
                page = self._pool.new_page()
                if not self._read(page_name, [data := page.bytes()]):
                    return None
                self._pool.fill(page, data)
                self._pages[page_name] = page
            state.pages.append(page)
        return state

    def _read(self, name: str, parts: Sequence[Bytes]) -> bool:
        path = self._folder / name
        with suppress(OSError):
            with path.open("rb") as file:
                header = file.read(len(MAGIC) + 16)
                whole = all(file.readinto(part.data) == len(part) for part in parts) and not file.read(1)
            if whole and header == MAGIC + _checksum(name, parts):
                os.utime(path)
                return True
            path.unlink()
        return False

    def _write_snapshot(self, name: str, page_names: list[str], held: list[SequenceState]) -> None:
        frozen = held.pop()
        try:
            # The last page may be gaining later tokens as it is written, so it is copied first.
            self._write(page_names[-1], [frozen.pages[-1].bytes().copy()])
            for page_name, page in zip(page_names[:-1], frozen.pages):
                self._write(page_name, [page.bytes()])
            self._write(name, self._state_parts(frozen, np.array([frozen.num_pending], np.uint8)))
        except OSError as error:
            notice("A prefix was not saved in %s: %s.", self._folder, error.strerror)
        self._trim()

    def _write(self, name: str, parts: Sequence[Bytes]) -> None:
        path = self._folder / name
        if not path.exists():
            with replacing(path) as temporary:
                temporary.touch(0o600)
                with temporary.open("wb") as file:
                    file.writelines([MAGIC, _checksum(name, parts), *(part.data for part in parts)])
        os.utime(path, ns=(time.time_ns(),) * 2)

    def _entries(self) -> list[os.DirEntry[str]]:
        with suppress(OSError):
            return [entry for entry in os.scandir(self._folder) if ENTRY.fullmatch(entry.name)]
        return []

    def _trim(self) -> None:
        """Removes the least recently used files past the limit."""
        files = []
        for entry in self._entries():
            with suppress(OSError):
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
        total = 0
        for _, size_bytes, name in sorted(files, reverse=True):
            total += size_bytes
            if total > self._limit_bytes:
                with suppress(OSError):
                    (self._folder / name).unlink()
