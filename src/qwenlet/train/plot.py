"""The picture of a run's losses."""

from pathlib import Path

from matplotlib.figure import Figure

from qwenlet.core.writer import replacing
from qwenlet.train.history import TrainingHistory


def plot_losses(history: TrainingHistory, has_held_out: bool, path: Path) -> None:
    """Writes a PNG with a line for each phase's steps, and one for the held-out examples."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for phase in dict.fromkeys(step.phase for step in history.steps):
        losses = {number: step.loss for number, step in enumerate(history.steps, 1) if step.phase == phase}
        axes.plot(list(losses), list(losses.values()), label=phase, linewidth=1, alpha=0.8)
    if has_held_out:
        numbers = [check.step for check in history.checks]
        axes.plot(numbers, [check.loss for check in history.checks], "o-", color="black", label="held out")
    axes.set(xlabel="Step", ylabel="Loss per token", ylim=(0, None))
    axes.legend()
    with replacing(path) as temporary:
        figure.savefig(temporary, format="png", dpi=120)
