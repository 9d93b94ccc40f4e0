"""The flags about rows that `batch`, `eval`, `finetune` and `distill` share."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Option

from qwenlet.cli.inputs import checked_options, json_or_file, text_or_file
from qwenlet.cli.options import System
from qwenlet.core.errors import RequestError

if TYPE_CHECKING:
    from qwenlet.jobs.prompts.format import RowFormat
    from qwenlet.tables.read import TableSource

ROWS = "From a row to a prompt"
PROMPT_HELP = "Text with {column} in it, or @FILE. Default: the column named prompt, question or messages."
DECIMAL_MARKS = {"point": ".", "comma": ","}
DATE_ORDERS = {order: order for order in ("dmy", "mdy", "ymd")}

Prompt = Annotated[str | None, Option(help=PROMPT_HELP, rich_help_panel=ROWS)]
DateOrder = Annotated[
    str | None, Option(help="dmy, mdy or ymd, for dates such as 01/02/2026. Default: the input tells.")
]
Media = Annotated[list[str] | None, Option(help="A column that names files to attach, or none. Repeatable.")]
Sheet = Annotated[list[str] | None, Option(help="A workbook's sheet to read, or all. Repeatable.")]
SkipBadRows = Annotated[bool, Option("--skip-bad-rows", help="Report bad rows, and go on with the rest.")]

Value = TypeVar("Value")


def row_flags(
    system: System = None,
    media: Media = None,
    sheet: Sheet = None,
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
    date_order: DateOrder = None,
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
    from qwenlet.tables.read import TableSource

    return TableSource(paths, rows.get("sheet", ()), options.get("encoding"))


def format_of(prompt: str | None, rows: dict[str, Any], options: dict[str, Any]) -> "RowFormat":
    """Returns the format that the flags give, and raises for a bad one before any download."""
    from qwenlet.chat.messages import read_tools
    from qwenlet.chat.options import Options
    from qwenlet.jobs.answering.local import checked_labels
    from qwenlet.jobs.prompts.format import RowFormat

    options = checked_options(options)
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
        dates=_one_of(DATE_ORDERS, rows.get("dates"), "--dates"),
        date_order=checked_date_order(rows.get("date_order")),
    )


def checked_date_order(given: str | None) -> str | None:
    """Returns what `--date-order` says, or raises."""
    return _one_of(DATE_ORDERS, given, "--date-order")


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
