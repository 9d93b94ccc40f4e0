"""For tests that step an engine by hand."""

import random

import numpy as np
from helpers import TINY, assembled

from qwenlet.engine.request import Listener, Request, Steering
from qwenlet.model.decoder import SpanOutput

FILLER = "The road turns north. Rain fell all night. The shop opens early. "


class Recorder(Listener):
    """Keeps what the engine tells it. A script forces the reply's tokens."""

    def __init__(self, script=()):
        self.script = script
        self.tokens = []
        self.logits = []
        self.reason = None
        self.error = None
        self.cached = None

    def on_progress(self, num_read, num_cached):
        self.cached = num_cached

    def steer(self, logits):
        self.logits.append(logits.copy())
        return Steering(forced=self.script[len(self.tokens)] if self.script else None)

    def on_token(self, token):
        self.tokens.append(token)

    def on_finish(self, reason, error):
        assert self.reason is None
        self.reason = reason
        self.error = error


def engine_for(path=TINY, **options):
    return assembled(path, **{"threads": 1} | options).engine


def finish(engine, *requests):
    engine.submit(*requests)
    for _ in range(5000):
        if not engine.busy:
            return [request.listener for request in requests]
        engine.step()
    raise AssertionError("the engine makes no progress")


def generating(prompt, count=4, **more):
    return Request(list(prompt), Recorder(), max_tokens=count, **more)


def random_tokens(seed, count):
    return random.Random(seed).choices(range(1100), k=count)


def assert_no_leak(engine):
    assert not engine.busy
    engine.cache.clear()
    assert engine.pool.used_bytes == 0


class Waits:
    """Steps an engine, and counts for how many steps in a row each caller has had no token computed."""

    def __init__(self, engine):
        self.engine = engine
        self.longest = 0
        self._steps = {}  # by group
        self._served = set()
        self._plan = engine.scheduler.plan
        engine.scheduler.plan = self._watched_plan

    def _watched_plan(self):
        plan = self._plan()
        self._served = {job.group for job, _ in plan}
        return plan

    def step(self):
        self.engine.step()
        scheduler = self.engine.scheduler
        present = {job.group for job in scheduler.waiting + scheduler.running if not job.request.idle}
        self._steps = {group: self._steps.get(group, 0) + 1 for group in present - self._served}
        self.longest = max([self.longest, *self._steps.values()])


def without_arithmetic(engine):
    """Replaces the layers by zeros, for tests of scheduling that take thousands of steps."""
    config = engine.decoder.config

    def forward(spans):
        return [
            SpanOutput(
                np.zeros((span.num_logits, config.vocab_size), np.float32),
                np.zeros((len(span.tokens), config.hidden_size), np.float32),
            )
            for span in spans
        ]

    engine.decoder.forward = forward
    return engine


def set_budget(engine, size_bytes):
    """As if the model had been loaded with this budget."""
    engine.pool.budget_bytes = size_bytes
