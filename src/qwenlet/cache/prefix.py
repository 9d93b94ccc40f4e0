"""Snapshots of sequences, found by their tokens."""

import math
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

from qwenlet.cache.disk import DiskCache
from qwenlet.cache.pool import OverBudget, Pool
from qwenlet.cache.snapshot import Snapshot
from qwenlet.core.batch import PAGE_TOKENS, SequenceState, pages_for
from qwenlet.core.tensors import Ints

MAX_SNAPSHOTS = 128
MAX_ANCESTORS = 8  # snapshots kept behind the newest of one conversation or document
LOW_MEMORY_BYTES = 500 * 10**6  # with less than this free on the device, snapshots give way
KEPT_WHEN_LOW = 2  # those of the latest request, without which every turn would start from nothing


@dataclass
class Match:
    """What the cache has for a prompt."""

    state: SequenceState | None = None  # frozen
    length: int = 0  # the tokens of prefill that it saves
    shared: int = 0  # the longest prefix that the prompt has in common with any snapshot, usable or not


def common_length(a: Ints, b: Ints) -> int:
    """The length of the longest prefix that two sequences share."""
    size = min(len(a), len(b))
    different = a[:size] != b[:size]
    return int(different.argmax()) if different.any() else size


def starts_with(tokens: Ints, prefix: Ints) -> bool:
    return len(prefix) <= len(tokens) and common_length(prefix, tokens) == len(prefix)


class PrefixCache:
    """Keeps snapshots in a pool, which drops them, least recently used first, when it needs their memory."""

    def __init__(self, pool: Pool, disk: DiskCache | None = None, enabled: bool = True) -> None:
        self.enabled = enabled
        self._pool = pool
        self._disk = disk
        self._snapshots: list[Snapshot] = []  # least recently used first
        self._forgotten: list[Ints] = []  # the tokens of those lately dropped unused, as not worth their memory
        pool.cache = self

    @property
    def num_snapshots(self) -> int:
        return len(self._snapshots)

    @property
    def oldest_use(self) -> float:
        return self._snapshots[0].used_at if self._snapshots else math.inf

    def find(self, tokens: Ints, marks: Collection[int] = ()) -> Match:
        """The best start for a prompt, leaving its last token to prefill. Snapshots at its marks count as used."""
        best = None
        match = Match()
        for snapshot in list(self._snapshots):
            shared = min(common_length(snapshot.tokens, tokens), len(tokens) - 1)
            match.shared = max(match.shared, shared)
            is_whole = shared == len(snapshot.tokens)
            if is_whole and shared in marks:
                self._touch(snapshot)
            is_usable = is_whole or not self._pool.state_bytes  # only attention can be cut back
            if is_usable and shared > match.length:
                best = snapshot
                match.state = snapshot.state
                match.length = shared
        if best:
            self._touch(best)
        saved = self._load(tokens[:-1], longer_than=match.length)
        if saved:
            return Match(saved, saved.length, max(match.shared, saved.length))
        return match

    def record_start(self, tokens: Ints, match: Match) -> int:
        """Counts a hit. If the prompt is the first to go on from an earlier one, returns that one's length, else 0.

        The earlier one's snapshot may be gone, which is how short chats that take turns come to be kept.
        """
        continued = 0
        for snapshot in self._snapshots:
            if snapshot.state is match.state and match.length == len(snapshot.tokens):
                snapshot.num_hits += 1
                if snapshot.num_hits == 1:
                    continued = match.length
        for index, earlier in enumerate(self._forgotten):
            if len(earlier) > match.length and starts_with(tokens, earlier):
                del self._forgotten[index]
                return len(earlier)
        return continued

    def store(
        self, tokens: Ints, state: SequenceState, continued: int = 0, last_use: bool = False, of_opening: bool = False
    ) -> None:
        """Keeps the state if there is room. With `last_use` the caller gives it up, which saves a copy.

        `continued` is what `record_start` returned for the prompt. `of_opening` is true at `opening_marks`.
        """
        if not (self.enabled and state.length):
            return
        tokens = tokens[: state.length]
        for snapshot in self._snapshots:
            if len(snapshot.tokens) == len(tokens) and starts_with(tokens, snapshot.tokens):
                self._touch(snapshot)
                return
        if last_use:
            frozen = replace(state, pages=state.pages[: pages_for(state.length)])
        else:
            try:
                frozen = self._pool.freeze(state)
            except OverBudget:
                return
        new = Snapshot(tokens.copy(), frozen, time.monotonic(), in_conversation=0 < continued < len(tokens))
        self._add(new)
        if self._disk and (of_opening or not self._disk.openings_only):
            self._disk.save(new.tokens, frozen)

    def opening_marks(self, opening: int, start: int) -> set[int]:
        """If only openings go to disk, where a prompt that is prefilled from `start` on saves its own.

        Its whole pages also serve an opening that ends otherwise, as in a date. Its last page is saved only if the
        prompt begins that afresh, since one that is copied from a snapshot may hold another conversation.
        """
        whole_pages = opening - opening % PAGE_TOKENS
        if self._disk and self._disk.openings_only and whole_pages and start <= whole_pages:
            return {whole_pages, opening}
        return set()

    def discard(self, match: Match) -> None:
        """Drops the snapshot of a match, which was taken only so that a preempted job could go on."""
        for snapshot in list(self._snapshots):
            if snapshot.state is match.state and match.length == len(snapshot.tokens):
                self._remove(snapshot)

    def tidy(self, now: float) -> None:
        """Drops the snapshots that have expired by this time, and more if the device is short of memory."""
        self._drop_expired(now)
        if not self._snapshots:
            self._forgotten.clear()
        if len(self._snapshots) > KEPT_WHEN_LOW:
            allowed_bytes = self._pool.used_bytes + self._pool.free_bytes() - LOW_MEMORY_BYTES
            while self._pool.used_bytes > allowed_bytes and len(self._snapshots) > KEPT_WHEN_LOW:
                self.evict()

    def evict(self) -> bool:
        """Frees the least recently used snapshot, and says whether there was anything to free."""
        if self._snapshots:
            self._remove(self._snapshots[0])
            return True
        return bool(self._disk and self._disk.flush())  # a write in progress holds memory too

    def clear(self) -> None:
        """Drops every snapshot from memory."""
        while self.evict():
            pass
        self._forgotten.clear()

    def close(self) -> None:
        """Drops every snapshot, and the pool's reference to this cache."""
        self.clear()
        self._pool.cache = None

    def _load(self, tokens: Ints, longer_than: int) -> SequenceState | None:
        if not self._disk:
            return None
        with suppress(OverBudget):
            state = self._disk.load(tokens, longer_than)
            if state:
                self._add(Snapshot(tokens[: state.length].copy(), state, time.monotonic()))
                return state
        return None

    def _touch(self, snapshot: Snapshot) -> None:
        snapshot.used_at = time.monotonic()
        self._snapshots.remove(snapshot)
        self._snapshots.append(snapshot)

    def _add(self, new: Snapshot) -> None:
        can_cut_back = not self._pool.state_bytes
        for old in self._snapshots:
            shared = common_length(old.tokens, new.tokens)
            new.relate_to(old, shared, can_cut_back)
            old.relate_to(new, shared, can_cut_back)
        self._snapshots.append(new)
        superseded = list(new.ancestors) if can_cut_back else new.ancestors[:-MAX_ANCESTORS]
        for old in superseded:
            self._remove(old)
        self._drop_unworthy()
        if len(self._snapshots) > MAX_SNAPSHOTS:
            self.evict()

    def _drop_unworthy(self) -> None:
        """Goes from the oldest, since dropping one adds its worth to those that go on from it."""
        snapshots = list(self._snapshots)
        for index, snapshot in enumerate(snapshots):
            if snapshot.deserves(rank=len(snapshots) - index):
                continue
            self._remove(snapshot)
            if not snapshot.num_hits:
                self._forgotten.append(snapshot.tokens)
        del self._forgotten[:-MAX_SNAPSHOTS]

    def _drop_expired(self, now: float) -> None:
        for snapshot in list(self._snapshots):
            if snapshot.has_expired(now):
                self._remove(snapshot)

    def _remove(self, snapshot: Snapshot) -> None:
        self._snapshots.remove(snapshot)
        for other in self._snapshots:
            other.forget(snapshot)
            snapshot.forget(other)
