"""PEFT's adapter_config.json. An option that makes an adapter more than plain LoRA is refused by name."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from qwenlet.checkpoint.base import reading_settings
from qwenlet.checkpoint.safetensors_model import read_json
from qwenlet.checkpoint.unsupported import named
from qwenlet.core.errors import ModelError
from qwenlet.core.json import Json
from qwenlet.core.report import notice

SETTINGS = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
MERGE_IT = "Merge it with PEFT's merge_and_unload, and run the result."

# The other ways to initialize (PiSSA, OLoRA, CorDA, LoftQ, LoRA-GA ...) also change the model's own weights.
PLAIN_INITIALIZATIONS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
APPLIED = {"peft_type", "base_model_name_or_path", "init_lora_weights", "lora_alpha", "alpha_pattern", "use_rslora"}
# These matter only in training, or show in the tensors, all of which are checked.
HARMLESS = {
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "lora_bias", "modules_to_save", "ensure_weight_tying", "lora_dropout", "inference_mode", "task_type"),
    *("auto_mapping", "revision", "peft_version", "megatron_config", "megatron_core", "qalora_group_size"),
    *("eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config", "runtime_config"),
    *("velora_config", "unsloth_fixed", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),
}
# PEFT names its variants use_X or X_config, so those that it adds later are refused too.
VARIANT = re.compile(
    r"use_\w+|\w+_config|fan_in_fan_out|layer_replication|target_parameters|alora_invocation_tokens"
    r"|trainable_token_indices"
)


@dataclass(frozen=True)
class LoraSettings:
    """How much of each low-rank product is added."""

    alpha: float
    alpha_patterns: Mapping[str, float]  # by a regular expression for the end of a module's name
    rank_stabilized: bool

    def scale(self, module: str, rank: int) -> float:
        """The factor for one module."""
        own = (alpha for pattern, alpha in self.alpha_patterns.items() if re.search(rf"(^|\.)({pattern})$", module))
        return next(own, self.alpha) / (math.sqrt(rank) if self.rank_stabilized else rank)


def adapter_folder(path: Path) -> Path:
    """The folder of the adapter that a path names, which may also be one of its two files."""
    path = path.expanduser()
    folder = path.parent if path.name in (SETTINGS, WEIGHTS) else path
    if (folder / SETTINGS).is_file() and (folder / WEIGHTS).is_file():
        return folder
    fix = "Name the folder that training wrote."
    if (folder / "adapters.safetensors").exists():
        fix = "It was trained with MLX, and qwenlet reads only PEFT's format."
    elif (folder / "adapter_model.bin").exists():
        fix = "Its weights are in PyTorch's pickles, which can run code. Save it again as safetensors."
    elif (folder / "config.json").exists():
        fix = "Name it with -m."
    raise ModelError(f"{folder} is no adapter: it lacks {SETTINGS} or {WEIGHTS}. {fix}")


def named_base(folder: Path) -> str:
    """The model that an adapter says it was trained on, or an empty string."""
    return str(read_json(folder / SETTINGS).get("base_model_name_or_path") or "")


def more_than_lora(folder: Path, feature: str) -> ModelError:
    """The error for an adapter that has this option or tensor."""
    return ModelError(f"The adapter in {folder} is more than LoRA on linear layers ({feature:.200}). {MERGE_IT}")


def read_lora_settings(folder: Path) -> LoraSettings:
    """Reads an adapter's settings, and refuses those that cannot be applied."""
    settings = read_json(folder / SETTINGS)
    _check_options(folder, settings)
    with reading_settings(folder / SETTINGS):
        patterns = {pattern: float(alpha) for pattern, alpha in (settings.get("alpha_pattern") or {}).items()}
        for pattern in patterns:
            try:
                re.compile(rf"(^|\.)({pattern})$")
            except re.error as error:
                raise ValueError(f"alpha_pattern has {pattern!r}, which is no regular expression") from error
        return LoraSettings(float(settings["lora_alpha"]), patterns, bool(settings.get("use_rslora")))


def _check_options(folder: Path, settings: Json) -> None:
    if settings.get("peft_type") != "LORA":
        raise more_than_lora(folder, str(settings.get("peft_type")))
    initialization = str(settings.get("init_lora_weights"))
    if initialization.lower() not in PLAIN_INITIALIZATIONS:
        raise ModelError(
            f"The adapter in {folder} was made with init_lora_weights={initialization!r:.40}, which also changes the "
            "model's own weights, so alone it gives wrong answers. Save it as plain LoRA with PEFT's "
            f"path_initial_model_for_weight_conversion, where that applies. Or: {MERGE_IT}"
        )
    others = [name for name, value in settings.items() if value and name not in APPLIED and name not in HARMLESS]
    for name in others:
        if VARIANT.fullmatch(name):
            raise more_than_lora(folder, name)
    if others:
        notice("Not used in %s: the unknown option %s.", folder / SETTINGS, named(others))
