"""`qwenlet run`."""

import dataclasses
import json
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import qwenlet
from qwenlet.cli.inputs import attachment, read_file, read_piped
from qwenlet.cli.options import AsJson, default_flags, engine_flags, model_flags, with_flags
from qwenlet.cli.output import plain, show, summarize
from qwenlet.core.errors import RequestError


def _reply_flags(
    max_tokens: Annotated[int | None, Option(help="The most tokens in a reply, reasoning included.")] = None,
    temperature: Annotated[float | None, Option(help="0 always takes the likeliest token.")] = None,
    top_k: Annotated[int | None, Option(help="Sample among this many tokens; 0 for all.")] = None,
    top_p: Annotated[float | None, Option(help="Sample among the tokens that hold this much probability.")] = None,
    min_p: Annotated[float | None, Option(help="Skip tokens less likely than this share of the best.")] = None,
    presence_penalty: Annotated[float | None, Option(help="Subtracted from tokens already written.")] = None,
    frequency_penalty: Annotated[float | None, Option(help="The same, for each time written.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="Divides the scores of tokens already written.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="End the answer at this text. Repeatable.")] = None,
    schema: Annotated[str | None, Option(help="A JSON Schema, or its file, that the answer must fit.")] = None,
) -> None: ...


def _read_schema(given: str) -> Any:
    try:
        return json.loads(given if given.lstrip().startswith("{") else read_file(Path(given)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise RequestError(f"The schema is not valid JSON: {error}.") from error


@with_flags(settings=[model_flags, engine_flags], options=[default_flags, _reply_flags])
def run(
    settings: dict[str, Any],
    options: dict[str, Any],
    prompt: Annotated[list[str] | None, Argument(help="Piped text goes before it.", show_default=False)] = None,
    system: Annotated[str | None, Option(help="Instructions for the model.")] = None,
    image: Annotated[list[str] | None, Option(help="An image's path or URL. Repeatable.")] = None,
    video: Annotated[list[str] | None, Option(help="A video's path or URL. Repeatable.")] = None,
    file: Annotated[
        list[str] | None, Option(help="A text file or a PDF; a.pdf#1-3 takes some pages. Repeatable.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Answer a prompt, or chat in the terminal when there is none."""
    from qwenlet.chat.options import Options

    if "schema" in options:
        options["schema"] = _read_schema(options["schema"])
    Options.of(options).sampling({"temperature": 1})  # a bad flag must not wait for a download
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
