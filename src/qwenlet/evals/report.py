"""An evaluation as a table, and as one HTML page that needs nothing else."""

import math
from importlib.resources import files

import jinja2

from qwenlet.checkpoint.tokenizer import valid_text
from qwenlet.core.json import Json
from qwenlet.evals.cost import dollars

COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#ca8a04", "#db2777")
LEFT, RIGHT, TOP, BOTTOM = 60, 700, 15, 295  # of the plot's area


def summary_rows(report: Json) -> list[list[str]]:
    header = "Model|Accuracy|95% interval|Wrong|Abstained|Errors|Tokens in|Tokens out|Seconds|Per task|Per correct"
    return [header.split("|")] + [
        [
            result["model"],
            f"{result['accuracy']:.1%}",
            "{:.0%} to {:.0%}".format(*result["interval"]),
            *(str(result[name]) for name in ("wrong", "abstained", "errors")),
            *(f"{result[f'{kind}_tokens_per_task']:,.0f}" for kind in ("prompt", "completion")),
            f"{result['seconds_per_task']:.2f}",
            *(dollars(result[f"cost_per_{unit}"]) for unit in ("task", "correct")),
        ]
        for result in report["models"]
    ]


def html(report: Json) -> str:
    """Cost is on a log scale, from one power of ten to another."""
    powers = [math.log10(1000 * result["cost_per_task"]) for result in report["models"] if result["cost_per_task"]]
    low, high = math.floor(min(powers, default=0) - 0.05), math.ceil(max(powers, default=0) + 0.05)

    def x(per_thousand: float) -> float:
        return (
            round(LEFT + (RIGHT - LEFT) * (math.log10(per_thousand) - low) / (high - low), 1) if per_thousand else LEFT
        )

    def y(accuracy: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * accuracy, 1)

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string((files("qwenlet.evals") / "report.html").read_text("utf-8"))
    ticks = [(f"${10.0**power:,.{max(0, -power)}f}", x(10.0**power)) for power in range(low, high + 1)]
    page = template.render(
        report, rows=summary_rows(report), ticks=ticks, x=x, y=y, colours=COLOURS, area=(LEFT, RIGHT)
    )
    return valid_text(page)
