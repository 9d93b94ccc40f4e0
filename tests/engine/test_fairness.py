"""Every request has a bounded wait, counted in steps."""

import random

import pytest
from helpers import TINY, TINY_GGUF, assembled
from PIL import Image
from stepping import (
    Waits,
    assert_no_leak,
    engine_for,
    finish,
    generating,
    random_tokens,
    set_budget,
    without_arithmetic,
)

import qwenlet
from qwenlet.chat.options import Options
from qwenlet.core.errors import ContextError, ResourceError
from qwenlet.engine import fairness
from qwenlet.engine.pictures import PromptPictures
from qwenlet.engine.scheduler import MOST_IDLE, RETRY_STEPS

ENDLESS = 10**6


def scheduling_only(**settings):
    return without_arithmetic(engine_for(TINY_GGUF, speculate=False, **settings))


def steps_until(engine, condition, most):
    for step in range(most + 1):
        if condition():
            return step
        engine.step()
    raise AssertionError(f"it did not happen in {most} steps")


class Clients:
    """Callers that each send their next requests as soon as the last are answered."""

    def __init__(self, engine, makers):
        self.engine = engine
        self.makers = makers
        self.sent = [[] for _ in makers]
        self.num_answered = 0

    def send(self):
        for index, make in enumerate(self.makers):
            if all(request.listener.reason for request in self.sent[index]):
                assert all(request.listener.reason == "length" for request in self.sent[index])
                self.num_answered += len(self.sent[index])
                self.sent[index] = make()
                self.engine.submit(*self.sent[index])


@pytest.mark.parametrize("seed", range(10))
def test_whatever_the_others_keep_sending_no_caller_waits_for_long(seed, monkeypatch):
    rng = random.Random(seed)
    turn = 8
    monkeypatch.setattr(fairness, "TURN_STEPS", turn)
    streams = rng.choice([1, 2, 4])
    lossless = seed % 2 == 0  # a job that is preempted goes on from its snapshot
    engine = scheduling_only(max_streams=streams, prefix_cache=lossless or rng.random() < 0.5)
    if not lossless:
        set_budget(engine, int(engine.pool.bytes_for(768) * rng.choice([1, 1.5, 3])))
    shared = random_tokens(seed, 200)

    def prompt(length):
        return random_tokens(rng.random(), length)

    kinds = [
        lambda: [generating(prompt(20), 2)],
        lambda: [generating(prompt(150), 1)],
        lambda: [generating(prompt(700), 0)],
        lambda: [generating(shared + prompt(5), 3)],
        lambda: [generating(prompt(5), ENDLESS if lossless else 60)],
        lambda: [generating(ids, 10) for ids in [prompt(60)] * 16],
    ]
    clients = Clients(engine, rng.choices(kinds, k=6))
    waits = Waits(engine)
    for _ in range(600):
        clients.send()
        waits.step()
        assert len(engine.scheduler.running) <= streams
        assert engine.pool.used_bytes <= engine.pool.budget_bytes
    # Each of the five other callers has one turn. Where turns would lose work, it finishes one request instead.
    steps_each = turn + RETRY_STEPS if lossless else 60
    assert waits.longest <= 5 * steps_each / (streams if lossless else 1) + 2 * RETRY_STEPS


def test_a_long_prompt_is_prefilled_while_shorter_ones_keep_coming():
    engine = scheduling_only()
    rng = random.Random(0)
    clients = Clients(engine, [lambda: [generating(random_tokens(rng.random(), 450), 4)]] * 6)
    oldest = generating(random_tokens(0, 100_000), 1)
    long = generating(random_tokens(1, 1430), 1)
    engine.submit(oldest)
    engine.submit(long)
    while not long.listener.reason:
        clients.send()
        engine.step()
        assert clients.num_answered < 40
    assert clients.num_answered > 0 and not oldest.listener.reason


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_many_choices_take_every_stream_only_while_nobody_else_wants_one(prefix_cache):
    engine = scheduling_only(prefix_cache=prefix_cache)
    choices = [generating(range(10), 50) for _ in range(64)]
    engine.submit(*choices)
    steps_until(engine, lambda: len(engine.scheduler.running) == 16, 2)
    others = [generating([index, 5, 6], 3) for index in range(4)]
    for other in others:
        engine.submit(other)
    assert steps_until(engine, lambda: all(other.listener.reason for other in others), 10) == 3
    rivals = [generating(range(1, 11), 50) for _ in range(64)]
    engine.submit(*rivals)
    engine.step()
    assert sum(job.request in rivals for job in engine.scheduler.running) == 8
    finish(engine)
    assert all(len(request.listener.tokens) == 50 for request in choices + rivals)
    assert_no_leak(engine)


def test_endless_replies_in_every_stream_give_way_after_their_turn():
    engine = scheduling_only(max_streams=2)
    endless = [generating([index, 2, 3], ENDLESS) for index in range(2)]
    for request in endless:
        engine.submit(request)
    short = generating([7, 8, 9], 2)
    engine.submit(short)
    assert steps_until(engine, lambda: short.listener.reason, fairness.TURN_STEPS + RETRY_STEPS + 4) > 100
    lengths = [len(request.listener.tokens) for request in endless]
    engine.step()
    assert [len(request.listener.tokens) for request in endless] == [length + 1 for length in lengths]
    assert engine.cache.num_snapshots == 1, "the short reply's, and not the one that the preempted reply went on from"


def test_a_prompt_that_can_never_fit_is_refused_at_once_and_blocks_nobody():
    engine = scheduling_only(max_streams=2)
    set_budget(engine, engine.pool.bytes_for(2048))
    hopeless = generating(random_tokens(0, 2049))
    behind = generating([4, 5, 6], 1)
    for request in (generating([1, 2, 3], ENDLESS), hopeless, behind):
        engine.submit(request)
    engine.step()
    error = hopeless.listener.error
    assert isinstance(error, ContextError) and isinstance(error, ResourceError)
    assert (error.num_tokens, error.limit) == (2049, 2048) and "Raise --cache-memory" in str(error)
    assert behind.listener.reason == "length"


def test_a_stream_is_refused_before_it_starts_if_its_prompt_can_never_fit():
    with qwenlet.load(TINY_GGUF, threads=1, cache_memory=2_000_000) as model:
        with pytest.raises(ContextError, match=r"tokens need .* Raise --cache-memory"):
            model.stream("The road turns north. " * 200)
        assert model.chat("Hi", max_tokens=1).usage.completion_tokens == 1


def test_small_requests_pass_one_that_waits_for_memory_and_do_not_delay_it():
    engine = scheduling_only()
    set_budget(engine, engine.pool.bytes_for(2048))
    first = generating([1, 2, 3], 40)
    large = generating(random_tokens(0, 2000), 1)
    engine.submit(first)
    engine.submit(large)
    passer = generating([4, 5, 6], 200)
    engine.submit(passer)
    steps_until(engine, lambda: first.listener.reason, 40)
    assert len(passer.listener.tokens) == 40
    steps_until(engine, lambda: large.listener.reason, 2000 // 256 + 4)
    finish(engine)
    assert len(passer.listener.tokens) == 200


def test_an_endless_reply_does_not_keep_its_memory_for_ever(monkeypatch):
    monkeypatch.setattr(fairness, "TURN_STEPS", 20)
    engine = scheduling_only()
    set_budget(engine, engine.pool.bytes_for(2048))
    large = generating(random_tokens(0, 2000), 1)
    engine.submit(generating(range(50), ENDLESS))
    engine.submit(large)
    assert steps_until(engine, lambda: large.listener.reason, 20 + 50 + RETRY_STEPS + 12) > 20 + 50


def test_the_innocent_of_a_failed_batch_do_not_keep_the_engine_to_themselves(monkeypatch):
    monkeypatch.setattr(fairness, "TURN_STEPS", 20)
    engine = scheduling_only()
    forward = engine.decoder.forward
    engine.decoder.forward = lambda spans: 1 / 0 if any(999 in span.tokens for span in spans) else forward(spans)
    guilty = generating([5, 999], 8)
    engine.submit(generating([1, 2], ENDLESS))
    engine.submit(guilty)
    engine.step()
    late = generating([3, 4], 2)
    engine.submit(late)
    steps_until(engine, lambda: late.listener.reason, 20 + RETRY_STEPS + 4)
    assert guilty.listener.reason == "error" and late.listener.reason == "length"


def test_one_picture_does_not_wait_for_another_request_s_album():
    parts = assembled(TINY, speculate=False, threads=1)

    def looking_at(colours):
        content = [{"image": Image.new("RGB", (64, 64), (colour, 0, 0))} for colour in colours]
        prompt = parts.preparer.prompt([{"role": "user", "content": content}], Options(image_tokens=4))
        return generating(prompt.ids, 1, pictures=PromptPictures(parts.tower.get(), prompt.pictures, len(prompt.ids)))

    single = looking_at([255])
    parts.engine.submit(looking_at(range(30)))
    parts.engine.submit(single)
    steps_until(parts.engine, lambda: single.listener.reason, 1000)
    assert parts.engine.encoder.num_encoded <= 3


def test_idle_work_does_not_pile_up():
    engine = scheduling_only()
    busy = generating([1, 2, 3], 60)
    engine.submit(busy)
    idle = [generating(random_tokens(seed, 100), 0, idle=True) for seed in range(50)]
    for request in idle:
        engine.submit(request)
        engine.step()
        assert len(engine.scheduler.waiting) <= MOST_IDLE
    finish(engine)
    assert [request.listener.reason for request in idle] == ["cancelled"] * 46 + ["length"] * 4


def test_idle_work_is_dropped_once_the_turn_that_it_prepares_has_come():
    engine = scheduling_only()
    start = random_tokens(0, 300)
    idle = generating(start, 0, idle=True)
    engine.submit(idle)
    finish(engine, generating([*start, 1, 2, 3]))
    assert idle.listener.reason == "cancelled" and idle.listener.cached is None
