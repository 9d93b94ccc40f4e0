"""Reads tensors' bytes from a file. Nothing is mapped, so a file that shrinks is an error and not a crash."""

import os
import threading
import weakref
from pathlib import Path

import numpy as np

from qwenlet.core.errors import ModelError
from qwenlet.core.tensors import Bytes, StoredTensor, TensorType


class WeightFile:
    """An open file, which is closed when its last tensor is dropped. Safe from any thread."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file = path.open("rb", buffering=0)
        except OSError as error:
            raise ModelError(f"Cannot open {path}: {error.strerror}. Check the path and its permissions.") from error
        weakref.finalize(self, self._file.close)
        self.size_bytes = os.fstat(self._file.fileno()).st_size
        self._seeking = threading.Lock()

    def damaged(self, reason: str) -> ModelError:
        """The error for this file, given what is wrong with it."""
        if self.size_bytes < 1024 and self.path.read_bytes().startswith(b"version https://git-lfs"):
            return ModelError(f"{self.path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
        return ModelError(f"{self.path} is cut off or corrupt: {reason}. Delete it and download it again.")

    def read(self, offset: int, size_bytes: int) -> Bytes:
        """Reads exactly this many bytes."""
        out = np.empty(size_bytes, np.uint8)
        done = 0
        while done < size_bytes:
            try:
                count = self._read_into(out.data[done:], offset + done)
            except OSError as error:
                raise self.damaged(str(error.strerror)) from error
            if not count:
                raise self.damaged("it ends early")
            done += count
        return out

    def _read_into(self, out: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [out], offset)
        with self._seeking:
            self._file.seek(offset)
            return self._file.readinto(out)

    def tensor(self, name: str, type_: TensorType, shape: tuple[int, ...], offset: int) -> StoredTensor:
        """The tensor that begins at this byte, once its shape and its end are checked."""
        if not shape or min(shape) < 1 or shape[-1] % type_.block_values:
            raise self.damaged(f"{name} has the shape {shape}, which does not fit {type_.name}")

        def read(first: int, last: int) -> Bytes:
            return self.read(offset + first * row_bytes, (last - first) * row_bytes).reshape(-1, row_bytes)

        tensor = StoredTensor(type_, shape, read)
        row_bytes = tensor.row_bytes
        if offset < 0 or offset + tensor.size_bytes > self.size_bytes:
            raise self.damaged(f"{name} ends at byte {offset + tensor.size_bytes:,} of {self.size_bytes:,}")
        return tensor
