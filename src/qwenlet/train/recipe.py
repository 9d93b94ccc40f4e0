"""The flags that `finetune` and `distill` share, apart from those about rows, and the files that a run keeps."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import model_validator

from qwenlet.core.errors import RequestError
from qwenlet.core.validation import Must, Record

CHECKPOINT = "checkpoint.pt"
RECORD = "training.json"
PLOT = "loss.png"


class TrainingRecipe(Record):
    """What to train, and how. docs/training.md explains each field."""

    model: str | None = None  # by default the adapter's base, or else the 4B
    source: str | None = None
    adapter: Path | None = None
    full: bool = False
    rank: int = 16
    mtp: Annotated[Literal["with", "only", "off"], Must("with, only or off")] = "with"
    epochs: float = 3
    learning_rate: float | None = None
    batch_size: int = 8
    micro_tokens: int = 2048
    max_length: int = 4096
    held_out: str | None = None  # a share or a file
    skip_bad_rows: bool = False
    save_every: int | None = None
    seed: int = 0
    restart: bool = False
    device: Annotated[Literal["auto", "cpu", "cuda", "mps"], Must("auto, cpu, cuda or mps")] = "auto"
    threads: int | None = None

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.mtp == "only" and self.full:
            raise RequestError("--mtp only does not go with --full. Leave one out.")
        if (self.held_out_share or 0) >= 1:
            raise RequestError("--held-out must be a share below 1, such as 0.1, or a file.")
        return self

    @property
    def held_out_share(self) -> float | None:
        """The share of the rows that is held out, if one is given."""
        if self.held_out and self.held_out.replace(".", "", 1).isdecimal():
            return float(self.held_out)
        return None

    @property
    def held_out_file(self) -> Path | None:
        """The table of rows that are held out, if one is given."""
        return Path(self.held_out) if self.held_out and self.held_out_share is None else None

    @property
    def writes_whole_model(self) -> bool:
        """Whether the output is a model, as opposed to an adapter."""
        return self.full or (self.mtp == "only" and not self.adapter)
