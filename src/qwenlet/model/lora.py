"""Low-rank changes to the matrices, applied as the model runs, so that quantized weights stay as they are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qwenlet.core.ops import Indices, Matrix, Ops, Tensor


@dataclass(frozen=True)
class LowRank:
    """LoRA's change to a matrix, which is the product `b a`."""

    a: Matrix  # [rank, in]
    b: Matrix  # [out, rank]


class AdaptedOps:
    """Implements Ops on top of another, and adds the changes to its products."""

    def __init__(self, ops: Ops, changes: Mapping[int, LowRank]) -> None:
        """`changes` are by the `id` of the matrix that they change."""
        self._ops = ops
        self._changes = changes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def linear(self, x: Tensor, weight: Matrix, residual: Tensor = None) -> Tensor:
        [residual] = self._add_changes(x, [weight], [residual])
        return self._ops.linear(x, weight, residual)

    def linears(self, x: Tensor, *weights: Matrix) -> list[Tensor]:
        return self._add_changes(x, weights, self._ops.linears(x, *weights))

    def swiglu(self, x: Tensor, gate: Matrix, up: Matrix) -> Tensor:
        if id(gate) not in self._changes:
            return self._ops.swiglu(x, gate, up)
        return self._ops.swiglu(x, gate, up, self._add_changes(x, [gate, up], [None, None]))

    def logits(self, x: Tensor, head: Matrix, shortlists: Indices) -> Tensor:
        if id(head) in self._changes:
            return self.linear(x, head)
        return self._ops.logits(x, head, shortlists)

    def _add_changes(self, x: Tensor, weights: Sequence[Matrix], sums: list[Tensor]) -> list[Tensor]:
        """Adds to each of `sums`, which may be None, the product of `x` with its matrix's change if there is one."""
        changes = {
            index: self._changes[id(weight)] for index, weight in enumerate(weights) if id(weight) in self._changes
        }
        if not changes:
            return sums
        projections = self._ops.linears(x, *(change.a for change in changes.values()))
        for (index, change), projected in zip(changes.items(), projections):
            sums[index] = self._ops.linear(projected, change.b, sums[index])
        return sums
