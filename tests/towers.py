"""Vision towers with trained or trained-like weights, and their error. benchmarks/vision.py uses them too."""

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from qwenlet.backends.native.quantizer import quantize_rows
from qwenlet.checkpoint.vision import tower_shapes
from qwenlet.core.tensors import StoredTensor
from qwenlet.core.vision import Picture, VisionCheckpoint
from qwenlet.model.vision import TABLE_SIDE, VisionTower

TEXT_WIDTH = 1024  # the 0.8B's
VIT_NAMES = {
    "ln1": "layernorm_before",
    "attn_q": "attention.attention.query",
    "attn_k": "attention.attention.key",
    "attn_v": "attention.attention.value",
    "attn_out": "attention.output.dense",
    "ln2": "layernorm_after",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
}


class Unrotated(VisionTower):
    """The ViT was trained without rotary positions."""

    def _rotation(self, places):
        return super()._rotation(0 * places)


def random_tensors(shapes, rng):
    """On scales at which every layer moves the result."""
    tensors = {}
    for name, shape in shapes.items():
        values = rng.standard_normal(shape, np.float32)
        if len(shape) > 1:
            tensors[name] = values / shape[1] ** 0.5
        else:
            tensors[name] = 0.1 * values + name.endswith("weight")
    return tensors


def with_outliers(width, ffn_size, num_heads, num_layers, seed):
    """A random tower with what training leaves: a few large channels in the norms, the FFN, the keys and the stream."""
    rng = np.random.default_rng(seed)
    tensors = random_tensors(tower_shapes(width, ffn_size, num_layers, TEXT_WIDTH), rng)
    for layer in range(num_layers):
        for part, factor in {"ln1": 8, "ln2": 8, "attn_k": 4, "ffn_up": 30, "ffn_down": 10}.items():
            weight = tensors[f"blk.{layer}.{part}.weight"]
            weight[rng.choice(len(weight), 2)] *= factor
    return VisionCheckpoint(width, ffn_size, num_heads, num_layers, lambda name: StoredTensor.of(tensors[name]))


def vit():
    """google/vit-base-patch16-224, whose layers have the shapes of the 0.8B's tower. Only the merger is random."""
    stored = load_file(hf_hub_download("google/vit-base-patch16-224", "model.safetensors"))
    shapes = tower_shapes(768, 3072, 12, TEXT_WIDTH)
    merger = {name: shape for name, shape in shapes.items() if name.startswith("mm.")}
    patches = stored["vit.embeddings.patch_embeddings.projection.weight"]
    places = stored["vit.embeddings.position_embeddings"][0, 1:].reshape(14, 14, -1)
    nearest = np.arange(TABLE_SIDE) * 14 // TABLE_SIDE
    tensors = random_tensors(merger, np.random.default_rng(0)) | {
        "patch_embd.weight": np.stack([patches / 2] * 2, 2).reshape(len(patches), -1),  # over two frames
        "patch_embd.bias": stored["vit.embeddings.patch_embeddings.projection.bias"],
        "position_embd.weight": places[nearest][:, nearest].reshape(TABLE_SIDE**2, -1),
    }
    for kind in ("weight", "bias"):
        tensors[f"post_ln.{kind}"] = stored[f"vit.layernorm.{kind}"]
        for layer in range(12):
            for ours, theirs in VIT_NAMES.items():
                tensors[f"blk.{layer}.{ours}.{kind}"] = stored[f"vit.encoder.layer.{layer}.{theirs}.{kind}"]
    return VisionCheckpoint(768, 3072, 12, 12, lambda name: StoredTensor.of(tensors[name]))


def encoded(tower, image):
    """An image's embeddings. Its sides are multiples of 32."""
    steps = tower.encode(Picture(np.asarray(image)[None]))
    try:
        while True:
            next(steps)
    except StopIteration as finished:
        return finished.value


def embeddings(backend, checkpoint, images, exact=False, kind=VisionTower):
    """Each image's, by default or in F32."""
    tower = kind(backend, checkpoint, None if exact else quantize_rows)
    return [encoded(tower, image) for image in images]


def error(actual, expected, axis=None):
    """As a share of the norm: of all the embeddings, or with axis 1 of each token's."""
    return np.linalg.norm(actual - expected, axis=axis) / np.linalg.norm(expected, axis=axis)
