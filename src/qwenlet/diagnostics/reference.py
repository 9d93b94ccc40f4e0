"""Compares qwenlet's tokens and logits with transformers' on a model's original weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from qwenlet.chat.options import Options
from qwenlet.checkpoint.adapter import short_name
from qwenlet.checkpoint.safetensors_model import read_shards
from qwenlet.checkpoint.vision import holds_vision
from qwenlet.core.json import Json
from qwenlet.core.report import notice
from qwenlet.core.tensors import BF16, F16, F32, Floats
from qwenlet.media.sources import MediaAccess
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.settings import Settings

TOLERANCE = 1e-3  # of the logits' range
TEXT = "It's 3.5 km to 東京, Привет! def f(x):\n\treturn x  # Tiếng Việt 🌏\nWhat is the capital of France?"
LARGE_MATRICES = ("_proj", "_qkv", "lm_head", "experts")  # how their modules' names end


@dataclass(frozen=True)
class LogitsCheck:
    """How one prompt compared."""

    tokens: int
    same_tokens: bool
    error: float  # the largest difference in the logits, as a share of their range
    passed: bool


@dataclass(frozen=True)
class SampleQuestion:
    """A user's message."""

    text: str
    image: Image.Image | None = None

    @property
    def messages(self) -> list[Json]:
        if not self.image:
            return [{"role": "user", "content": self.text}]
        parts = [{"type": "image", "image": self.image}, {"type": "text", "text": self.text}]
        return [{"role": "user", "content": parts}]


def red_dot_question() -> SampleQuestion:
    """Asks about a red dot on white. The picture is not square, so that rows taken for columns would show."""
    image = Image.new("RGB", (160, 96), "white")
    ImageDraw.Draw(image).ellipse((12, 28, 52, 68), fill=(220, 30, 30))
    return SampleQuestion("What is in the picture?", image)


def compare_with_transformers(folder: Path, settings: Settings) -> dict[str, LogitsCheck]:
    """Checks a text, and an image if the model sees. One of the two models is in memory at a time."""
    questions = {"text": SampleQuestion(TEXT)}
    sees = holds_vision(folder)
    if sees:
        questions["image"] = red_dot_question()
    notice("Running qwenlet in full precision ...")
    exact = settings.model_copy(update={"model": str(folder.absolute()), "quant": "none"})
    with LoadedModel(exact, MediaAccess()) as model:
        ours = {kind: _our_logits(model, question) for kind, question in questions.items()}
    notice("Running transformers ...")
    reference = _load_reference(folder, sees)
    checks = {}
    for kind, (ids, logits) in ours.items():
        their_ids, theirs = _their_logits(folder, reference, questions[kind], model.facts.is_base, ids)
        error = float(np.abs(logits - theirs).max() / np.ptp(theirs))
        checks[kind] = LogitsCheck(len(ids), their_ids == ids, error, their_ids == ids and error < TOLERANCE)
    return checks


def _our_logits(model: LoadedModel, question: SampleQuestion) -> tuple[list[int], Floats]:
    prompt = model.prompt(question.messages, Options(think=False))
    rows: list[Floats] = []
    model.score(prompt, lambda _, piece: rows.append(piece.copy()))
    return prompt.ids, np.vstack(rows)


def _load_reference(folder: Path, sees: bool) -> Any:
    """Loads transformers' model to run in F32. Each large matrix is widened only while it is used, to save memory."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    stored = {short_name(name): tensor for name, tensor in read_shards(folder)[1].items()}
    dtype = {BF16: torch.bfloat16, F16: torch.float16, F32: torch.float32}[stored["embed_tokens.weight"].type]
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(folder, dtype=dtype, use_kernels=False)
    model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: output.float())

    def cast(module: Any, to: torch.dtype) -> None:
        for parameter in module.parameters(recurse=False):
            parameter.data = parameter.data.to(to)

    for path, module in model.named_modules():
        if path.endswith(LARGE_MATRICES):
            module.register_forward_pre_hook(lambda module, _: cast(module, torch.float32))
            module.register_forward_hook(lambda module, *_: cast(module, dtype))
        elif not path.endswith("embed_tokens"):
            for name, parameter in module.named_parameters(path, recurse=False):  # some are stored in F32
                parameter.data = torch.tensor(stored[short_name(name)].floats())
    return model


def _their_logits(
    folder: Path, model: Any, question: SampleQuestion, is_base: bool, our_ids: Sequence[int]
) -> tuple[list[int], Floats]:
    """transformers' tokens for the question, and its logits for ours."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if not is_base:
        text = tokenizer.apply_chat_template(
            question.messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
    elif question.image:
        text = f"<|vision_start|><|image_pad|><|vision_end|>{question.text}"
    else:
        text = question.text
    ids = torch.tensor([our_ids])
    pixels: dict[str, Any] = {}
    if question.image:
        processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
        pixels = dict(processor(images=[question.image], return_tensors="pt"))
        pixels["mm_token_type_ids"] = (ids == model.config.image_token_id).int()
        text = text.replace("<|image_pad|>", "<|image_pad|>" * (len(pixels["pixel_values"]) // 4))
    with torch.no_grad():
        logits = model(ids, **pixels, use_cache=False).logits[0].numpy()
    return tokenizer.encode(text, add_special_tokens=False), logits
