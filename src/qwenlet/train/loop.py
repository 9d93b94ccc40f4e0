"""The optimizer's loop, on one process or many, with checkpoints. docs/training.md gives the stored formats."""

import json
import math
import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass, field
from pathlib import Path
from typing import Any, Self

import accelerate
import torch
from matplotlib.figure import Figure

from qwenlet.core.errors import Error, RequestError
from qwenlet.core.json import Json
from qwenlet.core.report import notice, progress
from qwenlet.core.writer import OutputChanged, file_digest, require_replaceable, writing_output
from qwenlet.quantize.export import OutputFolder
from qwenlet.train.examples import Example
from qwenlet.train.losses import LossSums, Objective, accumulate, micro_batches
from qwenlet.train.recipe import CHECKPOINT, PLOT, RECORD, TrainingRecipe
from qwenlet.train.student import Student

FORMAT_VERSION = 1
NUM_CHECKS = 8  # of the held-out loss, in a phase
WARM_UP_SHARE = 0.05  # of the steps
LOWEST_RATE_SHARE = 0.1  # of the learning rate, at the end
LOWEST_HEAD_RATE = 5e-5
SAVING_SHARE = 0.05  # of the time, at most, that checkpoints take by default
SHORTEST_SAVING_SECONDS = 5

Rewrite = Callable[[Sequence[Example], int], Sequence[Example]]


@dataclass(frozen=True)
class Step:
    """One update of the weights."""

    phase: str
    loss: float  # per token


@dataclass(frozen=True)
class Validation:
    """How the student did on a fixed set of examples."""

    label: str | None  # None for those that are made during a phase
    step: int
    loss: float
    token_accuracy: float
    reply_accuracy: float
    mtp_acceptance: float | None = None  # if it has an MTP head

    def as_json(self) -> Json:
        fields = asdict(self)
        if self.mtp_acceptance is None:
            del fields["mtp_acceptance"]
        return fields


@dataclass
class TrainingHistory:
    """What a run has measured so far. It is stored in checkpoints and in training.json."""

    steps: list[Step] = field(default_factory=list)
    checks: list[Validation] = field(default_factory=list)

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        return cls([Step(**step) for step in stored["steps"]], [Validation(**check) for check in stored["checks"]])

    def as_json(self) -> Json:
        steps = [asdict(step) for step in self.steps]
        return {"version": FORMAT_VERSION, "steps": steps, "checks": [check.as_json() for check in self.checks]}

    def has_check(self, label: str | None) -> bool:
        """Whether the check with this label was made, or one without a label at the current step."""
        if label:
            return any(check.label == label for check in self.checks)
        return any(not check.label and check.step == len(self.steps) for check in self.checks)

    def plot(self, has_held_out: bool, path: Path) -> None:
        """Writes a PNG with a line for each phase's steps, and one for the held-out examples."""
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        for phase in dict.fromkeys(step.phase for step in self.steps):
            losses = {number: step.loss for number, step in enumerate(self.steps, 1) if step.phase == phase}
            axes.plot(list(losses), list(losses.values()), label=phase, linewidth=1, alpha=0.8)
        if has_held_out:
            numbers = [check.step for check in self.checks]
            axes.plot(numbers, [check.loss for check in self.checks], "o-", color="black", label="held out")
        axes.set(xlabel="Step", ylabel="Loss per token", ylim=(0, None))
        axes.legend()
        figure.savefig(path, format="png", dpi=120)


@dataclass(frozen=True)
class Phase:
    """A stretch of training with one objective, and its own warm-up and decay."""

    name: str
    examples: Sequence[Example]
    epochs: float
    objective: Objective
    rate_share: float = 1.0
    rewrite: Rewrite | None = None  # given a step's examples and a seed, makes those to train on


class Trainer:
    """Trains a student. A step's examples are the same for any number of processes, which share them out."""

    def __init__(
        self, accelerator: Any, student: Student, recipe: TrainingRecipe, output: OutputFolder, settings: Json
    ) -> None:
        """Goes on from the output folder's checkpoint, if it has one. That must have been made with `settings`."""
        self._accelerator = accelerator
        self._student = student
        self._recipe = recipe
        self._output = output
        self._checkpoint = output.path / CHECKPOINT
        self._checkpoint_digests: list[str] = []  # of the one that this run read or wrote
        self._settings = json.loads(json.dumps(settings, default=str))
        self._parameters = student.parameters()
        self._optimizer = _optimizer(self._parameters, settings["learning_rate"])
        self._history = TrainingHistory()
        self._next_save = time.monotonic() + SHORTEST_SAVING_SECONDS
        self._resume()

    def check(self, label: str | None, examples: Sequence[Example], objective: Objective) -> None:
        """Records how the student does on these examples now, unless that is done already."""
        if self._history.has_check(label):
            return
        sums = self._loss_sums(self._own_share(examples), objective, training=False)
        check = Validation(
            label=label,
            step=len(self._history.steps),
            loss=sums.loss / sums.num_tokens,
            token_accuracy=sums.num_right / sums.num_tokens,
            reply_accuracy=sums.num_exact / sums.num_examples,
            mtp_acceptance=sums.num_accepted / sums.num_tokens if self._student.mtp else None,
        )
        self._history.checks.append(check)

    def train(self, phase: Phase, held_out: Sequence[Example], objective: Objective) -> None:
        """Makes the steps of a phase that are not made yet, and now and then checks the held-out examples."""
        batch_size = self._recipe.batch_size
        steps_per_epoch = math.ceil(len(phase.examples) / batch_size)
        num_steps = math.ceil(phase.epochs * steps_per_epoch)
        first = sum(step.phase == phase.name for step in self._history.steps)
        order: list[Example] = []
        with progress(phase.name.capitalize(), num_steps, counted=True) as show:
            for step in range(first, num_steps):
                epoch, place = divmod(step, steps_per_epoch)
                if step == first or place == 0:
                    shuffler = random.Random(f"{self._recipe.seed} {epoch}")
                    order = shuffler.sample(phase.examples, len(phase.examples))
                batch = order[place * batch_size : (place + 1) * batch_size]
                loss = self._step(phase, batch, step, num_steps)
                num_done = step + 1
                show(num_done, f"Loss {loss:.3f}")
                if held_out and num_done < num_steps and num_done % math.ceil(num_steps / NUM_CHECKS) == 0:
                    self.check(None, held_out, objective)
                if self._is_time_to_save() and self._accelerator.is_main_process:
                    self._save()

    def finish(self, held_out: int, loss_kind: str) -> Json:
        """Saves the student, and returns the run's record. The checkpoint stays until all is written."""
        facts = {"held_out": held_out, "loss_kind": loss_kind, "processes": self._accelerator.num_processes}
        record = self._history.as_json() | facts
        if self._accelerator.is_main_process:
            with self._output.writing() as new_file:
                self._student.save(new_file)
                self._history.plot(held_out > 0, new_file(PLOT))
                new_file(RECORD).write_text(json.dumps(record | {"settings": self._settings}, indent=1) + "\n")
            with suppress(OutputChanged):  # then it is somebody else's
                require_replaceable(self._checkpoint, self._checkpoint_digests)
                self._checkpoint.unlink(missing_ok=True)
        self._accelerator.wait_for_everyone()
        return record

    def _step(self, phase: Phase, batch: Sequence[Example], step: int, num_steps: int) -> float:
        """Updates the weights once, and returns the loss per token."""
        examples = self._own_share(batch)
        seed = hash((self._recipe.seed, step, self._accelerator.process_index)) % 2**63
        torch.manual_seed(seed)  # an adapter made elsewhere may have dropout
        if examples and phase.rewrite:
            examples = phase.rewrite(examples, seed)
        sums = self._loss_sums(examples, phase.objective, training=True)
        self._update(sums, phase.rate_share * _rate_share(step, num_steps))
        loss = sums.loss / sums.num_tokens
        self._history.steps.append(Step(phase.name, loss))
        return loss

    def _own_share(self, examples: Sequence[Example]) -> Sequence[Example]:
        return examples[self._accelerator.process_index :: self._accelerator.num_processes]

    def _loss_sums(self, examples: Sequence[Example], objective: Objective, training: bool) -> LossSums:
        """Runs this process's examples, and returns the sums over every process's."""
        sums = LossSums()
        for batch in micro_batches(examples, self._recipe.micro_tokens):
            sums += accumulate(self._student, batch, objective, training)
        own = torch.tensor([float(value) for value in astuple(sums)], device=self._student.device)
        return LossSums(*self._accelerator.reduce(own, "sum").tolist())

    def _update(self, sums: LossSums, rate_share: float) -> None:
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = self._accelerator.reduce(gradient, "sum").div_(sums.num_tokens)
            gradient_norm = float(torch.nn.utils.clip_grad_norm_(group["params"], 1.0))
            if not (math.isfinite(sums.loss) and math.isfinite(gradient_norm)):
                raise Error("The loss is no longer a finite number. Lower --learning-rate, and add --restart.")
            group["lr"] = group["peak"] * rate_share
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _is_time_to_save(self) -> bool:
        if self._recipe.save_every:
            return len(self._history.steps) % self._recipe.save_every == 0
        return time.monotonic() > self._next_save

    def _save(self) -> None:
        start = time.monotonic()
        state = {
            "parameters": {name: parameter.detach() for name, parameter in self._parameters.items()},
            "optimizer": self._optimizer.state_dict(),
            "settings": self._settings,
            "record": self._history.as_json(),
        }
        digests: list[str] = []
        with writing_output(self._checkpoint, self._checkpoint_digests, record=digests.append) as temporary:
            temporary.touch(0o600)
            _save_state(state, temporary)
        self._checkpoint_digests = digests
        seconds = time.monotonic() - start
        self._next_save = time.monotonic() + max(SHORTEST_SAVING_SECONDS, seconds / SAVING_SHARE)

    def _resume(self) -> None:
        saved = self._read_checkpoint()
        if self._accelerator.num_processes > 1:  # only the first machine may have the file
            (saved,) = accelerate.utils.broadcast_object_list([saved])
        if not saved:
            return
        for name, parameter in self._parameters.items():
            parameter.data.copy_(saved["parameters"][name])
        self._optimizer.load_state_dict(saved["optimizer"])
        self._history = TrainingHistory.from_json(saved["record"])
        notice("Going on from step %d.", len(self._history.steps))

    def _read_checkpoint(self) -> Json | None:
        saved = read_checkpoint(self._checkpoint)
        if not saved:
            return None
        if saved["record"]["version"] > FORMAT_VERSION:
            raise RequestError(f"{self._checkpoint} was written by a later qwenlet. Upgrade, or add --restart.")
        self._checkpoint_digests = [file_digest(self._checkpoint)]
        before = saved["settings"]
        changed = sorted(key for key in before | self._settings if before.get(key) != self._settings.get(key))
        if changed:
            raise RequestError(
                f"{self._output.path} was started with a different {', '.join(changed).replace('_', ' ')}. "
                "Change that back to go on, choose another -o, or add --restart."
            )
        return saved


def read_checkpoint(path: Path, device: str = "cpu") -> Json | None:
    """Returns a run's saved state, or None if there is no such file. Raises if qwenlet did not write it."""
    if not path.exists():
        return None
    try:
        saved: Json = torch.load(path, device, weights_only=True)
        if isinstance(saved["settings"], dict) and isinstance(saved["record"]["version"], int):
            return saved
        raise ValueError("it has other contents")
    except Exception as error:  # torch raises whatever its unpickler does
        raise RequestError(f"{path} is damaged, or is not qwenlet's. Move it away, or choose another -o.") from error


def _save_state(state: Json, path: Path) -> None:
    try:
        with path.open("wb") as file:
            torch.save(state, file)
    except RuntimeError as error:  # on a full disk, torch fails again as it closes the archive
        raise error.__context__ or error from None


def _optimizer(parameters: dict[str, torch.nn.Parameter], learning_rate: float) -> torch.optim.AdamW:
    """AdamW, with the MTP head in a group of its own. A group's `peak` is its rate after the warm-up."""
    model = [parameter for name, parameter in parameters.items() if not name.startswith("mtp.")]
    head = [parameter for name, parameter in parameters.items() if name.startswith("mtp.")]
    groups: list[dict[str, Any]] = []
    if model:
        groups.append({"params": model, "peak": learning_rate})
    if head:
        groups.append({"params": head, "peak": max(learning_rate / 2, LOWEST_HEAD_RATE)})
    return torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0, fused=True)


def _rate_share(step: int, num_steps: int) -> float:
    """A linear warm-up, and then a cosine decay."""
    warm_up = (step + 1) / math.ceil(WARM_UP_SHARE * num_steps)
    cosine = (1 + math.cos(math.pi * step / num_steps)) / 2
    return min(warm_up, LOWEST_RATE_SHARE + (1 - LOWEST_RATE_SHARE) * cosine)
