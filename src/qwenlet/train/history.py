"""What a run of training has measured so far. It is stored in checkpoints and in training.json."""

from dataclasses import asdict, dataclass, field
from typing import Self

from qwenlet.core.json import Json

FORMAT_VERSION = 1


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
