"""An evaluation as tables of text, and as one HTML page that needs nothing else."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files

import jinja2

from qwenlet.checkpoint.tokenizer import valid_text
from qwenlet.evals.cost import dollars
from qwenlet.evals.matching import Confusion
from qwenlet.evals.results import Difference, Report, Result

COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#ca8a04", "#db2777")
SUMMARY_HEADER = (
    *("Model", "Accuracy", "95% interval", "Wrong", "Abstained", "Errors"),
    *("Tokens in", "Tokens out", "Seconds", "Per 1,000 tasks", "Per 1,000 correct"),
)

Rows = list[list[str]]


def summary_rows(report: Report) -> Rows:
    """Returns a header, and a row for each result."""
    return [list(SUMMARY_HEADER), *map(_summary_row, report.models)]


def _summary_row(result: Result) -> list[str]:
    low, high = result.interval
    return [
        result.model,
        f"{result.accuracy:.1%}",
        f"{low:.0%} to {high:.0%}",
        str(result.wrong),
        str(result.abstained),
        str(result.errors),
        f"{result.prompt_tokens_per_task:,.0f}",
        f"{result.completion_tokens_per_task:,.0f}",
        "-" if result.seconds_per_task is None else f"{result.seconds_per_task:.2f}",
        dollars(result.cost_per_1000_tasks),
        dollars(None if result.cost_per_correct is None else 1000 * result.cost_per_correct),
    ]


def field_rows(report: Report) -> Rows:
    """Returns each field's accuracy under each result, or nothing if no object is expected."""
    names = list(report.models[0].fields)
    if not names:
        return []
    rows = [["Field", *(result.model for result in report.models)]]
    for name in names:
        rows.append([name, *(f"{result.fields[name].accuracy:.1%}" for result in report.models)])
    return rows


def confusions(report: Report) -> Iterator[tuple[str, Rows]]:
    """Yields each confusion matrix with its title."""
    for result in report.models:
        if result.confusion:
            yield result.model, _confusion_rows(result.confusion)
        for name, field in result.fields.items():
            if field.confusion:
                yield f"{result.model}: {name}", _confusion_rows(field.confusion)


def _confusion_rows(confusion: Confusion) -> Rows:
    answered = next(iter(confusion.values()))
    rows = [["Expected \\ answered", *answered]]
    return rows + [[label, *map(str, counts.values())] for label, counts in confusion.items()]


def difference_sentence(difference: Difference) -> str:
    """Says which of two results is better, or that chance could explain the gap."""
    better = difference.first
    worse = difference.second
    if difference.only_second > difference.only_first:
        better, worse = worse, better
    fewer, more = sorted([difference.only_first, difference.only_second])
    if not more:
        return f"{better} and {worse} are right on the same tasks."
    evidence = f"only it is right on {more} tasks, and only the other on {fewer}; p = {difference.p_value:.2g}"
    if difference.significant:
        return f"{better} is significantly better than {worse} ({evidence})."
    return f"{better} is not significantly better than {worse} ({evidence})."


@dataclass(frozen=True)
class Plot:
    """Places accuracy against the cost of 1,000 tasks, on a log scale from one power of ten to another."""

    lowest_power: int
    highest_power: int
    left: int = 60
    right: int = 700
    top: int = 15
    bottom: int = 295

    @classmethod
    def of(cls, report: Report) -> "Plot":
        """Returns the plot that holds every result with a cost."""
        powers = [math.log10(result.cost_per_1000_tasks) for result in report.models if result.cost_per_1000_tasks]
        return cls(math.floor(min(powers, default=0) - 0.05), math.ceil(max(powers, default=0) + 0.05))

    def x(self, cost: float) -> float:
        """Returns where a cost lies."""
        if not cost:
            return self.left
        share = (math.log10(cost) - self.lowest_power) / (self.highest_power - self.lowest_power)
        return round(self.left + (self.right - self.left) * share, 1)

    def y(self, accuracy: float) -> float:
        """Returns where an accuracy lies."""
        return round(self.bottom - (self.bottom - self.top) * accuracy, 1)

    @property
    def ticks(self) -> list[tuple[str, float]]:
        """Each power of ten, as its label and its place."""
        powers = range(self.lowest_power, self.highest_power + 1)
        return [(f"${10.0**power:,.{max(0, -power)}f}", self.x(10.0**power)) for power in powers]


def html(report: Report) -> str:
    """Returns the report's page."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string((files("qwenlet.evals") / "report.html").read_text("utf-8"))
    page = template.render(
        vars(report),
        rows=summary_rows(report),
        field_rows=field_rows(report),
        confusions=list(confusions(report)),
        sentences=list(map(difference_sentence, report.differences)),
        prompts=list(dict.fromkeys(result.prompt for result in report.models if result.prompt)),
        plot=Plot.of(report),
        colours=COLOURS,
    )
    return valid_text(page)
