"""`qwenlet review`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def review(
    output: Annotated[Path, Argument(metavar="OUT", help="A file that qwenlet extract wrote.")],
    port: Annotated[
        int | None, Option(min=0, max=65535, help="The port, on this machine only. Default: one for each file.")
    ] = None,
    browser: Annotated[bool, Option(help="Open the page in your browser.")] = True,
) -> None:
    """Check and correct extracted values beside their pages, in the browser."""
    from qwenlet.server.review.serving import run_review

    run_review(output, port, browser)
