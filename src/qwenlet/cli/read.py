"""`qwenlet read`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from qwenlet.cli.options import MODEL_HELP, DocumentMode, Encoding, file_flags, loading_flags, with_flags
from qwenlet.core.errors import RequestError
from qwenlet.core.report import notice

if TYPE_CHECKING:
    from qwenlet.jobs.markdown_files import Source

MOST_NAMED = 5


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
    from qwenlet.documents.text import checked_encoding
    from qwenlet.jobs.reading import ReadJob
    from qwenlet.runtime.settings import Settings

    given = {"document_mode": document_mode, "image_tokens": image_tokens, "max_tokens": max_tokens}
    options = Options.of({**given, "encoding": encoding})
    if encoding:
        checked_encoding(encoding)
    if ocr and document_mode == "text":
        raise RequestError("--ocr transcribes pictures, and --as text leaves them out. Give only one of the two.")
    sources = [source for item in files for source in _sources(item, output, several=len(files) > 1)]
    targets = _targets(sources, output, is_one_file=len(files) == 1 and not Path(files[0]).is_dir())
    with ReadJob(Settings.of({**settings, "model": model}), options, ocr, needs_model=bool(model or ocr)) as job:
        job.run(sources, targets)


def _sources(given: str, output: Path | None, several: bool) -> "list[Source]":
    from qwenlet.documents import split_pages
    from qwenlet.jobs.markdown_files import Source, files_in
    from qwenlet.media.sources import Attachment, file_name

    name, pages = split_pages(given)
    path = Path(name).expanduser()
    if "://" not in name and not path.exists():
        raise RequestError(f"There is no file or folder {name}. Check the path.")
    if not path.is_dir():
        shown = file_name(Attachment("file", name)) or "document"
        return [Source(name, pages, Path(f"{shown}.{pages}.md" if pages and several else f"{shown}.md"))]
    if pages:
        raise RequestError(f"{name} is a folder, which has no pages. Leave out #{pages}.")
    readable, others = files_in(path, output)
    if others:
        named = ", ".join(str(other.relative_to(path)) for other in others[:MOST_NAMED])
        more = f" and {len(others) - MOST_NAMED:,} more" if len(others) > MOST_NAMED else ""
        notice(f"Left out of {name}, as no documents: {named}{more}. Name a file to have it read anyway.")
    if not readable:
        raise RequestError(f"There are no documents in {name}. Name a folder with PDF, Office, image or text files.")
    top = Path(path.resolve().name if several else "")
    return [Source(str(file), None, top / f"{file.relative_to(path)}.md") for file in readable]


def _targets(sources: "list[Source]", output: Path | None, is_one_file: bool) -> list[Path | None]:
    """Where each source's Markdown goes; None is stdout."""
    if not output:
        return [None for _ in sources]
    if is_one_file and output.suffix and not output.is_dir():
        targets = [output]
    elif output.is_file() or (output.suffix == ".md" and not output.is_dir()):
        raise RequestError(f"{output} is one file, and each document needs its own. Give -o a folder.")
    else:
        targets = [output / source.output_name for source in sources]
    taken = {Path(source.path).expanduser().resolve() for source in sources}
    for target in targets:
        if target.resolve() in taken:
            raise RequestError(
                f"{target} would overwrite a file that is read, or another's Markdown. Choose another place with -o, "
                "or read files of the same name separately."
            )
        taken.add(target.resolve())
    return list(targets)
