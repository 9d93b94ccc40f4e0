"""A LoRA adapter in PEFT's format. Beside it may lie `mtp.safetensors`, a whole MTP head under the release's names."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash

from qwenlet.checkpoint.base import Checkpoint, reading_settings, require_shape
from qwenlet.checkpoint.names import from_release, release_name
from qwenlet.checkpoint.safetensors_model import read_json, read_shard
from qwenlet.checkpoint.vision import renamed
from qwenlet.core.config import ModelConfig, is_matrix
from qwenlet.core.errors import ModelError
from qwenlet.core.tensors import F32, Bytes, Floats, StoredTensor, to_floats
from qwenlet.core.vision import VisionCheckpoint

SETTINGS, WEIGHTS, MTP_HEAD = "adapter_config.json", "adapter_model.safetensors", "mtp.safetensors"
MTP_HEAD_VERSION = 1
NOT_PLAIN = ("use_dora", "fan_in_fan_out", "layer_replication", "target_parameters", "alora_invocation_tokens")

LowRank = tuple[Floats, Floats]  # [rank, in] and [out, rank]: a matrix gains their product


def short_name(name: str) -> str:
    """What a tensor is called whichever class of transformers held it: `layers.0.mlp.up_proj.weight`."""
    return re.sub(r"^(base_model\.|model\.|language_model\.)+", "", name)


def merged(tensor: StoredTensor, change: LowRank) -> StoredTensor:
    def read(first: int, last: int) -> Bytes:
        values: Floats = to_floats(tensor.read(first, last), tensor.type) + change[1][first:last] @ change[0]
        return values.view(np.uint8)

    return StoredTensor(F32, tensor.shape, read)


@dataclass(frozen=True)
class Adapter:
    folder: Path
    changes: Mapping[str, LowRank]  # by short name, with the scale multiplied in
    mtp_head: Mapping[str, StoredTensor]
    fingerprint: str
    base: str  # the model that it names, if any

    def misfit(self, name: str) -> ModelError:
        return ModelError(
            f"The adapter in {self.folder} does not fit this model at {name}. Use the one it was made for."
        )

    def for_text(self, config: ModelConfig) -> dict[str, LowRank]:
        """By GGUF's names, with value heads in GGUF's order."""
        shapes = config.tensor_shapes()
        names = {release_name(config, name, ""): name for name, shape in shapes.items() if is_matrix(name, shape)}
        names["lm_head.weight"], found = config.head_name, {}
        for source, (a, b) in self.changes.items():
            if source.startswith("visual."):
                continue
            if not (name := names.get(source)) or (len(b), a.shape[1]) != shapes[name]:
                raise self.misfit(source)
            if name.endswith("ssm_out"):
                found[name] = from_release(config, name, StoredTensor.of(a)).floats(), b
            else:
                found[name] = a, from_release(config, name, StoredTensor.of(b)).floats()
        for name, (a, b) in list(found.items()):  # the two products of a SwiGLU are changed together
            for this, other in (("ffn_gate", "ffn_up"), ("ffn_up", "ffn_gate")):
                if this in name and "_inp" not in name:
                    found.setdefault(name.replace(this, other), (a, 0 * b))
        return found

    def with_mtp_head(self, checkpoint: Checkpoint) -> Checkpoint:
        if not self.mtp_head:
            return checkpoint
        config, tensors = replace(checkpoint.config, has_mtp=True), dict(checkpoint.tensors)
        for name, shape in config.tensor_shapes().items():
            if name.startswith(f"blk.{config.num_layers}."):
                if not (tensor := self.mtp_head.get(source := release_name(config, name, ""))) or tensor.shape != shape:
                    raise self.misfit(source)
                tensors[name] = from_release(config, name, require_shape(self.folder, source, tensor, shape))
        return replace(checkpoint, config=config, tensors=tensors)

    def with_vision_merged(self, tower: VisionCheckpoint) -> VisionCheckpoint:
        changes = {renamed(n.removeprefix("visual.")): c for n, c in self.changes.items() if n.startswith("visual.")}
        for name in [name for name in changes if "attn_qkv" in name]:
            a, b = changes.pop(name)
            changes |= {name.replace("qkv", part): (a, rows) for part, rows in zip("qkv", np.array_split(b, 3))}

        def read(name: str) -> Floats:
            values = tower.read(name)
            if name in changes and values.shape != (len(changes[name][1]), changes[name][0].shape[1]):
                raise self.misfit(name)
            return values + changes[name][1] @ changes[name][0] if name in changes else values

        return replace(tower, read=read)


def open_adapter(path: Path) -> Adapter:
    folder = (path := path.expanduser()).parent if path.name in (SETTINGS, WEIGHTS) else path
    if not ((folder / SETTINGS).is_file() and (folder / WEIGHTS).is_file()):
        fix = "Name it with -m." if (folder / "config.json").exists() else "Name the folder that training wrote."
        raise ModelError(f"{folder} is no adapter: it lacks {SETTINGS} or {WEIGHTS}. {fix}")
    settings, stored = read_json(folder / SETTINGS), read_shard(folder / WEIGHTS)
    odd = [name for name in NOT_PLAIN if settings.get(name)]
    odd += [name for name in stored if not re.search(r"\.lora_[AB]\.weight$|^.*lm_head\.base_layer\.weight$", name)]
    odd += [] if settings.get("peft_type") == "LORA" else [str(settings.get("peft_type"))]
    if odd:
        raise ModelError(
            f"The adapter in {folder} is more than LoRA on linear layers ({odd[0]}). "
            "Merge it with PEFT's merge_and_unload, and run the result."
        )
    changes, digest = {}, xxhash.xxh3_128()
    with reading_settings(folder):
        for module in sorted({name.rsplit(".", 2)[0] for name in stored if ".lora_" in name}):
            a, b = (stored[f"{module}.lora_{side}.weight"].floats() for side in "AB")
            if a.ndim != 2 or b.shape[1:] != a.shape[:1] or not (np.isfinite(a).all() and np.isfinite(b).all()):
                raise ValueError(f"{module} has the wrong shape, or values that are not finite")
            patterns = (settings.get("alpha_pattern") or {}).items()
            alpha = next((v for key, v in patterns if re.search(rf"(^|\.)({key})$", module)), settings["lora_alpha"])
            b = b * np.float32(alpha / (math.sqrt(len(a)) if settings.get("use_rslora") else len(a)))
            changes[f"{short_name(module)}.weight"] = a, b
            digest.update(module.encode() + a.tobytes() + b.tobytes())
    mtp_head = read_shard(folder / MTP_HEAD) if (folder / MTP_HEAD).exists() else {}
    for tensor in mtp_head.values():
        digest.update(tensor.read(0, 1).tobytes())
    return Adapter(folder, changes, mtp_head, digest.hexdigest(), str(settings.get("base_model_name_or_path") or ""))
