"""The `qwenlet` command. Commands import the engine only when they run."""

import os
import sys
from typing import Annotated

import typer

import qwenlet
from qwenlet.cli.batch import batch, with_ray_address
from qwenlet.cli.bench import bench
from qwenlet.cli.convert import export, quantize
from qwenlet.cli.evaluate import cost, evaluate
from qwenlet.cli.models import info, list_models, pull
from qwenlet.cli.run import run
from qwenlet.cli.serve import serve
from qwenlet.cli.train import distill, finetune

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (run, serve, batch, evaluate, cost, bench, quantize, finetune, distill, export, pull, list_models, info):
    app.command({"evaluate": "eval", "list_models": "list"}.get(command.__name__))(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"qwenlet {qwenlet.__version__}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run Qwen3.5 Small on the computer you already own."""


def main() -> None:
    os.environ.setdefault(
        "OPENBLAS_NUM_THREADS", "1"
    )  # numpy multiplies no matrices here, and its threads start slowly
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a pipe gets UTF-8 whatever the locale
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")
    try:
        app(with_ray_address(sys.argv[1:]), prog_name="qwenlet")
    except (qwenlet.Error, OSError) as error:
        sys.exit(f"Error: {error}")
    except MemoryError:
        sys.exit("Error: The machine ran out of memory. Close other programs, or choose a smaller model.")
