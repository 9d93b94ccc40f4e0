"""One byte budget for every page and recurrent state, whether a request or a snapshot holds it."""

from collections.abc import Callable
from dataclasses import replace
from weakref import WeakSet

from qwenlet.core.batch import PAGE_TOKENS, Memory, SequenceState, pages_for
from qwenlet.core.ops import Backend


class OverBudget(Exception):
    """There is no room, even with every snapshot dropped."""


def nothing_to_reclaim() -> bool:
    return False


class Pool:
    """Allocates KV cache pages and recurrent states.

    Memory counts for as long as anything refers to it, so sharing needs no bookkeeping.
    """

    def __init__(self, backend: Backend, page_bytes: int, state_bytes: int, budget_bytes: int) -> None:
        self.page_bytes = page_bytes
        self.state_bytes = state_bytes  # 0 for a model with no recurrent layers
        self.budget_bytes = budget_bytes
        self.largest_budget_bytes = budget_bytes  # so far
        self.may_overdraw = False  # up to the largest budget, so that lowering it cuts off no request
        self.reclaim: Callable[[], bool] = nothing_to_reclaim  # lets go of something, or says that it cannot
        self.fill = backend.fill
        self.free_bytes = backend.free_bytes  # on the device, whatever the budget
        self._backend = backend
        self._pages: WeakSet[Memory] = WeakSet()
        self._states: WeakSet[Memory] = WeakSet()

    @property
    def used_bytes(self) -> int:
        return len(self._pages) * self.page_bytes + len(self._states) * self.state_bytes

    def set_budget(self, size_bytes: int) -> None:
        """Changes the budget, and drops snapshots to meet it."""
        self.budget_bytes = size_bytes
        self.largest_budget_bytes = max(self.largest_budget_bytes, size_bytes)
        self.shrink_to(size_bytes)

    def bytes_for(self, num_tokens: int) -> int:
        """The size of one sequence that shares nothing."""
        return self.state_bytes + pages_for(num_tokens) * self.page_bytes

    def tokens_within(self, size_bytes: int) -> int:
        """The length of the longest sequence of that size."""
        return max(size_bytes - self.state_bytes, 0) // self.page_bytes * PAGE_TOKENS

    def new_page(self) -> Memory:
        """A page, for which snapshots are dropped if need be. Raises OverBudget, as do the methods below."""
        return self._allocate(self._pages, self.page_bytes)

    def new_sequence(self) -> SequenceState:
        """A sequence with no tokens and no pages."""
        if not self.state_bytes:
            return SequenceState()
        return SequenceState(recurrent=self._allocate(self._states, self.state_bytes))

    def grow(self, state: SequenceState, num_tokens: int) -> None:
        """Gives a sequence the pages for this many tokens."""
        while len(state.pages) * PAGE_TOKENS < num_tokens:
            state.pages.append(self.new_page())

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

    def shrink_to(self, size_bytes: int) -> None:
        """Reclaims memory until no more than this is used, or nothing is left to reclaim."""
        while self.used_bytes > size_bytes and self.reclaim():
            pass

    def _allocate(self, live: WeakSet[Memory], size_bytes: int) -> Memory:
        self.shrink_to(self.budget_bytes - size_bytes)
        allowed_bytes = self.largest_budget_bytes if self.may_overdraw else self.budget_bytes
        if self.used_bytes + size_bytes > allowed_bytes:
            raise OverBudget
        try:
            memory = self._backend.allocate(size_bytes)
        except MemoryError:
            raise OverBudget from None
        live.add(memory)
        return memory
