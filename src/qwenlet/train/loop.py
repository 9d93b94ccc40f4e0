"""The optimizer's loop, on one process or many, with checkpoints. docs/training.md gives the stored formats."""

import json
import math
import os
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import accelerate
import torch

from qwenlet.core.errors import Error, RequestError
from qwenlet.core.json import Json
from qwenlet.core.report import notice, progress
from qwenlet.core.writer import replacing, write_text
from qwenlet.train.examples import Example
from qwenlet.train.history import FORMAT_VERSION, Step, TrainingHistory, Validation
from qwenlet.train.losses import LossSums, Objective, accumulate, micro_batches
from qwenlet.train.plot import plot_losses
from qwenlet.train.student import Student

CHECKPOINT = "checkpoint.pt"
RECORD = "training.json"
PLOT = "loss.png"
NUM_CHECKS = 8  # of the held-out loss, in a phase
WARM_UP_SHARE = 0.05  # of the steps
LOWEST_RATE_SHARE = 0.1  # of the learning rate, at the end
LOWEST_HEAD_RATE = 5e-5
SAVING_SHARE = 0.05  # of the time, at most, that checkpoints take by default
SHORTEST_SAVING_SECONDS = 5

Rewrite = Callable[[Sequence[Example], int], Sequence[Example]]


@dataclass(frozen=True)
class Schedule:
    """How the steps of every phase are made."""

    learning_rate: float
    batch_size: int = 8  # examples in a step, over all processes
    micro_tokens: int = 2048
    save_every: int | None = None
    seed: int = 0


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

    def __init__(self, accelerator: Any, student: Student, schedule: Schedule, output: Path, settings: Json) -> None:
        """Goes on from the output folder's checkpoint, if it has one. That must have been made with `settings`."""
        self._accelerator = accelerator
        self._student = student
        self._schedule = schedule
        self._output = output
        self._settings = json.loads(json.dumps(settings, default=str))
        self._parameters = student.parameters()
        self._optimizer = _optimizer(self._parameters, schedule.learning_rate)
        self._history = TrainingHistory()
        self._next_save = time.monotonic() + SHORTEST_SAVING_SECONDS
        self._resume()

    def check(self, label: str | None, examples: Sequence[Example], objective: Objective) -> None:
        """Records how the student does on these examples now, unless that is done already."""
        if self._history.has_check(label):
            return
        totals = self._totals(self._own_share(examples), objective, training=False)
        check = Validation(
            label=label,
            step=len(self._history.steps),
            loss=totals.loss / totals.num_tokens,
            token_accuracy=totals.num_right / totals.num_tokens,
            reply_accuracy=totals.num_exact / totals.num_examples,
            mtp_acceptance=totals.num_accepted / totals.num_tokens if self._student.mtp else None,
        )
        self._history.checks.append(check)

    def train(self, phase: Phase, check: Callable[[], None]) -> None:
        """Makes the steps of a phase that are not made yet, and calls `check` now and then."""
        batch_size = self._schedule.batch_size
        steps_per_epoch = math.ceil(len(phase.examples) / batch_size)
        num_steps = math.ceil(phase.epochs * steps_per_epoch)
        first = sum(step.phase == phase.name for step in self._history.steps)
        order: list[Example] = []
        with progress(phase.name.capitalize(), num_steps, counted=True) as show:
            for step in range(first, num_steps):
                epoch, place = divmod(step, steps_per_epoch)
                if step == first or place == 0:
                    shuffler = random.Random(f"{self._schedule.seed} {epoch}")
                    order = shuffler.sample(phase.examples, len(phase.examples))
                batch = order[place * batch_size : (place + 1) * batch_size]
                loss = self._step(phase, batch, step, num_steps)
                num_done = step + 1
                show(num_done, f"Loss {loss:.3f}")
                if num_done < num_steps and num_done % math.ceil(num_steps / NUM_CHECKS) == 0:
                    check()
                if self._is_time_to_save() and self._accelerator.is_main_process:
                    self._save()

    def finish(self, held_out: int, loss_kind: str) -> Json:
        """Saves the student, and returns the run's record. Its file comes last, and marks the folder as complete."""
        facts = {"held_out": held_out, "loss_kind": loss_kind, "processes": self._accelerator.num_processes}
        record = self._history.as_json() | facts
        if self._accelerator.is_main_process:
            self._student.save(self._output)
            plot_losses(self._history, held_out > 0, self._output / PLOT)
            write_text(self._output / RECORD, json.dumps(record | {"settings": self._settings}, indent=1) + "\n")
            (self._output / CHECKPOINT).unlink(missing_ok=True)
        self._accelerator.wait_for_everyone()
        return record

    def _step(self, phase: Phase, batch: Sequence[Example], step: int, num_steps: int) -> float:
        """Updates the weights once, and returns the loss per token."""
        examples = self._own_share(batch)
        seed = hash((self._schedule.seed, step, self._accelerator.process_index)) % 2**63
        torch.manual_seed(seed)  # an adapter made elsewhere may have dropout
        if examples and phase.rewrite:
            examples = phase.rewrite(examples, seed)
        totals = self._totals(examples, phase.objective, training=True)
        self._update(totals, phase.rate_share * _rate_share(step, num_steps))
        loss = totals.loss / totals.num_tokens
        self._history.steps.append(Step(phase.name, loss))
        return loss

    def _own_share(self, examples: Sequence[Example]) -> Sequence[Example]:
        return examples[self._accelerator.process_index :: self._accelerator.num_processes]

    def _totals(self, examples: Sequence[Example], objective: Objective, training: bool) -> LossSums:
        """Runs this process's examples, and returns the sums over every process's."""
        totals = LossSums()
        for batch in micro_batches(examples, self._schedule.micro_tokens):
            totals += accumulate(self._student, batch, objective, training)
        sums = torch.tensor([float(value) for value in astuple(totals)], device=self._student.device)
        return LossSums(*self._accelerator.reduce(sums, "sum").tolist())

    def _update(self, totals: LossSums, rate_share: float) -> None:
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = self._accelerator.reduce(gradient, "sum").div_(totals.num_tokens)
            gradient_norm = float(torch.nn.utils.clip_grad_norm_(group["params"], 1.0))
            if not (math.isfinite(totals.loss) and math.isfinite(gradient_norm)):
                raise Error("The loss is no longer a finite number. Lower --learning-rate, and add --restart.")
            group["lr"] = group["peak"] * rate_share
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _is_time_to_save(self) -> bool:
        if self._schedule.save_every:
            return len(self._history.steps) % self._schedule.save_every == 0
        return time.monotonic() > self._next_save

    def _save(self) -> None:
        start = time.monotonic()
        state = {
            "parameters": {name: parameter.detach() for name, parameter in self._parameters.items()},
            "optimizer": self._optimizer.state_dict(),
            "settings": self._settings,
            "record": self._history.as_json(),
        }
        for stale in self._output.glob(f"{CHECKPOINT}.*.tmp"):
            stale.unlink()
        with replacing(self._output / CHECKPOINT) as temporary, temporary.open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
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
        path = self._output / CHECKPOINT
        if not path.exists():
            return None
        try:
            saved: Json = torch.load(path, "cpu", weights_only=True)
            before = saved["settings"]
            version = saved["record"]["version"]
        except Exception as error:  # torch raises whatever its unpickler does
            raise RequestError(f"{path} is damaged. Add --restart to start again.") from error
        if version > FORMAT_VERSION:
            raise RequestError(f"{path} was written by a later qwenlet. Upgrade, or add --restart.")
        changed = sorted(key for key in before | self._settings if before.get(key) != self._settings.get(key))
        if changed:
            raise RequestError(
                f"{self._output} was started with a different {', '.join(changed).replace('_', ' ')}. "
                "Change that back to go on, choose another -o, or add --restart."
            )
        return saved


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
