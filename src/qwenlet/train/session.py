"""What `finetune` and `distill` share: the output folder, the data's two parts, and the trainer."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import xxhash

from qwenlet.checkpoint.adapter import SETTINGS, open_adapter
from qwenlet.checkpoint.locate import locate_original, original_name
from qwenlet.core.errors import ModelError, RequestError, ResourceError
from qwenlet.core.files import writing_to
from qwenlet.core.json import Json
from qwenlet.core.report import notice
from qwenlet.core.system import default_threads
from qwenlet.tables.read import open_table, refuse_bad_rows
from qwenlet.train.conversations import COLUMNS, Conversation, read_conversation
from qwenlet.train.examples import Encoder, Example, split

if TYPE_CHECKING:
    from qwenlet.train.loop import Trainer
    from qwenlet.train.student import Student

Item = TypeVar("Item")


@dataclass
class Session:
    """The flags that both commands have. docs/training.md explains them."""

    data: Path
    output: Path
    model: str = "4b"
    source: str | None = None
    adapter: Path | None = None
    full: bool = False
    rank: int = 16
    mtp: str = "with"
    epochs: float = 3
    learning_rate: float | None = None
    batch_size: int = 8
    micro_tokens: int = 2048
    max_length: int = 4096
    held_out: str | None = None
    system: str | None = None
    image_tokens: int | None = None
    skip_bad_rows: bool = False
    save_every: int | None = None
    seed: int = 0
    restart: bool = False
    device: str = "auto"
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.mtp not in ("with", "only", "off") or (self.mtp == "only" and self.full):
            raise RequestError("--mtp must be with, only or off, and `only` does not go with --full.")
        if self.device not in ("auto", "cpu", "cuda", "mps"):
            raise RequestError(f"--device must be auto, cpu, cuda or mps, not {self.device!r}.")
        self.is_first = os.environ.get("RANK", "0") == "0"
        if not self.is_first:
            logging.getLogger("qwenlet").setLevel(logging.ERROR)
        if not self.data.exists():
            raise RequestError(f"There is no file {self.data}. Check the path.")
        finished = any((self.output / name).exists() for name in ("config.json", SETTINGS))
        if finished and not (self.restart or (self.output / "checkpoint.pt").exists()):
            raise RequestError(f"{self.output} holds a model or an adapter. Choose another -o, or add --restart.")
        self.folder = locate_original(self.model, self.source)
        if not self.folder.is_dir():
            raise ModelError(f"{self.folder.name} is a GGUF file. Training needs the original safetensors.")
        if self.output.resolve() in (self.folder.resolve(), self.adapter and self.adapter.resolve()):
            raise RequestError("The output would replace what it starts from. Choose another -o.")
        self.encoder = Encoder(self.folder, {"image_tokens": self.image_tokens}, self.max_length)

    def read(self, make: Callable[[Conversation], Item]) -> tuple[list[Item], list[Item]]:
        """What `make` gives for the rows to train on, and for those held out. Bad rows are reported first."""

        def from_file(path: Path) -> list[tuple[str, Item]]:
            table = open_table(path, COLUMNS)
            return refuse_bad_rows(
                table, lambda row: (row.place, make(read_conversation(row, table, self.system))), self.skip_bad_rows
            )

        rows = from_file(self.data)
        if self.held_out and not self.held_out.replace(".", "", 1).isdigit():
            held = from_file(Path(self.held_out))
        elif (share := None if self.held_out is None else float(self.held_out)) is None or share < 1:
            rows, held = split(rows, share)
            if held:
                shown = ", ".join(place for place, _ in held[:5]) + " ..." * (len(held) > 5)
                notice("Held out, and so not learned: %d rows (%s). --held-out 0 trains on all.", len(held), shown)
        else:
            raise RequestError("--held-out must be a share below 1, such as 0.1, or a file.")
        return [item for _, item in rows], [item for _, item in held]

    @contextmanager
    def processes(self) -> Iterator[Any]:
        """accelerate's view of this process and the others."""
        import accelerate
        import torch

        from qwenlet.backends.devices import torch_device

        kind = self.device if self.device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
        accelerator = accelerate.Accelerator(cpu=torch_device(kind).type == "cpu")
        self.threads = self.threads or max(1, default_threads() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        torch.set_num_threads(self.threads)
        torch.set_flush_denormal(True)  # a DeltaNet's decay makes many, and they are slow
        try:
            with writing_to(self.output, "choose another -o"):
                if self.restart and self.is_first:
                    for name in ("checkpoint.pt", "answers.progress", "answers.progress-wal"):
                        (self.output / name).unlink(missing_ok=True)
                accelerator.wait_for_everyone()
                yield accelerator
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "allocate" not in str(error):
                raise
            raise ResourceError("Training ran out of memory. Lower --micro-tokens and --max-length.") from error
        accelerator.end_training()

    def trainer(self, accelerator: Any, examples: Sequence[Example], **more: Any) -> tuple["Student", "Trainer"]:
        from qwenlet.train.loop import Schedule, Trainer
        from qwenlet.train.student import Method, Student

        method = Method(self.full, self.rank, self.mtp, self.adapter, self.seed)
        name = str(self.folder.resolve()) if Path(self.model).exists() else original_name(self.model)
        student = Student(self.folder, name, method, accelerator.device)
        size = sum(tensor.size_bytes for tensor in self.encoder.checkpoint.tensors.values())
        # Smaller models take larger steps, about as the square root of their size.
        rate = self.learning_rate or min((1e-5 if self.full else 1e-4) * (8e9 / size) ** 0.5, 2e-3)
        digest = xxhash.xxh3_128()
        for example in examples:
            digest.update(example.ids.tobytes() + example.trained.tobytes())
        settings: Json = asdict(method) | {"adapter": self.adapter and open_adapter(self.adapter).fingerprint}
        settings |= {"model": self.encoder.checkpoint.content_sample(), "data": digest.hexdigest()}
        settings |= {"epochs": self.epochs, "learning_rate": rate, "batch_size": self.batch_size}
        schedule = Schedule(rate, self.batch_size, self.micro_tokens, self.save_every, self.seed)
        counts = (
            len(examples),
            sum(int(e.trained.sum()) for e in examples),
            sum(p.numel() for p in student.parameters().values()),
        )
        notice("%s examples with %s tokens to learn, and %s weights to train.", *(f"{count:,}" for count in counts))
        return student, Trainer(accelerator, student, schedule, self.output, settings | more)
