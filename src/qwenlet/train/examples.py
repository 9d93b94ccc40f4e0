"""Conversations as tokens. Each reply follows the very prompt that the engine would build for it."""

import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from qwenlet.chat.attachments import Attachments
from qwenlet.chat.messages import Message, read_messages, read_tools
from qwenlet.chat.options import Options
from qwenlet.chat.prompt import Prompt, Prompter
from qwenlet.chat.qwen_format import reasoning_apart
from qwenlet.checkpoint.locate import open_checkpoint
from qwenlet.checkpoint.vision import open_vision
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.tensors import Ints
from qwenlet.core.vision import Picture
from qwenlet.media.sources import MediaAccess
from qwenlet.train.conversations import Conversation

HELD_OUT_SHARE, MOST_HELD_OUT, FEWEST_TO_SPLIT = 0.05, 200, 20

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class Example:
    ids: Ints
    trained: NDArray[np.bool_]  # the tokens to predict; never the first
    pictures: Callable[[], Sequence[tuple[int, Picture]]] = tuple  # decoded when needed: all of them would not fit

    def continued(self, prompt_length: int, reply: Sequence[int]) -> "Example":
        """With another reply after its first tokens."""
        ids = np.array([*self.ids[:prompt_length], *reply], np.int32)
        return replace(self, ids=ids, trained=np.arange(len(ids)) >= prompt_length)


class Encoder:
    def __init__(self, path: Path, options: Json, max_length: int) -> None:
        """`options` are those of `Model.chat` that size pictures."""
        self.checkpoint = checkpoint = open_checkpoint(path)
        self.prompter = Prompter(checkpoint.load_tokenizer(), checkpoint.config, checkpoint.chat_template, False)
        open_tower = functools.cache(lambda: open_vision(path, None, checkpoint.config.hidden_size))
        access = MediaAccess(any_path=True, fix="Download the file, and give its path.")
        self._attachments = Attachments(open_tower, checkpoint.config.context, access)
        self._options = Options.of(options)
        self.max_length = max_length

    def _messages(self, conversation: Conversation) -> list[Message]:
        return self._attachments.resolve(read_messages(conversation.messages), self._options)

    def prompt(self, conversation: Conversation, count: int, think: bool, messages: Sequence[Message] = ()) -> Prompt:
        """For the reply to its first `count` messages."""
        earlier, think = (messages or self._messages(conversation))[:count], think and self.prompter.can_think
        return self.prompter.build(earlier, read_tools(conversation.tools), think)

    def examples(self, conversation: Conversation) -> list[Example]:
        """Earlier replies lose their think blocks in later prompts, so a conversation can take several sequences."""
        messages, examples = self._messages(conversation), list[Example]()
        given = [message for message in conversation.messages if message["role"] == "assistant"]
        replies = [(index, reasoning_apart(m)) for index, m in enumerate(messages) if m.role == "assistant"]
        for (index, reply), source in zip(replies, given):
            if source.get("weight") == 0 or not index:
                continue
            think = bool((reply.reasoning or "").strip())
            prompt = self.prompt(conversation, index, think, messages)
            ids = np.array(prompt.ids + self.prompter.reply_ids(prompt, reply), np.int32)
            if len(ids) > self.max_length:
                raise RequestError(f"It has {len(ids):,} tokens, over --max-length {self.max_length:,}. Raise that.")
            trained = np.arange(len(ids)) >= len(prompt.ids)
            if examples and examples[-1].ids.tolist() == prompt.ids[: len(examples[-1].ids)]:
                trained[: len(examples[-1].ids)] = examples[-1].trained
                examples.pop()
            pictures = functools.partial(self._pictures, conversation, index, think)
            examples.append(Example(ids, trained, pictures if prompt.pictures else tuple))
        if not examples:
            raise RequestError("It has no answer to learn. Add the assistant's reply.")
        return examples

    def _pictures(self, conversation: Conversation, count: int, think: bool) -> Sequence[tuple[int, Picture]]:
        return self.prompt(conversation, count, think).pictures


def split(items: Sequence[Item], share: float | None) -> tuple[list[Item], list[Item]]:
    """To train on, and held out. The same data is always split the same way."""
    if share is None:
        count = min(round(HELD_OUT_SHARE * len(items)), MOST_HELD_OUT) if len(items) >= FEWEST_TO_SPLIT else 0
    else:
        count = min(max(round(share * len(items)), share > 0), len(items) - 1)
    held = set(random.Random(0).sample(range(len(items)), count))
    return [item for i, item in enumerate(items) if i not in held], [items[i] for i in sorted(held)]
