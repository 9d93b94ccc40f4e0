"""What `finetune` and `distill` share: the output folder, the data's two parts, and the trainer."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import xxhash

from qwenlet.checkpoint.adapter import MTP_HEAD, SETTINGS, WEIGHTS, open_adapter
from qwenlet.checkpoint.safetensors_model import read_json
from qwenlet.core.errors import ModelError, RequestError, ResourceError
from qwenlet.core.files import require_space, writing_to
from qwenlet.core.json import Json
from qwenlet.core.report import counted, listed, notice
from qwenlet.core.system import default_threads
from qwenlet.core.writer import DIGESTS, OTHER_OUTPUT
from qwenlet.extract.checked import form_of, read_checked
from qwenlet.hub.catalog import base_model
from qwenlet.hub.locate import locate_original, original_name
from qwenlet.hub.names import DEFAULT_MODEL
from qwenlet.jobs.labelled import LabelledRow, read_labelled
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.quantize.export import CONFIG, OutputFolder, release_names
from qwenlet.quantize.writing import size_of
from qwenlet.tables.read import TableSource
from qwenlet.train.examples import Example, ExampleEncoder, split
from qwenlet.train.recipe import CHECKPOINT, PLOT, RECORD, TrainingRecipe

if TYPE_CHECKING:
    import torch

    from qwenlet.train.loop import Trainer
    from qwenlet.train.student import Student

ANSWERS = "answers.progress"  # the teacher's
MOST_NAMED_ROWS = 5
FULL_RATE = 1e-5  # learning rates for a model of this size
LORA_RATE = 1e-4
RATED_SIZE_BYTES = 8e9
HIGHEST_RATE = 2e-3

Item = TypeVar("Item")


class TrainingRun:
    """One run of training, from its checked flags to its trainer."""

    def __init__(self, data: TableSource, given: RowFormat, output: Path, recipe: TrainingRecipe) -> None:
        """Finds the model, and raises if the output would replace something that is not to be replaced."""
        self.data = data
        self.format = given
        self.output = output
        self.recipe = recipe
        self.is_first = os.environ.get("RANK", "0") == "0"  # among the processes
        self.threads = recipe.threads or max(1, default_threads() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        if not self.is_first:
            logging.getLogger("qwenlet").setLevel(logging.ERROR)
        for path in data.paths:
            if not path.exists():
                raise RequestError(f"There is no file {path}. Check the path.")
        finished = any((output / name).exists() for name in (CONFIG, SETTINGS))
        if finished and not (recipe.restart or (output / CHECKPOINT).exists()):
            raise RequestError(f"{output} holds a model or an adapter. Choose another -o, or add --restart.")
        self.model = recipe.model or (base_model(recipe.adapter) if recipe.adapter else DEFAULT_MODEL)
        self.folder = locate_original(self.model, recipe.source)
        if not self.folder.is_dir():
            raise ModelError(f"{self.folder.name} is a GGUF file. Training needs the original safetensors.")
        if output.resolve() in [start.resolve() for start in (self.folder, recipe.adapter) if start]:
            raise RequestError("The output would replace what it starts from. Choose another -o.")
        whole = recipe.writes_whole_model
        names = release_names(self.folder, output) if whole else [SETTINGS, WEIGHTS, MTP_HEAD]
        self._files = OutputFolder(output, CONFIG if whole else SETTINGS, force=_is_run_without_digests(output))
        self._files.require_free([*names, PLOT, RECORD])
        self.encoder = ExampleEncoder(self.folder, given.options, recipe.max_length)

    def read(self, make: Callable[[LabelledRow], Item], needs_answers: bool = True) -> tuple[list[Item], list[Item]]:
        """Returns what `make` gives for the rows to train on, and for those held out. Bad rows are reported first."""

        def placed(row: LabelledRow) -> tuple[str, Item]:
            return row.task.row.place, make(row)

        def from_source(source: TableSource) -> list[tuple[str, Item]]:
            skip = self.recipe.skip_bad_rows
            if needs_answers and (form := form_of(source, self.format)):
                return read_checked(source, form, placed, skip)
            return read_labelled(source, self.format, placed, skip_bad_rows=skip, needs_answers=needs_answers)

        rows = from_source(self.data)
        if self.recipe.held_out_file:
            held = from_source(replace(self.data, paths=[self.recipe.held_out_file], sheets=()))
        else:
            rows, held = split(rows, self.recipe.held_out_share)
            if held:
                shown = f"{counted(len(held), 'row')} ({listed([place for place, _ in held], MOST_NAMED_ROWS)})"
                notice("Held out, and so not learned: %s. --held-out 0 trains on all.", shown)
        return [item for _, item in rows], [item for _, item in held]

    def device(self) -> "torch.device":
        """Prepares torch, and returns the device to train on."""
        import torch

        from qwenlet.backends.devices import torch_device

        torch.set_num_threads(self.threads)
        torch.set_flush_denormal(True)  # a DeltaNet's decay makes many, and they are slow
        if self.recipe.device != "auto":
            return torch_device(self.recipe.device)
        return torch_device("cuda" if torch.cuda.is_available() else "cpu")

    @contextmanager
    def processes(self) -> Iterator[Any]:
        """Yields accelerate's view of this process and the others."""
        import accelerate

        from qwenlet.train.loop import read_checkpoint

        accelerator = accelerate.Accelerator(cpu=self.device().type == "cpu")
        with explained_shortage(), writing_to(self.output, OTHER_OUTPUT):
            if self.is_first:
                read_checkpoint(self.output / CHECKPOINT, "meta")  # raises if it is somebody else's
                if self.recipe.writes_whole_model:
                    require_space(self.output, size_of(self.encoder.checkpoint.tensors), OTHER_OUTPUT)
            if self.recipe.restart and self.is_first:
                for name in (CHECKPOINT, ANSWERS, f"{ANSWERS}-wal"):
                    (self.output / name).unlink(missing_ok=True)
            accelerator.wait_for_everyone()
            yield accelerator
        accelerator.end_training()

    def student(self, device: "torch.device") -> "Student":
        """Loads the model to train."""
        from qwenlet.train.student import Student

        name = str(self.folder.resolve()) if Path(self.model).exists() else original_name(self.model)
        return Student(self.folder, name, self.recipe, device)

    def trainer(self, accelerator: Any, student: "Student", examples: Sequence[Example], **more: Any) -> "Trainer":
        """Returns the trainer. `more` are further settings that a checkpoint must have been made with."""
        from qwenlet.train.loop import Trainer

        recipe = self.recipe
        settings: Json = recipe.model_dump(include={"full", "rank", "mtp", "seed", "epochs", "batch_size"})
        settings["adapter"] = recipe.adapter and open_adapter(recipe.adapter).fingerprint
        settings["model"] = self.encoder.checkpoint.content_sample()
        settings["data"] = _digest(examples)
        settings["learning_rate"] = recipe.learning_rate or self._default_rate()
        num_tokens = sum(int(example.trained.sum()) for example in examples)
        num_weights = sum(parameter.numel() for parameter in student.parameters().values())
        notice(f"{len(examples):,} examples with {num_tokens:,} tokens to learn, and {num_weights:,} weights to train.")
        return Trainer(accelerator, student, recipe, self._files, settings | more)

    def _default_rate(self) -> float:
        """Smaller models take larger steps, about as the square root of their size."""
        size_bytes = size_of(self.encoder.checkpoint.tensors)
        rate = FULL_RATE if self.recipe.full else LORA_RATE
        return float(min(rate * (RATED_SIZE_BYTES / size_bytes) ** 0.5, HIGHEST_RATE))


@contextmanager
def explained_shortage() -> Iterator[None]:
    """Turns torch's errors about memory into one that says what to lower."""
    import torch

    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "allocate" not in str(error):
            raise
        raise ResourceError("Training ran out of memory. Lower --micro-tokens and --max-length.") from error


def _digest(examples: Sequence[Example]) -> str:
    digest = xxhash.xxh3_128()
    for example in examples:
        digest.update(example.ids.tobytes() + example.trained.tobytes())
    return digest.hexdigest()


def _is_run_without_digests(output: Path) -> bool:
    """Whether the folder has qwenlet's record of a run and no digests, as releases before 0.3.0 stored it."""
    with suppress(ModelError):
        return not (output / DIGESTS).exists() and {"version", "loss_kind"} <= read_json(output / RECORD).keys()
    return False
