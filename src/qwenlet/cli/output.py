"""Shows a reply as it streams: the answer on stdout, and everything else on stderr."""

import dataclasses
import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from qwenlet.chat.reply import Event, Reply, Usage
from qwenlet.core.json import Json
from qwenlet.core.report import notice, printable, progress

if TYPE_CHECKING:
    from qwenlet.jobs.typed import TypedFields

PATIENCE_SECONDS = 1.5  # before a prompt gets a progress bar
UNSEEN = re.compile("[\x7f-\x9f\u200b-\u200f\u202a-\u202e\u2066-\u2069]")  # what JSON leaves as it is, but should not


def dimmed(text: str) -> None:
    """Writes a remark to stderr."""
    text = printable(text)
    sys.stderr.write(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text)
    sys.stderr.flush()


def plain(text: str) -> None:
    """Writes to stdout. A file or a pipe gets the text exactly, and a terminal gets no control codes."""
    sys.stdout.write(printable(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def visible_json(value: object) -> str:
    """JSON on one line, in which no character can command a terminal or hide others."""
    return UNSEEN.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(value, ensure_ascii=False))


def reply_json(reply: Reply) -> str:
    """A reply as `--json` prints it. `parsed` is the answer's JSON value, whatever class it was read into."""
    parsed = None if reply.parsed is None else json.loads(reply.content)
    fields = dataclasses.asdict(reply)
    del fields["messages"]  # stderr has shown the calls
    return visible_json(fields | {"parsed": parsed})


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Prints rows in aligned columns."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())


def show(events: Iterable[Event], write_answer: Callable[[str], object]) -> Reply:
    """Shows the prefill's progress and the reasoning, passes on the answer, and returns the whole reply."""
    started = time.monotonic()
    advance = None
    in_reasoning = False
    with ExitStack() as bar:
        for event in events:
            if event.usage and event.num_read < event.usage.prompt_tokens:
                total = event.usage.prompt_tokens
                if not advance and time.monotonic() - started > PATIENCE_SECONDS:
                    advance = bar.enter_context(progress(f"Prefilling {total:,} tokens", total))
                if advance:
                    advance(event.num_read)
                continue
            bar.close()
            if in_reasoning and event.kind != "reasoning":
                dimmed("\n\n")
            in_reasoning = event.kind == "reasoning"
            if in_reasoning:
                dimmed(event.text)
            elif event.kind == "content":
                write_answer(event.text)
            elif event.reply:
                return event.reply
    raise AssertionError("a stream ends with its reply")


def show_plainly(events: Iterable[Event], quietly: bool) -> Reply:
    """Like `show`, with the answer as plain text on stdout unless `quietly`, and then says how the reply ended."""
    reply = show(events, len if quietly else plain)
    if not quietly and (reply.content or not reply.tool_calls):
        plain("\n")
    summarize(reply)
    return reply


def show_converted(typed: "TypedFields", messages: list[Json], reply: Reply, quietly: bool) -> Reply:
    """Converts the dates and numbers of a reply that was held back for that, and shows it unless `quietly`."""
    converted = typed.converted(messages, reply)
    for text in converted.notices[len(reply.notices) :]:
        notice("%s", text)
    if typed.has_any and converted.content and not quietly:
        plain(f"{converted.content}\n")
    return converted


def summarize(reply: Reply) -> None:
    """Says how a reply ended if that was not its own doing, and in a terminal, how fast it was."""
    notes = [_speed(reply.usage)] if sys.stderr.isatty() else []
    if reply.thinking_cut:
        notes.append(f"The reasoning was closed for the model ({reply.thinking_cut}).")
    if reply.answer_cut:
        notes.append("The answer was ended because it kept repeating itself. --no-loop-guard lets it go on.")
    elif reply.finish_reason == "length":
        notes.append("The reply stopped at the token limit.")
    if notes:
        dimmed(" ".join(notes) + "\n")


def _speed(usage: Usage) -> str:
    num_prefilled = usage.prompt_tokens - usage.cached_tokens
    rate = (usage.completion_tokens - 1) / (usage.completion_seconds or 1)
    return (
        f"Prefilled {num_prefilled:,} tokens ({usage.cached_tokens:,} more were cached) "
        f"in {usage.prompt_seconds:.1f} s, and decoded {usage.completion_tokens:,} at {rate:.1f} per second."
    )
