"""A folder in the Hub's layout to a checkpoint.

The safetensors package maps whole files, which keeps them resident; the header is plain JSON, so it is read here.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qwenlet.checkpoint.base import Checkpoint, Shape, TensorInventory, reading_settings
from qwenlet.checkpoint.names import from_release, gate_and_up, release_name
from qwenlet.checkpoint.safetensors_config import from_mlx, read_config
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.checkpoint.unsupported import check_extra_tensors
from qwenlet.checkpoint.weight_file import WeightFile
from qwenlet.core.config import ExpertConfig, ModelConfig
from qwenlet.core.errors import ModelError
from qwenlet.core.json import Json
from qwenlet.core.tensors import BF16, F16, F32, StoredTensor

INDEX = "model.safetensors.index.json"
SIDE_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
DTYPES = {"F32": F32, "F16": F16, "BF16": BF16}
MAX_HEADER_BYTES = 100 << 20
HEAD = "lm_head.weight"
NUM_COMPARED_ROWS = 16  # to tell whether a stored output head is a copy of the embedding


def read_text(path: Path) -> str:
    """Reads one of a model's text files: UTF-8, -16 or -32, with or without a BOM."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise ModelError(f"Cannot read {path}: {reason}. Download the whole model again.") from error


def read_json(path: Path, optional: bool = False) -> Json:
    """Reads a JSON object. An optional file that is absent gives an empty one."""
    if optional and not path.exists():
        return {}
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError, RecursionError) as error:
        raise ModelError(f"{path} is not a JSON object ({error}). Fix it, or download it again.") from error


def read_folder_config(folder: Path) -> ModelConfig:
    """The dimensions that config.json gives, for which the weights need not be here yet."""
    return read_config(folder, read_json(folder / "config.json"))


def shard_names(folder: Path) -> list[str]:
    """The files that the folder's index names."""
    with reading_settings(folder / INDEX):
        names = sorted(set(read_json(folder / INDEX)["weight_map"].values()))
        for name in names:
            if Path(name).name != name:
                raise ValueError(f"the shard {name} is outside the folder")
        return names


def read_shards(folder: Path) -> tuple[list[Path], dict[str, StoredTensor]]:
    """A folder's weight files, and all their tensors."""
    if (folder / INDEX).exists() and not (folder / "model.safetensors").exists():
        paths = [folder / name for name in shard_names(folder)]
    else:
        paths = sorted(folder.glob("model*.safetensors"))
    if not paths and any(folder.glob("pytorch_model*.bin")):
        raise ModelError(
            f"{folder} has its weights in PyTorch's pickles, which can run code. Save them as safetensors."
        )
    for path in paths or [folder / "model.safetensors"]:
        if not path.exists():
            raise ModelError(f"The shard {path} is missing. Download the whole model again.")
    return paths, {name: tensor for path in paths for name, tensor in read_shard(path).items()}


def read_shard(path: Path) -> dict[str, StoredTensor]:
    """The tensors of one safetensors file. A scalar is given the shape (1,)."""
    file = WeightFile(path)
    header_bytes = int.from_bytes(file.read(0, 8).tobytes(), "little")
    if header_bytes > min(MAX_HEADER_BYTES, file.size_bytes - 8):
        raise file.damaged("its header is longer than the file")
    tensors = {}
    try:
        for name, entry in json.loads(file.read(8, header_bytes).tobytes()).items():
            # position_ids is a count from 0, which older releases of transformers saved.
            if name != "__metadata__" and not name.endswith("position_ids") and 0 not in entry["shape"]:
                tensors[name] = _tensor(file, name, entry, 8 + header_bytes)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise file.damaged("its header cannot be read") from error
    return tensors


def _tensor(file: WeightFile, name: str, entry: Json, data_start: int) -> StoredTensor:
    if entry["dtype"] not in DTYPES:
        raise ModelError(f"In {file.path}, {name} is {entry['dtype']}. Use BF16, F16 or F32 weights, or a GGUF file.")
    first, last = map(int, entry["data_offsets"])
    shape = tuple(map(int, entry["shape"])) or (1,)
    tensor = file.tensor(name, DTYPES[entry["dtype"]], shape, data_start + first)
    if first < 0 or last - first != tensor.size_bytes:
        raise file.damaged(f"the offsets of {name} do not match its shape")
    return tensor


def text_prefix(names: Iterable[str]) -> str:
    """What the text model's names start with, such as `model.language_model.`."""
    embedding = next((name for name in names if name.endswith("embed_tokens.weight") and "mtp." not in name), "")
    return embedding.removesuffix("embed_tokens.weight")


def open_safetensors(folder: Path, with_head: bool = True) -> Checkpoint:
    """Reads a model's headers. A tensor or a setting that cannot be applied is refused.

    Without `with_head` no output head is wanted, as for embeddings, and the model counts as tied.
    """
    settings = read_json(folder / "config.json")
    config = read_config(folder, settings)
    paths, stored = read_shards(folder)
    if any(name.endswith("conv1d.weight") and tensor.shape[-1] == 1 for name, tensor in stored.items()):
        raise from_mlx(folder)  # which swaps the convolution's last two axes, and shifts the norms
    tied = not with_head or (config.tied and not _has_own_head(stored))
    config = replace(config, tied=tied, has_mtp=config.delta is not None and "mtp.fc.weight" in stored)
    tensors = _take_tensors(config, TensorInventory(folder, stored))

    tokenizer_config = read_json(folder / "tokenizer_config.json", optional=True)
    generation = read_json(folder / "generation_config.json", optional=True)
    with reading_settings(folder):
        bos = _token_text(tokenizer_config.get("bos_token"))
        eos = _token_text(tokenizer_config.get("eos_token"))
        end_ids = _end_ids(settings, settings.get("text_config", {}), generation)
        sampling = {key: generation[key] for key in ("temperature", "top_k", "top_p") if generation.get(key)}
        template = _chat_template(folder, tokenizer_config, config, eos)

    def load_tokenizer() -> Tokenizer:
        with reading_settings(folder / "tokenizer.json"):
            added = {int(number): token for number, token in tokenizer_config.get("added_tokens_decoder", {}).items()}
            spec = read_json(folder / "tokenizer.json")
            return Tokenizer.from_json(spec, added, bos, eos, end_ids, qwen35=config.architecture == "qwen35")

    title = f"{settings.get('_name_or_path', '')} {folder.resolve().name}"
    return Checkpoint(config, tensors, paths, load_tokenizer, template, sampling, title)


def _has_own_head(stored: Mapping[str, StoredTensor]) -> bool:
    """Whether the files hold an output head that differs from the embedding. transformers then unties them too."""
    head = stored.get(HEAD)
    embedding = stored.get(f"{text_prefix(stored)}embed_tokens.weight")
    if not (head and embedding):
        return False
    if head.shape != embedding.shape:
        return True
    rows = np.linspace(0, head.num_rows - 1, NUM_COMPARED_ROWS).astype(int)
    return not np.array_equal(head.take(rows).floats(), embedding.take(rows).floats())


def _take_tensors(config: ModelConfig, stored: TensorInventory) -> dict[str, StoredTensor]:
    """The text model's tensors, in GGUF's names and conventions. The vision tower is read when it is needed."""
    prefix = text_prefix(stored.tensors)
    tensors = {}
    for name, shape in config.tensor_shapes().items():
        source = release_name(config, name, prefix)
        if config.experts and name.endswith("_exps"):
            tensor = _take_experts(config.experts, stored, source, shape)
        else:
            tensor = stored.take(source, shape)
        tensors[name] = from_release(config, name, tensor)
    left_over = [name for name in stored.left_over() if not _is_accounted_for(name)]
    check_extra_tensors(stored.source, left_over, ("mtp.",))
    return tensors


def _is_accounted_for(name: str) -> bool:
    """The vision tower, a copy of the tied embedding, and rope's frequencies, which follow from the config."""
    return "visual." in name or name == HEAD or name.endswith("rotary_emb.inv_freq")


def _take_experts(config: ExpertConfig, stored: TensorInventory, name: str, shape: Shape) -> StoredTensor:
    """One projection of all experts. They are saved as stacks, with gate and up fused, or one by one."""
    if name in stored:
        return stored.take(name, shape)
    module, part = name.rsplit(".", 1)
    if f"{module}.gate_up_proj" in stored and part != "down_proj":
        both = stored.take(f"{module}.gate_up_proj", (2 * shape[0], shape[1]))
        gate, up = gate_and_up(both, config.ffn_size)
        return up if part == "up_proj" else gate
    one_shape = (shape[0] // config.num_experts, shape[1])
    experts = [stored.take(f"{module}.{index}.{part}.weight", one_shape) for index in range(config.num_experts)]
    if len({expert.type for expert in experts}) > 1:
        raise ModelError(f"In {stored.source}, the experts of {module} differ in type. Save the model again.")
    return StoredTensor.stacked(experts)


def _token_text(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _end_ids(*sources: Json) -> list[int]:
    """Each source may give one id or a list."""
    given = [source["eos_token_id"] for source in sources if source.get("eos_token_id") is not None]
    return [int(token) for tokens in given for token in np.ravel(tokens)]


def _chat_template(folder: Path, tokenizer_config: Json, config: ModelConfig, eos: str | None) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    if config.architecture == "qwen35" and eos == "<|endoftext|>":  # a Base model, though one carries a template
        return None
    template = tokenizer_config.get("chat_template")
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return None if template is None else str(template)
