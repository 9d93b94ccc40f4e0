"""Tasks that need no data: one password to find among filler."""

import random
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from qwenlet.chat.options import Options
from qwenlet.core.errors import RequestError
from qwenlet.evals.graders import AnswerKey
from qwenlet.evals.tasks import LabelledTask
from qwenlet.jobs.tasks import Task
from qwenlet.tables.rows import Row

HAY = (
    "The grass is tall.",
    "The river runs past the mill.",
    "A train leaves at noon.",
    "The shop opens early.",
    "Rain fell all night.",
    "The road turns north.",
)
NEEDLES = ("tiger", "horse", "rabbit", "whale", "eagle", "snake")
LENGTHS = (1024, 4096, 16384)
DEPTHS = (0, 0.25, 0.5, 0.75, 1)
SPARE_TOKENS = 96  # for the chat's markup, the question and a short answer


def needle_lengths(name: str) -> list[int] | None:
    """Returns the lengths in `needle` or `needle:4096,32k`, and None for any other name."""
    kind, _, listed = name.partition(":")
    if kind != "needle" or Path(name).exists():
        return None
    return [_length(part) for part in listed.split(",") if part] or list(LENGTHS)


def _length(text: str) -> int:
    match = re.fullmatch(r"(\d{1,7})(k?)", text.strip().lower())
    if match:
        length = int(match[1]) * (1024 if match[2] else 1)
        if 32 <= length <= 1 << 20:
            return length
    raise RequestError("The lengths must be from 32 to 1024k tokens, as in needle:4096,32k.")


def needle_tasks(lengths: Sequence[int], count_tokens: Callable[[str], int], options: Options) -> list[LabelledTask]:
    """Returns a task for each length and depth."""
    sizes = {sentence: count_tokens(f" {sentence}") for sentence in HAY}
    tasks = []
    for length in lengths:
        chance = random.Random(length)
        hay = _hay(length - min(SPARE_TOKENS, length // 2), sizes, chance)
        for depth, word in zip(DEPTHS, chance.sample(NEEDLES, len(DEPTHS))):
            place = round(depth * len(hay))
            text = " ".join([*hay[:place], f"The password is {word}.", *hay[place:], "What is the password?"])
            task = Task([{"role": "user", "content": text}], options, row=Row(f"{length:,} tokens, {depth:.0%} deep"))
            tasks.append(LabelledTask(task, AnswerKey("contains", word)))
    return tasks


def _hay(room_tokens: int, sizes: dict[str, int], chance: random.Random) -> list[str]:
    hay: list[str] = []
    while True:
        sentence = chance.choice(HAY)
        room_tokens -= sizes[sentence]
        if room_tokens < 0:
            return hay
        hay.append(sentence)
