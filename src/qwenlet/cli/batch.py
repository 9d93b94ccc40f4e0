"""`qwenlet batch`."""

import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from qwenlet.cli.inputs import checked_options, text_or_file
from qwenlet.cli.options import (
    AsJson,
    Media,
    System,
    default_flags,
    engine_flags,
    model_flags,
    reply_flags,
    stream_flags,
    with_flags,
)
from qwenlet.core.errors import RequestError
from qwenlet.core.report import notice


def with_ray_address(arguments: list[str]) -> list[str]:
    """The address after --ray is optional, which typer cannot say."""
    following = [*arguments[1:], ""]
    return [
        "--ray=local" if argument == "--ray" and not re.fullmatch(r"auto|local|.+:\d+|\w+://.+", after) else argument
        for argument, after in zip(arguments, following)
    ]


@with_flags(settings=[*model_flags, engine_flags, stream_flags], options=[default_flags, reply_flags])
def batch(
    settings: dict[str, Any],
    options: dict[str, Any],
    input: Annotated[Path, Argument(help="CSV, TSV, Excel, JSON Lines, Parquet, an OpenAI Batch file or a folder.")],
    output: Annotated[Path, Option("--output", "-o", help="A .jsonl, .csv, .tsv or .parquet file.")],
    prompt: Annotated[str | None, Option(help="Text with {column} in it, or @FILE.")] = None,
    system: System = None,
    media: Media = None,
    limit: Annotated[int | None, Option(min=1, help="Only the first rows, for a trial.")] = None,
    restart: Annotated[bool, Option("--restart", help="Discard the answers so far.")] = False,
    escalate: Annotated[
        str | None, Option(metavar="URL[,model=NAME]", help="Send rows that fail or are doubtful to this API.")
    ] = None,
    min_confidence: Annotated[
        float | None, Option(min=0, max=1, help="Report each row's confidence; below this it is doubtful.")
    ] = None,
    ray: Annotated[str | None, Option(metavar="[ADDRESS]", help="Run on Ray: a cluster, or a new local one.")] = None,
    ray_workers: Annotated[int | None, Option(min=1, help="Engines to start. Default: one per node.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run one prompt over many rows or files. Run it again to go on after an interruption."""
    from qwenlet.answering.endpoint import Endpoint
    from qwenlet.batch.job import Batch

    options = checked_options(options)
    if escalate and prompt is not None and "schema" not in options and min_confidence is None:
        raise RequestError("No row could be escalated. Add --schema or --min-confidence.")
    endpoint = Endpoint.of(escalate) if escalate else None
    texts = text_or_file(prompt), text_or_file(system)
    job = Batch(input, output, *texts, settings, options, media or (), limit, restart, endpoint, min_confidence)
    job.ray_address, job.ray_workers = ray or (ray_workers and "local") or None, ray_workers
    try:
        totals = job.run()
    except KeyboardInterrupt:
        notice("Stopped. The same command goes on from here.")
        sys.exit(130)
    if as_json:
        print(json.dumps(totals))
    counts = {name: f"{count:,}" for name, count in totals.items()}
    summary = "Wrote {rows} rows to {0}; {failed} failed" + " and {escalated} were escalated" * bool(escalate)
    summary += ". Tokens: {prompt_tokens} in, of which {cached_tokens} cached, and {completion_tokens} out."
    notice("%s", summary.format(output, **counts))
    if totals["failed"] == totals["rows"]:
        raise typer.Exit(1)
