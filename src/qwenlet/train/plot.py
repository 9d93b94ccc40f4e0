"""The picture of a run's losses."""

import itertools
from pathlib import Path

from matplotlib.figure import Figure

from qwenlet.core.files import replacing
from qwenlet.core.json import Json


def plot_losses(record: Json, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for phase, numbered in itertools.groupby(enumerate(record["steps"], 1), lambda pair: pair[1]["phase"]):
        axes.plot(*zip(*((number, step["loss"]) for number, step in numbered)), label=phase, linewidth=1, alpha=0.8)
    if record["held_out"]:
        axes.plot(*zip(*((c["step"], c["loss"]) for c in record["checks"])), "o-", color="black", label="held out")
    axes.set(xlabel="Step", ylabel="Loss per token", ylim=(0, None))
    axes.legend()
    with replacing(path) as temporary:
        figure.savefig(temporary, format="png", dpi=120)
