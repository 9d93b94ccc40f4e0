"""`qwenlet search` and `qwenlet ask`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from qwenlet.cli.inputs import checked_options, read_piped, text_or_file
from qwenlet.cli.options import (
    AsJson,
    Encoding,
    System,
    engine_flags,
    length_flags,
    model_flags,
    sampling_flags,
    thinking_flags,
    with_flags,
)
from qwenlet.cli.output import plain
from qwenlet.core.errors import RequestError
from qwenlet.core.report import notice

Documents = Annotated[Path, Argument(metavar="PATH", help="A folder of documents, or one file.", show_default=False)]


def index_flags(
    embedder: Annotated[
        str | None, Option(help="The embedding model, as a Hub repo or a folder. Default: a small multilingual one.")
    ] = None,
    ocr: Annotated[bool, Option("--ocr", help="Have the model (-m) read scans and pictures, and index that.")] = False,
    image_tokens: Annotated[int | None, Option(help="The most tokens for a page in OCR. Default: 1024.")] = None,
    encoding: Encoding = None,
) -> None:
    """Index"""


@with_flags(indexing=[index_flags], settings=model_flags)
def search(
    indexing: dict[str, Any],
    settings: dict[str, Any],
    path: Documents,
    query: Annotated[list[str], Argument(help="Words or a question, in any language.", show_default=False)],
    top: Annotated[int, Option(min=1, help="How many passages to print.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Find the best passages in a folder or a file."""
    from qwenlet.cli.search_session import SearchSession, hit_as_json, hit_as_text
    from qwenlet.search.index import checked_query

    wanted = checked_query(" ".join(query))
    if "model" in settings and not indexing["ocr"]:
        notice("--model is used only with --ocr. The embedding model is chosen with --embedder.")
    with SearchSession(path, settings, **indexing) as session:
        hits = session.index.search(wanted, top)
    if as_json:
        print(json.dumps([hit_as_json(hit) for hit in hits], ensure_ascii=False, indent=2))
    else:
        plain("\n".join(hit_as_text(number, hit) for number, hit in enumerate(hits, 1)))


@with_flags(
    indexing=[index_flags],
    settings=[*model_flags, engine_flags],
    options=[thinking_flags, length_flags, sampling_flags],
)
def ask(
    indexing: dict[str, Any],
    settings: dict[str, Any],
    options: dict[str, Any],
    path: Documents,
    question: Annotated[list[str] | None, Argument(help="Without one, it is a chat.", show_default=False)] = None,
    top: Annotated[int, Option(min=1, help="How many passages the model reads.")] = 5,
    system: System = None,
    as_json: AsJson = False,
) -> None:
    """Answer a question from a folder or a file, with its sources."""
    from qwenlet.cli.search_answers import Answerer
    from qwenlet.cli.search_session import SearchSession
    from qwenlet.search.index import checked_query

    options = checked_options(options)
    system = text_or_file(system)
    is_chat = not question and sys.stdin and sys.stdin.isatty()
    asked = " ".join(question or [])
    if not is_chat:
        asked = asked or read_piped().strip()
        if not asked.strip():
            raise RequestError('There is no question. Give one, as in qwenlet ask contracts "When is the rent due?"')
        asked = checked_query(asked)
    with SearchSession(path, settings, **indexing) as session:
        answerer = Answerer(session.index, session.model(), options, system, top, as_json)
        if is_chat:
            answerer.chat()
        else:
            answerer.answer(asked)
