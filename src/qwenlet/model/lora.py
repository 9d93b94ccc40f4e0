"""Low-rank changes to the matrices, applied as the model runs, so that quantized weights stay as they are."""

from collections.abc import Mapping
from typing import Any

from qwenlet.core.ops import Matrix, Ops, Tensor


class AdaptedOps:
    """Implements Ops on top of another."""

    def __init__(self, ops: Ops, changes: Mapping[int, tuple[Matrix, Matrix]]) -> None:
        """`changes` has, by a matrix's `id`, the two whose product is added to it."""
        self._ops, self._changes = ops, changes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def _with_changes(self, x: Tensor, weights: tuple[Matrix, ...], bases: list[Tensor]) -> list[Tensor]:
        if changed := [index for index, weight in enumerate(weights) if id(weight) in self._changes]:
            pairs = [self._changes[id(weights[index])] for index in changed]
            for index, (_, b), low in zip(changed, pairs, self._ops.linears(x, *(a for a, _ in pairs))):
                bases[index] = self._ops.linear(low, b, bases[index])
        return bases

    def linear(self, x: Tensor, weight: Matrix, residual: Tensor = None) -> Tensor:
        return self._ops.linear(x, weight, self._with_changes(x, (weight,), [residual])[0])

    def linears(self, x: Tensor, *weights: Matrix) -> list[Tensor]:
        return self._with_changes(x, weights, self._ops.linears(x, *weights))

    def swiglu(self, x: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        if id(gate) not in self._changes:
            return self._ops.swiglu(x, gate, up)
        return self._ops.swiglu(x, gate, up, self._with_changes(x, (gate, up), [None, None]))
