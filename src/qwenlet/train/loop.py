"""The optimizer's loop, on one process or many, with checkpoints. docs/training.md gives the stored formats."""

import json
import math
import os
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import accelerate
import torch

from qwenlet.core.errors import Error, RequestError
from qwenlet.core.files import replacing, write_text
from qwenlet.core.json import Json
from qwenlet.core.report import notice, progress
from qwenlet.train.examples import Example
from qwenlet.train.losses import Objective, Totals, accumulate, micro_batches
from qwenlet.train.plot import plot_losses
from qwenlet.train.student import Student

FORMAT_VERSION = 1
CHECKPOINT, RECORD, PLOT = "checkpoint.pt", "training.json", "loss.png"
SUMS = ("loss", "tokens", "right", "accepted", "examples", "exact")
NUM_CHECKS = 8  # of the held-out loss, in a phase
WARM_UP, LOWEST_RATE = 0.05, 0.1  # shares of the steps, and of the learning rate
LOWEST_HEAD_RATE = 5e-5
SAVING_SHARE = 0.05  # of the time, at most, that checkpoints take by default


@dataclass(frozen=True)
class Schedule:
    learning_rate: float
    batch_size: int = 8  # examples in a step, over all processes
    micro_tokens: int = 2048
    save_every: int | None = None
    seed: int = 0


@dataclass(frozen=True)
class Phase:
    name: str
    examples: Sequence[Example]
    epochs: float
    objective: Objective
    rate_share: float = 1.0
    rewrite: Callable[[Sequence[Example], int], Sequence[Example]] = lambda examples, seed: examples


class Trainer:
    """A step's examples are the same for any number of processes, which share them out and add their gradients."""

    def __init__(self, accelerator: Any, student: Student, schedule: Schedule, output: Path, settings: Json) -> None:
        """`settings` is all that a checkpoint must have in common with this run."""
        self._accelerator, self._student, self._schedule, self._output = accelerator, student, schedule, output
        self._parameters, self._settings = student.parameters(), json.loads(json.dumps(settings, default=str))
        head = [p for name, p in self._parameters.items() if name.startswith("mtp.")]
        own = [p for name, p in self._parameters.items() if not name.startswith("mtp.")]
        rates = schedule.learning_rate, max(schedule.learning_rate / 2, LOWEST_HEAD_RATE)
        groups = [{"params": group, "peak": rate} for group, rate in zip((own, head), rates) if group]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0, fused=True)
        self.record: Json = {"version": FORMAT_VERSION, "steps": [], "checks": []}
        self._next_save = time.monotonic() + 5
        self._resume()

    def _resume(self) -> None:
        path, saved = self._output / CHECKPOINT, None
        if path.exists():
            try:
                saved = torch.load(path, "cpu", weights_only=True)
                before, version = saved["settings"], saved["record"]["version"]
            except Exception as error:  # torch raises whatever its unpickler does
                raise RequestError(f"{path} is damaged. Add --restart to start again.") from error
            if version > FORMAT_VERSION:
                raise RequestError(f"{path} was written by a later qwenlet. Upgrade, or add --restart.")
            if changed := sorted(key for key in before | self._settings if before.get(key) != self._settings.get(key)):
                raise RequestError(
                    f"{self._output} was started with a different {', '.join(changed).replace('_', ' ')}. "
                    "Change that back to go on, choose another -o, or add --restart."
                )
        if self._accelerator.num_processes > 1:  # only the first machine may have the file
            saved = accelerate.utils.broadcast_object_list([saved])[0]
        if saved:
            for name, parameter in self._parameters.items():
                parameter.data.copy_(saved["parameters"][name])
            self._optimizer.load_state_dict(saved["optimizer"])
            self.record = saved["record"]
            notice("Going on from step %d.", len(self.record["steps"]))

    def _save(self) -> None:
        start, weights = time.monotonic(), {name: p.detach() for name, p in self._parameters.items()}
        state = {"parameters": weights, "optimizer": self._optimizer.state_dict()}
        for stale in self._output.glob(f"{CHECKPOINT}.*.tmp"):
            stale.unlink()
        with replacing(self._output / CHECKPOINT) as temporary, temporary.open("wb") as file:
            torch.save(state | {"settings": self._settings, "record": self.record}, file)
            file.flush()
            os.fsync(file.fileno())
        self._next_save = time.monotonic() + max(5, (time.monotonic() - start) / SAVING_SHARE)

    def _totals(self, examples: Sequence[Example], objective: Objective, training: bool) -> dict[str, float]:
        """Over every process's examples."""
        totals = Totals()
        for batch in micro_batches(examples, self._schedule.micro_tokens):
            totals.update(accumulate(self._student, batch, objective, training))
        sums = torch.tensor([float(totals[name]) for name in SUMS], device=self._student.device)
        return dict(zip(SUMS, self._accelerator.reduce(sums, "sum").tolist()))

    def _share(self, examples: Sequence[Example]) -> Sequence[Example]:
        return examples[self._accelerator.process_index :: self._accelerator.num_processes]

    def check(self, label: str | None, examples: Sequence[Example], objective: Objective) -> None:
        """Records how the student does on these examples now, unless that is done already."""
        step = len(self.record["steps"])
        if any(c["label"] == label and (label or c["step"] == step) for c in self.record["checks"]):
            return
        totals = self._totals(self._share(examples), objective, training=False)
        found = {"loss": totals["loss"] / totals["tokens"], "token_accuracy": totals["right"] / totals["tokens"]}
        found |= {"reply_accuracy": totals["exact"] / totals["examples"]}
        found |= {"mtp_acceptance": totals["accepted"] / totals["tokens"]} if self._student.mtp else {}
        self.record["checks"].append({"label": label, "step": step} | found)

    def train(self, phase: Phase, check: Callable[[], None]) -> None:
        schedule, steps = self._schedule, self.record["steps"]
        per_epoch = math.ceil(len(phase.examples) / schedule.batch_size)
        num_steps, order = math.ceil(phase.epochs * per_epoch), list[Example]()
        first = sum(step["phase"] == phase.name for step in steps)
        with progress(phase.name.capitalize(), num_steps, counted=True) as show:
            for step in range(first, num_steps):
                epoch, place = divmod(step, per_epoch)
                if not (order and place):
                    order = random.Random(f"{schedule.seed} {epoch}").sample(phase.examples, len(phase.examples))
                batch = self._share(order[place * schedule.batch_size :][: schedule.batch_size])
                seed = hash((schedule.seed, step, self._accelerator.process_index)) % 2**63
                torch.manual_seed(seed)  # an adapter made elsewhere may have dropout
                totals = self._totals(phase.rewrite(batch, seed) if batch else batch, phase.objective, training=True)
                rise, fall = (step + 1) / math.ceil(WARM_UP * num_steps), (1 + math.cos(math.pi * step / num_steps)) / 2
                self._update(totals, phase.rate_share * min(rise, LOWEST_RATE + (1 - LOWEST_RATE) * fall))
                steps.append({"phase": phase.name, "loss": totals["loss"] / totals["tokens"]})
                show(step + 1, f"Loss {steps[-1]['loss']:.3f}")
                if step + 1 < num_steps and (step + 1) % math.ceil(num_steps / NUM_CHECKS) == 0:
                    check()
                due = (
                    len(steps) % schedule.save_every == 0 if schedule.save_every else time.monotonic() > self._next_save
                )
                if due and self._accelerator.is_main_process:
                    self._save()

    def _update(self, totals: dict[str, float], rate_share: float) -> None:
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = self._accelerator.reduce(gradient, "sum").div_(totals["tokens"])
            if not math.isfinite(totals["loss"] + float(torch.nn.utils.clip_grad_norm_(group["params"], 1.0))):
                raise Error("The loss is no longer a finite number. Lower --learning-rate, and add --restart.")
            group["lr"] = group["peak"] * rate_share
        self._optimizer.step()
        self._optimizer.zero_grad()

    def finish(self, **facts: Any) -> Json:
        """The record comes last, and says that the folder is complete."""
        self.record |= facts | {"processes": self._accelerator.num_processes}
        if self._accelerator.is_main_process:
            self._student.save(self._output)
            plot_losses(self.record, self._output / PLOT)
            write_text(self._output / RECORD, json.dumps(self.record | {"settings": self._settings}, indent=1) + "\n")
            (self._output / CHECKPOINT).unlink(missing_ok=True)
        self._accelerator.wait_for_everyone()
        return self.record
