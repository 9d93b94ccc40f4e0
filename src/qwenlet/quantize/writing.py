"""Writes tensors to GGUF and safetensors files a few rows at a time, while threads make the next rows."""

import json
import os
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from qwenlet.core.json import Json
from qwenlet.core.report import progress
from qwenlet.core.tensors import Bytes, StoredTensor

PIECE_VALUES = 1 << 20

Tensors = Mapping[str, StoredTensor]


def size_of(tensors: Tensors) -> int:
    """The bytes that the tensors take."""
    return sum(tensor.size_bytes for tensor in tensors.values())


def write_gguf(path: Path, settings: Mapping[str, Any], tensors: Tensors, threads: int, label: str) -> None:
    """Writes a GGUF file, under a progress bar with this label.

    A whole number is stored as 32 bits without a sign, and in a list with one, as llama.cpp expects.
    """
    import gguf

    writer = gguf.GGUFWriter(path, settings["general.architecture"])
    for key, value in settings.items():
        if key != "general.architecture":
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        type_ = gguf.GGMLQuantizationType(tensor.type.code)
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.size_bytes, type_)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    _append(path, tensors, writer.data_alignment, threads, label)


def write_safetensors(path: Path, tensors: Tensors, threads: int, label: str, **metadata: str) -> None:
    """Writes a safetensors file, under a progress bar with this label."""
    widest_first = sorted(tensors, key=lambda name: -tensors[name].type.block_bytes)  # which aligns them all
    tensors = {name: tensors[name] for name in widest_first}
    header: Json = {"__metadata__": {"format": "pt", **metadata}}
    start = 0
    for name, tensor in tensors.items():
        end = start + tensor.size_bytes
        header[name] = {"dtype": tensor.type.name, "shape": tensor.shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    _append(path, tensors, 1, threads, label)


def _append(path: Path, tensors: Tensors, alignment: int, threads: int, label: str) -> None:
    """Appends the tensors' bytes, each padded to the alignment, and waits until they are on the disk."""
    with path.open("ab") as out, ThreadPoolExecutor(threads) as pool, progress(label, size_of(tensors)) as show:
        out.write(bytes(-out.tell() % alignment))
        for tensor in tensors.values():
            for rows in _in_order(pool, tensor, num_ahead=2 * threads):
                out.write(np.ascontiguousarray(rows).data)
                show(out.tell())
            out.write(bytes(-out.tell() % alignment))
        out.flush()
        os.fsync(out.fileno())


def _in_order(pool: ThreadPoolExecutor, tensor: StoredTensor, num_ahead: int) -> Iterator[Bytes]:
    """A tensor's pieces, of which only a few are in memory at once."""
    pending: deque[Future[Bytes]] = deque()
    for first, last in tensor.pieces(PIECE_VALUES):
        pending.append(pool.submit(tensor.read, first, last))
        if len(pending) > num_ahead:
            yield pending.popleft().result()
    for future in pending:
        yield future.result()
