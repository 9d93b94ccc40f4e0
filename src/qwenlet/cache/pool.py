"""One byte budget for every page and recurrent state, whether a request or a snapshot holds it."""

from collections.abc import Callable
from dataclasses import replace
from weakref import WeakSet

from qwenlet.core.batch import PAGE_TOKENS, Memory, SequenceState, pages_for
from qwenlet.core.ops import Backend


class OverBudget(Exception):
    pass


class Pool:
    """Memory counts for as long as anything refers to it, so sharing needs no bookkeeping."""

    def __init__(self, backend: Backend, page_bytes: int, state_bytes: int, budget_bytes: int) -> None:
        self.page_bytes, self.state_bytes, self.budget_bytes = page_bytes, state_bytes, budget_bytes
        self.reclaim: Callable[[], bool] = lambda: False  # lets go of something, or says that it cannot
        self._backend, self.fill = backend, backend.fill
        self._pages: WeakSet[Memory] = WeakSet()
        self._states: WeakSet[Memory] = WeakSet()

    @property
    def used_bytes(self) -> int:
        return len(self._pages) * self.page_bytes + len(self._states) * self.state_bytes

    def bytes_for(self, num_tokens: int) -> int:
        return self.state_bytes + pages_for(num_tokens) * self.page_bytes

    def new_page(self) -> Memory:
        return self._allocate(self._pages, self.page_bytes)

    def new_sequence(self) -> SequenceState:
        return SequenceState(recurrent=self._allocate(self._states, self.state_bytes) if self.state_bytes else None)

    def grow(self, state: SequenceState, num_tokens: int) -> None:
        while len(state.pages) * PAGE_TOKENS < num_tokens:
            state.pages.append(self.new_page())

    def freeze(self, state: SequenceState) -> SequenceState:
        """A copy that stays as it is while the sequence goes on. It shares every page, the part-filled one too:
        what the sequence adds there lies past the copy's length."""
        frozen = replace(state, pages=state.pages[: pages_for(state.length)], recurrent=self.new_sequence().recurrent)
        if state.recurrent and frozen.recurrent:
            self.fill(frozen.recurrent, state.recurrent)
        return frozen

    def fork(self, frozen: SequenceState, length: int) -> SequenceState:
        """A sequence that goes on from a frozen one, or without recurrent layers from any part of it."""
        state = self.freeze(replace(frozen, length=length, position_shift=0))
        if length % PAGE_TOKENS:
            shared, state.pages[-1] = state.pages[-1], self.new_page()
            self.fill(state.pages[-1], shared)
        return state

    def _allocate(self, live: WeakSet[Memory], size_bytes: int) -> Memory:
        while self.used_bytes + size_bytes > self.budget_bytes:
            if not self.reclaim():
                raise OverBudget
        try:
            memory = self._backend.allocate(size_bytes)
        except MemoryError:
            raise OverBudget from None
        live.add(memory)
        return memory
