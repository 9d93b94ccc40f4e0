"""Loads a model's vision tower at its first picture."""

import threading
from pathlib import Path

from qwenlet.backends.native.quantizer import quantize_rows
from qwenlet.checkpoint.adapter import Adapter
from qwenlet.core.ops import Backend
from qwenlet.core.vision import VisionCheckpoint
from qwenlet.hub.locate import open_vision
from qwenlet.model.vision import VisionTower
from qwenlet.runtime.settings import Settings


class LazyTower:
    """Holds the tower once it is loaded. Safe from any thread."""

    def __init__(
        self, backend: Backend, path: Path, settings: Settings, text_width: int, adapter: Adapter | None
    ) -> None:
        self._backend = backend
        self._path = path
        self._settings = settings
        self._text_width = text_width
        self._adapter = adapter
        self._tower: VisionTower | None = None
        self._loading = threading.Lock()

    def get(self) -> VisionTower:
        """Returns the tower, downloading and loading it if this is the first call."""
        with self._loading:
            if not self._tower:
                self._tower = self._load()
            return self._tower

    def checkpoint(self) -> VisionCheckpoint:
        """The tower's checkpoint, which says how large pictures are made."""
        return self.get().checkpoint

    def _load(self) -> VisionTower:
        checkpoint = open_vision(self._path, self._settings.mmproj, self._text_width)
        if self._adapter:
            checkpoint = self._adapter.with_vision_merged(checkpoint)
        exact = self._settings.exact or self._settings.exact_vision
        return VisionTower(self._backend, checkpoint, None if exact else quantize_rows)
