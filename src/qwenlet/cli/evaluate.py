"""`qwenlet eval` and `qwenlet cost`."""

import datetime
import json
import math
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from qwenlet.cli.inputs import checked_options, json_or_file, text_or_file
from qwenlet.cli.options import (
    AsJson,
    Media,
    System,
    default_flags,
    engine_flags,
    loading_flags,
    reply_flags,
    stream_flags,
    with_flags,
)
from qwenlet.cli.output import print_table
from qwenlet.core.errors import RequestError
from qwenlet.core.report import notice

PriceFile = Annotated[Path | None, Option("--prices", help="A TOML file of prices to add or replace.")]


def _machine_flags(
    watts: Annotated[float | None, Option(help="What the machine draws at work. Default: 65.")] = None,
    electricity: Annotated[float | None, Option(help="Dollars per kWh. Default: 0.18.")] = None,
    hardware: Annotated[float | None, Option(help="Dollars per machine; 0 if you own it. Default: 800.")] = None,
    months: Annotated[float | None, Option(help="Over which to spread that. Default: 36.")] = None,
    utilization: Annotated[float | None, Option(help="The share of the month that it can work. Default: 0.8.")] = None,
) -> None: ...


@with_flags(
    settings=[loading_flags, engine_flags, stream_flags], options=[default_flags, reply_flags], costs=[_machine_flags]
)
def evaluate(
    settings: dict[str, Any],
    options: dict[str, Any],
    costs: dict[str, Any],
    tasks: Annotated[str, Argument(help="A table of labelled rows, or needle, or needle:4096,32k.")],
    model: Annotated[
        list[str] | None,
        Option("--model", "-m", help="A model or URL, with its own settings: 4b,think=off,quant=q8_0. Repeatable."),
    ] = None,
    output: Annotated[Path, Option("--output", "-o", help="The report. JSON goes beside it.")] = Path("eval.html"),
    prompt: Annotated[str | None, Option(help="Text with {column} in it, or @FILE. Default: the question.")] = None,
    system: System = None,
    expected: Annotated[str | None, Option(help="The column with the right answer.")] = None,
    grader: Annotated[str | None, Option(help="exact, contains, choice, numeric, json or tool.")] = None,
    tolerance: Annotated[float, Option(min=0, help="How far off a number may be, as a share.")] = 1e-6,
    tools: Annotated[str | None, Option(help="A JSON list of tools, or its file.")] = None,
    media: Media = None,
    limit: Annotated[int | None, Option(min=1, help="Only the first tasks.")] = None,
    restart: Annotated[bool, Option("--restart", help="Discard the answers so far.")] = False,
    prices: PriceFile = None,
    as_json: AsJson = False,
) -> None:
    """Compare models and endpoints on your own tasks: quality, speed and cost."""
    from qwenlet.answering.journal import journal_path, open_journal
    from qwenlet.core.files import write_text
    from qwenlet.evals.compare import REPORT_VERSION, Contender, evaluate
    from qwenlet.evals.cost import Machine, Prices
    from qwenlet.evals.report import html, summary_rows
    from qwenlet.evals.tasks import TaskFormat, needle_lengths, needle_tasks, read_tasks

    options, machine, known = checked_options(options), Machine.of(costs), Prices.read(prices)
    page, data = output.with_suffix(".html"), output.with_suffix(".json")
    if output.is_dir() or output.suffix.lower() not in (".html", ".json") or data.resolve() == Path(tasks).resolve():
        raise RequestError("-o must name a new file that ends in .html. Change it.")
    if not (journal_path(page).exists() or restart) and (taken := [path for path in (page, data) if path.exists()]):
        raise RequestError(f"{taken[0]} exists. Choose another -o, or add --restart to replace it.")
    if not (lengths := needle_lengths(tasks)):
        texts, listed = (text_or_file(prompt), text_or_file(system)), tools and json_or_file(tools, "--tools")
        labelled = read_tasks(
            Path(tasks), TaskFormat(*texts, expected, grader, media or (), listed, tolerance), options
        )
    contenders = [Contender.of(spec, settings, known) for spec in model or ["4b"]]
    if lengths:
        labelled = needle_tasks(lengths, min(contenders, key=lambda c: bool(c.endpoint)).token_counter(), options)
    try:
        with open_journal(journal_path(page)) as journal:
            results = [evaluate(contender, labelled[:limit], journal, machine, restart) for contender in contenders]
    except KeyboardInterrupt:
        notice("Stopped. The same command goes on from here.")
        sys.exit(130)
    report: dict[str, Any] = {
        "version": REPORT_VERSION,
        "tasks": Path(tasks).name,
        "date": str(datetime.date.today()),
        "graders": sorted({item.key.grader for item in labelled[:limit]}),
        "machine": machine.model_dump(),
        "prices_date": known.date,
        "models": results,
    }
    write_text(page, html(report))
    write_text(data, json.dumps(report, indent=1) + "\n")
    if as_json:
        print(json.dumps(report))
    else:
        print_table(summary_rows(report))
    notice("Graded %d tasks by %s. Wrote %s and %s.", results[0]["tasks"], ", ".join(report["graders"]), page, data)
    if any(result["errors"] == result["tasks"] for result in results):
        raise typer.Exit(1)


def _parse_count(text: str) -> float:
    if not (
        match := re.fullmatch(
            r"(\d{1,15}(?:\.\d+)?(?:e\d\d?)?) *([kmbt]?)", re.sub(r"[,_](?=\d{3}\b)", "", text.lower())
        )
    ):
        raise typer.BadParameter("give a count such as 500k, 20M or 1.5B")
    return float(match[1]) * math.pow(1000, " kmbt".index(match[2] or " "))


def _count(tokens: float) -> str:
    scale, unit = next((pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if tokens >= pair[0]), (1, ""))
    return f"{round(tokens / scale, 1):,g}{unit}"


@with_flags(settings=[loading_flags], costs=[_machine_flags])
def cost(
    settings: dict[str, Any],
    costs: dict[str, Any],
    preset: Annotated[str | None, Option(help="summarization, rag, extraction or chat. Default: all.")] = None,
    input_tokens: Annotated[
        float | None, Option(parser=_parse_count, metavar="COUNT", help="A month, as 100M.")
    ] = None,
    output_tokens: Annotated[
        float | None, Option(parser=_parse_count, metavar="COUNT", help="A month, as 20M.")
    ] = None,
    verbosity: Annotated[float, Option(min=0.01, max=1000, help="How many times as much Qwen3.5 writes.")] = 1,
    model: Annotated[str | None, Option("--model", "-m", help="The model whose speed to measure here.")] = None,
    streams: Annotated[int, Option(min=1, max=64, help="Replies generated at once while measuring.")] = 8,
    read_speed: Annotated[float | None, Option(min=0.001, help="Tokens a second, in place of measuring.")] = None,
    generate_speed: Annotated[float | None, Option(min=0.001, help="The same, over all streams.")] = None,
    prices: PriceFile = None,
    as_json: AsJson = False,
) -> None:
    """Show the monthly cost of a volume of tokens, on hosted models and on your own machines."""
    from qwenlet.evals.cost import PRESETS, Machine, Prices, dollars, monthly

    machine, known = Machine.of(costs), Prices.read(prices)
    if preset and preset.lower() not in PRESETS:
        raise RequestError(f"There is no preset {preset!r}. Use one of {', '.join(PRESETS)}.")
    volumes = {name: volume for name, volume in PRESETS.items() if name == (preset or name).lower()}
    if input_tokens is not None or output_tokens is not None:
        read, written = volumes[preset.lower()] if preset else (0.0, 0.0)
        volumes = {
            "custom": (
                read if input_tokens is None else input_tokens,
                written if output_tokens is None else output_tokens,
            )
        }
    if model and not (read_speed and generate_speed):
        from qwenlet.diagnostics.speed import Workload, measure
        from qwenlet.runtime.settings import Settings

        notice("Measuring the model's speed ...")
        measured = measure(Settings.of(settings | {"model": model}), Workload(512, 16, streams=streams))
        read_speed, generate_speed = read_speed or measured.read, generate_speed or measured.generate
    if bool(read_speed) != bool(generate_speed):
        raise RequestError("Give both --read-speed and --generate-speed, or -m to measure them.")
    speed = (read_speed, generate_speed) if read_speed and generate_speed else None
    results = {name: monthly(volume, known, verbosity, machine, speed) for name, volume in volumes.items()}
    if as_json:
        speeds = {"read_speed": read_speed, "generate_speed": generate_speed, "machine": machine.model_dump()}
        return print(json.dumps({"prices_date": known.date, "verbosity": verbosity, **speeds, "volumes": results}))
    for name, result in results.items():
        print(f"{name}: {_count(result['input_tokens'])} tokens in and {_count(result['output_tokens'])} out a month")
        rows = [("Model", "A month", "Local is cheaper from" if speed else "")]
        for hosted in sorted(result["hosted"], key=lambda entry: entry["cost"]):
            even = "never" if (tokens := hosted["break_even_tokens"]) is None else f"{_count(tokens)} tokens a month"
            rows.append((hosted["model"], dollars(hosted["cost"]), even if speed else ""))
        if local := result["local"]:
            machines = f"{local['machines']:,} machine{'s' * (local['machines'] > 1)} for {local['hours']:,.0f} hours"
            rows.append(
                ("Local", dollars(local["cost"]), f"({machines}; {dollars(local['energy'])} of it electricity)")
            )
        print_table(rows)
        print()
    print(f"Prices from {known.date}. Qwen3.5's output counts {verbosity:g} times; with thinking, try --verbosity 3.")
    if not speed:
        return print("Add -m MODEL to measure this machine and compare it.")
    print(
        f"Local: {speed[0]:,.0f} tokens a second read and {speed[1]:,.0f} generated; {machine.watts:g} W at "
        f"${machine.electricity:g} a kWh; ${machine.hardware:,g} over {machine.months:g} months."
    )
