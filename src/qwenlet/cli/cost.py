"""`qwenlet cost`."""

import json
import math
import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from qwenlet.cli.options import AsJson, loading_flags, with_flags
from qwenlet.cli.output import print_table
from qwenlet.core.errors import RequestError
from qwenlet.core.report import counted, notice, printable

if TYPE_CHECKING:
    from qwenlet.evals.cost import Machine, Month, Throughput

PriceFile = Annotated[Path | None, Option("--prices", help="A TOML file of prices to add or replace.")]


def machine_flags(
    watts: Annotated[float | None, Option(help="What the machine draws at work. Default: 65.")] = None,
    electricity: Annotated[float | None, Option(help="Dollars per kWh. Default: 0.18.")] = None,
    hardware: Annotated[float | None, Option(help="Dollars per machine; 0 if you own it. Default: 800.")] = None,
    months: Annotated[float | None, Option(help="The months over which it is paid off. Default: 36.")] = None,
    utilization: Annotated[float | None, Option(help="The share of the month that it can work. Default: 0.8.")] = None,
) -> None:
    """What your machine costs"""


def _parse_count(text: str) -> float:
    ungrouped = re.sub(r"[,_](?=\d{3}\b)", "", text.lower())
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?(?:e\d\d?)?) *([kmbt]?)", ungrouped)
    if not match:
        raise typer.BadParameter("give a count such as 500k, 20M or 1.5B")
    return float(match[1]) * math.pow(1000, " kmbt".index(match[2] or " "))


def _count_flag(help: str) -> Any:
    return Option(parser=_parse_count, metavar="COUNT", help=help)


@with_flags(settings=[loading_flags], costs=[machine_flags])
def cost(
    settings: dict[str, Any],
    costs: dict[str, Any],
    preset: Annotated[str | None, Option(help="summarization, rag, extraction or chat. Default: all.")] = None,
    input_tokens: Annotated[float | None, _count_flag("Prompt tokens a month, as 100M.")] = None,
    output_tokens: Annotated[float | None, _count_flag("Generated tokens a month, as 20M.")] = None,
    report: Annotated[
        Path | None, Option("--from-eval", help="Take the tokens and the time per document from this report of eval.")
    ] = None,
    documents: Annotated[float | None, _count_flag("Documents a month, as 50k, with --from-eval.")] = None,
    verbosity: Annotated[float, Option(min=0.01, max=1000, help="How many times as much Qwen3.5 writes.")] = 1,
    model: Annotated[str | None, Option("--model", "-m", help="The model whose speed to measure here.")] = None,
    streams: Annotated[int, Option(min=1, max=64, help="Replies generated at once while measuring.")] = 8,
    read_speed: Annotated[
        float | None, Option(min=0.001, help="Prefill tokens a second, in place of measuring.")
    ] = None,
    generate_speed: Annotated[
        float | None, Option(min=0.001, help="Decode tokens a second over all streams, in place of measuring.")
    ] = None,
    prices: PriceFile = None,
    as_json: AsJson = False,
) -> None:
    """Show the monthly cost of a volume of tokens, on hosted models and on your own machines."""
    from qwenlet.evals.cost import Machine, Prices, Throughput, measured_volumes, monthly, preset_volumes

    machine = Machine.of(costs)
    known = Prices.read(prices)
    if report is None and documents is None:
        volumes = preset_volumes(preset, input_tokens, output_tokens)
    elif report is None or documents is None or (preset, input_tokens, output_tokens) != (None, None, None):
        raise RequestError("Give both --from-eval and --documents, and then no preset or count of tokens.")
    else:
        volumes = measured_volumes(report, documents)
    if model and not (read_speed and generate_speed):
        from qwenlet.diagnostics.speed import Workload, measure
        from qwenlet.runtime.settings import Settings

        notice("Measuring the model's speed ...")
        measured = measure(Settings.of(settings | {"model": model}), Workload(512, 16, streams=streams))
        read_speed = read_speed or measured.read
        generate_speed = generate_speed or measured.generate
    if bool(read_speed) != bool(generate_speed):
        raise RequestError("Give both --read-speed and --generate-speed, or -m to measure them.")
    speed = Throughput(read_speed, generate_speed) if read_speed and generate_speed else None
    months = {name: monthly(volume, known, verbosity, machine, speed) for name, volume in volumes.items()}
    if as_json:
        result = {
            "prices_date": known.date,
            "verbosity": verbosity,
            "read_speed": read_speed,
            "generate_speed": generate_speed,
            "machine": machine.model_dump(),
            "volumes": {name: asdict(month) for name, month in months.items()},
        }
        return print(json.dumps(result))
    for name, month in months.items():
        _print_month(name, month)
    hint = "" if report else "; with thinking, try --verbosity 3"
    print(f"Prices from {known.date}. Qwen3.5's output counts {verbosity:g} times{hint}.")
    print(_local_basis(speed, machine, any(month.local for month in months.values())))


def _short(tokens: float) -> str:
    for scale, unit in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if tokens >= scale:
            return f"{round(tokens / scale, 1):,g}{unit}"
    return f"{round(tokens, 1):g}"


def _print_month(name: str, month: "Month") -> None:
    from qwenlet.evals.cost import dollars

    local = month.local
    print(f"{printable(name)}: {_short(month.input_tokens)} tokens in and {_short(month.output_tokens)} out a month")
    rows = [("Model", "A month", "Local is cheaper from" if local else "")]
    for hosted in sorted(month.hosted, key=lambda entry: entry.cost):
        tokens = hosted.break_even_tokens
        break_even = "never" if tokens is None else f"{_short(tokens)} tokens a month"
        rows.append((hosted.model, dollars(hosted.cost), break_even if local else ""))
    if local:
        machines = counted(local.machines, "machine")
        remark = f"({machines} for {local.hours:,.0f} hours; {dollars(local.energy)} of it electricity)"
        rows.append(("Local", dollars(local.cost), remark))
    print_table(rows)
    print()


def _local_basis(speed: "Throughput | None", machine: "Machine", has_local: bool) -> str:
    if not has_local:
        return "Add -m MODEL to measure this machine and compare it."
    pace = "the evaluation's seconds per task"
    if speed:
        pace = f"{speed.prefill:,.0f} tokens a second of prefill and {speed.decode:,.0f} of decode"
    return (
        f"Local: {pace}; {machine.watts:g} W at ${machine.electricity:g} a kWh; "
        f"${machine.hardware:,g} over {machine.months:g} months."
    )
