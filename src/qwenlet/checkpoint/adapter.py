"""A LoRA adapter in PEFT's format. Beside it may lie `mtp.safetensors`, a whole MTP head under the release's names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from qwenlet.checkpoint.adapter_config import SETTINGS as SETTINGS
from qwenlet.checkpoint.adapter_config import WEIGHTS as WEIGHTS
from qwenlet.checkpoint.adapter_config import (
    LoraSettings,
    adapter_folder,
    more_than_lora,
    named_base,
    read_lora_settings,
)
from qwenlet.checkpoint.base import Checkpoint, Shape, reading_settings
from qwenlet.checkpoint.names import from_release, release_name
from qwenlet.checkpoint.safetensors_model import read_shard, read_text
from qwenlet.checkpoint.vision import renamed, tower_shapes
from qwenlet.core.config import ModelConfig, is_matrix
from qwenlet.core.errors import ModelError
from qwenlet.core.tensors import F32, Bytes, Floats, StoredTensor, from_floats, to_floats
from qwenlet.core.vision import VisionCheckpoint

MTP_HEAD = "mtp.safetensors"
MTP_HEAD_VERSION = 1
TEMPLATE = "chat_template.jinja"
# LoRA's two matrices, and the unchanged output head that PEFT saves when it adapts that.
PLAIN_TENSOR = re.compile(r".*\.lora_[AB]\.weight|.*lm_head\.base_layer\.weight")


class LoraMatrices(NamedTuple):
    """A matrix gains `b @ a`."""

    a: Floats  # [rank, in]
    b: Floats  # [out, rank]

    @property
    def shape(self) -> Shape:
        return len(self.b), self.a.shape[1]


def short_name(name: str) -> str:
    """What a tensor is called whichever class of transformers held it: `layers.0.mlp.up_proj.weight`."""
    return re.sub(r"^(base_model\.|model\.|language_model\.)+", "", name)


def merged(tensor: StoredTensor, change: LoraMatrices) -> StoredTensor:
    """The matrix with the change added, in F32."""

    def read(first: int, last: int) -> Bytes:
        values: Floats = to_floats(tensor.read(first, last), tensor.type) + change.b[first:last] @ change.a
        return values.view(np.uint8)

    return StoredTensor(F32, tensor.shape, read)


@dataclass(frozen=True)
class Adapter:
    """An adapter that has been read into memory."""

    folder: Path
    changes: Mapping[str, LoraMatrices]  # by short name, with the scale multiplied in
    mtp_head: Mapping[str, StoredTensor]
    fingerprint: str
    base: str  # the model that it names, if any
    chat_template: str | None  # if it was saved with one

    def misfit(self, name: str) -> ModelError:
        """The error for a tensor that the model lacks, or has in another shape."""
        own = f", {self.base}" if self.base else ""
        return ModelError(
            f"The adapter in {self.folder} does not fit this model at {name}. Use the one it was made for{own}."
        )

    def for_text(self, config: ModelConfig) -> dict[str, LoraMatrices]:
        """The changes to the text model, by GGUF's names and with value heads in GGUF's order."""
        shapes = config.tensor_shapes()
        names = {release_name(config, name, ""): name for name, shape in shapes.items() if is_matrix(name, shape)}
        names["lm_head.weight"] = config.head_name
        found = {}
        for source, change in self.changes.items():
            if source.startswith("visual."):
                continue
            name = names.get(source)
            if not name or change.shape != shapes[name]:
                raise self.misfit(source)
            if name.endswith("ssm_out"):  # its value heads are columns
                found[name] = change._replace(a=from_release(config, name, StoredTensor.of(change.a)).floats())
            else:
                found[name] = change._replace(b=from_release(config, name, StoredTensor.of(change.b)).floats())
        return _with_swiglu_partners(found)

    def with_mtp_head(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint with the adapter's MTP head in place of its own, if the adapter has one."""
        if not self.mtp_head:
            return checkpoint
        config = replace(checkpoint.config, has_mtp=True)
        tensors = dict(checkpoint.tensors)
        for name, shape in config.tensor_shapes().items():
            if name.startswith(f"blk.{config.num_layers}."):
                source = release_name(config, name, "")
                tensor = self.mtp_head.get(source)
                if not tensor or tensor.shape != shape:
                    raise self.misfit(source)
                tensors[name] = from_release(config, name, tensor)
        return replace(checkpoint, config=config, tensors=tensors)

    def with_template(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint with the chat template that the adapter was trained under, if it was saved with one."""
        if not self.chat_template:
            return checkpoint
        return replace(checkpoint, chat_template=self.chat_template, from_gguf=False)

    def with_vision_merged(self, tower: VisionCheckpoint) -> VisionCheckpoint:
        """The tower with the adapter's changes added to its weights."""
        changes = self._for_vision()
        known = tower_shapes(tower.width, tower.ffn_size, tower.num_layers, text_width=1)
        for name in changes:
            if name not in known:
                raise self.misfit(name)

        def merged(name: str) -> StoredTensor:
            stored = tower.stored(name)
            if name not in changes:
                return stored
            change = changes[name]
            if stored.shape != change.shape:
                raise self.misfit(name)

            def read(first: int, last: int) -> Bytes:
                values = to_floats(stored.read(first, last), stored.type)
                return from_floats(values + change.b[first:last] @ change.a, F32)

            return StoredTensor(F32, stored.shape, read)

        return replace(tower, stored=merged)

    def _for_vision(self) -> dict[str, LoraMatrices]:
        """The changes to the tower, by its names, with q, k and v apart."""
        found = {}
        for source, change in self.changes.items():
            if not source.startswith("visual."):
                continue
            name = renamed(source.removeprefix("visual."))
            if "attn_qkv" in name:
                for part, rows in zip("qkv", np.array_split(change.b, 3)):
                    found[name.replace("qkv", part)] = LoraMatrices(change.a, rows)
            else:
                found[name] = change
        return found


def _with_swiglu_partners(changes: dict[str, LoraMatrices]) -> dict[str, LoraMatrices]:
    """The two products of a SwiGLU are changed together, so one that is missing gets a change of zero."""
    complete = dict(changes)
    for name, change in changes.items():
        for this, other in (("ffn_gate", "ffn_up"), ("ffn_up", "ffn_gate")):
            if this in name and "_inp" not in name:
                complete.setdefault(name.replace(this, other), LoraMatrices(change.a, np.zeros_like(change.b)))
    return complete


def open_adapter(path: Path) -> Adapter:
    """Reads an adapter. One that is more than LoRA on linear layers is refused."""
    folder = adapter_folder(path)
    settings = read_lora_settings(folder)
    stored = read_shard(folder / WEIGHTS)
    for name in stored:
        if not PLAIN_TENSOR.fullmatch(name):
            raise more_than_lora(folder, name)
    modules = sorted({name.rsplit(".", 2)[0] for name in stored if ".lora_" in name})
    changes = {}
    digest = xxhash.xxh3_128()
    for module in modules:
        with reading_settings(folder):
            change = _read_change(stored, module, settings)
        changes[f"{short_name(module)}.weight"] = change
        digest.update(module.encode() + change.a.tobytes() + change.b.tobytes())
    mtp_head = read_shard(folder / MTP_HEAD) if (folder / MTP_HEAD).exists() else {}
    if not (changes or mtp_head):
        raise ModelError(f"The adapter in {folder} has no weights, so it would change nothing. Save it again.")
    for tensor in mtp_head.values():
        digest.update(tensor.read(0, 1).tobytes())
    template = read_text(folder / TEMPLATE) if (folder / TEMPLATE).exists() else None
    return Adapter(folder, changes, mtp_head, digest.hexdigest(), named_base(folder), template)


def _read_change(stored: Mapping[str, StoredTensor], module: str, settings: LoraSettings) -> LoraMatrices:
    a = stored[f"{module}.lora_A.weight"].floats()
    b = stored[f"{module}.lora_B.weight"].floats()
    if a.ndim != 2 or b.shape[1:] != a.shape[:1]:
        raise ValueError(f"{module} has the wrong shape")
    b = b * np.float32(settings.scale(module, rank=len(a)))
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise ValueError(f"{module} has values that are not finite")
    return LoraMatrices(a, b)
