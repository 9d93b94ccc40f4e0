"""The models that are loaded in one process, with one thread pool and one memory budget between them."""

import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar, cast

from qwenlet.core.errors import ClosedError, RequestError
from qwenlet.core.ops import Backend
from qwenlet.core.parallel import POLL_SECONDS, raise_if_cancelled
from qwenlet.runtime.embedder import LoadedEmbedder
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.ownership import ClosedByWith

AnyLoadedModel = LoadedModel | LoadedEmbedder
Loaded = TypeVar("Loaded", bound=AnyLoadedModel, covariant=True)


class ModelRemoved(RequestError):
    """A model's files went between the choice of the model and its load."""

    def __init__(self) -> None:
        super().__init__("The model has just been deleted or updated. Send the request again, or pull the model.")


@dataclass(frozen=True)
class ModelLoader(Generic[Loaded]):
    """How to load one model."""

    path: Path
    size_bytes: Callable[[], int]  # predicts the memory that it takes
    load: Callable[[Backend], Loaded]
    variant: Hashable = None  # tells apart the settings with which one path is loaded


@dataclass(eq=False)
class ResidentModel:
    """A model that is in memory now. Only its ModelSet changes it."""

    path: Path
    model: AnyLoadedModel
    size_bytes: int
    keep_seconds: float
    variant: Hashable = None
    num_users: int = 0
    last_used: float = 0.0
    leaving: bool = False  # it takes no new users, and is closed after the last
    dismissed: bool = False  # the same, but a new user loads the model afresh and does not wait for this one

    def is_of(self, loader: ModelLoader[AnyLoadedModel]) -> bool:
        """Whether this is what the loader would load."""
        return (self.path, self.variant) == (loader.path, loader.variant)

    @property
    def expiry(self) -> float:
        if self.num_users or self.leaving:
            return math.inf
        return self.last_used + (0 if self.dismissed else self.keep_seconds)

    @property
    def seconds_left(self) -> float:
        """Until it is unloaded, if nobody uses it."""
        return 0 if self.dismissed else min(self.expiry - time.monotonic(), self.keep_seconds)


class ModelSet(ClosedByWith):
    """Loads models at their first use, and unloads them when they are idle or another needs the room.

    A model that is in use is never unloaded. Safe from any thread.
    """

    def __init__(self, backend: Backend, idle_seconds: float = math.inf) -> None:
        """The models share one cache budget because they share the backend, and their own settings give its size."""
        self.on_gpu = backend.is_gpu
        self._backend = backend
        self._idle_seconds = idle_seconds
        self._slots: list[ResidentModel] = []
        self._loading: Path | None = None  # one at a time, so that each sees the memory that the last one took
        self._load_is_dismissed = False
        self._withdrawn: list[Path] = []
        self._closed = False
        self._changed = threading.Condition()
        self._reaper = threading.Thread(target=self._unload_idle_models, name="qwenlet-idle", daemon=True)
        self._reaper.start()

    def close(self) -> None:
        """Unloads every model, which cancels what they are running."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._reaper.join()
        for slot in list(self._slots):
            self._unload(slot)

    @contextmanager
    def using(self, loader: ModelLoader[Loaded], keep_seconds: float | None = None) -> Iterator[Loaded]:
        """Gives the model, loading it if need be. Entering may take long; leaving never blocks.

        `keep_seconds` replaces the time for which this model may stay idle.
        """
        slot = self._enter(loader)
        try:
            with self._changed:
                if keep_seconds is not None:
                    slot.keep_seconds = keep_seconds
            yield cast(Loaded, slot.model)
        finally:
            with self._changed:
                slot.num_users -= 1
                slot.last_used = time.monotonic()
                self._changed.notify_all()

    def unload(self, path: Path) -> bool:
        """Unloads a model now, and returns True. One that is in use or loading goes after its last request: False.

        Either way, later requests load the model afresh, and so see what a pull has changed.
        """
        with self._changed:
            self._dismiss(path)
            if self._loading == path or any(slot.num_users for slot in self._slots if slot.path == path):
                return False
            dismissed = [slot for slot in self._slots if slot.path == path]
            while any(slot in self._slots for slot in dismissed):
                self._wait()
            return True

    @contextmanager
    def withdrawn(self, path: Path) -> Iterator[None]:
        """Within the block the model is not in memory and nothing loads it, so its files may be deleted or replaced.

        Entering waits for its load and its replies in progress, and can be cancelled. Requests that come meanwhile
        wait for the block's end, and get ModelRemoved if the files are gone by then.
        """
        try:
            with self._changed:
                self._withdrawn.append(path)
                self._dismiss(path)
                while self._loading == path or any(slot.path == path for slot in self._slots):
                    self._wait()
            yield
        finally:
            with self._changed:
                self._withdrawn.remove(path)
                self._changed.notify_all()

    def dismiss(self, slot: ResidentModel) -> None:
        """Has one resident unloaded as soon as nobody uses it, and returns at once."""
        with self._changed:
            slot.dismissed = True
            self._changed.notify_all()

    def residents(self) -> list[ResidentModel]:
        """The models that are loaded."""
        with self._changed:
            return [slot for slot in self._slots if not slot.leaving]

    def _dismiss(self, path: Path) -> None:
        for slot in self._slots:
            if slot.path == path:
                slot.dismissed = True
        if self._loading == path:
            self._load_is_dismissed = True
        self._changed.notify_all()

    def _enter(self, loader: ModelLoader[AnyLoadedModel]) -> ResidentModel:
        """Returns the model's slot, with one more user."""
        with self._changed:
            while True:
                slot = next((slot for slot in self._slots if slot.is_of(loader) and not slot.dismissed), None)
                if slot and not slot.leaving:
                    slot.num_users += 1
                    return slot
                if not slot and not self._loading and loader.path not in self._withdrawn:
                    break
                self._wait()
            self._loading = loader.path
            self._load_is_dismissed = False
        try:
            return self._load(loader)
        except Exception:
            if not loader.path.exists():
                raise ModelRemoved from None
            raise
        finally:
            with self._changed:
                self._loading = None
                self._changed.notify_all()

    def _wait(self) -> None:
        self._changed.wait(POLL_SECONDS)
        raise_if_cancelled()
        if self._closed:
            raise ClosedError

    def _load(self, loader: ModelLoader[AnyLoadedModel]) -> ResidentModel:
        if not loader.path.exists():
            raise ModelRemoved
        size_bytes = loader.size_bytes()
        while victim := self._claim_victim(size_bytes):
            self._unload(victim)
        model = loader.load(self._backend)
        slot = ResidentModel(loader.path, model, size_bytes, self._idle_seconds, loader.variant, num_users=1)
        with self._changed:
            slot.dismissed = self._load_is_dismissed
            self._slots.append(slot)
        return slot

    def _claim_victim(self, size_bytes: int) -> ResidentModel | None:
        """If a model of this size needs another's room, waits until the least recently used has no user."""
        with self._changed:
            while any(slot.leaving for slot in self._slots):  # their memory is about to be free
                self._wait()
            missing = size_bytes - self._backend.free_bytes()
            if missing <= 0 or not self._slots:
                return None
            victim = min(self._slots, key=lambda slot: (slot.num_users > 0, slot.last_used))
            victim.leaving = True
            try:
                while victim.num_users:
                    self._wait()
            except BaseException:
                victim.leaving = False
                raise
            return victim

    def _unload(self, slot: ResidentModel) -> None:
        slot.model.close()
        with self._changed:
            if slot in self._slots:
                self._slots.remove(slot)
            self._changed.notify_all()

    def _unload_idle_models(self) -> None:
        while slot := self._claim_expired():
            self._unload(slot)

    def _claim_expired(self) -> ResidentModel | None:
        """Waits until a model has been idle for its time. Returns None once the set is closed."""
        with self._changed:
            while not self._closed:
                first = min(self._slots, key=lambda slot: slot.expiry, default=None)
                seconds = first.expiry - time.monotonic() if first else math.inf
                if first and seconds <= 0:
                    first.leaving = True
                    return first
                self._changed.wait(min(seconds, threading.TIMEOUT_MAX))
            return None
