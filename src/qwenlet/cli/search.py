"""`qwenlet search`, `qwenlet ask` and `qwenlet mcp`."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import qwenlet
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
from qwenlet.cli.output import plain, show_plainly, visible_json
from qwenlet.core.errors import RequestError
from qwenlet.core.report import listed, notice, printable

if TYPE_CHECKING:
    from qwenlet.retrieval.asking import DocumentChat
    from qwenlet.retrieval.index import Hit

CHAT_HELP = "Ask about the documents. Ctrl-C stops an answer, /clear starts again, and /exit or Ctrl-D leaves.\n"

Documents = Annotated[Path, Argument(metavar="PATH", help="A folder of documents, or one file.", show_default=False)]
Only = Annotated[
    list[str] | None,
    Option(metavar="PATTERN", help="Search only this subfolder, or files such as '*.pdf'. It can be repeated."),
]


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
    only: Only = None,
    as_json: AsJson = False,
) -> None:
    """Find the best passages in a folder or a file."""
    from qwenlet.retrieval.index import checked_query, open_documents
    from qwenlet.runtime.settings import Settings

    wanted = checked_query(" ".join(query))
    if "model" in settings and not indexing["ocr"]:
        notice("--model is used only with --ocr. The embedding model is chosen with --embedder.")
    with open_documents(path, Settings.of(settings), **indexing) as (index, _):
        hits = index.search(wanted, top, only or ())
    if as_json:
        _print_json([hit.as_json() for hit in hits])
    else:
        _print_hits(hits)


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
    top: Annotated[int, Option(min=1, help="The most passages that the model reads.")] = 5,
    only: Only = None,
    reranker: Annotated[
        str | None, Option(help="The model that checks the quotes' relevance. Default: a small multilingual one.")
    ] = None,
    system: System = None,
    as_json: AsJson = False,
) -> None:
    """Answer a question from a folder or a file, with quotes."""
    from qwenlet.chat.options import Options
    from qwenlet.retrieval.asking import Answerer, DocumentChat, open_reranker
    from qwenlet.retrieval.index import checked_query, open_documents
    from qwenlet.runtime.settings import Settings

    options = checked_options(options)
    system = text_or_file(system)
    is_chat = not question and sys.stdin and sys.stdin.isatty()
    asked = " ".join(question or [])
    if not is_chat:
        asked = asked or read_piped().strip()
        if not asked.strip():
            raise RequestError('There is no question. Give one, as in qwenlet ask contracts "When is the rent due?"')
        asked = checked_query(asked)
    checked = Settings.of(settings)
    with open_documents(path, checked, **indexing) as (index, model), open_reranker(reranker, checked) as judge:
        chat = DocumentChat(index, Answerer(model(), judge, Options.of(options), system), top, only or ())
        if is_chat:
            from qwenlet.cli.terminal import converse

            converse(CHAT_HELP, partial(_print_answer, chat, as_json), chat.turns.clear)
        else:
            _print_answer(chat, as_json, asked)


@with_flags(indexing=[index_flags], settings=model_flags)
def mcp(indexing: dict[str, Any], settings: dict[str, Any], path: Documents) -> None:
    """Let an agent search and read a folder, as an MCP server on stdio."""
    from qwenlet.retrieval.index import open_documents
    from qwenlet.retrieval.mcp_server import serve
    from qwenlet.runtime.settings import Settings

    serve(path, partial(open_documents, path, Settings.of(settings), confined=True, **indexing), qwenlet.__version__)


def _print_answer(chat: "DocumentChat", as_json: bool, question: str) -> None:
    """Shows the reasoning as it comes, and then the checked answer, its quotes and the passages that were found."""
    answer = chat.ask(question, partial(show_plainly, quietly=True))
    if as_json:
        _print_json(answer.as_json())
        return
    lines = [answer.answer, ""]
    if answer.answered:
        quotes = [
            f"[{answer.sources.index(quote.source) + 1}] “{' '.join(quote.text.split())}”" for quote in answer.quotes
        ]
        lines += ["Quotes:", *quotes, "", "Sources:"]
    else:
        lines.append("No answer was found. The closest passages:")
    plain(printable("\n".join(lines) + "\n"))
    _print_hits(answer.sources)


def _print_hits(hits: Sequence["Hit"]) -> None:
    """Every line of a passage is indented, so none can pass for a heading."""
    entries = []
    for number, hit in enumerate(hits, 1):
        copies = " ".join(f"(also in {listed(hit.copies)})".split()) + "\n" if hit.copies else ""
        entries.append(f"[{number}] {hit.place()}\n{copies}{indent(printable(hit.text), '    ')}\n")
    plain(printable("\n".join(entries)))  # a pipe may end at a terminal too


def _print_json(value: object) -> None:
    print(visible_json(value), flush=True)
