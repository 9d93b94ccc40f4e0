"""Snapshots of sequences, found by the tokens that they have read."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

from qwenlet.cache.disk import DiskCache
from qwenlet.cache.pool import OverBudget, Pool
from qwenlet.core.batch import SequenceState, pages_for
from qwenlet.core.tensors import Ints

MAX_SNAPSHOTS = 128
MAX_ANCESTORS = 8  # snapshots kept behind the newest of one conversation or document


@dataclass(eq=False)
class Snapshot:
    tokens: Ints
    state: SequenceState  # frozen


@dataclass
class Match:
    state: SequenceState | None = None  # frozen
    length: int = 0  # tokens that it saves reading
    shared: int = 0  # the longest start that the prompt has in common with anything seen, usable or not


def common_length(a: Ints, b: Ints) -> int:
    size = min(len(a), len(b))
    different = a[:size] != b[:size]
    return int(different.argmax()) if different.any() else size


class PrefixCache:
    def __init__(self, pool: Pool, disk: DiskCache | None = None, enabled: bool = True) -> None:
        self.enabled = enabled
        self._pool, self._disk = pool, disk
        self._snapshots: list[Snapshot] = []  # least recently used first
        pool.reclaim = self.evict

    def find(self, tokens: Ints, marks: Collection[int] = ()) -> Match:
        """The best start for a prompt, leaving its last token to be read. Snapshots at its marks count as used."""
        best, match = None, Match()
        for snapshot in list(self._snapshots):
            shared = min(common_length(snapshot.tokens, tokens), len(tokens) - 1)
            whole = shared == len(snapshot.tokens)
            match.shared = max(match.shared, shared)
            if whole and shared in marks:
                self._touch(snapshot)
            if (whole or not self._pool.state_bytes) and shared > match.length:  # only attention can be cut back
                best, match.state, match.length = snapshot, snapshot.state, shared
        if best:
            self._touch(best)
        with suppress(OverBudget):
            if self._disk and (state := self._disk.load(tokens[:-1], longer_than=match.length)):
                self._add(Snapshot(tokens[: state.length].copy(), state))
                return Match(state, state.length, max(match.shared, state.length))
        return match

    def store(self, tokens: Ints, state: SequenceState, last_use: bool = False) -> None:
        """Keeps the state if there is room. With `last_use` the caller gives it up, which saves a copy."""
        tokens = tokens[: state.length]
        if not (self.enabled and state.length):
            return
        for snapshot in self._snapshots:
            if len(snapshot.tokens) == len(tokens) == common_length(snapshot.tokens, tokens):
                return self._touch(snapshot)
        with suppress(OverBudget):
            frozen = (
                replace(state, pages=state.pages[: pages_for(state.length)]) if last_use else self._pool.freeze(state)
            )
            self._add(snapshot := Snapshot(tokens.copy(), frozen))
            if self._disk:
                self._disk.save(snapshot.tokens, frozen)

    def evict(self) -> bool:
        if self._snapshots:
            del self._snapshots[0]
            return True
        return bool(self._disk and self._disk.flush())  # a write in progress holds memory too

    def clear(self) -> None:
        while self.evict():
            pass

    def close(self) -> None:
        """Drops every snapshot, and the pool's reference to this cache."""
        self.clear()
        self._pool.reclaim = lambda: False

    def _touch(self, snapshot: Snapshot) -> None:
        self._snapshots.remove(snapshot)
        self._snapshots.append(snapshot)

    def _add(self, new: Snapshot) -> None:
        ancestors = [old for old in self._snapshots if common_length(old.tokens, new.tokens) == len(old.tokens)]
        for old in ancestors[:-MAX_ANCESTORS] if self._pool.state_bytes else ancestors:
            self._snapshots.remove(old)
        self._snapshots = [*self._snapshots[1 - MAX_SNAPSHOTS :], new]
