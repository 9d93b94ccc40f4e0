"""`qwenlet run`."""

import dataclasses
import json
import sys
from contextlib import closing
from typing import Annotated, Any

from typer import Argument, Option

import qwenlet
from qwenlet.cli.inputs import attachment, checked_options, read_piped, text_or_file
from qwenlet.cli.options import AsJson, System, default_flags, engine_flags, model_flags, reply_flags, with_flags
from qwenlet.cli.output import plain, show, summarize
from qwenlet.core.errors import RequestError


@with_flags(settings=[*model_flags, engine_flags], options=[default_flags, reply_flags])
def run(
    settings: dict[str, Any],
    options: dict[str, Any],
    prompt: Annotated[list[str] | None, Argument(help="Piped text goes before it.", show_default=False)] = None,
    system: System = None,
    image: Annotated[list[str] | None, Option(help="An image's path or URL. Repeatable.")] = None,
    video: Annotated[list[str] | None, Option(help="A video's path or URL. Repeatable.")] = None,
    file: Annotated[
        list[str] | None, Option(help="A text file or a PDF; a.pdf#1-3 takes some pages. Repeatable.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Answer a prompt, or chat in the terminal when there is none."""
    options, system = checked_options(options), text_or_file(system)
    opening = [{"role": "system", "content": system}] if system else []
    attached = [
        attachment(kind, item)
        for kind, given in (("file", file), ("image", image), ("video", video))
        for item in given or []
    ]
    text = "\n\n".join(part for part in (read_piped(), " ".join(prompt or [])) if part.strip())
    interactive = not prompt and sys.stdin and sys.stdin.isatty()
    if not (text or attached or interactive):
        raise RequestError('There is no prompt. Give one, as in qwenlet run "Hello", or pipe text in.')
    with qwenlet.load(**settings) as model:
        if interactive:
            from qwenlet.cli.terminal import chat

            return chat(model, opening, attached, options)
        with closing(model.stream([*opening, {"role": "user", "content": [*attached, text]}], **options)) as events:
            reply = show(events, len if as_json else plain)
        print(json.dumps(dataclasses.asdict(reply), ensure_ascii=False) if as_json else "", flush=True)
        summarize(reply)
