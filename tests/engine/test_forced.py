"""Tokens that a grammar dictates take no step of their own, and every reply is that of a twin that generates them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from helpers import CASES, TINY, WEATHER, parts_of
from stepping import FILLER, Recorder, assert_no_leak, engine_for, finish, generating, random_tokens, set_budget

import qwenlet
from qwenlet.core.batch import PAGE_TOKENS
from qwenlet.engine import spans, speculation
from qwenlet.engine.request import Request
from qwenlet.model.decoder import Decoder

PERU = "Give Peru as JSON."
FIELDS = {
    "country": {"type": "string", "maxLength": 8},
    "the capital of the country": {"enum": ["Lima", "Oslo", "Paris"]},
    "größe": {"type": "integer", "minimum": 0, "maximum": 99},
    "a key that is far longer than the most tokens that one step takes": {"type": "boolean"},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}
USUAL = {"think": False, "temperature": 0, "max_tokens": 200}
SAMPLED = {"temperature": 4, "top_k": 20, "top_p": 1, "seed": 1}
CALL = {"messages": CASES["tool-call"]["messages"], "tools": WEATHER, "tool_choice": "required"}
CUT_SHORT = {"messages": "Think forever.", "think": True, "think_budget": 5}

REQUESTS = {
    "schema": {"schema": SCHEMA},
    "regex": {"regex": "The road turns (north|south)\\. Rain fell for [0-9] nights\\."},
    "choices": {"choices": ["Rain fell all night", "The shop opens early"]},
    "call": CALL,
    "call after reasoning": CALL | {"think": True},
    "logprobs": {"schema": SCHEMA, "logprobs": 3, **SAMPLED},
    "logprobs after reasoning": {"schema": SCHEMA, "logprobs": 0, "think": True},
    "stop in a key": {"schema": SCHEMA, "stop": ["of the"], "logprobs": 1},
    "limit in a key": {"schema": SCHEMA, "max_tokens": 12},
    "penalties": {"schema": SCHEMA, "presence_penalty": 9, "frequency_penalty": 2, "repetition_penalty": 3},
    "seed": {"schema": SCHEMA, **SAMPLED},
    "bias": {"schema": SCHEMA, "logit_bias": {30: 20}, **SAMPLED, "top_k": 0},
    "ignore_eos": {"schema": SCHEMA, "ignore_eos": True},
    "budget": CUT_SHORT | SAMPLED | {"max_tokens": 30, "ignore_eos": True, "logprobs": 1},
    "budget and schema": CUT_SHORT | {"schema": SCHEMA},
}


@contextmanager
def as_plain_twin():
    """Within the block every token takes a step, and every logit is computed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spans, "MOST_FORCED", 0)
        patch.setattr(Decoder, "_shortlists", lambda *_: [])
        yield


def reply_of(model, options):
    options = {"messages": PERU} | USUAL | options
    return model.chat(options.pop("messages"), **options)


def assert_same(reply, twin):
    def told(reply):
        usage = reply.usage
        calls = [(call.name, call.arguments) for call in reply.tool_calls]
        endings = reply.finish_reason, reply.stop, reply.thinking_cut
        return reply.content, reply.reasoning, calls, endings, usage.completion_tokens, usage.reasoning_tokens

    def chances(reply):
        return [
            number
            for chance in reply.logprobs
            for pair in [(chance.token, chance.logprob), *chance.top]
            for number in (*pair, chance.kept_bytes)
        ]

    assert told(reply) == told(twin)
    assert chances(reply) == pytest.approx(chances(twin), abs=1e-3)


@pytest.fixture(scope="module")
def twins():
    with qwenlet.load(TINY, quant="none", threads=1, speculate=False, prefix_cache=False) as model, as_plain_twin():
        return {name: reply_of(model, options) for name, options in REQUESTS.items()}


@pytest.fixture(scope="module")
def model():
    with qwenlet.load(TINY, quant="none", threads=1) as model:
        yield model


@pytest.mark.parametrize("depth", [0, 5])
@pytest.mark.parametrize("name", REQUESTS)
def test_a_reply_is_its_twin_s(model, twins, name, depth, monkeypatch):
    monkeypatch.setattr(speculation, "best_depth", lambda *_: (2, depth))
    assert_same(reply_of(model, REQUESTS[name]), twins[name])


def test_the_requests_end_where_they_are_meant_to(twins):
    assert twins["stop in a key"].content.endswith('"the capital')
    assert twins["limit in a key"].finish_reason == "length"
    assert twins["limit in a key"].content.endswith('"the capital of the')
    assert twins["budget"].thinking_cut == twins["budget and schema"].thinking_cut == "budget"
    assert twins["call"].tool_calls
    assert twins["schema"].finish_reason == twins["seed"].finish_reason == "stop"


def test_many_streams_beside_prompts(model, twins, steps):
    with ThreadPoolExecutor(len(REQUESTS) + 1) as pool:
        pool.submit(model.chat, FILLER * 30, max_tokens=1)
        for reply, twin in zip(pool.map(lambda options: reply_of(model, options), REQUESTS.values()), twins.values()):
            assert_same(reply, twin)


@pytest.mark.parametrize("device, library", [("torch-cpu", "torch"), ("mlx-cpu", "mlx")])
def test_on_other_backends(twins, device, library, monkeypatch):
    pytest.importorskip(library)
    monkeypatch.setattr(speculation, "best_depth", lambda *_: (2, 2))
    with qwenlet.load(TINY, quant="none", threads=1, device=device) as model:
        assert_same(reply_of(model, REQUESTS["logprobs"]), twins["logprobs"])


@pytest.mark.parametrize("name, share", [("schema", 0.6), ("regex", 0.4), ("choices", 0.4), ("call", 0.7)])
def test_dictated_tokens_take_no_steps(model, name, share, steps, monkeypatch):
    monkeypatch.setattr(speculation, "best_depth", lambda *_: (1, 0))
    reply = reply_of(model, REQUESTS[name])
    assert sum(span.num_logits for (span,) in steps) < share * reply.usage.completion_tokens


@pytest.mark.parametrize("quant", ["q4_k_m", "q8_0"])
def test_a_masked_head_chooses_the_same_tokens(quant, steps, monkeypatch):
    """Both runs take the same steps, since rounding to 8 bits magnifies the least difference."""
    monkeypatch.setattr(speculation, "best_depth", lambda *_: (2, 2))

    def replies():
        with qwenlet.load(TINY, quant=quant, threads=1) as model:
            return [reply_of(model, options) for options in REQUESTS.values()]

    masked = replies()
    assert any(span.shortlist and span.num_drafts and span.masks[1] is not None for batch in steps for span in batch)
    monkeypatch.setattr(Decoder, "_shortlists", lambda *_: [])
    for reply, twin in zip(masked, replies()):
        assert_same(reply, twin)


def test_the_next_turn_goes_on_from_a_reply_that_ended_in_forced_tokens(model):
    parts_of(model).engine.cache.clear()
    first = reply_of(model, CALL | {"parallel_tool_calls": False})
    messages = [*CALL["messages"], first.message(), {"role": "tool", "content": "Sunny"}]
    turn = {"messages": messages, "tools": WEATHER, "logprobs": 2, "max_tokens": 5}
    second = reply_of(model, turn)
    assert second.usage.cached_tokens > first.usage.prompt_tokens
    with qwenlet.load(TINY, quant="none", threads=1, speculate=False, prefix_cache=False) as cold:
        assert_same(second, reply_of(cold, turn))


class Dictating(Recorder):
    """Of its script's tokens, every seventh needs logits."""

    def forced_token(self):
        return self.script[len(self.tokens)] if len(self.tokens) % 7 else None


def test_forced_tokens_go_on_beside_a_prompt(steps):
    engine = engine_for(speculate=False)
    dictated = Request([1, 2, 3], Dictating(random_tokens(0, 29)), max_tokens=29)
    engine.submit(dictated)
    engine.step()
    finish(engine, generating(random_tokens(1, 300), 1))
    assert [[len(span.tokens) for span in batch] for batch in steps[1:5]] == [[7, 48]] * 4
    assert dictated.listener.tokens == dictated.listener.script


def test_forced_tokens_cross_pages_and_survive_preemption():
    engine = engine_for(quant="none", speculate=False)
    scripts = [random_tokens(seed, 30) for seed in (0, 1)]
    prompts = [random_tokens(seed, PAGE_TOKENS - 10) for seed in (2, 3)]

    def run(kind):
        engine.cache.clear()
        return finish(engine, *(Request(ids, kind(script), max_tokens=30) for ids, script in zip(prompts, scripts)))

    plain = run(Recorder)
    set_budget(engine, 2 * engine.pool.bytes_for(PAGE_TOKENS))  # one must wait when they need second pages
    for forced, twin in zip(run(Dictating), plain):
        assert forced.tokens == twin.tokens
        for actual, expected in zip(forced.logits, twin.logits[::7], strict=True):
            assert actual == pytest.approx(expected, abs=1e-3)
    assert_no_leak(engine)
