"""Labelled tasks, from the user's table or generated."""

import random
import re
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qwenlet.answering.tasks import Task
from qwenlet.chat.messages import read_messages, read_tools
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.evals.graders import Key, check_key, suited_grader
from qwenlet.tables.prompts import RowPrompt, as_text, columns_in, structured, with_files_from
from qwenlet.tables.read import Row, open_table, refuse_bad_rows

QUESTION_COLUMNS = ("prompt", "question", "input", "instruction", "problem", "text")
ANSWER_COLUMNS = ("expected", "answer", "label", "target", "output")
HAY = (
    "The grass is tall.",
    "The river runs past the mill.",
    "A train leaves at noon.",
    "The shop opens early.",
    "Rain fell all night.",
    "The road turns north.",
)
NEEDLES = ("tiger", "horse", "rabbit", "whale", "eagle", "snake")
NEEDLE_LENGTHS, NEEDLE_DEPTHS = (1024, 4096, 16384), (0, 0.25, 0.5, 0.75, 1)


@dataclass(frozen=True)
class Labelled:
    place: str
    task: Task
    key: Key


@dataclass(frozen=True)
class TaskFormat:
    """What the flags say about a table of tasks."""

    prompt: str | None = None
    system: str | None = None
    expected: str | None = None  # the column
    grader: str | None = None
    media: Sequence[str] = ()
    tools: Any = None
    tolerance: float = 1e-6


def read_tasks(path: Path, given: TaskFormat, options: Json) -> list[Labelled]:
    answers = [given.expected] if given.expected else ANSWER_COLUMNS
    asking = columns_in(given.prompt) if given.prompt else [*QUESTION_COLUMNS, "messages"]
    table = open_table(path, [*asking, *answers, *given.media])
    expected = table.column(answers, "--expected")
    question = None if given.prompt else table.column(["messages", *QUESTION_COLUMNS], "--prompt")
    prompt = (
        None
        if question == "messages"
        else RowPrompt.of(given.prompt or f"{{{question}}}", given.system, table, given.media)
    )

    def labelled(row: Row) -> Labelled:
        choices, tools, label = _choices(row), structured(row.get("tools"), "tools") or given.tools, row.get(expected)
        if prompt:
            listed = "".join(f"\n{letter}. {choice}" for letter, choice in zip(string.ascii_uppercase, choices))
            asks = given.prompt is None and choices
            messages = prompt.messages(row, f"\n{listed}\n\nAnswer with the letter only." if asks else "")
        else:
            read_messages(messages := structured(row.get("messages"), "messages"))
            opening = [{"role": "system", "content": given.system}] if given.system else []
            messages = opening + with_files_from(table.folder, messages)
        grader = as_text(row.get("grader")).lower() or given.grader or suited_grader(label, bool(choices), bool(tools))
        check_key(key := Key(grader, label, choices, given.tolerance))
        return Labelled(row.place, Task(messages, options | ({"tools": read_tools(tools)} if tools else {})), key)

    return refuse_bad_rows(table, labelled)


def _choices(row: Row) -> list[str]:
    """A list under `choices` or `options`, or columns named A, B and so on."""
    listed = row.get("choices", "options")
    if isinstance(listed, str) and listed:
        listed = structured(listed, "choices") if listed.lstrip().startswith("[") else listed.split("|")
    if not listed:
        listed = []
        while len(listed) < 26 and as_text(choice := row.get(string.ascii_uppercase[len(listed)])):
            listed.append(choice)
        return list(map(as_text, listed)) if len(listed) > 1 else []
    if not isinstance(listed, list) or len(listed) > 26:
        raise RequestError("Its choices are not a list of up to 26. Write a JSON list, or put | between them.")
    return [as_text(choice).strip() for choice in listed]


def needle_lengths(name: str) -> list[int] | None:
    """`needle`, or `needle:4096,32k`."""
    if name.partition(":")[0] != "needle" or Path(name).exists():
        return None
    lengths = [re.fullmatch(r"(\d{1,7})(k?)", part.strip().lower()) for part in name[7:].split(",") if part]
    counts = [int(match[1]) * (1024 if match[2] else 1) if match else 0 for match in lengths]
    if not all(32 <= count <= 1 << 20 for count in counts):
        raise RequestError("The lengths must be from 32 to 1024k tokens, as in needle:4096,32k.")
    return counts or list(NEEDLE_LENGTHS)


def needle_tasks(lengths: Sequence[int], count_tokens: Callable[[str], int], options: Json) -> list[Labelled]:
    """One password among filler, at five depths. A length includes the chat's markup and a short answer."""
    tasks, sizes = [], {sentence: count_tokens(f" {sentence}") for sentence in HAY}
    for length in lengths:
        rng, hay, room = random.Random(length), [], length - min(96, length // 2)
        while (room := room - sizes[sentence := rng.choice(HAY)]) >= 0:
            hay.append(sentence)
        for depth, word in zip(NEEDLE_DEPTHS, rng.sample(NEEDLES, len(NEEDLE_DEPTHS))):
            at = round(depth * len(hay))
            text = " ".join([*hay[:at], f"The password is {word}.", *hay[at:], "What is the password?"])
            task = Task([{"role": "user", "content": text}], options)
            tasks.append(Labelled(f"{length:,} tokens, {depth:.0%} deep", task, Key("contains", word)))
    return tasks
