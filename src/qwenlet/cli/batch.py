"""`qwenlet batch`."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from qwenlet.cli.jobs import DryRun, Restart, print_previews, resumable
from qwenlet.cli.options import AsJson, engine_flags, model_flags, reply_flags, stream_flags, with_flags
from qwenlet.cli.rows import ROWS, Prompt, format_of, row_flags, source_of
from qwenlet.core.report import counted, notice

if TYPE_CHECKING:
    from qwenlet.jobs.batch.job import Totals

RAY_ADDRESS = re.compile(r"auto|local|.+:\d+|\w+://.+")
ELSEWHERE = "Other machines"

Output = Annotated[Path | None, Option("--output", "-o", help="A .csv, .tsv, .xlsx, .jsonl or .parquet file.")]
Limit = Annotated[int | None, Option(min=1, help="Only the first rows, for a trial.")]
Escalate = Annotated[
    str | None,
    Option(metavar="URL[,model=NAME]", help="Send failed or doubtful rows to this API.", rich_help_panel=ELSEWHERE),
]
Ray = Annotated[
    str | None,
    Option(metavar="[ADDRESS]", help="Run on Ray: a cluster, or a new local one.", rich_help_panel=ELSEWHERE),
]
RayWorkers = Annotated[
    int | None, Option(min=1, help="Engines to start on Ray. Default: one per node.", rich_help_panel=ELSEWHERE)
]


def with_ray_address(arguments: list[str]) -> list[str]:
    """Gives a bare --ray the address `local`, since typer has no flags whose value is optional."""
    completed = []
    for argument, following in zip(arguments, [*arguments[1:], ""]):
        is_bare = argument == "--ray" and not RAY_ADDRESS.fullmatch(following)
        completed.append("--ray=local" if is_bare else argument)
    return completed


@with_flags(rows=[row_flags], settings=[*model_flags, engine_flags, stream_flags], options=[reply_flags])
def batch(
    rows: dict[str, Any],
    settings: dict[str, Any],
    options: dict[str, Any],
    input: Annotated[
        list[Path], Argument(help="CSV, TSV, Excel, JSON Lines, Parquet or OpenAI Batch files, folders or documents.")
    ],
    output: Output = None,
    prompt: Prompt = None,
    per_page: Annotated[
        bool, Option("--per-page", help="Make a row of each page of each document.", rich_help_panel=ROWS)
    ] = False,
    limit: Limit = None,
    dry_run: DryRun = False,
    restart: Restart = False,
    min_confidence: Annotated[
        float | None, Option(min=0, max=1, help="Report each row's confidence; below this it is doubtful.")
    ] = None,
    escalate: Escalate = None,
    ray: Ray = None,
    ray_workers: RayWorkers = None,
    as_json: AsJson = False,
) -> None:
    """Run one prompt over many rows or files. Run it again to go on after an interruption."""
    from qwenlet.jobs.answering.cluster import Cluster
    from qwenlet.jobs.answering.endpoint import Endpoint
    from qwenlet.jobs.batch.job import BatchJob, open_job
    from qwenlet.jobs.batch.plan import BatchPlan
    from qwenlet.runtime.settings import Settings

    if not (output or dry_run):
        raise typer.BadParameter("name the file to write, as in -o answers.csv", param_hint="--output")
    plan = BatchPlan(
        source=source_of(input, rows, options),
        output=output or Path(".dry-run.csv"),
        format=format_of(prompt, rows, options),
        settings=Settings.of(settings),
        splitting="page" if per_page else None,
        limit=limit,
        restart=restart,
        endpoint=Endpoint.of(escalate) if escalate else None,
        min_confidence=min_confidence,
        cluster=Cluster(ray or "local", ray_workers) if ray or ray_workers else None,
    )
    with resumable(), open_job(plan, BatchJob, dry_run) as job:
        if dry_run:
            return print_previews([job.preview()], as_json)
        totals = job.run()
    report(totals, plan.output, bool(escalate), as_json)
    if totals.failed == totals.rows:
        raise typer.Exit(1)


def report(totals: "Totals", output: Path, escalates: bool, as_json: bool) -> None:
    """Tells the user how a job went."""
    if as_json:
        print(json.dumps(asdict(totals)), flush=True)
    notice("%s", summary(totals, output, escalates))


def summary(totals: "Totals", output: Path, escalates: bool) -> str:
    """Says what a job's output holds."""
    text = f"Wrote {totals.rows:,} rows to {output}: {totals.new:,} new, {totals.kept:,} kept from before"
    text += f" and {totals.failed:,} failed."
    if totals.needs_review:
        text += f" A value is in doubt in {counted(totals.needs_review, 'row')}."
    if totals.cut_off:
        text += f" {counted(totals.cut_off, 'answer')} got cut off: see finish_reason, or raise --max-tokens."
    if totals.archived:
        text += f" {totals.archived:,} stay from input that this run did not read."
    if escalates:
        text += f" {totals.escalated:,} were escalated."
    if totals.edited:
        text += f" {totals.edited:,} have your edits."
    text += f" Tokens: {totals.prompt_tokens:,} in, of which {totals.cached_tokens:,} cached,"
    return f"{text} and {totals.completion_tokens:,} out."
