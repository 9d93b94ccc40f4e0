"""Where drafts come from, and that they change no reply."""

from array import array

import numpy as np
import pytest
from helpers import CASES, TINY, TINY_FUSED, TINY_GGUF, as_raw, assembled, parts_of
from hypothesis import given
from hypothesis import strategies as st
from stepping import Recorder, engine_for, finish, generating, random_tokens

import qwenlet
from qwenlet.chat.options import Options
from qwenlet.core.batch import Span
from qwenlet.engine import speculation
from qwenlet.engine.drafters import DraftVocabulary, look_up
from qwenlet.engine.request import Request


@pytest.mark.parametrize("path", [TINY, TINY_GGUF])
def test_the_mtp_head_is_wired_as_it_was_trained(path):
    service = assembled(path, threads=1)
    first = []
    second = []
    decoder = service.engine.decoder
    pool = service.engine.pool
    decoder.choose_draft_tokens(np.arange(1280))
    for case in CASES.values():
        prompt = service.preparer.prompt(case["messages"], Options(tools=case["tools"], think=case["think"])).ids
        reply = service.preparer.prompter.tokenizer.encode(case["raw"])
        state = pool.new_sequence()
        pool.grow(state, 512)
        for index, tokens in enumerate([prompt, *([token] for token in reply[:-3])]):
            span = Span(state, tokens)
            decoder.commit(span, decoder.forward([span])[0])
            (guesses,) = decoder.draft([state], [reply[index]], 2)
            first.append(guesses[0] == reply[index + 1])
            second.append(guesses[1] == reply[index + 2])
    assert np.mean(first) >= 0.98
    assert np.mean(second) >= 0.8  # it is 0.84; with a stale or zeroed input to the second draft, 0.68 at most


@pytest.mark.parametrize("path", [TINY_GGUF, TINY_FUSED])
def test_speculation_changes_no_sampled_reply(path, monkeypatch):
    monkeypatch.setattr(speculation, "best_depth", lambda *_: (2, 3))
    with qwenlet.load(path) as fast, qwenlet.load(path, speculate=False) as slow:
        for seed in range(8):
            options = {"temperature": 2.5, "seed": seed, "max_tokens": 40, "frequency_penalty": 0.3, "think": True}
            assert as_raw(fast.chat("Think forever.", **options)) == as_raw(slow.chat("Think forever.", **options))
        speculator = parts_of(fast).engine.speculator
        assert 0 < speculator.num_accepted < speculator.num_drafted


def test_drafting_stops_when_drafts_miss():
    engine = engine_for()
    finish(engine, Request([1, 2, 3], Recorder(random_tokens(0, 600)), max_tokens=600))
    assert engine.speculator.num_drafted < 120
    depths = [speculation.best_depth([chance] * 7, cost)[1] for chance, cost in [(0.9, 0.1), (0.5, 0.1), (0.9, 1)]]
    assert depths[0] > depths[1] > depths[2] == 0
    assert speculation.best_depth([1, 1, 0.05, 1, 1], 0.2)[1] == 2


@given(st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=1, max_size=40))
def test_lookup_agrees_with_a_plain_search(tokens):
    found = [
        (n, end) for n in (8, 4, 2) for end in range(len(tokens) - 1, n - 1, -1) if tokens[end - n : end] == tokens[-n:]
    ]
    guesses = look_up(array("i", tokens))
    assert [guess.token for guess in guesses] == ((tokens[found[0][1] :] * 7)[:7] if found else [])
    assert not found or guesses[0].kind == ("context", found[0][0])


def test_the_draft_vocabulary_follows_the_conversation():
    scripts = np.where(np.arange(248_077) >= 150_000, np.arange(248_077) % 7, 0)  # mixed, as in the real vocabulary
    vocabulary = DraftVocabulary(49152, 248_320, lambda: scripts)
    language = np.flatnonzero(scripts == 3)
    assert not set(language[:-100]) & set(vocabulary.update()) and vocabulary.update() is None
    vocabulary.observe(language[:6000:60].tolist())
    assert {0, 248046, *language[:6000]} <= set(vocabulary.update())


def test_a_prefill_in_the_batch_turns_drafts_off_for_everyone(monkeypatch):
    monkeypatch.setattr(speculation, "best_depth", lambda *_: (2, 3))
    engine = engine_for()
    engine.submit(generating([1, 2, 3], 100))
    for _ in range(4):
        engine.step()
    num_drafted = engine.speculator.num_drafted
    prompt = generating(random_tokens(0, 200), 1)
    engine.submit(prompt)
    while not prompt.listener.reason:
        engine.step()
    assert engine.speculator.num_drafted == num_drafted > 0
    engine.step()
    assert engine.speculator.num_drafted > num_drafted
