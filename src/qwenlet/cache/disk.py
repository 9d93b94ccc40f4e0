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

from qwenlet.cache.pool import OverBudget, Pool
from qwenlet.core.batch import PAGE_TOKENS, Memory, SequenceState
from qwenlet.core.errors import ResourceError
from qwenlet.core.report import notice
from qwenlet.core.tensors import Bytes, Ints
from qwenlet.core.writer import replacing

FORMAT_VERSION = 1
MAGIC = b"qwenlet" + bytes([FORMAT_VERSION])
CHECKSUM_BYTES = 16
ENTRY = re.compile(r"(\d{1,9})-[0-9a-f]{64}\.(state|page)")
MAX_QUEUED = 4  # a slow disk makes requests wait before it makes memory grow


def _checksum(name: str, parts: Iterable[Bytes]) -> bytes:
    digest = xxhash.xxh3_128(name.encode())
    for part in parts:
        digest.update(part.data)
    return digest.digest()


def _state_parts(state: SequenceState, num_pending: Bytes) -> list[Bytes]:
    """The contents of a `.state` file, in order."""
    parts = [num_pending]
    if state.hidden is not None:
        parts.append(state.hidden.view(np.uint8))
    if state.recurrent:
        parts.append(state.recurrent.bytes())
    return parts


class DiskCache:
    """Saves snapshots in a folder, on a thread of its own, and loads them into a pool."""

    def __init__(
        self, folder: Path, limit_bytes: int, identity: str, pool: Pool, hidden_size: int, openings_only: bool
    ) -> None:
        """`hidden_size` is 0 for a model that carries no output for an MTP head."""
        self.openings_only = openings_only
        self._folder = folder / f"prefixes-v{FORMAT_VERSION}"
        self._limit_bytes = limit_bytes
        self._identity = identity
        self._pool = pool
        self._hidden_size = hidden_size
        self._writer = ThreadPoolExecutor(1, "qwenlet-disk")
        self._writes: list[Future[None]] = []
        self._pages: WeakValueDictionary[str, Memory] = WeakValueDictionary()  # in memory already, by file name
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.chmod(0o700)
        except OSError as error:
            raise ResourceError(f"Cannot keep prefixes in {folder}: {error.strerror}. Change --cache-dir.") from error

    def load(self, tokens: Ints, longer_than: int) -> SequenceState | None:
        """Loads the longest intact snapshot of a prefix of these tokens."""
        saved_names = {entry.name for entry in self._entries() if entry.name.endswith(".state")}
        saved_lengths = {int(name.partition("-")[0]) for name in saved_names}
        lengths = sorted(length for length in saved_lengths if longer_than < length <= len(tokens))
        candidates = list(zip(lengths, self._names(tokens, lengths, "state")))
        for length, name in reversed(candidates):
            if name not in saved_names:
                continue
            state = self._read_snapshot(name, tokens[:length])
            if state:
                return state
        return None

    def save(self, tokens: Ints, frozen: SequenceState) -> None:
        """Starts to write a snapshot, unless it is larger than the folder may be."""
        if self._pool.bytes_for(len(tokens)) > self._limit_bytes:
            return
        self._writes = [write for write in self._writes if not write.done()]
        if len(self._writes) >= MAX_QUEUED:
            self._writes.pop(0).result()
        page_names = self._page_names(tokens)
        self._pages.update(zip(page_names, frozen.pages))
        (name,) = self._names(tokens, [len(tokens)], "state")
        if self.openings_only:
            try:
                frozen = self._pool.fork(frozen, frozen.length)  # now, before the conversation gets into its last page
            except OverBudget:
                return
        held = [frozen]  # the writer empties it, so that the memory is free by the time the write counts as done
        try:
            self._writes.append(self._writer.submit(self._write_snapshot, name, page_names, held))
        except RuntimeError:  # the interpreter is exiting
            self._write_snapshot(name, page_names, held)

    def flush(self) -> bool:
        """Waits for the writes in progress, and says whether there were any."""
        writes = self._writes
        self._writes = []
        for write in writes:
            write.result()
        return bool(writes)

    def _names(self, tokens: Ints, ascending_lengths: Iterable[int], kind: str) -> Iterator[str]:
        """The file name for the prefix of each length."""
        digest = hashlib.sha256(self._identity.encode())
        num_hashed = 0
        for length in ascending_lengths:
            digest.update(tokens[num_hashed:length].astype("<i4").tobytes())
            num_hashed = length
            yield f"{length}-{digest.hexdigest()}.{kind}"

    def _page_names(self, tokens: Ints) -> list[str]:
        page_ends = [*range(PAGE_TOKENS, len(tokens), PAGE_TOKENS), len(tokens)]
        return list(self._names(tokens, page_ends, "page"))

    def _read_snapshot(self, name: str, tokens: Ints) -> SequenceState | None:
        state = self._pool.new_sequence()
        if self._hidden_size:
            state.hidden = np.empty(self._hidden_size, np.float32)
        num_pending = np.zeros(1, np.uint8)
        parts = _state_parts(state, num_pending)
        if not self._read(name, parts):
            return None
        if state.recurrent:
            self._pool.fill(state.recurrent, parts[-1])
        state.length = len(tokens)
        state.num_pending = int(num_pending[0])
        for page_name in self._page_names(tokens):
            page = self._read_page(page_name)
            if page is None:
                return None
            state.pages.append(page)
        return state

    def _read_page(self, name: str) -> Memory | None:
        page = self._pages.get(name)
        if page is not None:
            return page
        page = self._pool.new_page()
        data = page.bytes()
        if not self._read(name, [data]):
            return None
        self._pool.fill(page, data)
        self._pages[name] = page
        return page

    def _read(self, name: str, parts: Sequence[Bytes]) -> bool:
        """Fills the parts from a file, and says whether it was intact. A damaged file is removed."""
        path = self._folder / name
        with suppress(OSError):
            with path.open("rb") as file:
                header = file.read(len(MAGIC) + CHECKSUM_BYTES)
                filled = all(file.readinto(part.data) == len(part) for part in parts)
                at_end = not file.read(1)
            if filled and at_end and header == MAGIC + _checksum(name, parts):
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
            self._write(name, _state_parts(frozen, np.array([frozen.num_pending], np.uint8)))
        except OSError as error:
            notice("A prefix was not saved in %s: %s.", self._folder, error.strerror)
        self._trim()

    def _write(self, name: str, parts: Sequence[Bytes]) -> None:
        """Writes a file unless it exists, and marks it as just used."""
        path = self._folder / name
        if not path.exists():
            with replacing(path) as temporary:
                temporary.touch(0o600)
                with temporary.open("wb") as file:
                    file.write(MAGIC + _checksum(name, parts))
                    file.writelines(part.data for part in parts)
        now = time.time_ns()
        os.utime(path, ns=(now, now))

    def _entries(self) -> list[os.DirEntry[str]]:
        """The folder's files that are ours."""
        with suppress(OSError):
            return [entry for entry in os.scandir(self._folder) if ENTRY.fullmatch(entry.name)]
        return []

    def _trim(self) -> None:
        """Removes the least recently used files past the limit."""
        files = []
        for entry in self._entries():
            with suppress(OSError):
                status = entry.stat()
                files.append((status.st_mtime_ns, status.st_size, entry.name))
        total_bytes = 0
        for _, size_bytes, name in sorted(files, reverse=True):
            total_bytes += size_bytes
            if total_bytes > self._limit_bytes:
                with suppress(OSError):
                    (self._folder / name).unlink()
