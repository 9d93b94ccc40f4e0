"""The list of commands, and the typer application that holds them."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Annotated

import typer

import qwenlet
from qwenlet.cli.help import CommandByTopic, GroupByTopic

CHAT = "Chat and serve"
DOCUMENTS = "Documents"
TABLES = "Tables"
TRAINING = "Make your own model"
MODELS = "Models on this machine"


@dataclass(frozen=True)
class Entry:
    """A command, whose module is imported only if it is run or listed."""

    topic: str
    name: str
    function: str  # as `module.function`, within qwenlet.cli
    examples: Sequence[str]  # what follows its name
    takes_unknown_flags: bool = False  # to pass them on to another program


COMMANDS = [
    Entry(
        CHAT,
        "run",
        "run.run",
        [
            '-m 4b "Why is the sea salty?"',
            "--file invoice.pdf --schema 'supplier, total float' Extract.",
            "--mcp servers.json --allow 'get_*' 'What is the weather in Rome?'",
        ],
    ),
    Entry(CHAT, "serve", "serve.serve", ["-m 4b", "-m 4b -m 0.8b --idle-unload 1h", "--on-demand --port 11434"]),
    Entry(
        CHAT,
        "launch",
        "launch.launch",
        ["codex", "claude -m 9b --context 65536", 'pi -- -p "Explain main.py"'],
        takes_unknown_flags=True,
    ),
    Entry(DOCUMENTS, "read", "read.read", ['"lease.pdf#2-3"', "scans --ocr -o markdown"]),
    Entry(DOCUMENTS, "search", "search.search", ['contracts "notice period"', 'scans --ocr -m 2b "invoice 47" --json']),
    Entry(DOCUMENTS, "ask", "search.ask", ['contracts "When is the rent due?"', "manual.pdf"]),
    Entry(
        TABLES,
        "batch",
        "batch.batch",
        [
            'tickets.csv --prompt "Classify: {text}" --schema ticket.json -o tagged.csv',
            'invoices --prompt "Extract:" --schema "supplier, total float" -o invoices.xlsx',
        ],
    ),
    Entry(TABLES, "eval", "evaluate.evaluate", ["tasks.csv -m 2b -m 4b,think=off", "corrected.csv --answers answer"]),
    Entry(TABLES, "cost", "cost.cost", ["--preset rag -m 4b", "--from-eval eval.json --documents 50k"]),
    Entry(
        TRAINING,
        "finetune",
        "train.finetune",
        ["chats.jsonl -m 0.8b -o adapter", 'corrected.csv --prompt "Classify: {text}" -m 0.8b -o adapter'],
    ),
    Entry(TRAINING, "distill", "train.distill", ["prompts.jsonl --teacher 9b -m 0.8b -o adapter"]),
    Entry(TRAINING, "export", "convert.export", ["adapter -o tuned.gguf"]),
    Entry(TRAINING, "quantize", "convert.quantize", ["-m 2b --quant q5_k_m -o 2b.gguf"]),
    Entry(MODELS, "pull", "models.pull", ["9b --vision"]),
    Entry(MODELS, "list", "models.list_models", [""]),
    Entry(MODELS, "rm", "models.rm", ["qwen3.5:9b"]),
    Entry(MODELS, "info", "info.info", ["4b --context 32768", "0.8b --verify"]),
    Entry(MODELS, "bench", "bench.bench", ["-m 0.8b --streams 8"]),
]


def create_app(only: str | None = None) -> typer.Typer:
    """The application with every command, or if `only` names one, with that one, which starts sooner."""
    app = typer.Typer(
        cls=GroupByTopic,
        callback=_common,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        epilog='qwenlet run -m 4b "Why is the sea salty?"\nqwenlet run --help',
    )
    for entry in [entry for entry in COMMANDS if entry.name == only] or COMMANDS:
        module, function = entry.function.split(".")
        register = app.command(
            entry.name,
            cls=CommandByTopic,
            rich_help_panel=entry.topic,
            epilog="\n".join(f"qwenlet {entry.name} {example}".rstrip() for example in entry.examples),
            context_settings={"ignore_unknown_options": entry.takes_unknown_flags},
        )
        register(getattr(import_module(f"qwenlet.cli.{module}"), function))
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"qwenlet {qwenlet.__version__}")
        raise typer.Exit


def _common(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run Qwen3.5 Small on the computer you already own."""
