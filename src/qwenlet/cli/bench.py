"""`qwenlet bench`."""

import json
from typing import Annotated, Any

from typer import Option

from qwenlet.cli.models import print_table
from qwenlet.cli.options import AsJson, model_flags, with_flags
from qwenlet.core.report import human_bytes


@with_flags(flags=[*model_flags])
def bench(
    flags: dict[str, Any],
    read: Annotated[int, Option(min=2, help="Tokens in the prompt.")] = 512,
    generate: Annotated[int, Option(min=2, help="Tokens to generate.")] = 64,
    depth: Annotated[int, Option(min=0, help="Tokens already in the context.")] = 0,
    streams: Annotated[int, Option(min=1, max=64, help="Replies generated at once.")] = 1,
    repeat: Annotated[int, Option(min=1, help="Runs to take the median of.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Measure reading and generating speed and peak memory, beside this machine's limits."""
    from qwenlet.diagnostics.speed import measure

    result = measure(flags.pop("model"), flags, read, generate, depth, streams, repeat)
    if as_json:
        return print(json.dumps(result))
    print(f"{result['threads']} threads, {result['kernels']} kernels, depth {depth:,}, no speculation")
    print_table(
        [
            ("Work", "Tokens per second", "Limit", "Share of limit"),
            *(
                (
                    label,
                    f"{result[key]:.1f}",
                    f"{result[key + '_limit']:.1f}",
                    f"{result[key] / result[key + '_limit']:.0%}",
                )
                for key, label in (("read", f"Read {read:,}"), ("generate", f"Generate {streams} x {generate:,}"))
            ),
        ]
    )
    print(f"Peak memory: {human_bytes(result['peak_memory_bytes'])}")
    print(f"Limits: {result['bandwidth'] / 1e9:.1f} GB/s, {result['multiply_adds'] / 1e9:.0f} G multiply-adds/s")
