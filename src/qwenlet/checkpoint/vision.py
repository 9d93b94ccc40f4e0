"""Finds a model's vision tower: in its safetensors, in Ollama's single file, or in an mmproj file."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import numpy as np

from qwenlet.checkpoint.base import Shape, layer_count, reading_settings, require_shape
from qwenlet.checkpoint.gguf_config import check_foreign_keys
from qwenlet.checkpoint.gguf_file import GgufFile, read_gguf
from qwenlet.checkpoint.safetensors_model import read_json, read_shards
from qwenlet.checkpoint.unsupported import Assumptions, check_extra_tensors, require_assumptions
from qwenlet.core.errors import ModelError, RequestError
from qwenlet.core.tensors import StoredTensor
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
# Under the names of config.json, of the preprocessors' files and of GGUF.
ASSUMED: Assumptions = {
    "hidden_act": ["gelu_pytorch_tanh", "gelu_new"],
    "patch_size": [PATCH],
    "temporal_patch_size": [2],
    "spatial_merge_size": [2],
    "merge_size": [2],
    "deepstack_visual_indexes": [[]],
    "image_mean": [[0.5, 0.5, 0.5], 0.5],
    "image_std": [[0.5, 0.5, 0.5], 0.5],
    "do_normalize": [True],
    "do_rescale": [True],
    "rescale_factor": [1 / 255],
    "attention.layer_norm_epsilon": [1e-6],
    "rope.freq_base": [10000],
}
ASSUMED_OF_MMPROJ: Assumptions = {"clip.projector_type": ["qwen3vl_merger"], "clip.use_silu": [False]}
PATCH_VALUES = 3 * 2 * PATCH * PATCH
POSITION_GRID = 48  # rows and columns of the table of positions
SECOND_FRAME = "patch_embd.weight.1"  # llama.cpp keeps a patch's two frames apart

PixelRange = tuple[int, int]


class NoVisionTower(RequestError):
    """The model cannot see."""


def renamed(name: str) -> str:
    """A tensor's name in llama.cpp's words."""
    for theirs, ours in RENAMED.items():
        name = name.replace(theirs, ours)
    return name


def read_vision(
    model: Path, mmproj: Path | None, text_width: int, published_mmproj: Callable[[Path], Path | None]
) -> VisionCheckpoint:
    """Opens the tower in `mmproj`, or else the model's own.

    For a GGUF file that has none, `published_mmproj` is asked for one before the files beside it are tried.
    """
    if mmproj:
        return _from_gguf(read_gguf(mmproj), text_width)
    if model.is_dir():
        return _from_safetensors(model, text_width)
    file = read_gguf(model)
    if not any(name.startswith("v.") for name in file.tensors):
        file = _find_mmproj(model, published_mmproj(model), text_width)
    return _from_gguf(file, text_width)


def tower_shapes(width: int, ffn_size: int, num_layers: int, text_width: int) -> dict[str, Shape]:
    """Every tensor that a `VisionCheckpoint` gives."""
    layer: dict[str, Shape] = {
        "ln1": (width,),
        "attn_q": (width, width),
        "attn_k": (width, width),
        "attn_v": (width, width),
        "attn_out": (width, width),
        "ln2": (width,),
        "ffn_up": (ffn_size, width),
        "ffn_down": (width, ffn_size),
    }
    modules = {f"blk.{index}.{name}": shape for index in range(num_layers) for name, shape in layer.items()}
    modules["patch_embd"] = (width, PATCH_VALUES)
    modules["post_ln"] = (width,)
    modules["mm.0"] = (4 * width, 4 * width)
    modules["mm.2"] = (text_width, 4 * width)
    shapes: dict[str, Shape] = {"position_embd.weight": (POSITION_GRID**2, width)}
    for name, shape in modules.items():
        shapes[f"{name}.weight"] = shape
        shapes[f"{name}.bias"] = shape[:1]
    return shapes


def _from_gguf(file: GgufFile, text_width: int) -> VisionCheckpoint:
    source = file.paths[0]
    keys = {key.partition(".vision.")[2]: value for key, value in file.metadata.items()}
    stored = {
        name.removeprefix("v."): tensor for name, tensor in file.tensors.items() if name.startswith(("v.", "mm."))
    }
    with reading_settings(source):
        require_assumptions(source, file.metadata, ASSUMED_OF_MMPROJ)
        require_assumptions(source, keys, ASSUMED, "vision.")
        check_foreign_keys(source, file.metadata, ("clip.", f"{file.metadata.get('general.architecture')}."))
        tower = _tower(source, stored, keys.get("attention.head_count"), text_width)

        def pixels(kind: str, default: PixelRange) -> PixelRange:
            if f"{kind}_min_pixels" in keys and f"{kind}_max_pixels" in keys:
                return int(keys[f"{kind}_min_pixels"]), int(keys[f"{kind}_max_pixels"])
            return default

        image_pixels = pixels("image", tower.image_pixels)
        return replace(tower, image_pixels=image_pixels, video_pixels=pixels("video", tower.video_pixels))


def _from_safetensors(folder: Path, text_width: int) -> VisionCheckpoint:
    _, tensors = read_shards(folder)
    stored = {name.split("visual.")[1]: tensor for name, tensor in tensors.items() if "visual." in name}
    if not stored:
        raise _blind(folder, "Use a Qwen3.5 model that has one, or name an mmproj file with --mmproj.")
    with reading_settings(folder):
        settings = read_json(folder / "config.json")["vision_config"]
        require_assumptions(folder / "config.json", settings, ASSUMED, "vision_config.")
        tower = _tower(folder, stored, settings["num_heads"], text_width)
        return replace(
            tower,
            image_pixels=_preprocessor_pixels(folder / "preprocessor_config.json") or tower.image_pixels,
            video_pixels=_preprocessor_pixels(folder / "video_preprocessor_config.json") or tower.video_pixels,
        )


def _preprocessor_pixels(path: Path) -> PixelRange | None:
    """The fewest and the most pixels, which these files call edges."""
    settings = read_json(path, optional=True)
    require_assumptions(path, settings, ASSUMED)
    size = settings.get("size")
    return (int(size["shortest_edge"]), int(size["longest_edge"])) if size else None


def holds_vision(model: Path) -> bool:
    """Whether a model's files, or those beside it, hold a tower for `read_vision` to try."""
    if model.is_dir():
        return any("visual." in name for name in read_shards(model)[1])
    return any(model.parent.glob("*mmproj*.gguf")) or any(name.startswith("v.") for name in read_gguf(model).tensors)


def _blind(model: Path, fix: str) -> NoVisionTower:
    return NoVisionTower(f"{model.name} has no vision tower, so it cannot see images, video or scanned pages. {fix}")


def _find_mmproj(model: Path, published: Path | None, text_width: int) -> GgufFile:
    """The published file, or without one the best-named file beside the model, that fits it."""
    candidates = [published] if published else sorted(model.parent.glob("*mmproj*.gguf"))

    def likeness(path: Path) -> float:
        return SequenceMatcher(None, path.name.lower(), model.name.lower()).ratio()

    for path in sorted(candidates, key=likeness, reverse=True):
        file = read_gguf(path)
        last = file.tensors.get("mm.2.weight")
        if last and last.shape[0] == text_width:
            return file
    raise _blind(model, "Put its mmproj file in the same folder, or name one with --mmproj.")


def _tower(source: Path, given: Mapping[str, StoredTensor], num_heads: Any, text_width: int) -> VisionCheckpoint:
    stored = {renamed(name): tensor for name, tensor in given.items()}
    ffn_size, width = stored["blk.0.ffn_up.weight"].shape
    num_layers = layer_count(sum(name.endswith("ln1.weight") for name in stored))
    if not _heads_fit(num_heads, width):
        raise ValueError(f"a vision tower {width} wide with {num_heads!r:.20} heads")
    if stored["mm.2.weight"].shape[0] != text_width or any("deepstack" in name for name in stored):
        raise ModelError(f"The vision tower in {source} belongs to another model. Use the one published with this one.")
    shapes = tower_shapes(width, ffn_size, num_layers, text_width)
    known = {*shapes, SECOND_FRAME}
    check_extra_tensors(source, [name for name in stored if name.replace("attn_qkv", "attn_q") not in known])

    def find(name: str) -> StoredTensor:
        with reading_settings(source):
            return _find(source, stored, name, shapes[name])

    return VisionCheckpoint(width, ffn_size, num_heads, num_layers, find)


def _heads_fit(num_heads: Any, width: int) -> bool:
    if not isinstance(num_heads, int) or num_heads < 1:
        return False
    return width % 32 == 0 and width % (4 * num_heads) == 0 and width <= 512 * num_heads


def _find(source: Path, stored: Mapping[str, StoredTensor], name: str, shape: Shape) -> StoredTensor:
    """One tensor, however the file has split or fused it."""
    if name == "patch_embd.weight":
        values = stored[name].floats()
        if SECOND_FRAME in stored:
            values = np.stack([values, stored[SECOND_FRAME].floats()], axis=2)
        return StoredTensor.of(values.reshape(shape))
    module, kind = name.rsplit(".", 1)
    if name not in stored and module.endswith(("attn_q", "attn_k", "attn_v")):
        fused = f"{module[:-1]}qkv.{kind}"
        whole = require_shape(source, fused, stored.get(fused), (3 * shape[0], *shape[1:]))
        third = np.arange(shape[0]) + shape[0] * "qkv".index(module[-1])
        return whole.take(third) if kind == "weight" else StoredTensor.of(whole.floats()[third])
    return require_shape(source, name, stored.get(name), shape)
