"""Finds a model's vision tower: in its safetensors, in Ollama's single file, or in an mmproj file."""

from collections.abc import Mapping
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import numpy as np

from qwenlet.checkpoint.base import layer_count, reading_settings, require_shape
from qwenlet.checkpoint.gguf_file import GgufFile, read_gguf
from qwenlet.checkpoint.hub import cached_repos
from qwenlet.checkpoint.safetensors_model import read_json, read_shards
from qwenlet.core.errors import ModelError, RequestError
from qwenlet.core.tensors import Floats, StoredTensor
from qwenlet.core.vision import PATCH, VisionCheckpoint

RENAMED = {  # the release's and Ollama's words, to llama.cpp's
    "blocks.": "blk.",
    "patch_embed.proj": "patch_embd",
    "patch_embed": "patch_embd",
    "pos_embed": "position_embd",
    "norm1": "ln1",
    "norm2": "ln2",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
    "merger.norm": "post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
}
PATCH_VALUES = 3 * 2 * PATCH * PATCH


class NoVisionTower(RequestError):
    pass


def renamed(name: str) -> str:
    for theirs, ours in RENAMED.items():
        name = name.replace(theirs, ours)
    return name


def open_vision(model: Path, mmproj: Path | None, text_width: int) -> VisionCheckpoint:
    if mmproj or not model.is_dir():
        file = read_gguf(mmproj or model)
        if not (mmproj or any(name.startswith("v.") for name in file.tensors)):
            file = _find_mmproj(model, text_width)
        keys = {key.partition(".vision.")[2]: value for key, value in file.metadata.items()}
        with reading_settings(file.paths[0]):
            bounds = {f"{k}_pixels": [f"{k}_min_pixels", f"{k}_max_pixels"] for k in ("image", "video")}
            limits = {
                name: (int(keys[low]), int(keys[high]))
                for name, (low, high) in bounds.items()
                if {low, high} <= set(keys)
            }
        stored = {name.removeprefix("v."): tensor for name, tensor in file.tensors.items()}
        return _checkpoint(file.paths[0], stored, keys.get("attention.head_count"), text_width, **limits)
    stored = {name.split("visual.")[1]: tensor for name, tensor in read_shards(model)[1].items() if "visual." in name}
    if not stored:
        raise _blind(model, "Use a Qwen3.5 model that has one, or name an mmproj file with --mmproj.")
    with reading_settings(model):
        limits = {}
        for key, name in (
            ("image_pixels", "preprocessor_config.json"),
            ("video_pixels", "video_preprocessor_config.json"),
        ):
            if size := read_json(model / name, optional=True).get("size"):
                limits[key] = int(size["shortest_edge"]), int(size["longest_edge"])
        return _checkpoint(
            model, stored, read_json(model / "config.json")["vision_config"]["num_heads"], text_width, **limits
        )


def _blind(model: Path, fix: str) -> NoVisionTower:
    return NoVisionTower(f"{model.name} has no vision tower, so it cannot see images, video or scanned pages. {fix}")


def _find_mmproj(model: Path, text_width: int) -> GgufFile:
    """The best-named file beside the model that fits it. For a download, the repo's is fetched."""
    candidates = sorted(model.parent.glob("*mmproj*.gguf"))
    for repo in cached_repos():
        names = sorted(
            (n for n in repo.files if "mmproj" in n and n.endswith(".gguf")), key=lambda n: "-f16" not in n.lower()
        )
        if names and repo.folder in model.parents:
            candidates = [repo.fetch(next(filter(repo.has, names), names[0]))]

    def likeness(path: Path) -> float:
        return SequenceMatcher(None, path.name.lower(), model.name.lower()).ratio()

    for path in sorted(candidates, key=likeness, reverse=True):
        file = read_gguf(path)
        with suppress(KeyError):
            if file.tensors["mm.2.weight"].shape[0] == text_width:
                return file
    raise _blind(model, "Put its mmproj file in the same folder, or name one with --mmproj.")


def _checkpoint(
    source: Path, given: Mapping[str, StoredTensor], num_heads: Any, text_width: int, **limits: tuple[int, int]
) -> VisionCheckpoint:
    stored = {renamed(name): tensor for name, tensor in given.items()}
    with reading_settings(source):
        ffn_size, width = stored["blk.0.ffn_up.weight"].shape
        num_layers = layer_count(sum(name.endswith("ln1.weight") for name in stored))
        if (
            not isinstance(num_heads, int)
            or num_heads < 1
            or width % 32
            or width % (4 * num_heads)
            or width > 512 * num_heads
        ):
            raise ValueError(f"a vision tower {width} wide with {num_heads!r:.20} heads")
        if stored["mm.2.weight"].shape[0] != text_width or any("deepstack" in name for name in stored):
            raise ModelError(
                f"The vision tower in {source} belongs to another model. Use the one published with this one."
            )
    layer = {
        "ln1": (width,),
        "ln2": (width,),
        "attn_out": (width, width),
        "ffn_up": (ffn_size, width),
        "ffn_down": (width, ffn_size),
    }
    layer |= {f"attn_{part}": (width, width) for part in "qkv"}
    modules = {f"blk.{index}.{name}": shape for index in range(num_layers) for name, shape in layer.items()}
    modules |= {
        "patch_embd": (width, PATCH_VALUES),
        "post_ln": (width,),
        "mm.0": (4 * width, 4 * width),
        "mm.2": (text_width, 4 * width),
    }
    shapes = {f"{name}.weight": shape for name, shape in modules.items()} | {
        f"{n}.bias": s[:1] for n, s in modules.items()
    }
    shapes["position_embd.weight"] = (48 * 48, width)

    def read(name: str) -> Floats:
        with reading_settings(source):
            if name == "patch_embd.weight":  # llama.cpp keeps the two frames apart
                frames = [stored[key].floats() for key in (name, f"{name}.1") if key in stored]
                return (np.stack(frames, axis=2) if frames[1:] else frames[0]).reshape(shapes[name])
            module, kind = name.rsplit(".", 1)
            if name not in stored and module.endswith(("attn_q", "attn_k", "attn_v")):
                fused = f"{module[:-1]}qkv.{kind}"
                whole = require_shape(source, fused, stored.get(fused), (3 * width, *shapes[name][1:])).floats()
                return whole["qkv".index(module[-1]) * width :][:width]
            return require_shape(source, name, stored.get(name), shapes[name]).floats()

    return VisionCheckpoint(width, ffn_size, num_heads, num_layers, read, **limits)
