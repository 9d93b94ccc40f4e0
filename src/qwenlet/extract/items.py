"""Tells which items of a list are which, after a person has changed, added or removed some."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any

from qwenlet.schema.shapes import Field
from qwenlet.tables.resaved import comparable

SLACK = 2  # places by which a changed item is looked for beyond those that the lengths call for


def new_places(before: Sequence[Any], after: Sequence[Any]) -> dict[int, int]:
    """Maps the index of each item that is still there, perhaps changed, to its index now."""
    matcher = SequenceMatcher(None, list(map(comparable, before)), list(map(comparable, after)), autojunk=False)
    places: dict[int, int] = {}
    for kind, start, end, new_start, new_end in matcher.get_opcodes():
        if kind == "equal":
            places.update(zip(range(start, end), range(new_start, new_end)))
        elif kind == "replace":
            pairs = _likest(before[start:end], after[new_start:new_end])
            places.update({start + old: new_start + new for old, new in pairs.items()})
    return places


def _likest(before: Sequence[Any], after: Sequence[Any]) -> dict[int, int]:
    """Pairs the items that share the most cells, and in runs of one length also those that stand in one place."""
    reach = abs(len(before) - len(after)) + SLACK
    candidates = []
    for old, item in enumerate(before):
        for new in range(max(old - reach, 0), min(old + reach + 1, len(after))):
            num_shared = _num_shared(item, after[new])
            if num_shared or (old == new and len(before) == len(after)):
                candidates.append((-num_shared, abs(old - new), old, new))
    pairs: dict[int, int] = {}
    taken = set()
    for _, _, old, new in sorted(candidates):
        if old not in pairs and new not in taken:
            pairs[old] = new
            taken.add(new)
    return pairs


def _num_shared(one: Any, other: Any) -> int:
    if not (isinstance(one, dict) and isinstance(other, dict)):
        return 0
    return sum(cell is not None and cell == other.get(name) for name, cell in one.items())


def leaf_origins(before: Any, after: Any, field: Field, old: str | None, new: str) -> Iterator[tuple[str, str | None]]:
    """Yields the path of each leaf of `after`, with the one that it had in `before`, or None if its value is new.

    `old` and `new` are the paths of the two values themselves.
    """
    if field.members and isinstance(after, dict):
        for name, inner in after.items():
            earlier = before.get(name) if isinstance(before, dict) else None
            own = field.members.get(name, Field())
            yield from leaf_origins(earlier, inner, own, old and f"{old}.{name}", f"{new}.{name}")
    elif field.item and isinstance(after, list) and after:
        places = new_places(before, after) if isinstance(before, list) else {}
        origins = {index: origin for origin, index in places.items()}
        for index, item in enumerate(after):
            if old and index in origins:
                origin = origins[index]
                yield from leaf_origins(before[origin], item, field.item, f"{old}[{origin}]", f"{new}[{index}]")
            else:
                yield from leaf_origins(None, item, field.item, None, f"{new}[{index}]")
    else:
        yield new, old if before == after or comparable(before) == comparable(after) else None
