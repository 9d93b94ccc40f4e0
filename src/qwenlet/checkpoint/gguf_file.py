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
MAX_DIMENSIONS = 5
READ_BYTES = 1 << 20
# GGUF's codes for the types of metadata. The scalars are given as `struct` spells them.
SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING = 8
ARRAY = 9
PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")


@dataclass(frozen=True)
class GgufFile:
    """The header of one file, or of all the parts of a split one."""

    paths: list[Path]
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def part_names(name: str) -> list[str]:
    """Every part of the split file that this one belongs to; just itself if it is whole."""
    match = PART.fullmatch(name)
    if not match or not int(match["count"]):
        return [name]
    return [f"{match['stem']}-{part:05}-of-{match['count']}.gguf" for part in range(1, int(match["count"]) + 1)]


def read_gguf(path: Path) -> GgufFile:
    """Reads the header of a file, and of its other parts if it is split."""
    paths = [path.with_name(name) for name in part_names(path.name)]
    metadata: dict[str, Any] = {}
    tensors: dict[str, StoredTensor] = {}
    for part in paths:
        if not part.exists():
            raise ModelError(f"{part} is missing. A split model needs all of its parts in one folder.")
        header = _Parser(WeightFile(part)).parse()
        metadata = header.metadata | metadata
        tensors |= header.tensors
    return GgufFile(paths, metadata, tensors)


class _Parser:
    """Reads one file's header from front to back."""

    def __init__(self, file: WeightFile) -> None:
        self._file = file
        self._data = b""  # the start of the file, as far as it has been read
        self._at = 0

    def parse(self) -> GgufFile:
        if self._file.size_bytes < 4 or self._take(4) != b"GGUF":
            raise self._file.damaged("it does not start as a GGUF file does")
        version, num_tensors, num_keys = self._unpack("IQQ")
        if version not in (2, 3):
            raise self._file.damaged(f"its GGUF version is {version}, and qwenlet reads little-endian 2 and 3")
        if max(num_tensors, num_keys) > MAX_ENTRIES:
            raise self._file.damaged(f"it claims {num_tensors:,} tensors and {num_keys:,} settings")
        metadata = {}
        for _ in range(num_keys):
            key = self._string()
            metadata[key] = self._value(self._number("I"))
        entries = [self._tensor_entry() for _ in range(num_tensors)]

        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise self._file.damaged("its alignment is not a positive number")
        data_start = self._at + -self._at % alignment
        tensors = {}
        for name, shape, type_code, offset in entries:
            label = ascii(name[:80])
            if name in tensors:
                raise self._file.damaged(f"it has two tensors called {label}")
            tensors[name] = self._file.tensor(label, self._type(type_code), shape, data_start + offset)
        return GgufFile([self._file.path], metadata, tensors)

    def _tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        """A tensor's name, its shape in PyTorch's order, its type's code and its offset in the data."""
        name = self._string()
        num_dimensions = self._number("I")
        if num_dimensions > MAX_DIMENSIONS:
            raise self._file.damaged(f"{name[:80]!r} claims {num_dimensions} dimensions")
        shape = self._unpack(f"{num_dimensions}Q")[::-1]
        type_code, offset = self._unpack("IQ")
        return name, shape, type_code, offset

    def _read_up_to(self, end: int) -> None:
        if end <= len(self._data):
            return
        limit = min(self._file.size_bytes, MAX_HEADER_BYTES)
        if end > limit:
            raise self._file.damaged(f"its header runs past byte {limit:,}")
        end = min(max(end, 2 * len(self._data), READ_BYTES), limit)
        self._data += self._file.read(len(self._data), end - len(self._data)).tobytes()

    def _take(self, size_bytes: int) -> bytes:
        start = self._at
        self._at += size_bytes
        self._read_up_to(self._at)
        return self._data[start : self._at]

    def _unpack(self, fields: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{fields}", self._take(struct.calcsize(f"<{fields}")))

    def _number(self, field: str) -> Any:
        return self._unpack(field)[0]

    def _string(self) -> str:
        return self._take(self._number("Q")).decode(errors="replace")

    def _strings(self, count: int) -> list[str]:
        self._read_up_to(self._at + 8 * count)
        strings: list[str] = []
        while len(strings) < count:
            wanted = count - len(strings)
            found = self._plain_strings(wanted)
            if not found:  # doubling what is read the slow way keeps a hostile file from making this quadratic
                found = [self._string() for _ in range(min(wanted, len(strings) + 1))]
            strings += found
        return strings

    def _plain_strings(self, most: int) -> list[str]:
        """Splits off as many strings at once as it can, since a vocabulary has half a million.

        Text has no zero bytes, and the 8-byte length before it ends in several, which shows where each string begins.
        Only those whose lengths confirm that guess are taken.
        """
        self._read_up_to(min(self._at + READ_BYTES, self._file.size_bytes))
        data = np.frombuffer(self._data, np.uint8)[self._at : self._at + READ_BYTES]
        is_zero = data == 0
        starts = np.flatnonzero(is_zero[6:-2] & is_zero[7:-1] & ~is_zero[8:])[: most + 1]
        if len(starts) < 2 or starts[0]:
            return []
        length_at_each_byte = np.ndarray(len(data) - 7, "<i8", data, strides=1)
        confirmed = length_at_each_byte[starts[:-1]] == np.diff(starts) - 8
        count = len(confirmed) if confirmed.all() else int(confirmed.argmin())
        end = int(starts[count])
        keep = np.ones(end, bool)
        for byte in range(7):  # the length's last zero stays, as the separator
            keep[starts[:count] + byte] = False
        strings: list[str] = data[:end][keep].tobytes().decode(errors="replace").split("\0")[1:]
        if len(strings) != count:
            return []
        self._at += end
        return strings

    def _value(self, kind: int) -> Any:
        if kind == STRING:
            return self._string()
        if kind in SCALARS:
            return self._number(SCALARS[kind])
        if kind == ARRAY:
            kind, count = self._unpack("IQ")
            if kind == STRING:
                return self._strings(count)
            if kind in SCALARS:
                dtype = np.dtype(f"<{SCALARS[kind]}")
                return np.frombuffer(self._take(count * dtype.itemsize), dtype)
        raise self._file.damaged(f"it has a setting of the unknown type {kind}")

    def _type(self, code: int) -> TensorType:
        """A type that has a kernel, or one that the gguf package can decode."""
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
