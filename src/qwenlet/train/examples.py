"""Conversations as tokens. Each reply follows the very prompt that the engine would build for it."""

import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from qwenlet.chat.attachments import AttachmentDecoder
from qwenlet.chat.messages import Message, read_messages, read_tools
from qwenlet.chat.options import Options
from qwenlet.chat.prompt import Prompt, PromptBuilder
from qwenlet.chat.qwen_format import reasoning_apart
from qwenlet.checkpoint.templates import needs_own_template
from qwenlet.core.errors import RequestError
from qwenlet.core.tensors import Ints
from qwenlet.core.vision import Picture
from qwenlet.hub.locate import open_checkpoint, open_vision
from qwenlet.media.sources import MediaAccess
from qwenlet.train.conversations import Conversation

HELD_OUT_SHARE = 0.05
MOST_HELD_OUT = 200
FEWEST_TO_SPLIT = 20

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class Example:
    """One sequence to train on."""

    ids: Ints
    trained: NDArray[np.bool_]  # the tokens to predict; never the first
    pictures: Callable[[], Sequence[tuple[int, Picture]]] = tuple  # decoded when needed: all of them would not fit

    def continued(self, prompt_length: int, reply: Sequence[int]) -> "Example":
        """Returns the example with another reply after its first tokens."""
        ids = np.array([*self.ids[:prompt_length], *reply], np.int32)
        return replace(self, ids=ids, trained=np.arange(len(ids)) >= prompt_length)


class ExampleEncoder:
    """Tokenizes conversations for one model, without loading its weights."""

    def __init__(self, path: Path, options: Options | None, max_length: int) -> None:
        """`options` say how pictures are sized and documents are read."""
        checkpoint = open_checkpoint(path)
        self.checkpoint = checkpoint
        own_template = needs_own_template(checkpoint)
        self.prompter = PromptBuilder(
            checkpoint.load_tokenizer(), checkpoint.config, checkpoint.chat_template, own_template
        )
        self.max_length = max_length
        open_tower = functools.cache(lambda: open_vision(path, None, checkpoint.config.hidden_size))
        access = MediaAccess(any_path=True, fix="Download the file, and give its path.")
        self._attachments = AttachmentDecoder(open_tower, checkpoint.config.context, access)
        self._options = options or Options()

    def prompt(self, conversation: Conversation, think: bool) -> Prompt:
        """Returns the prompt for the reply to a whole conversation."""
        return self._prompt(conversation, self._messages(conversation), think)

    def examples(self, conversation: Conversation) -> list[Example]:
        """Returns the sequences that teach a conversation's replies.

        Earlier replies lose their think blocks in later prompts, so one sequence may not do for all.
        """
        messages = self._messages(conversation)
        weights = [message.get("weight") for message in conversation.messages if message["role"] == "assistant"]
        indexes = [index for index, message in enumerate(messages) if message.role == "assistant"]
        examples: list[Example] = []
        for index, weight in zip(indexes, weights):
            if weight == 0 or index == 0:
                continue
            example = self._example(conversation, messages, index)
            if examples and _continues(example, examples[-1]):
                earlier = examples.pop()
                example.trained[: len(earlier.ids)] = earlier.trained
            examples.append(example)
        if not examples:
            raise RequestError("It has no answer to learn. Add the assistant's reply.")
        return examples

    def _messages(self, conversation: Conversation) -> list[Message]:
        return self._attachments.resolve(read_messages(conversation.messages), self._options)

    def _prompt(self, conversation: Conversation, messages: Sequence[Message], think: bool) -> Prompt:
        return self.prompter.build(messages, read_tools(conversation.tools), think and self.prompter.can_think)

    def _example(self, conversation: Conversation, messages: Sequence[Message], index: int) -> Example:
        """Returns the sequence that ends with the reply at this index."""
        reply = reasoning_apart(messages[index])
        think = bool((reply.reasoning or "").strip())
        prompt = self._prompt(conversation, messages[:index], think)
        ids = np.array(prompt.ids + self.prompter.reply_ids(prompt, reply), np.int32)
        if len(ids) > self.max_length:
            raise RequestError(f"It has {len(ids):,} tokens, over --max-length {self.max_length:,}. Raise that.")
        trained = np.arange(len(ids)) >= len(prompt.ids)
        if not prompt.pictures:
            return Example(ids, trained)
        return Example(ids, trained, functools.partial(self._pictures, conversation, index, think))

    def _pictures(self, conversation: Conversation, index: int, think: bool) -> Sequence[tuple[int, Picture]]:
        return self._prompt(conversation, self._messages(conversation)[:index], think).pictures


def _continues(example: Example, earlier: Example) -> bool:
    """Whether an example's prompt begins with all of an earlier example."""
    length = len(earlier.ids)
    return np.array_equal(example.ids[:length], earlier.ids) and not example.trained[:length].any()


def split(items: Sequence[Item], share: float | None) -> tuple[list[Item], list[Item]]:
    """Returns the items to train on, and those held out. The same data is always split the same way."""
    held = set(random.Random(0).sample(range(len(items)), _num_held_out(len(items), share)))
    return [item for index, item in enumerate(items) if index not in held], [items[index] for index in sorted(held)]


def _num_held_out(count: int, share: float | None) -> int:
    if share is None:
        return min(round(HELD_OUT_SHARE * count), MOST_HELD_OUT) if count >= FEWEST_TO_SPLIT else 0
    if share == 0:
        return 0
    return min(max(round(share * count), 1), count - 1)
