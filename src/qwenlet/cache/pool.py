"""One byte budget for every page and recurrent state, whether a request or a snapshot holds it."""

from dataclasses import replace
from typing import Protocol
from weakref import WeakKeyDictionary, WeakSet

from qwenlet.core.batch import PAGE_TOKENS, Memory, SequenceState, pages_for
from qwenlet.core.ops import Backend


class OverBudget(Exception):
    """There is no room, even with every snapshot dropped."""


class Reclaimable(Protocol):
    """Holds memory that it can do without."""

    @property
    def oldest_use(self) -> float:
        """When what `evict` would let go of was last used."""

    def evict(self) -> bool:
        """Lets go of something, or says that it cannot."""


class _MirroredPage:
    """Stands for a page's part of a mirror, which the backend itself allocates."""


class Pool:
    """Allocates KV cache pages and recurrent states.

    Memory counts for as long as anything refers to it, so sharing needs no bookkeeping.
    """

    def __init__(
        self, backend: Backend, page_bytes: int, state_bytes: int, budget_bytes: int, mirror_bytes: int = 0
    ) -> None:
        self.page_bytes = page_bytes
        self.state_bytes = state_bytes  # 0 for a model with no recurrent layers
        self.mirror_bytes = mirror_bytes  # that the backend takes for each page of each running sequence
        self.budget_bytes = budget_bytes  # for this pool and its neighbours together
        self.neighbours: list[Pool] = []  # of other models, whose engines never run a step at the same time
        self.cache: Reclaimable | None = None
        self.fill = backend.fill
        self.free_bytes = backend.free_bytes  # on the device, whatever the budget
        self._backend = backend
        self._pages: WeakSet[Memory] = WeakSet()
        self._states: WeakSet[Memory] = WeakSet()
        self._mirrored_pages: WeakSet[_MirroredPage] = WeakSet()
        self._mirrors = WeakKeyDictionary[SequenceState, list[_MirroredPage]]()

    @property
    def used_bytes(self) -> int:
        """What this pool holds. Safe from any thread."""
        mirrors = len(self._mirrored_pages) * self.mirror_bytes
        return len(self._pages) * self.page_bytes + len(self._states) * self.state_bytes + mirrors

    @property
    def most_tokens(self) -> int:
        """The length of the longest sequence that fits the budget."""
        return max(self.budget_bytes - self.state_bytes, 0) // (self.page_bytes + self.mirror_bytes) * PAGE_TOKENS

    def bytes_for(self, num_tokens: int) -> int:
        """The size of one running sequence that shares nothing."""
        return self.state_bytes + pages_for(num_tokens) * (self.page_bytes + self.mirror_bytes)

    def new_page(self) -> Memory:
        """A page, for which snapshots are dropped if need be. Raises OverBudget, as do the methods below."""
        return self._allocate(self._pages, self.page_bytes)

    def new_sequence(self) -> SequenceState:
        """A sequence with no tokens and no pages."""
        if not self.state_bytes:
            return SequenceState()
        return SequenceState(recurrent=self._allocate(self._states, self.state_bytes))

    def grow(self, state: SequenceState, num_tokens: int) -> None:
        """Gives a running sequence the pages for this many tokens, and the room for its mirror."""
        while len(state.pages) * PAGE_TOKENS < num_tokens:
            state.pages.append(self.new_page())
        if self.mirror_bytes:
            mirror = self._mirrors.setdefault(state, [])
            while len(mirror) < len(state.pages):
                self._make_room(self.mirror_bytes)
                mirror.append(_MirroredPage())
                self._mirrored_pages.add(mirror[-1])

    def freeze(self, state: SequenceState) -> SequenceState:
        """A copy that stays as it is while the sequence goes on.

        It shares every page, the part-filled one too: what the sequence adds there lies past the copy's length.
        """
        recurrent = self.new_sequence().recurrent
        if recurrent and state.recurrent:
            self.fill(recurrent, state.recurrent)
        return replace(state, pages=state.pages[: pages_for(state.length)], recurrent=recurrent)

    def fork(self, frozen: SequenceState, length: int) -> SequenceState:
        """A sequence that goes on from a frozen one, or without recurrent layers from any prefix of it."""
        state = self.freeze(replace(frozen, length=length, position_shift=0))
        if length % PAGE_TOKENS:
            own_page = self.new_page()
            self.fill(own_page, state.pages[-1])
            state.pages[-1] = own_page
        return state

    def _make_room(self, size_bytes: int) -> None:
        """Drops snapshots, the least recently used of any model first, until this much fits the budget."""
        pools = [self, *self.neighbours]
        while sum(pool.used_bytes for pool in pools) + size_bytes > self.budget_bytes:
            if not any(pool.cache.evict() for pool in sorted(pools, key=self._eviction_order) if pool.cache):
                raise OverBudget

    def _eviction_order(self, pool: "Pool") -> tuple[bool, float]:
        """Neighbours keep half of the budget between them until last, so one model's traffic wipes no other's cache."""
        is_spared = pool is not self and pool.used_bytes <= self.budget_bytes // (2 * len(self.neighbours))
        return is_spared, pool.cache.oldest_use if pool.cache else 0

    def _allocate(self, live: WeakSet[Memory], size_bytes: int) -> Memory:
        self._make_room(size_bytes)
        try:
            memory = self._backend.allocate(size_bytes)
        except MemoryError:
            raise OverBudget from None
        live.add(memory)
        return memory
