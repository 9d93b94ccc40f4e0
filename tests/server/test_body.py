"""The limits on bodies."""

import asyncio
import json
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from qwenlet.server import body

TEXTS = st.text('\\",[{a\n')
VALUES = st.recursive(TEXTS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner))


def commas_and_containers(value):
    if not isinstance(value, list | dict):
        return 0, 0
    counts = [commas_and_containers(item) for item in (value.values() if isinstance(value, dict) else value)]
    return max(len(value) - 1, 0) + sum(c for c, _ in counts), 1 + sum(c for _, c in counts)


@given(VALUES, st.integers(1, 9))
def test_counting_agrees_with_parsing_wherever_the_pieces_end(value, piece_bytes):
    with patch.object(body, "COUNTED_AT_ONCE", piece_bytes):
        assert body.count_values(json.dumps(value).encode()) == commas_and_containers(value)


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
        bodies = body.LargeBodies()
        await asyncio.gather(*(hold(bodies, index) for index in range(len(sizes))))

    asyncio.run(all_at_once())
    assert started == sorted(started) and len(started) == len(sizes)
    assert 32 < max(most) <= body.LARGE_BODIES_BYTES >> 20
