"""What the commands that run a long job share: stopping so that it can go on, and the dry run."""

import datetime
import json
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Option

from qwenlet.core.report import notice, printable

if TYPE_CHECKING:
    from qwenlet.jobs.answering.preview import DryRunReport

MAX_SHOWN_CHARACTERS = 4000  # of a prompt in a dry run

DryRun = Annotated[bool, Option("--dry-run", help="Show the first prompts, the tokens and the time; write nothing.")]
Restart = Annotated[bool, Option("--restart", help="Discard the answers so far.")]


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
