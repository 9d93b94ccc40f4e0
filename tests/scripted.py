"""A model that writes what a test tells it to, behind the real server, engine, grammar and parser."""

import io
import json
from collections import deque
from contextlib import contextmanager

import pytest
from helpers import TINY_GGUF, serving_here
from PIL import Image

from qwenlet.chat import generation
from qwenlet.chat.steering import TokenSteering, unpacked
from qwenlet.engine.request import Steering
from qwenlet.media.sources import data_url


def call(name, /, **arguments):
    """A call as Qwen3.5 writes it."""
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def act(action, **arguments):
    return call("computer_use", action=action, **arguments)


def screenshot_url(size, shade=0):
    saved = io.BytesIO()
    Image.new("L", size, shade).save(saved, "PNG")
    return data_url(saved.getvalue())


class Script:
    """The replies that are still to come, and the text of each prompt that has been answered."""

    def __init__(self, url):
        self.url = url
        self.replies = deque()
        self.prompts = []

    def play(self, *replies):
        self.replies = deque(replies)
        self.prompts = []


@contextmanager
def scripted_replies(url=None):
    """Yields a Script that every model in this process follows."""
    script = Script(url)

    class ScriptedSteering(TokenSteering):
        def __init__(self, tokenizer, prepared, prompt):
            super().__init__(tokenizer, prepared, prompt)
            self.tokens = deque()
            if script.replies:
                script.prompts.append(tokenizer.decode(prepared.prompt.ids))
                self.tokens += tokenizer.encode(script.replies.popleft() + "<|im_end|>")

        def steer(self, logits, in_reasoning, in_call):
            steering = super().steer(logits, in_reasoning, in_call)
            if not self.tokens:
                return steering
            token = self.tokens[0]
            assert steering.allowed is None or unpacked(steering.allowed, len(logits))[token], "the grammar forbids it"
            return Steering(forced=token)

        def advance(self, token, in_reasoning):
            assert not self.tokens or token == self.tokens.popleft(), "the grammar forces another token"
            super().advance(token, in_reasoning)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(generation, "TokenSteering", ScriptedSteering)
        yield script


@contextmanager
def scripted_server():
    """Yields the Script of a server whose images have 16 tokens."""
    with (
        serving_here(TINY_GGUF, image_tokens=16, think=False) as client,
        scripted_replies(str(client.base_url).rstrip("/")) as script,
    ):
        yield script
