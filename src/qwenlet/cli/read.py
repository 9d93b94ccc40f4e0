"""`qwenlet read`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from qwenlet.cli.inputs import checked_options
from qwenlet.cli.jobs import resumable
from qwenlet.cli.options import MODEL_HELP, DocumentMode, Encoding, file_flags, loading_flags, with_flags
from qwenlet.core.errors import RequestError


@with_flags(settings=[loading_flags, file_flags])
def read(
    settings: dict[str, Any],
    files: Annotated[list[str], Argument(help="Files, folders or URLs; a.pdf#1-3 takes some pages.")],
    document_mode: DocumentMode = None,
    encoding: Encoding = None,
    image_tokens: Annotated[int | None, Option(help="The most tokens for a picture. Default: 1024.")] = None,
    ocr: Annotated[bool, Option("--ocr", help="Have the model transcribe the pages that are pictures.")] = False,
    max_tokens: Annotated[int | None, Option(help="The most tokens for a transcribed page. Default: 4096.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A Markdown file, or a folder for one per document.")
    ] = None,
    model: Annotated[
        str | None, Option("--model", "-m", help=f"Counts the tokens, and does the OCR: {MODEL_HELP}")
    ] = None,
) -> None:
    """Show the Markdown and the pictures that the model is given for documents, or convert them with OCR."""
    from qwenlet.chat.options import Options
    from qwenlet.jobs.reading import ReadJob, files_to_read
    from qwenlet.runtime.settings import Settings

    given = {"document_mode": document_mode, "image_tokens": image_tokens, "max_tokens": max_tokens}
    options = Options.of(checked_options({**given, "encoding": encoding}))
    if ocr and document_mode == "text":
        raise RequestError("--ocr transcribes pictures, and --as text leaves them out. Give only one of the two.")
    sources = files_to_read(files, output)
    checked = Settings.of({**settings, "model": model})
    with resumable(), ReadJob(checked, options, ocr, needs_model=bool(model or ocr)) as job:
        job.run(sources)
