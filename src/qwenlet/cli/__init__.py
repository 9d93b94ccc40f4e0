"""The `qwenlet` command. Commands import the engine only when they run."""

import os
import sys
import warnings
from typing import Annotated, Any

import typer

import qwenlet
from qwenlet.cli.batch import batch, with_ray_address
from qwenlet.cli.bench import bench
from qwenlet.cli.convert import export, quantize
from qwenlet.cli.cost import cost
from qwenlet.cli.evaluate import evaluate
from qwenlet.cli.help import CommandByTopic, GroupByTopic
from qwenlet.cli.info import info
from qwenlet.cli.launch import launch
from qwenlet.cli.models import list_models, pull, rm
from qwenlet.cli.options import Command
from qwenlet.cli.read import read
from qwenlet.cli.run import run
from qwenlet.cli.search import ask, search
from qwenlet.cli.serve import serve
from qwenlet.cli.train import distill, finetune
from qwenlet.core.report import printable

CHAT = "Chat and serve"
DOCUMENTS = "Documents"
TABLES = "Tables"
TRAINING = "Make your own model"
MODELS = "Models on this machine"

app = typer.Typer(
    cls=GroupByTopic,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    epilog='qwenlet run -m 4b "Why is the sea salty?"\nqwenlet run --help',
)


def _add(topic: str, name: str, command: Command, *examples: str, **more: Any) -> None:
    epilog = "\n".join(f"qwenlet {name} {example}".rstrip() for example in examples)
    app.command(name, cls=CommandByTopic, rich_help_panel=topic, epilog=epilog, **more)(command)


_add(
    CHAT,
    "run",
    run,
    '-m 4b "Why is the sea salty?"',
    "--file invoice.pdf --schema 'supplier, total float' Extract.",
    "--mcp servers.json --allow 'get_*' \"What is the weather in Rome?\"",
)
_add(CHAT, "serve", serve, "-m 4b", "-m 4b -m 0.8b --idle-unload 1h", "--on-demand --port 11434")
_add(
    CHAT,
    "launch",
    launch,
    "codex",
    "claude -m 9b --context 65536",
    'pi -- -p "Explain main.py"',
    context_settings={"ignore_unknown_options": True},
)
_add(DOCUMENTS, "read", read, '"lease.pdf#2-3"', "scans --ocr -o markdown")
_add(DOCUMENTS, "search", search, 'contracts "notice period"', 'scans --ocr -m 2b "invoice 4711" --json')
_add(DOCUMENTS, "ask", ask, 'contracts "When is the rent due?"', "manual.pdf")
_add(
    TABLES,
    "batch",
    batch,
    'tickets.csv --prompt "Classify: {text}" --schema ticket.json -o tagged.csv',
    'invoices --prompt "Extract:" --schema "supplier, total float" -o invoices.xlsx',
)
_add(TABLES, "eval", evaluate, "tasks.csv -m 2b -m 4b -m 4b,think=off", "corrected.csv --answers answer")
_add(TABLES, "cost", cost, "--preset rag -m 4b", "--from-eval eval.json --documents 50k")
_add(
    TRAINING,
    "finetune",
    finetune,
    "chats.jsonl -m 0.8b -o adapter",
    'corrected.csv --prompt "Classify: {text}" -m 0.8b -o adapter',
)
_add(TRAINING, "distill", distill, "prompts.jsonl --teacher 9b -m 0.8b -o adapter")
_add(TRAINING, "export", export, "adapter -o tuned.gguf")
_add(TRAINING, "quantize", quantize, "2b --quant q5_k_m -o 2b.gguf")
_add(MODELS, "pull", pull, "9b --vision")
_add(MODELS, "list", list_models, "")
_add(MODELS, "rm", rm, "qwen3.5:9b")
_add(MODELS, "info", info, "4b --context 32768", "0.8b --verify")
_add(MODELS, "bench", bench, "-m 0.8b --streams 8")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"qwenlet {qwenlet.__version__}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run Qwen3.5 Small on the computer you already own."""


def _prepare_streams() -> None:
    """Gives a pipe UTF-8 whatever the locale, and refuses to work for a stdout that is closed."""
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: PTH123, SIM115
    if sys.stdout is None and sys.argv[1:2] != ["serve"]:
        sys.exit("Error: stdout is closed, so the result would be lost. Send it to a file, or to /dev/null.")
    if sys.stdout is None:
        sys.stdout = sys.stderr
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")


def main() -> None:
    """Runs the command in `sys.argv`, and turns each expected failure into one line."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's threads start slowly, and have little to do here
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow's; qwenlet has a limit of its own
    _prepare_streams()
    try:
        app(with_ray_address(sys.argv[1:]), prog_name="qwenlet")
    except (qwenlet.Error, OSError) as error:
        sys.exit(f"Error: {printable(str(error))}")
    except MemoryError:
        sys.exit("Error: The machine ran out of memory. Close other programs, or choose a smaller model.")
