"""Drafts from earlier replies: what they are, who gets them, and how long they are kept."""

from collections import Counter

import pytest
from helpers import TINY_FUSED
from hypothesis import given
from hypothesis import strategies as st
from stepping import Recorder, engine_for, finish, random_tokens

from qwenlet.cache.snapshot import SHORTEST_LIFE_SECONDS
from qwenlet.engine import replies, speculation
from qwenlet.engine.replies import ReplyHistory
from qwenlet.engine.request import Job, Request
from qwenlet.engine.sampling import Sampling


def job_of(prompt, reply=(), **more):
    job = Job(Request(prompt, **more), 0)
    job.tokens.extend(reply)
    return job


def guessed(history, prompt, **more):
    return [guess.token for guess in history.look_up(job_of(prompt, **more))]


def plain_vote(texts, tokens):
    """Each of the latest 16 longest matches votes, and those that lose drop out. None stands for a reply's end."""
    for length in (8, 4, 2):
        matches = [
            [*text[end:], None]
            for text in texts
            for end in range(length, len(text) + 1)
            if text[end - length : end] == tokens[-length:]
        ]
        if matches:
            break
    voters = matches[::-1][:16]
    guesses = []
    while voters and len(guesses) < 7:
        votes = Counter(voter[0] for voter in voters)
        winner = next(voter[0] for voter in voters if votes[voter[0]] == max(votes.values()))
        if winner is None:
            break
        guesses.append(winner)
        voters = [voter[1:] for voter in voters if voter[0] == winner]
    return guesses


TOKENS = st.lists(st.integers(0, 2), min_size=3, max_size=40)


@given(st.lists(TOKENS, max_size=8), TOKENS)
def test_the_vote_agrees_with_a_plain_one(texts, tokens):
    history = ReplyHistory()
    for text in texts:
        history.add(job_of([9, 9, text[0]], text[1:]), now=0)
    assert guessed(history, tokens) == plain_vote(texts, tokens)


def test_a_reply_is_for_requests_with_the_same_opening_and_no_seed():
    history = ReplyHistory()
    history.add(job_of([7, 7, 8, 9, 1], [2, 3, 4], opening=2), now=0)
    assert guessed(history, [7, 7, 5, 1, 2], opening=2) == [3, 4]
    assert not guessed(history, [7, 6, 5, 1, 2], opening=2)
    assert not guessed(history, [7, 7, 5, 1, 2], opening=0)
    assert not guessed(history, [7, 7, 5, 1, 2], opening=2, sampling=Sampling(seed=0))
    assert not guessed(history, [7, 7, 8], opening=2)  # the prompt is not kept


def test_the_oldest_replies_make_room_and_expire(monkeypatch):
    monkeypatch.setattr(replies, "MOST_TOKENS", 12)
    history = ReplyHistory()

    def kept():
        return [first for first in (10, 20, 30) if guessed(history, [first % 20, first, first + 1], opening=1)]

    for first in (10, 20, 30):
        history.add(job_of([first % 20, first], [first + 1, first + 2, first + 3], opening=1), now=first)
    assert kept() == [20, 30]
    history.tidy(25 + SHORTEST_LIFE_SECONDS)
    assert kept() == [30]
    history.add(job_of([0], range(100)), now=40)
    assert history.num_tokens == 12
    assert guessed(history, [96, 97]) == [98, 99]
    history.tidy(41 + SHORTEST_LIFE_SECONDS)
    assert history.num_tokens == 0


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_repeated_reply_is_drafted_unless_nothing_may_be_kept(prefix_cache, monkeypatch):
    monkeypatch.setattr(speculation, "best_depth", lambda *_: (2, 7))
    engine = engine_for(TINY_FUSED, prefix_cache=prefix_cache)  # it has no MTP head
    script = random_tokens(0, 42)
    for prompt in ([1, 2, 3], [4, 5, 3]):
        [reply] = finish(engine, Request(prompt, Recorder(script), max_tokens=42))
        assert reply.tokens == script
    assert engine.speculator.num_accepted == (35 if prefix_cache else 0)
