"""Checks qwenlet against transformers on a model's real weights."""

import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

import qwenlet
from qwenlet.chat.options import Options
from qwenlet.checkpoint.adapter import short_name
from qwenlet.checkpoint.locate import locate_original
from qwenlet.checkpoint.safetensors_model import read_shards
from qwenlet.core.errors import ModelError, require_extra
from qwenlet.core.report import notice
from qwenlet.core.tensors import BF16, F16, F32, Floats
from qwenlet.media.sources import MediaAccess
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.settings import Settings

TOLERANCE = 1e-3  # of the logits' range
QUESTIONS = ("What is the capital of France?", "Count to 20.", "Say hello in Japanese.")
REPLY_TOKENS = 48


def _conversations(sees: bool) -> dict[str, list[dict[str, Any]]]:
    text = "It's 3.5 km to 東京, Привет! def f(x):\n\treturn x  # Tiếng Việt 🌏\n" + QUESTIONS[0]
    image = Image.new("RGB", (160, 96), "white")
    ImageDraw.Draw(image).ellipse((12, 28, 52, 68), fill=(220, 30, 30))
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "What is in the picture?"}]
    contents = {"text": text, "image": parts} if sees else {"text": text}
    return {name: [{"role": "user", "content": content}] for name, content in contents.items()}


def _logits(model: LoadedModel, messages: Any) -> tuple[list[int], Floats]:
    prompt = model.prompt(messages, Options(think=False))
    rows: list[Floats] = []
    model.score(prompt, lambda _, piece: rows.append(piece.copy()))
    return prompt.ids, np.vstack(rows)


def _reference(folder: Path, sees: bool) -> Any:
    """In F32 throughout, though each large matrix is widened only while it is used, which halves the memory."""
    import torch
    import transformers

    stored = {short_name(name): tensor for name, tensor in read_shards(folder)[1].items()}
    dtype = {BF16: torch.bfloat16, F16: torch.float16, F32: torch.float32}[stored["embed_tokens.weight"].type]
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(folder, dtype=dtype, use_kernels=False)
    model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: output.float())

    def cast(module: Any, to: torch.dtype) -> None:
        for parameter in module.parameters(recurse=False):
            parameter.data = parameter.data.to(to)

    for path, module in model.named_modules():
        if path.endswith(("_proj", "_qkv", "lm_head", "experts")):
            module.register_forward_pre_hook(lambda module, _: cast(module, torch.float32))
            module.register_forward_hook(lambda module, *_: cast(module, dtype))
        elif not path.endswith("embed_tokens"):
            for name, parameter in module.named_parameters(path, recurse=False):  # some are stored in F32
                parameter.data = torch.tensor(stored[short_name(name)].floats())
    return model


def _compared(
    folder: Path, model: Any, is_base: bool, messages: Any, ids: Sequence[int], ours: Floats
) -> dict[str, Any]:
    import torch
    import transformers

    tokenizer, pixels = transformers.AutoTokenizer.from_pretrained(folder), dict[str, Any]()
    text = content = messages[0]["content"]
    if not is_base:
        text = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
    elif isinstance(content, list):
        text = f"<|vision_start|><|image_pad|><|vision_end|>{content[1]['text']}"
    if isinstance(content, list):
        processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
        pixels = dict(processor(images=[content[0]["image"]], return_tensors="pt"))
        text = text.replace("<|image_pad|>", "<|image_pad|>" * (len(pixels["pixel_values"]) // 4))
        pixels["mm_token_type_ids"] = (torch.tensor([ids]) == model.config.image_token_id).int()
    with torch.no_grad():
        theirs = model(torch.tensor([ids]), **pixels, use_cache=False).logits[0].numpy()
    same, error = tokenizer.encode(text, add_special_tokens=False) == ids, np.abs(ours - theirs).max() / np.ptp(theirs)
    return {"tokens": len(ids), "same_tokens": same, "error": float(error), "passed": bool(same and error < TOLERANCE)}


def verify(name: str, flags: dict[str, Any]) -> dict[str, Any]:
    """One model is in memory at a time."""
    require_extra("train", "--verify", "torch", "transformers")
    if not (folder := locate_original(name, flags.get("source"))).is_dir():
        raise ModelError("--verify needs safetensors, which transformers can read too. Name a size, or such a folder.")
    sees = any("visual." in tensor for tensor in read_shards(folder)[1])
    conversations = _conversations(sees)
    with LoadedModel(Settings.of(flags | {"model": folder, "quant": "none"}), MediaAccess()) as model:
        notice("Running qwenlet ...")
        questions = QUESTIONS if model.facts.config.has_mtp else QUESTIONS[:1]
        replies = [model.check_drafts(model.prompt(text, Options(think=False)), REPLY_TOKENS) for text in questions]
        ours = {kind: _logits(model, messages) for kind, messages in conversations.items()}
        report: dict[str, Any] = {"model": Path(name).name, "reply": model.tokenizer.decode(replies[0].tokens)}
    report["backend"] = model.facts.kernels
    is_base = model.facts.is_base
    drafts = {"drafts": sum(r.num_drafts for r in replies), "accepted": sum(r.num_accepted for r in replies)}
    notice("Running transformers ...")
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    reference = _reference(folder, sees)
    report["checks"] = {kind: _compared(folder, reference, is_base, conversations[kind], *ours[kind]) for kind in ours}
    report["mtp"] = drafts if drafts["drafts"] else None
    report["versions"] = {module.__name__: str(module.__version__) for module in (qwenlet, transformers, torch)}
    report["platform"] = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    return report | {"passed": all(check["passed"] for check in report["checks"].values())}
