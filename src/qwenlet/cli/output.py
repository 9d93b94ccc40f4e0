"""Shows a reply as it streams: the answer on stdout, and everything else on stderr."""

import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack

from qwenlet.chat.reply import Event, Reply
from qwenlet.core.report import progress

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
PATIENCE_SECONDS = 1.5  # before a prompt gets a progress bar


def printable(text: str) -> str:
    """A model must not be able to send a terminal commands."""
    return CONTROLS.sub("", text)


def dimmed(text: str) -> None:
    sys.stderr.write(f"\x1b[2m{printable(text)}\x1b[0m" if sys.stderr.isatty() else text)
    sys.stderr.flush()


def plain(text: str) -> None:
    sys.stdout.write(printable(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Prints rows in aligned columns."""
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())


def show(events: Iterable[Event], write_answer: Callable[[str], object]) -> Reply:
    start, advance, previous = time.monotonic(), None, ""
    with ExitStack() as bar:
        for event in events:
            if event.usage and event.num_read < event.usage.prompt_tokens:
                if not advance and time.monotonic() - start > PATIENCE_SECONDS:
                    total = event.usage.prompt_tokens
                    advance = bar.enter_context(progress(f"Reading {total:,} tokens", total))
                if advance:
                    advance(event.num_read)
                continue
            bar.close()
            if previous == "reasoning" != event.kind:
                dimmed("\n\n")
            previous = event.kind
            if event.kind == "reasoning":
                dimmed(event.text)
            elif event.kind == "content":
                write_answer(event.text)
            elif event.reply:
                return event.reply
    raise AssertionError("a stream ends with its reply")


def summarize(reply: Reply) -> None:
    usage, notes = reply.usage, []
    if sys.stderr.isatty():
        read, rate = (
            usage.prompt_tokens - usage.cached_tokens,
            (usage.completion_tokens - 1) / (usage.completion_seconds or 1),
        )
        notes.append(
            f"Read {read:,} tokens ({usage.cached_tokens:,} more were cached) in {usage.prompt_seconds:.1f} s, "
            f"and wrote {usage.completion_tokens:,} at {rate:.1f} per second."
        )
    if reply.thinking_cut:
        notes.append(f"The reasoning was closed for the model ({reply.thinking_cut}).")
    if reply.finish_reason == "length":
        notes.append("The reply stopped at the token limit.")
    if notes:
        dimmed(" ".join(notes) + "\n")
