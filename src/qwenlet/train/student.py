"""The model in training: transformers' layers, with a LoRA adapter or with all its text weights free."""

import copy
import math
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peft
import safetensors
import torch
import transformers

from qwenlet.backends.native import NativeBackend
from qwenlet.checkpoint import adapter
from qwenlet.checkpoint.safetensors_model import open_safetensors, read_shards
from qwenlet.core.errors import RequestError, ResourceError
from qwenlet.core.report import human_bytes, notice
from qwenlet.core.system import available_memory, memory_capacity, return_freed_memory
from qwenlet.core.tensors import BF16, StoredTensor
from qwenlet.core.vision import Picture, positions_around
from qwenlet.core.writer import NewFile
from qwenlet.quantize.convert import converted
from qwenlet.quantize.export import write_release
from qwenlet.quantize.writing import write_safetensors
from qwenlet.train.examples import Example
from qwenlet.train.recipe import TrainingRecipe

# Every large product of the text model. The DeltaNet's two gates are too small for a low rank, and easily upset.
TARGETS = r".*layers\.\d+\.(self_attn|linear_attn|mlp|mlp\.shared_expert)\.(\w+_proj|in_proj_qkv|in_proj_z)"
SMALL_MODEL = 50e6  # parameters: below this, keeping activations costs less than computing them twice
FREE_WEIGHT_BYTES = 16  # 32 bits each for the weight, its gradient and Adam's two averages
FROZEN_WEIGHT_BYTES = 2
ACTIVATION_BYTES = 3e9


class PaddedBatch(NamedTuple):
    """Examples padded to one length."""

    embedded: torch.Tensor  # [examples, tokens, width]
    positions: torch.Tensor  # [3, examples, tokens] for Qwen3.5, and else without the first axis
    mask: torch.Tensor  # [examples, tokens], false at padding


class MtpHead(torch.nn.Module):
    """The MTP head, which transformers lacks: one attention layer, built from the text model's own classes.

    Its parameters have the release's names, less `mtp.`.
    """

    def __init__(self, text_model: Any, stored: Mapping[str, StoredTensor]) -> None:
        super().__init__()
        config = copy.deepcopy(text_model.config)
        config.layer_types = ["full_attention"]
        width = config.hidden_size
        layer_class = type(text_model.layers[0])
        norm_class = type(text_model.norm)
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.layers = torch.nn.ModuleList([layer_class(config, 0)])
        self.norm = norm_class(width, config.rms_norm_eps)
        self.pre_fc_norm_embedding = norm_class(width, config.rms_norm_eps)
        self.pre_fc_norm_hidden = norm_class(width, config.rms_norm_eps)
        self.load_state_dict({name: torch.tensor(stored[f"mtp.{name}"].floats()) for name in self.state_dict()})

    def forward(self, embedded: torch.Tensor, hidden: torch.Tensor, rotation: Any) -> Any:
        """Predicts the model's output at each position from that token and the output before it, as the engine does.

        The inputs and the result are [examples, tokens, width].
        """
        before = torch.nn.functional.pad(hidden[:, :-1], (0, 0, 1, 0))
        joined = torch.cat((self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(before)), -1)
        return self.norm(self.layers[0](self.fc(joined.float()), position_embeddings=rotation))


class Student:
    """A model on a device, with the parameters that a recipe trains."""

    def __init__(self, folder: Path, name: str, recipe: TrainingRecipe, device: torch.device) -> None:
        """`name` is what an adapter records as its model."""
        self._folder = folder
        self.device = device
        config = open_safetensors(folder).config
        if config.experts and recipe.full:
            raise RequestError("A mixture of experts can be trained only with LoRA. Leave out --full.")
        earlier = adapter.open_adapter(recipe.adapter) if recipe.adapter else None
        if earlier:
            earlier.for_text(config)  # raises if they do not fit
        self._hybrid = config.delta is not None
        self._earlier_head = dict(earlier.mtp_head) if earlier else {}
        trains_mtp = recipe.mtp != "off" and (config.has_mtp or self._earlier_head) and not config.experts
        if recipe.mtp == "only" and not trains_mtp:
            raise RequestError("This model has no MTP head that can be trained: it lacks one, or has experts.")

        _, stored = read_shards(folder)
        num_parameters = sum(math.prod(tensor.shape) for tensor in stored.values())
        sees = any("visual." in name for name in stored)
        model = _load_frozen(folder, sees, _precision(num_parameters, recipe.full, device))
        self._text: Any = model.model.language_model if sees else model.model
        self._visual: Any = model.model.visual if sees else None
        torch.manual_seed(recipe.seed)
        self._peft = _with_adapter(model, recipe, earlier)
        self.head = model.lm_head
        if recipe.full:
            self._text.requires_grad_(True)
            self.head.requires_grad_(True)
        if self._peft:
            self._peft.peft_config["default"].base_model_name_or_path = name
        if num_parameters > SMALL_MODEL:
            model.gradient_checkpointing_enable({"use_reentrant": False})
            return_freed_memory()
        self._model = model.to(device)
        self.mtp = MtpHead(self._text, self._earlier_head or stored).to(device) if trains_mtp else None

    def parameters(self) -> dict[str, torch.nn.Parameter]:
        """The parameters that are being trained."""
        trained = {name: parameter for name, parameter in self._model.named_parameters() if parameter.requires_grad}
        if self.mtp:
            trained |= dict(self.mtp.named_parameters("mtp"))
        return trained

    def outputs(self, examples: Sequence[Example], drafts: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The hidden states that predict the trained tokens, and the MTP head's, each [trained tokens, width]."""
        self._text.train(torch.is_grad_enabled())
        embedded, positions, mask = self._inputs(examples)
        predicts = np.zeros(mask.shape, bool)
        for row, example in zip(predicts, examples):
            row[: len(example.ids) - 1] = example.trained[1:]
        chosen = torch.tensor(predicts, device=self.device)
        with self._autocast():
            # Padding comes last, where causality hides it, so nothing needs masking.
            hidden = self._run(PaddedBatch(embedded, positions, torch.ones_like(mask)), use_cache=False)
            if not (self.mtp and drafts):
                return hidden[chosen], None
            rotation = self._text.rotary_emb(hidden.float(), positions)
            return hidden[chosen], self.mtp(embedded.detach(), hidden.detach(), rotation)[chosen]

    def logits(self, hidden: torch.Tensor, train_head: bool = True) -> torch.Tensor:
        """Applies the output head. Without `train_head`, no gradient reaches its weights."""
        with self._autocast():
            hidden = hidden.to(self.head.weight.dtype)
            logits: torch.Tensor = self.head(hidden) if train_head else hidden @ self.head.weight.detach().T
            return logits.float()

    @torch.no_grad()
    def sample(
        self, prompts: Sequence[Example], most: Sequence[int], num_tokens: int, ends: Collection[int], seed: int
    ) -> list[list[int]]:
        """Samples replies at temperature 1 from the first `num_tokens` ids, each up to an end token or its `most`."""
        self._text.eval()
        inputs = self._inputs(prompts, pad_left=True)
        cache = transformers.DynamicCache(config=self._text.config)
        generator = torch.Generator().manual_seed(seed)
        replies: list[list[int]] = [[] for _ in prompts]
        unfinished = set(range(len(prompts)))
        while unfinished:
            with self._autocast():
                hidden = self._run(inputs, cache=cache, use_cache=True)[:, -1]
            probabilities = self.logits(hidden)[:, :num_tokens].softmax(1).cpu()
            tokens = torch.multinomial(probabilities, 1, generator=generator)
            for index in sorted(unfinished):
                token = int(tokens[index])
                replies[index].append(token)
                if token in ends or len(replies[index]) >= most[index]:
                    unfinished.remove(index)
            inputs = PaddedBatch(
                embedded=self._text.embed_tokens(tokens.to(self.device)),
                positions=inputs.positions[..., -1:] + 1,
                mask=torch.nn.functional.pad(inputs.mask, (0, 1), value=True),
            )
        return replies

    def save(self, new_file: NewFile) -> None:
        """Writes an adapter, or where there is none a whole model in the release's layout."""
        backend = NativeBackend()
        trained = {
            name: StoredTensor.of(parameter.detach().float().cpu().numpy())
            for name, parameter in self.parameters().items()
        }
        head = self._earlier_head | {name: tensor for name, tensor in trained.items() if name.startswith("mtp.")}
        if not self._peft:
            changed = {adapter.short_name(name): tensor for name, tensor in trained.items()}
            write_release(backend, self._folder, new_file, head | changed)
            return
        if head:
            halved = {name: converted(name, tensor, BF16) for name, tensor in head.items()}
            version = str(adapter.MTP_HEAD_VERSION)
            path = new_file(adapter.MTP_HEAD)
            write_safetensors(path, halved, backend.threads, "Writing the MTP head", qwenlet_version=version)
        scratch = new_file(adapter.WEIGHTS).parent / "peft"
        try:
            self._peft.save_pretrained(scratch, save_embedding_layers=False)
        except safetensors.SafetensorError as error:  # which is how it reports a full disk
            raise OSError(str(error)) from error
        for name in (adapter.WEIGHTS, adapter.SETTINGS):
            shutil.copyfile(scratch / name, new_file(name))

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda")

    def _run(self, inputs: PaddedBatch, **caching: Any) -> Any:
        """The text model's last hidden states, [examples, tokens, width]."""
        embedded, positions, mask = inputs
        return self._text(inputs_embeds=embedded, position_ids=positions, attention_mask=mask, **caching)[0]

    def _inputs(self, examples: Sequence[Example], pad_left: bool = False) -> PaddedBatch:
        """Gives each example a row of its own, so that no state can leak from one to another."""
        length = max(len(example.ids) for example in examples)
        rows = []
        positions = []
        masks = []
        for example in examples:
            pictures = example.pictures()
            num_tokens = len(example.ids)
            padding = (length - num_tokens, 0) if pad_left else (0, length - num_tokens)
            rows.append(torch.nn.functional.pad(self._embed(example, pictures), (0, 0, *padding)))
            positions.append(np.pad(positions_around(pictures, num_tokens)[0], (padding, (0, 0))))
            masks.append(np.pad(np.ones(num_tokens, bool), padding))
        axes = torch.tensor(np.stack(positions), device=self.device).permute(2, 0, 1).long()
        mask = torch.tensor(np.stack(masks), device=self.device)
        return PaddedBatch(torch.stack(rows), axes if self._hybrid else axes[0], mask)

    def _embed(self, example: Example, pictures: Sequence[tuple[int, Picture]]) -> torch.Tensor:
        """[tokens, width], with what the frozen vision tower sees in place of each picture's placeholders."""
        row: torch.Tensor = self._text.embed_tokens(torch.tensor(example.ids, device=self.device))
        for start, picture in pictures:
            pixels = torch.tensor(picture.patches(), device=self.device, dtype=row.dtype) / 127.5 - 1
            num_rows, num_columns = picture.grid
            grid = torch.tensor([[1, 2 * num_rows, 2 * num_columns]], device=self.device)
            with torch.no_grad():
                seen = self._visual(pixels, grid_thw=grid).pooler_output
            row = torch.cat((row[:start], seen, row[start + len(seen) :]))
        return row


def _precision(num_parameters: int, full: bool, device: torch.device) -> torch.dtype:
    """The type of the weights. Those that are trained need 32 bits, which a CPU also multiplies fastest."""
    on_cuda = device.type == "cuda"
    most = torch.cuda.mem_get_info(device)[0] if on_cuda else memory_capacity()
    needed = num_parameters * (FREE_WEIGHT_BYTES if full else FROZEN_WEIGHT_BYTES)
    if needed > most:
        fix = "Leave out --full" if full else "Choose a smaller model"
        raise ResourceError(f"Training needs over {human_bytes(needed)}, and {human_bytes(most)} can be had. {fix}.")
    if on_cuda:
        return torch.float32 if full else torch.bfloat16
    free = available_memory()
    if needed > free:
        notice("Training needs over %s, and %s are free. Close other programs.", human_bytes(needed), human_bytes(free))
    if full or 4 * num_parameters + ACTIVATION_BYTES < free:
        return torch.float32
    notice("Memory is short, so the frozen weights stay in 16 bits, which is slow on most CPUs.")
    return torch.bfloat16


def _load_frozen(folder: Path, sees: bool, dtype: torch.dtype) -> Any:
    model_class = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    with _quiet_transformers():
        # Its kernels are code that it would fetch from the Hub.
        model = model_class.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa", use_kernels=False)
    return model.requires_grad_(False)


def _with_adapter(model: Any, recipe: TrainingRecipe, earlier: adapter.Adapter | None) -> Any:
    """Changes the model in place. Returns PEFT's wrapper of it, or None if no adapter is to be saved."""
    if earlier:
        wrapper = peft.PeftModel.from_pretrained(model, earlier.folder, is_trainable=recipe.mtp != "only")
        if not recipe.full:
            return wrapper
        wrapper.merge_and_unload()
    if recipe.full or recipe.mtp == "only":
        return None
    return peft.get_peft_model(
        model, peft.LoraConfig(r=recipe.rank, lora_alpha=2 * recipe.rank, target_modules=TARGETS)
    )


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Hides its progress bar, and its report that it does not know the MTP head."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    had_progress_bar = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()
