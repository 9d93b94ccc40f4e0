"""What the tests of batch, eval and finetune share."""

import csv
import io
import json
from contextlib import redirect_stdout

from helpers import DATA, TINY

from qwenlet.cli.commands import create_app

TABLES = DATA / "tables"
TASKS = DATA / "tasks"
PLACE = {"type": "object", "properties": {"country": {"type": "string"}, "capital": {"type": "string"}}}
ASK = ["--prompt", "What is the capital of {country}?"]
AS_JSON = ["--prompt", "Give {country} as JSON.", "--schema", json.dumps(PLACE), "--no-show-schema"]


def run(*arguments, model=TINY):
    """Runs a command in this process, on the tiny model. Returns its stdout, and raises its error."""
    flags = ["-m", model, "--threads", 1] if model else []
    with redirect_stdout(io.StringIO()) as out:
        create_app(arguments[0])(list(map(str, [*arguments, *flags])), standalone_mode=False)
    return out.getvalue()


def run_json(*arguments, model=TINY):
    return json.loads(run(*arguments, "--json", model=model))


def dry_run(*arguments):
    (preview,) = run_json(*arguments, "--dry-run")["previews"]
    return preview


def csv_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_csv(path, rows, separator=","):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=separator)
        writer.writeheader()
        writer.writerows(rows)
    return path
