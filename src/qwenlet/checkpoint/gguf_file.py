"""The GGUF container: metadata and tensors, with every count and offset checked against the file's size."""

import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qwenlet.checkpoint.weight_file import WeightFile
from qwenlet.core.errors import ModelError
from qwenlet.core.tensors import TUNED_TYPES, StoredTensor, TensorType

MAX_HEADER_BYTES = 256 << 20  # Qwen3.5's has 11 MB
MAX_ENTRIES = 1 << 16  # of metadata, and of tensors
SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


@dataclass
class GgufFile:
    paths: list[Path]
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def part_names(name: str) -> list[str]:
    """Every part of the split file that this one belongs to; just itself if it is whole."""
    if not (match := PART.fullmatch(name)):
        return [name]
    return [f"{match[1]}-{part:05}-of-{match[3]}.gguf" for part in range(1, int(match[3]) + 1)] or [name]


def read_gguf(path: Path) -> GgufFile:
    whole = GgufFile([path.with_name(name) for name in part_names(path.name)], {}, {})
    for part in whole.paths:
        if not part.exists():
            raise ModelError(f"{part} is missing. A split model needs all of its parts in one folder.")
        metadata, tensors = _Parser(WeightFile(part)).parse()
        whole.metadata = metadata | whole.metadata
        whole.tensors |= tensors
    return whole


class _Parser:
    def __init__(self, file: WeightFile) -> None:
        self._file, self._data, self._at = file, b"", 0

    def parse(self) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
        if self._file.size_bytes < 4 or self._take(4) != b"GGUF":
            raise self._file.damaged("it does not start as a GGUF file does")
        version, num_tensors, num_keys = self._unpack("IQQ")
        if version not in (2, 3):
            raise self._file.damaged(f"its GGUF version is {version}, and qwenlet reads little-endian 2 and 3")
        if max(num_tensors, num_keys) > MAX_ENTRIES:
            raise self._file.damaged(f"it claims {num_tensors:,} tensors and {num_keys:,} settings")
        metadata = {self._string(): self._value(*self._unpack("I")) for _ in range(num_keys)}
        entries: list[tuple[Any, ...]] = []
        for _ in range(num_tensors):
            name, (rank,) = self._string(), self._unpack("I")
            if rank > 5:
                raise self._file.damaged(f"{name[:80]!r} claims {rank} dimensions")
            entries.append((name, self._unpack(f"{rank}Q")[::-1], *self._unpack("IQ")))
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise self._file.damaged("its alignment is not a positive number")
        start = -(-self._at // alignment) * alignment
        return metadata, {
            name: self._file.tensor(ascii(name[:80]), self._type(code), shape, start + offset)
            for name, shape, code, offset in entries
        }

    def _need(self, end: int) -> None:
        if end > len(self._data):
            limit = min(self._file.size_bytes, MAX_HEADER_BYTES)
            if end > limit:
                raise self._file.damaged(f"its header runs past byte {limit:,}")
            size_bytes = min(max(end, 2 * len(self._data), 1 << 20), limit) - len(self._data)
            self._data += self._file.read(len(self._data), size_bytes).tobytes()

    def _take(self, size_bytes: int) -> bytes:
        self._at += size_bytes
        self._need(self._at)
        return self._data[self._at - size_bytes : self._at]

    def _unpack(self, fields: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{fields}", self._take(struct.calcsize(f"<{fields}")))

    def _string(self) -> str:
        return self._take(*self._unpack("Q")).decode(errors="replace")

    def _strings(self, count: int) -> list[str]:
        self._need(self._at + 8 * count)
        strings: list[str] = []
        while len(strings) < count:
            wanted = count - len(strings)
            # Twice the slow way for each failure of the fast one keeps a hostile file from making this quadratic.
            strings += self._plain_strings(wanted) or [self._string() for _ in range(min(wanted, len(strings) + 1))]
        return strings

    def _plain_strings(self, most: int) -> list[str]:
        """A vocabulary has half a million strings, so as many as possible are split at once: text has no zero
        bytes, and the length before it ends in several. Only those whose lengths confirm the guess are taken."""
        self._need(min(self._at + (1 << 20), self._file.size_bytes))
        data = np.frombuffer(self._data, np.uint8)[self._at :][: 1 << 20]
        zero = data == 0
        starts = np.flatnonzero(zero[6:-2] & zero[7:-1] & ~zero[8:])[: most + 1]
        if len(starts) < 2 or starts[0]:
            return []
        fits = np.ndarray(len(data) - 7, "<i8", data, strides=1)[starts[:-1]] == np.diff(starts) - 8
        count = len(fits) if fits.all() else int(fits.argmin())
        keep = np.ones(starts[count], bool)
        for byte in range(7):  # one zero stays as the separator
            keep[byte:][starts[:count]] = False
        strings: list[str] = data[: starts[count]][keep].tobytes().decode(errors="replace").split("\0")[1:]
        if len(strings) != count:
            return []
        self._at += int(starts[count])
        return strings

    def _value(self, kind: int) -> Any:
        if kind == STRING:
            return self._string()
        if kind in SCALARS:
            return self._unpack(SCALARS[kind])[0]
        if kind == ARRAY:
            kind, count = self._unpack("IQ")
            if kind == STRING:
                return self._strings(count)
            if kind in SCALARS:
                dtype = np.dtype(f"<{SCALARS[kind]}")
                return np.frombuffer(self._take(count * dtype.itemsize), dtype)
        raise self._file.damaged(f"it has a setting of the unknown type {kind}")

    def _type(self, code: int) -> TensorType:
        for type_ in TUNED_TYPES:
            if type_.code == code:
                return type_
        import gguf

        try:
            kind = gguf.GGMLQuantizationType(code)
            type_ = TensorType(kind.name, code, *gguf.GGML_QUANT_SIZES[kind])
            gguf.dequantize(np.zeros((1, type_.block_bytes), np.uint8), kind)
        except (ValueError, KeyError, NotImplementedError):
            raise ModelError(
                f"{self._file.path} has tensors of GGUF type {code}, which the gguf package cannot decode. "
                "Use a Q4_K_M or Q8_0 file, or upgrade gguf."
            ) from None
        return type_
