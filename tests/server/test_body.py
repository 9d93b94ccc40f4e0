"""The limits on bodies."""

import asyncio
import json
import tracemalloc
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qwenlet.core.errors import RequestError
from qwenlet.protocols import limits
from qwenlet.protocols.errors import diagnose
from qwenlet.server import call

TEXTS = st.text('\\",[{a\n')
VALUES = st.recursive(TEXTS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner))


def commas_and_containers(value):
    if not isinstance(value, list | dict):
        return 0, 0
    counts = [commas_and_containers(item) for item in (value.values() if isinstance(value, dict) else value)]
    return max(len(value) - 1, 0) + sum(c for c, _ in counts), 1 + sum(c for _, c in counts)


@given(VALUES, st.integers(1, 9))
def test_counting_agrees_with_parsing_wherever_the_pieces_end(value, piece_bytes):
    with patch.object(limits, "COUNTED_AT_ONCE", piece_bytes):
        assert limits.count_values(json.dumps(value).encode()) == commas_and_containers(value)


HEAVY = {
    "lists": (lambda: [[]] * 200_000, 413, "more than 200,000 lists and objects"),
    "values": (lambda: [0] * 1_300_000, 413, "more than 1,200,000 values"),
    "keys": (lambda: dict.fromkeys(range(140_000)), 413, "more than 131,072 keys"),
    "floats": (lambda: [0.5] * 140_000, 413, "more than 131,072 numbers"),
    "long integers": (lambda: [10**30] * 140_000, 413, "more than 131,072 numbers"),
    "digits": (lambda: 10**4000, 400, "too large"),
    "infinity": (lambda: 1e999, 400, "Infinity is not JSON"),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("name", HEAVY)
def test_a_heavy_body_is_refused_with_its_status(name, encoding):
    make, status, message = HEAVY[name]
    data = bytearray(json.dumps({"quote": '"', "metadata": make()}), encoding)
    with pytest.raises(RequestError, match=message) as refusal:
        limits.parse_body(data)
    assert diagnose(refusal.value).status == status


def test_too_many_values_are_refused_before_they_are_built():
    data = bytearray(json.dumps({"metadata": [[]] * 1_000_000}), "utf-8")
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match="more than 200,000 lists"):
            limits.parse_body(data)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


def test_large_bodies_take_turns_in_order_and_within_their_memory():
    sizes = [32, 20, 32, 1, 32, 5, 32]
    started, holding, most = [], [], []

    async def hold(bodies, index):
        async with bodies.room_for(sizes[index] << 20):
            started.append(index)
            holding.append(sizes[index])
            most.append(sum(holding))
            await asyncio.sleep(0)
            holding.remove(sizes[index])

    async def all_at_once():
        bodies = call.LargeBodyQueue()
        await asyncio.gather(*(hold(bodies, index) for index in range(len(sizes))))

    asyncio.run(all_at_once())
    assert started == sorted(started) and len(started) == len(sizes)
    assert 32 < max(most) <= call.LARGE_BODIES_BYTES >> 20
