"""How a reply ends: the loop guard, and logprobs beside a stop string."""

import json

import pytest
from helpers import parts_of

from qwenlet.chat.repetition import PromptText, RepetitionDetector

PLAIN = {"think": False, "temperature": 0}


def tokens_until_a_loop(tiny, prompt, answer, least_items=0):
    text = PromptText(parts_of(tiny).preparer.prompter.tokenizer, tiny.tokenize(prompt))
    watch = RepetitionDetector(text, 256, least_items)
    return next((count for count, token in enumerate(tiny.tokenize(answer), 1) if watch.add(token)), None)


@pytest.mark.parametrize("line", ["|   |   |   |\n", "0, ", "\n", "日本語。", "The same words again.\n"])
def test_a_loop_is_ended_unless_the_prompt_repeats_as_much(tiny, line):
    assert 256 <= tokens_until_a_loop(tiny, f"Go on:\n{line * 4}", line * 1500) < 400
    prompt = f"{'Some filler. ' * 900}Copy this:\n{line * 1500}"
    assert tokens_until_a_loop(tiny, prompt, line * 1500) is None
    assert tokens_until_a_loop(tiny, prompt, line * 5000) > len(tiny.tokenize(line * 1500))


def test_honest_repetition_in_other_forms(tiny):
    assert tokens_until_a_loop(tiny, "n/a,0\r\n" * 200, "| n/a | 0 |\n" * 200) is None
    assert tokens_until_a_loop(tiny, "0 " * 500, json.dumps([0] * 500)) is None
    assert tokens_until_a_loop(tiny, "Zeros.", json.dumps([0] * 500), least_items=500) is None
    assert tokens_until_a_loop(tiny, "Count.", "".join(f"| {row} |   |\n" for row in range(300))) is None


def test_a_looping_answer_says_so_and_the_guard_can_be_switched_off(tiny):
    endless = PLAIN | {"logit_bias": {tiny.tokenize("a")[0]: 100}, "max_tokens": 320}
    reply = tiny.chat("Hi", **endless)
    assert (reply.answer_cut, reply.finish_reason) == ("repetition", "length") and reply.usage.completion_tokens < 300
    for switch in ({"loop_guard": False}, {"ignore_eos": True}):
        reply = tiny.chat("Hi", **endless | switch)
        assert (reply.answer_cut, reply.usage.completion_tokens) == (None, 320)


@pytest.mark.parametrize(
    "prompt, stop, think",
    [
        ("Count to 20.", ", 4", False),
        ("Count to 20.", "4, 5", False),
        ("Count to 20.", ", 4, 6", False),
        ("What is the capital of Japan?", "apan", True),
        ("Say hello in Japanese.", "に", False),
    ],
)
def test_logprobs_spell_the_content_streamed_or_not(tiny, prompt, stop, think):
    events = list(tiny.stream(prompt, temperature=0, think=think, stop=stop, logprobs=1, max_tokens=150))
    reply = events[-1].reply
    assert [chance for event in events for chance in event.logprobs] == reply.logprobs
    token_bytes = parts_of(tiny).preparer.prompter.tokenizer.token_bytes
    spelled = b"".join(token_bytes(chance.token)[: chance.kept_bytes] for chance in reply.logprobs)
    assert spelled.decode() == reply.content != ""
