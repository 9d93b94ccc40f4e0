"""The model in training: transformers' layers, with a LoRA adapter or with all its text weights free."""

import math
import shutil
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peft
import torch
import transformers

from qwenlet.backends.native import NativeBackend
from qwenlet.checkpoint import adapter
from qwenlet.checkpoint.safetensors_model import open_safetensors, read_shards
from qwenlet.core.errors import RequestError, ResourceError
from qwenlet.core.files import replacing
from qwenlet.core.report import human_bytes, notice
from qwenlet.core.system import available_memory, return_freed_memory
from qwenlet.core.tensors import BF16, StoredTensor
from qwenlet.core.vision import positions_around
from qwenlet.quantize.convert import converted
from qwenlet.quantize.export import write_release
from qwenlet.quantize.writing import write_safetensors
from qwenlet.train.examples import Example
from qwenlet.train.mtp import MtpHead

# Every large product of the text model. The DeltaNet's two gates are too small for a low rank, and easily upset.
TARGETS = r".*layers\.\d+\.(self_attn|linear_attn|mlp|mlp\.shared_expert)\.(\w+_proj|in_proj_qkv|in_proj_z)"
SMALL_MODEL = 50e6  # parameters: below this, keeping activations costs less than computing them twice


@dataclass(frozen=True)
class Method:
    full: bool = False
    rank: int = 16
    mtp: str = "with"  # with the model, only, or off
    adapter: Path | None = None  # to go on from
    seed: int = 0


class Inputs(NamedTuple):
    embedded: torch.Tensor  # [examples, tokens, width]
    positions: torch.Tensor  # [3, examples, tokens] for Qwen3.5, and else without the first axis
    mask: torch.Tensor


class Student:
    def __init__(self, folder: Path, name: str, method: Method, device: torch.device) -> None:
        """`name` is what an adapter records as its model."""
        self._folder, self._method, self.device = folder, method, device
        checkpoint, stored = open_safetensors(folder), read_shards(folder)[1]
        self._hybrid, earlier = (
            checkpoint.config.delta is not None,
            method.adapter and adapter.open_adapter(method.adapter),
        )
        if checkpoint.config.experts and method.full:
            raise RequestError("A mixture of experts can be trained only with LoRA. Leave out --full.")
        size = sum(math.prod(tensor.shape) for tensor in stored.values())
        dtype = self._precision(size)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        sees = any("visual." in name for name in stored)
        kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        # Its kernels are code that it would fetch from the Hub.
        model = kind.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa", use_kernels=False)
        model.requires_grad_(False)
        self._text: Any = model.model.language_model if sees else model.model
        self._visual: Any = model.model.visual if sees else None
        self.head, self._peft = model.lm_head, None
        torch.manual_seed(method.seed)
        if earlier:
            earlier.for_text(checkpoint.config)  # raises if they do not fit
            self._peft = peft.PeftModel.from_pretrained(model, earlier.folder, is_trainable=method.mtp != "only")
            self.head = model.lm_head
        if method.full:
            model, self._peft = self._peft.merge_and_unload() if self._peft else model, None
            self._text.requires_grad_(True), self.head.requires_grad_(True)
        elif method.mtp != "only" and not self._peft:
            settings = peft.LoraConfig(r=method.rank, lora_alpha=2 * method.rank, target_modules=TARGETS)
            self._peft = peft.get_peft_model(model, settings)
        if self._peft:
            self._peft.peft_config["default"].base_model_name_or_path = name
        if size > SMALL_MODEL:
            model.gradient_checkpointing_enable({"use_reentrant": False})
            return_freed_memory()
        self._model, self.mtp = model.to(device), None
        self._kept_head = dict(earlier.mtp_head) if earlier else {}
        if method.mtp != "off" and (self._kept_head or checkpoint.config.has_mtp) and not checkpoint.config.experts:
            self.mtp = MtpHead(self._text, self._kept_head or stored).to(device)
        elif method.mtp == "only":
            raise RequestError("This model has no MTP head that can be trained: it lacks one, or has experts.")

    def _precision(self, num_parameters: int) -> torch.dtype:
        """Free weights need 32 bits, with a gradient and two averages each. A CPU multiplies those fastest too."""
        full, cuda = self._method.full, self.device.type == "cuda"
        free = torch.cuda.mem_get_info(self.device)[0] if cuda else available_memory()
        if (needed := num_parameters * (16 if full else 2)) > free:
            fix = "Leave out --full" if full else "Choose a smaller model"
            raise ResourceError(f"Training needs over {human_bytes(needed)}, and {human_bytes(free)} are free. {fix}.")
        if full or (not cuda and 4 * num_parameters + 3e9 < free):
            return torch.float32
        if not cuda:
            notice("Memory is short, so the frozen weights stay in 16 bits, which is slow on most CPUs.")
        return torch.bfloat16

    def parameters(self) -> dict[str, torch.nn.Parameter]:
        """Those being trained."""
        own = {name: p for name, p in self._model.named_parameters() if p.requires_grad}
        return own | dict(self.mtp.named_parameters("mtp") if self.mtp else ())

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda")

    def _inputs(self, examples: Sequence[Example], pad_left: bool = False) -> Inputs:
        """Each example has a row of its own, so no state can leak from one to another."""
        length, rows, positions, masks = max(len(example.ids) for example in examples), [], [], []
        for example in examples:
            row, placed = self._text.embed_tokens(torch.tensor(example.ids, device=self.device)), example.pictures()
            for start, picture in placed:
                assert self._visual
                pixels = torch.tensor(picture.patches(), device=self.device, dtype=row.dtype) / 127.5 - 1
                grid = torch.tensor([[1, 2 * picture.grid[0], 2 * picture.grid[1]]], device=self.device)
                with torch.no_grad():
                    seen = self._visual(pixels, grid_thw=grid).pooler_output
                row = torch.cat((row[:start], seen, row[start + len(seen) :]))
            gaps = (length - len(row), 0)[:: 1 if pad_left else -1]
            positions.append(np.pad(positions_around(placed, len(row))[0], (gaps, (0, 0))))
            masks.append(np.pad(np.ones(len(row), bool), gaps))
            rows.append(torch.nn.functional.pad(row, (0, 0, *gaps)))
        axes = torch.tensor(np.stack(positions), device=self.device).permute(2, 0, 1).long()
        return Inputs(
            torch.stack(rows), axes if self._hybrid else axes[0], torch.tensor(np.stack(masks), device=self.device)
        )

    def outputs(self, examples: Sequence[Example], drafts: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
        """[trained tokens, width]: what the head turns into each token's logits, and the MTP head's stand-in for it."""
        self._text.train(torch.is_grad_enabled())
        embedded, positions, mask = self._inputs(examples)
        wanted = np.stack([np.pad(e.trained[1:], (0, mask.shape[1] + 1 - len(e.ids))) for e in examples])
        chosen = torch.tensor(wanted, device=self.device)
        with self._autocast():  # padding comes last, where causality hides it
            seen = torch.ones_like(mask)
            hidden = self._text(inputs_embeds=embedded, position_ids=positions, attention_mask=seen, use_cache=False)[0]
            if not (self.mtp and drafts):
                return hidden[chosen], None
            rotation = self._text.rotary_emb(hidden.float(), positions)
            return hidden[chosen], self.mtp(embedded.detach(), hidden.detach(), rotation)[chosen]

    def logits(self, hidden: torch.Tensor, train_head: bool = True) -> torch.Tensor:
        with self._autocast():
            hidden = hidden.to(self.head.weight.dtype)
            logits: torch.Tensor = self.head(hidden) if train_head else hidden @ self.head.weight.detach().T
            return logits.float()

    @torch.no_grad()
    def sample(
        self, prompts: Sequence[Example], most: Sequence[int], num_tokens: int, ends: Collection[int], seed: int
    ) -> list[list[int]]:
        """Replies at temperature 1, from the first `num_tokens` ids. A reply ends with an end token or at its most."""
        self._text.eval()
        (embedded, positions, mask), cache = (
            self._inputs(prompts, True),
            transformers.DynamicCache(config=self._text.config),
        )
        replies, going = [list[int]() for _ in prompts], set(range(len(prompts)))
        generator = torch.Generator().manual_seed(seed)
        while going:
            with self._autocast():
                given = {"inputs_embeds": embedded, "position_ids": positions, "attention_mask": mask}
                hidden = self._text(**given, cache=cache, use_cache=True)[0][:, -1]
            tokens = torch.multinomial(self.logits(hidden)[:, :num_tokens].softmax(1).cpu(), 1, generator=generator)
            for index in sorted(going):
                replies[index].append(int(tokens[index]))
                if replies[index][-1] in ends or len(replies[index]) >= most[index]:
                    going.remove(index)
            embedded, positions = self._text.embed_tokens(tokens.to(self.device)), positions[..., -1:] + 1
            mask = torch.nn.functional.pad(mask, (0, 1), value=True)
        return replies

    def save(self, output: Path) -> None:
        """An adapter, or where there is none a whole model in the release's layout."""
        backend = NativeBackend()
        trained = {name: StoredTensor.of(p.detach().float().cpu().numpy()) for name, p in self.parameters().items()}
        head = self._kept_head | {name: tensor for name, tensor in trained.items() if name.startswith("mtp.")}
        if not self._peft:
            return write_release(
                backend, self._folder, output, head | {adapter.short_name(n): t for n, t in trained.items()}
            )
        (output / adapter.MTP_HEAD).unlink(missing_ok=True)
        if head:
            with replacing(output / adapter.MTP_HEAD) as temporary:
                head = {name: converted(name, tensor, BF16) for name, tensor in head.items()}
                version = str(adapter.MTP_HEAD_VERSION)
                write_safetensors(temporary, head, backend.threads, "Writing the MTP head", qwenlet_version=version)
        with tempfile.TemporaryDirectory(dir=output) as staging:
            self._peft.save_pretrained(staging, save_embedding_layers=False)
            for name in (adapter.WEIGHTS, adapter.SETTINGS):
                shutil.move(Path(staging, name), output / name)
