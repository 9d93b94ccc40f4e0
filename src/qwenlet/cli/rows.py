"""The flags about rows that `batch`, `eval`, `finetune` and `distill` share, and what a dry run prints."""

import datetime
import json
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Option

from qwenlet.cli.inputs import json_or_file, text_or_file
from qwenlet.cli.options import Media, System
from qwenlet.core.errors import RequestError
from qwenlet.core.report import notice, printable

if TYPE_CHECKING:
    from qwenlet.jobs.answering.preview import DryRunReport
    from qwenlet.jobs.prompts.format import RowFormat
    from qwenlet.tables.read import TableSource

ROWS = "From a row to a prompt"
PROMPT_HELP = "Text with {column} in it, or @FILE. Default: the column named prompt, question or messages."
DECIMAL_MARKS = {"point": ".", "comma": ","}
DAY_FIRST = {"dmy": True, "mdy": False}
MAX_SHOWN_CHARACTERS = 4000  # of a prompt in a dry run

Prompt = Annotated[str | None, Option(help=PROMPT_HELP, rich_help_panel=ROWS)]
DryRun = Annotated[bool, Option("--dry-run", help="Show the first prompts, the tokens and the time; write nothing.")]
Restart = Annotated[bool, Option("--restart", help="Discard the answers so far.")]
SkipBadRows = Annotated[bool, Option("--skip-bad-rows", help="Report bad rows, and go on with the rest.")]

Value = TypeVar("Value")


def row_flags(
    system: System = None,
    media: Media = None,
    sheet: Annotated[list[str] | None, Option(help="A workbook's sheet to read, or all. Repeatable.")] = None,
    choices: Annotated[
        list[str] | None, Option(metavar="A,B,...", help="The labels to choose from. Repeat it if they hold commas.")
    ] = None,
    show_schema: Annotated[
        bool | None,
        Option(
            "--show-schema/--no-show-schema",
            help="Tell the model the schema or the choices. Default: choices always, a schema with --prompt.",
        ),
    ] = None,
    tools: Annotated[str | None, Option(help="A JSON list of tools for every row, or its file.")] = None,
    expected: Annotated[
        list[str] | None, Option(help="The column with the right answer. Repeat it for the fields of an object.")
    ] = None,
) -> None:
    """From a row to a prompt"""


def spelling_flags(
    decimal: Annotated[str | None, Option(help="point or comma, if the right answers' numbers do not tell.")] = None,
    dates: Annotated[str | None, Option(help="dmy or mdy, if the right answers' dates do not tell.")] = None,
) -> None:
    """From a row to a prompt"""


def source_of(paths: Sequence[Path], rows: dict[str, Any], options: dict[str, Any]) -> "TableSource":
    """Returns the input that the flags name."""
    from qwenlet.documents.text import checked_encoding
    from qwenlet.tables.read import TableSource

    if "encoding" in options:
        checked_encoding(options["encoding"])
    return TableSource(paths, rows.get("sheet", ()), options.get("encoding"))


def format_of(prompt: str | None, rows: dict[str, Any], options: dict[str, Any]) -> "RowFormat":
    """Returns the format that the flags give, and raises for a bad one before any download."""
    from qwenlet.chat.messages import read_tools
    from qwenlet.chat.options import Options
    from qwenlet.cli.inputs import schema_from_flag
    from qwenlet.jobs.answering.labels import checked_labels
    from qwenlet.jobs.prompts.format import RowFormat

    options = dict(options)
    if "schema" in options:
        options["schema"] = schema_from_flag(options["schema"])
    if rows.get("choices"):
        options["choices"] = checked_labels(_labels(rows["choices"]))
        if options.get("think"):
            raise RequestError("Choices are scored without reasoning. Leave out --think, or use a schema with an enum.")
    if "tools" in rows:
        options["tools"] = read_tools(json_or_file(rows["tools"], "--tools"))
    return RowFormat(
        prompt=text_or_file(prompt),
        system=text_or_file(rows.get("system")),
        media=rows.get("media", ()),
        expected=rows.get("expected", ()),
        options=Options.of(options),
        show_schema=rows.get("show_schema"),
        decimal_mark=_one_of(DECIMAL_MARKS, rows.get("decimal"), "--decimal"),
        day_first=_one_of(DAY_FIRST, rows.get("dates"), "--dates"),
    )


def _labels(given: Sequence[str]) -> Any:
    if len(given) > 1:
        return given
    if given[0].lstrip().startswith("["):
        return json_or_file(given[0], "--choices")
    return [label.strip() for label in given[0].split(",")]


def _one_of(meanings: dict[str, Value], given: str | None, flag: str) -> Value | None:
    if given is None:
        return None
    if given.lower() not in meanings:
        raise RequestError(f"{flag} must be {' or '.join(meanings)}, not {given!r:.40}.")
    return meanings[given.lower()]


@contextmanager
def resumable(hint: str = "The same command goes on from here.") -> Iterator[None]:
    """Ends the command in good order at Ctrl-C or SIGTERM, and says that its work is not lost."""
    status = 128 + signal.SIGINT

    def terminate(*_: object) -> None:
        nonlocal status
        status = 128 + signal.SIGTERM
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    except KeyboardInterrupt:
        notice("Stopped. %s", hint)
        sys.exit(status)
    finally:
        signal.signal(signal.SIGTERM, before)


def print_previews(previews: Sequence["DryRunReport"], as_json: bool) -> None:
    """Prints a dry run, and exits with status 1 if every row would fail."""
    if as_json:
        print(json.dumps({"previews": list(map(asdict, previews))}))
    else:
        shown: list[list[str]] = []
        for preview in previews:
            if preview.prompts not in shown:
                shown.append(preview.prompts)
                _print_prompts(preview)
            print(printable(_summary(preview)))
    if any(preview.failed and not (preview.rows or preview.kept) for preview in previews):
        sys.exit(1)


def _print_prompts(preview: "DryRunReport") -> None:
    for index, prompt in enumerate(preview.prompts):
        if len(prompt) > MAX_SHOWN_CHARACTERS:
            half = MAX_SHOWN_CHARACTERS // 2
            prompt = f"{prompt[:half]}\n[{len(prompt) - 2 * half:,} more characters]\n{prompt[-half:]}"
        print(f"--- Prompt {index + 1}\n{printable(prompt).rstrip()}")
        if index < len(preview.answers):
            print(f"--- Its right answer\n{printable(preview.answers[index])}")
        print()
    for error in preview.errors:
        print(printable(error))


def _summary(preview: "DryRunReport") -> str:
    summary = f"{preview.model}: {preview.rows:,} rows to do"
    if preview.kept:
        summary += f", {preview.kept:,} done before"
    if preview.failed:
        summary += f", {preview.failed:,} that would fail"
    if preview.prompt_tokens is not None:
        summary += f"; {preview.prompt_tokens:,} prompt tokens"
    if preview.completion_tokens is not None:
        summary += f" and {preview.completion_tokens:,} to learn"
    if preview.seconds is None:
        return f"{summary}. The time is not known."
    bound = "at least" if preview.at_least else "about"
    return f"{summary}. Expected time: {bound} {datetime.timedelta(seconds=max(1, round(preview.seconds)))}."
