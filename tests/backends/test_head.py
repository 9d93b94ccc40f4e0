"""The output head's two passes, against one exact pass."""

import numpy as np
import pytest
from helpers import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st
from matrices import random_matrix

from qwenlet.backends.native import NativeBackend, _core
from qwenlet.core import tensors
from qwenlet.core.batch import Shortlist

NUM_ROWS = 20_011  # which leaves the last panel part empty
NONE = np.empty(0, np.int32)


class Head:
    def __init__(self, instruction_set, type_):
        self.backend = NativeBackend(3, instruction_set)
        self.stored, self.weights = random_matrix(np.random.default_rng(0), type_, NUM_ROWS, 256)
        self.matrix, plain = self.backend.matrices([self.backend.as_head(self.stored), self.stored])
        self._logits = self.backend.compile(lambda ops, x, lists: [ops.logits(x, self.matrix, lists)], 1, 1)
        self._linear = self.backend.compile(lambda ops, x: [ops.linear(x, plain)], 1, 0)

    def logits(self, x, *shortlists, masks=None):
        masks = masks or [None] * len(shortlists)
        numbers = [number for each, mask in zip(shortlists, masks) for number in each.numbers(mask)]
        return self._logits([], [x], [numbers])[0].copy()

    def exact(self, x):
        return self._linear([], [x], [])[0].copy()


@pytest.fixture(scope="module", params=[tensors.Q6_K, tensors.Q8_0], ids=lambda type_: type_.name)
def type_(request):
    return request.param


@pytest.fixture(scope="module", params=_core.instruction_sets())
def head(request, type_):
    return Head(request.param, type_)


def hidden(seed, num_tokens=1):
    return np.random.default_rng(seed).standard_normal((num_tokens, 256), np.float32)


@settings(max_examples=8)
@given(st.integers(0, 2**32), st.integers(1, 6), st.integers(1, 20), st.sampled_from([0, 3, 200]))
def test_the_best_logits_are_exact_even_after_some_are_lowered(head, seed, num_tokens, count, num_lowered):
    x = hidden(seed, num_tokens)
    exact = head.exact(x)
    lowered = np.sort(np.argsort(-exact)[:, : 2 * num_lowered : 2]).astype(np.int32)
    logits = head.logits(x, *(Shortlist(count, tokens) for tokens in lowered))
    for actual, expected, tokens in zip(logits, exact, lowered):
        for penalty in (0, np.inf):
            actual[tokens] -= penalty
            expected[tokens] -= penalty
            best = np.argsort(-expected)[:count]
            assert np.array_equal(np.argsort(-actual)[:count], best)
            assert np.array_equal(actual[best], expected[best])


def random_flags(seed, share, num_tokens=NUM_ROWS):
    """Allows about this share of the first tokens, and at least one."""
    rng = np.random.default_rng(seed)
    flags = np.zeros(NUM_ROWS, bool)
    flags[:num_tokens] = rng.random(num_tokens) < share
    flags[num_tokens - 1] = True
    return flags


def mask_of(flags):
    """It ends with the last allowed token's word, as a mask does where the head has rows of padding."""
    words = np.packbits(np.pad(flags, (0, -len(flags) % 32)), bitorder="little").view(np.uint32)
    return np.trim_zeros(words, "b")


MASKED_ROW = st.tuples(st.sampled_from([0, 1, 5]), st.sampled_from([None, 0, 0.001, 0.02, 0.5, 0.99]))


@settings(max_examples=12)
@given(st.integers(0, 2**32), st.lists(MASKED_ROW, min_size=1, max_size=7), st.sampled_from([NUM_ROWS, 15_000]))
def test_the_best_allowed_logits_are_exact(head, seed, rows, num_tokens):
    x = hidden(seed, len(rows))
    flags = [None if share is None else random_flags(seed, share, num_tokens) for _, share in rows]
    masks = [None if each is None else mask_of(each) for each in flags]
    logits = head.logits(x, *(Shortlist(count, NONE) for count, _ in rows), masks=masks)
    for actual, expected, allowed, (count, _) in zip(logits, head.exact(x), flags, rows):
        tokens = slice(None) if allowed is None else allowed
        best = np.argsort(-expected[tokens], stable=True)[: count or None]
        assert np.array_equal(np.argsort(-actual[tokens], stable=True)[: len(best)], best)
        assert np.array_equal(actual[tokens][best], expected[tokens][best])


def test_a_mask_adds_nothing_to_what_is_read(head):
    x = hidden(0, 2)
    few, many = random_flags(0, 0.001), random_flags(0, 0.5)
    narrow, wide = head.logits(x, Shortlist(0, NONE), Shortlist(1, NONE), masks=[mask_of(few), mask_of(many)])
    assert np.isfinite(narrow).sum() <= 32 * few.sum()
    assert np.mean(wide == head.exact(x)[1]) < 0.3


def test_most_logits_are_only_estimated(head):
    x = hidden(0)
    [logits] = head.logits(x, Shortlist(1, NONE))
    [exact] = head.exact(x)
    assert np.mean(logits == exact) < 0.3
    assert np.corrcoef(logits, exact)[0, 1] > 0.9


@pytest.mark.parametrize("num_tokens", [1, 3, 40])
def test_without_shortlists_every_logit_is_exact(head, num_tokens):
    x = hidden(1, num_tokens)
    assert np.array_equal(head.logits(x), head.exact(x))


def test_a_head_still_gives_its_rows(head):
    copy = head.backend.empty_matrix(head.backend.as_head(head.stored), 2)
    head.backend.copy_rows(copy, [1, 0], head.matrix, [7, NUM_ROWS - 1])
    assert_close(head.backend.embed(copy, [0, 1]), head.weights[[NUM_ROWS - 1, 7]], 1e-6)


def test_odd_inputs_end(head):
    everything = np.arange(NUM_ROWS, dtype=np.int32)
    assert np.array_equal(head.logits(hidden(2), Shortlist(1, everything)), head.exact(hidden(2)))
    assert not head.logits(0 * hidden(2), Shortlist(20, NONE)).any()
    assert not np.isfinite(head.logits(np.inf * hidden(2), Shortlist(20, NONE))).any()
    with pytest.raises(ValueError, match="shortlist"):
        head.logits(hidden(2, 2), Shortlist(1, NONE))
