"""The list of commands, and the typer application that holds them, with its help by topic."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import qwenlet

CHAT = "Chat and serve"
DOCUMENTS = "Documents"
TABLES = "Tables"
TRAINING = "Make your own model"
MODELS = "Models on this machine"


@dataclass(frozen=True)
class CommandSpec:
    """A command, whose module is imported only if it is run or listed."""

    topic: str
    name: str
    function: str  # as `module.function`, within qwenlet.cli
    examples: Sequence[str]  # what follows its name
    takes_unknown_flags: bool = False  # to pass them on to another program


COMMANDS = [
    CommandSpec(
        CHAT,
        "run",
        "run.run",
        [
            '-m 4b "Why is the sea salty?"',
            "--file invoice.pdf --schema 'supplier, total float' Extract.",
            "--mcp servers.json --allow 'get_*' 'What is the weather in Rome?'",
        ],
    ),
    CommandSpec(
        CHAT, "serve", "serve.serve", ["-m 4b", "-m 4b,think=off -m 0.8b --idle-unload 1h", "--on-demand --port 11434"]
    ),
    CommandSpec(
        CHAT,
        "launch",
        "launch.launch",
        ["codex", "claude -m 9b --context 65536", 'pi -- -p "Explain main.py"'],
        takes_unknown_flags=True,
    ),
    CommandSpec(CHAT, "site", "site.site", ["-m 0.8b -o public", "--adapter adapter -o public"]),
    CommandSpec(DOCUMENTS, "read", "read.read", ['"lease.pdf#2-3"', "scans --ocr -o markdown"]),
    CommandSpec(
        DOCUMENTS, "search", "search.search", ['contracts "notice period"', 'scans --ocr -m 2b "invoice 47" --json']
    ),
    CommandSpec(DOCUMENTS, "ask", "search.ask", ['contracts "When is the rent due?"', "manual.pdf"]),
    CommandSpec(DOCUMENTS, "mcp", "search.mcp", ["contracts"]),
    CommandSpec(
        TABLES,
        "extract",
        "extract.extract",
        [
            'invoices --schema "supplier, date date, total float" -o ledger.xlsx',
            'inbox --schema "net float, tax float, total float" --check "net + tax == total" -o ledger.csv --watch',
        ],
    ),
    CommandSpec(TABLES, "review", "review.review", ["ledger.xlsx", "ledger.csv --port 8765 --no-browser"]),
    CommandSpec(
        TABLES,
        "batch",
        "batch.batch",
        [
            'tickets.csv --prompt "Classify: {text}" --schema ticket.json -o tagged.csv',
            'letters --prompt "Summarize:" -o summaries.xlsx',
        ],
    ),
    CommandSpec(
        TABLES, "eval", "evaluate.evaluate", ["tasks.csv -m 2b -m 4b,think=off", "corrected.csv --answers answer"]
    ),
    CommandSpec(TABLES, "cost", "cost.cost", ["--preset rag -m 4b", "--from-eval eval.json --documents 50k"]),
    CommandSpec(
        TRAINING,
        "finetune",
        "train.finetune",
        ["chats.jsonl -m 0.8b -o adapter", 'corrected.csv --prompt "Classify: {text}" -m 0.8b -o adapter'],
    ),
    CommandSpec(TRAINING, "distill", "train.distill", ["prompts.jsonl --teacher 9b -m 0.8b -o adapter"]),
    CommandSpec(TRAINING, "export", "convert.export", ["adapter -o tuned.gguf"]),
    CommandSpec(TRAINING, "quantize", "convert.quantize", ["-m 2b --quant q5_k_m -o 2b.gguf"]),
    CommandSpec(MODELS, "pull", "models.pull", ["9b --vision", "~/.lmstudio/models", "--from-ollama"]),
    CommandSpec(
        MODELS, "create", "models.create", ['mario -m 4b --system "You are Mario." --no-think', "mario -f Modelfile"]
    ),
    CommandSpec(MODELS, "list", "models.list_models", [""]),
    CommandSpec(MODELS, "rm", "models.rm", ["qwen3.5:9b"]),
    CommandSpec(MODELS, "info", "info.info", ["4b --context 32768", "0.8b --verify"]),
    CommandSpec(MODELS, "bench", "info.bench", ["-m 0.8b --streams 8"]),
]


class _HelpByTopic:
    """Writes help in sections, by `rich_help_panel`. typer groups only when it draws boxes, which also wrap errors."""

    epilog: str | None

    def write_sections(self, formatter: Any, entries: Iterable[tuple[Any, tuple[str, str] | None]]) -> None:
        """Takes flags, arguments or commands, each with its row of help."""
        sections = defaultdict[str, list[tuple[str, str]]](list)
        for item, row in entries:
            if row:
                sections[_heading_of(item)].append(row)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        """Each example is on a line of its own, never wrapped, so that it can be copied."""
        with formatter.section("Examples"):
            for line in str(self.epilog).splitlines():
                formatter.write(f"  {line}\n")


class CommandByTopic(_HelpByTopic, TyperCommand):
    """Lists a command's arguments, and then its flags."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters = sorted(self.get_params(ctx), key=lambda p: p.param_type_name != "argument")
        self.write_sections(formatter, [(parameter, parameter.get_help_record(ctx)) for parameter in parameters])


class GroupByTopic(_HelpByTopic, TyperGroup):
    """Lists commands, each with its first sentence."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        entries = [(command, (name, command.get_short_help_str(200))) for name, command in self.commands.items()]
        self.write_sections(formatter, entries)


def _heading_of(item: Any) -> str:
    if isinstance(heading := getattr(item, "rich_help_panel", None), str):
        return heading
    return "Arguments" if item.param_type_name == "argument" else "Options"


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
    for spec in [spec for spec in COMMANDS if spec.name == only] or COMMANDS:
        module, function = spec.function.split(".")
        register = app.command(
            spec.name,
            cls=CommandByTopic,
            rich_help_panel=spec.topic,
            epilog="\n".join(f"qwenlet {spec.name} {example}".rstrip() for example in spec.examples),
            context_settings={"ignore_unknown_options": spec.takes_unknown_flags},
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
