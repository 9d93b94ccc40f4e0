"""`qwenlet info` and `qwenlet bench`."""

import json
from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

from qwenlet.cli.options import MODEL_HELP, AsJson, loading_flags, model_flags, parse_size, with_flags
from qwenlet.cli.output import print_table
from qwenlet.core.errors import Error
from qwenlet.core.report import human_bytes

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


@with_flags(flags=model_flags)
def bench(
    flags: dict[str, Any],
    read: Annotated[int, Option(min=2, help="Tokens in the prompt.")] = 512,
    generate: Annotated[int, Option(min=2, help="Tokens to generate.")] = 64,
    depth: Annotated[int, Option(min=0, help="Tokens that are in the context already.")] = 0,
    streams: Annotated[int, Option(min=1, max=64, help="Replies generated at once.")] = 1,
    repeat: Annotated[int, Option(min=1, help="Runs to take the median of.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Measure prefill and decode speed and peak memory, beside this machine's limits."""
    from qwenlet.diagnostics.speed import Workload, measure
    from qwenlet.runtime.settings import Settings

    speed = measure(Settings.of(flags), Workload(read, generate, depth, streams, repeat))
    if as_json:
        print(json.dumps(asdict(speed)))
        return
    print(f"{speed.threads} threads, {speed.kernels} kernels, depth {depth:,}, no speculation")
    print_table(
        [
            ("Work", "Tokens per second", "Limit", "Share of limit"),
            _speed_row(f"Prefill {read:,}", speed.read, speed.read_limit),
            _speed_row(f"Decode {streams} x {generate:,}", speed.generate, speed.generate_limit),
        ]
    )
    print(f"Peak memory: {human_bytes(speed.peak_memory_bytes)}")
    print(f"Limits: {speed.bandwidth / 1e9:.1f} GB/s, {speed.multiply_adds / 1e9:.0f} G multiply-adds/s")


def _speed_row(work: str, rate: float, limit: float) -> tuple[str, ...]:
    return work, f"{rate:.1f}", f"{limit:.1f}", f"{rate / limit:.0%}"
