"""`qwenlet extract`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from qwenlet.cli.batch import Escalate, Limit, Output, Ray, RayWorkers, report
from qwenlet.cli.jobs import DryRun, Restart, print_previews, resumable
from qwenlet.cli.options import AsJson, System, engine_flags, model_flags, reply_flags, stream_flags, with_flags
from qwenlet.cli.rows import DateOrder, Media, Sheet, format_of, source_of
from qwenlet.core.errors import RequestError
from qwenlet.core.report import notice

if TYPE_CHECKING:
    from qwenlet.jobs.batch.job import Totals


def document_flags(
    system: System = None, media: Media = None, sheet: Sheet = None, date_order: DateOrder = None
) -> None:
    """Documents"""


@with_flags(rows=[document_flags], settings=[*model_flags, engine_flags, stream_flags], options=[reply_flags])
def extract(
    rows: dict[str, Any],
    settings: dict[str, Any],
    options: dict[str, Any],
    input: Annotated[list[Path], Argument(help="Documents, folders, or tables with a column of text or files.")],
    output: Output = None,
    check: Annotated[list[str] | None, Option(help="A rule, such as 'net + tax == total'. Repeatable.")] = None,
    prompt: Annotated[str | None, Option(help="More about what is wanted, or @FILE. {column} names the text.")] = None,
    per_page: Annotated[bool, Option("--per-page", help="Make a row of each page.")] = False,
    per_attachment: Annotated[
        bool, Option("--per-attachment", help="Make a row of each attachment of a mail, and each file of a ZIP.")
    ] = False,
    watch: Annotated[bool, Option("--watch", help="Go on, and add new files once they are fully written.")] = False,
    limit: Limit = None,
    dry_run: DryRun = False,
    restart: Restart = False,
    escalate: Escalate = None,
    ray: Ray = None,
    ray_workers: RayWorkers = None,
    as_json: AsJson = False,
) -> None:
    """Turn documents into a table, in which every value has its quote, page and box."""
    from qwenlet.extract.job import ExtractJob, watch_folders
    from qwenlet.extract.results import Form
    from qwenlet.jobs.answering.cluster import Cluster
    from qwenlet.jobs.answering.endpoint import Endpoint
    from qwenlet.jobs.batch.job import open_job
    from qwenlet.jobs.batch.plan import BatchPlan
    from qwenlet.runtime.settings import Settings

    if not (output or dry_run):
        raise typer.BadParameter("name the file to write, as in -o invoices.xlsx", param_hint="--output")
    if per_page and per_attachment:
        raise RequestError("Give only one of --per-page and --per-attachment.")
    form = Form(format_of(prompt, rows, options), check or ())
    plan = BatchPlan(
        source=source_of(input, rows, options),
        output=output or Path(".dry-run.csv"),
        format=form.format,
        settings=Settings.of(settings),
        splitting="page" if per_page else "attachment" if per_attachment else None,
        limit=limit,
        restart=restart,
        endpoint=Endpoint.of(escalate) if escalate else None,
        cluster=Cluster(ray or "local", ray_workers) if ray or ray_workers else None,
        rules=form.rules,
    )
    with resumable():
        if watch and not dry_run:
            for totals in watch_folders(plan):
                _report(totals, plan.output, bool(escalate), as_json)
        with open_job(plan, ExtractJob, dry_run) as job:
            if dry_run:
                return print_previews([job.preview()], as_json)
            totals = job.run()
    _report(totals, plan.output, bool(escalate), as_json)
    if totals.failed == totals.rows:
        raise typer.Exit(1)


def _report(totals: "Totals", output: Path, escalates: bool, as_json: bool) -> None:
    report(totals, output, escalates, as_json)
    if totals.needs_review:
        notice("To check those beside their pages: qwenlet review %s", output)
