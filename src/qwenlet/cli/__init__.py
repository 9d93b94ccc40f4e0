"""The `qwenlet` command. Commands import the engine only when they run."""

import gc
import os
import sys
import warnings

import qwenlet
from qwenlet.cli.batch import with_ray_address
from qwenlet.cli.commands import create_app
from qwenlet.core.report import printable

COLLECT_AFTER_OBJECTS = 30_000  # at Python's default of 700, starting up walks through every module many times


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
    gc.set_threshold(COLLECT_AFTER_OBJECTS)
    _prepare_streams()
    command = sys.argv[1] if sys.argv[1:] else None
    arguments = with_ray_address(sys.argv[1:]) if command in ("batch", "extract") else sys.argv[1:]
    try:
        create_app(command)(arguments, prog_name="qwenlet")
    except (qwenlet.Error, OSError) as error:
        sys.exit(f"Error: {printable(str(error))}")
    except MemoryError:
        sys.exit("Error: The machine ran out of memory. Close other programs, or choose a smaller model.")
    finally:
        gc.freeze()  # so that exiting does not walk through them either
