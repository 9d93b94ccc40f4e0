"""`qwenlet info`."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from qwenlet.cli.options import MODEL_HELP, AsJson, loading_flags, parse_size, with_flags
from qwenlet.cli.output import print_table
from qwenlet.core.errors import Error

Name = Annotated[str | None, Argument(help=MODEL_HELP)]
CacheMemory = Annotated[
    int | None, Option(parser=parse_size, metavar="SIZE", help="The KV cache's budget, to state the ceiling for.")
]
Verify = Annotated[
    bool,
    Option(
        "--verify", help="Check the devices, some known answers, drafts and speed, and with the train extra the logits."
    ),
]


@with_flags(flags=[loading_flags])
def info(
    flags: dict[str, Any],
    name: Name = "4b",
    cache_memory: CacheMemory = None,
    verify: Verify = False,
    as_json: AsJson = False,
) -> None:
    """Describe a model, the memory that it needs at a given --context, and the most that it will take."""
    from qwenlet.diagnostics.checkup import Checkup, check_up
    from qwenlet.diagnostics.description import describe_model
    from qwenlet.runtime.settings import Settings

    settings = Settings.of(flags | {"model": name, "cache_memory": cache_memory})
    report = check_up(settings) if verify else describe_model(settings)
    if as_json:
        print(json.dumps(report.as_json()))
    else:
        print_table(report.rows())
    if isinstance(report, Checkup) and not report.passed:
        raise Error("A check failed. Please paste this report into a bug report.")
