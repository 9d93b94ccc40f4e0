"""`qwenlet eval`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from qwenlet.cli.cost import PriceFile, machine_flags
from qwenlet.cli.jobs import DryRun, Restart, print_previews, resumable
from qwenlet.cli.options import AsJson, engine_flags, loading_flags, reply_flags, stream_flags, with_flags
from qwenlet.cli.output import print_table
from qwenlet.cli.rows import PROMPT_HELP, ROWS, SkipBadRows, format_of, row_flags, source_of, spelling_flags
from qwenlet.core.report import notice, printable

if TYPE_CHECKING:
    from qwenlet.evals.results import Report

GRADING = "Grading"
MOST_PRINTED_LABELS = 8  # the report has the larger confusion matrices
MOST_PRINTED_DIFFERENCES = 10


@with_flags(
    rows=[row_flags, spelling_flags],
    settings=[loading_flags, engine_flags, stream_flags],
    options=[reply_flags],
    costs=[machine_flags],
)
def evaluate(
    rows: dict[str, Any],
    settings: dict[str, Any],
    options: dict[str, Any],
    costs: dict[str, Any],
    tasks: Annotated[list[Path], Argument(help="Tables of labelled rows, or needle, or needle:4096,32k.")],
    model: Annotated[
        list[str] | None,
        Option("--model", "-m", help="A model or URL, with its own settings: 4b,think=off,quant=q8_0. Repeatable."),
    ] = None,
    answers: Annotated[
        list[str] | None,
        Option(metavar="FILE|COLUMN", help="Grade an output of batch, or a column, without generating. Repeatable."),
    ] = None,
    output: Annotated[Path, Option("--output", "-o", help="The report. JSON goes beside it.")] = Path("eval.html"),
    prompt: Annotated[
        list[str] | None, Option(help=f"{PROMPT_HELP} Repeat it to compare prompts.", rich_help_panel=ROWS)
    ] = None,
    grader: Annotated[
        str | None, Option(help="exact, contains, choice, numeric, json or tool.", rich_help_panel=GRADING)
    ] = None,
    tolerance: Annotated[
        float | None,
        Option(min=0, max=1000, help="How far off a number may be, as a share. Default: 0.", rich_help_panel=GRADING),
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Only the first tasks.")] = None,
    skip_bad_rows: SkipBadRows = False,
    dry_run: DryRun = False,
    restart: Restart = False,
    prices: PriceFile = None,
    as_json: AsJson = False,
) -> None:
    """Compare models, prompts and endpoints on your own tasks: quality, speed and cost."""
    from qwenlet.evals.candidates import Candidate
    from qwenlet.evals.compare import Evaluation
    from qwenlet.evals.cost import Machine, Prices
    from qwenlet.evals.tasks import Grading

    default_models = [] if answers else [""]
    evaluation = Evaluation(
        source=source_of(tasks, rows, options),
        formats=[format_of(one, rows, options) for one in prompt or [None]],  # type: ignore[list-item]
        grading=Grading(grader, tolerance),
        candidates=[Candidate.of(spec, settings) for spec in model or default_models],
        stored=answers or (),
        output=output,
        machine=Machine.of(costs),
        prices=Prices.read(prices),
        limit=limit,
        restart=restart,
        skip_bad_rows=skip_bad_rows,
    )
    with resumable():
        if dry_run:
            return print_previews(evaluation.previews(), as_json)
        report = evaluation.run()
    if as_json:
        print(json.dumps(asdict(report)))
    else:
        _print_report(report)
    graders = ", ".join(report.graders)
    notice(f"Graded {report.models[0].tasks} tasks by {graders}. Wrote {evaluation.page} and {evaluation.data}.")
    if any(result.errors == result.tasks for result in report.models):
        raise typer.Exit(1)


def _print_report(report: "Report") -> None:
    from qwenlet.evals.report import confusions, difference_sentence, field_rows, summary_rows

    _print_rows(summary_rows(report))
    if fields := field_rows(report):
        print()
        _print_rows(fields)
    for title, matrix in confusions(report):
        if len(matrix) - 1 <= MOST_PRINTED_LABELS:
            print(f"\n{printable(title)}")
            _print_rows(matrix)
    if report.differences:
        print()
    for difference in report.differences[:MOST_PRINTED_DIFFERENCES]:
        print(printable(difference_sentence(difference)))


def _print_rows(rows: list[list[str]]) -> None:
    print_table([" ".join(printable(cell).split()) for cell in row] for row in rows)
