"""Records ops into a native program, so that a step is one call however many layers it has."""

import itertools
from collections.abc import Sequence

from qwenlet.backends.native import _core
from qwenlet.core.config import AttentionConfig, DeltaConfig
from qwenlet.core.ops import AttentionLayer, DeltaLayer, ExpertLayer


def attention_shape(config: AttentionConfig, kv_type: str, epsilon: float = 0.0) -> _core.AttentionShape:
    """An attention layer's sizes, as the core takes them."""
    return _core.AttentionShape(
        config.num_heads,
        config.num_kv_heads,
        config.head_size,
        config.rotary_size,
        config.gated,
        _core.KvType[kv_type],
        epsilon,
    )


def delta_shape(config: DeltaConfig, epsilon: float = 0.0) -> _core.DeltaShape:
    """A DeltaNet layer's sizes, as the core takes them."""
    return _core.DeltaShape(
        config.num_key_heads, config.num_value_heads, config.key_size, config.value_size, config.conv_width, epsilon
    )


class Slot:
    """A tensor while recording. Once the model's code has let go of it, later ops reuse its memory."""

    def __init__(self, number: int, free: list[int]) -> None:
        self.number = number
        self._free = free

    def __del__(self) -> None:
        self._free.append(self.number)


def _numbers(slots: Sequence[Slot]) -> list[int]:
    return [slot.number for slot in slots]


class Recorder:
    """Implements Ops. The first slots that it hands out are the program's inputs."""

    def __init__(self, program: _core.Program) -> None:
        self.program = program
        self._free: list[int] = []
        self._unused = itertools.count()

    def slot(self) -> Slot:
        """Returns the slot that was let go of last, or else a new one."""
        number = self._free.pop() if self._free else next(self._unused)
        return Slot(number, self._free)

    def norm(self, x: Slot, weight: _core.Buffer, epsilon: float, bias: _core.Buffer | None = None) -> Slot:
        out = self.slot()
        self.program.norm(x.number, weight, bias, epsilon, out.number)
        return out

    def linear(
        self,
        x: Slot,
        weight: _core.Weights,
        residual: Slot | None = None,
        bias: _core.Buffer | None = None,
        activation: str = "none",
    ) -> Slot:
        out = self.slot()
        residuals = [residual.number] if residual else []
        self.program.linear(x.number, [weight], residuals, bias, _core.Activation[activation], [out.number])
        return out

    def linears(self, x: Slot, *weights: _core.Weights) -> list[Slot]:
        outputs = [self.slot() for _ in weights]
        self.program.linear(x.number, weights, [], None, _core.Activation.none, _numbers(outputs))
        return outputs

    def swiglu(self, x: Slot, gate: _core.Weights, up: _core.Weights, residuals: Sequence[Slot] = ()) -> Slot:
        out = self.slot()
        # Two matrices with one output are a SwiGLU to the core.
        self.program.linear(x.number, [gate, up], _numbers(residuals), None, _core.Activation.none, [out.number])
        return out

    def attention(self, layer: AttentionLayer, q: Slot | None, k: Slot | None, v: Slot | None, rotation: Slot) -> Slot:
        out = self.slot()
        shape = attention_shape(layer.config, layer.kv_type, layer.epsilon)
        self.program.attention(
            shape=shape,
            page_offset=layer.index * shape.layer_bytes,
            q_norm=layer.q_norm,
            k_norm=layer.k_norm,
            q=q.number if q else None,
            k=k.number if k else None,
            v=v.number if v else None,
            rotation=rotation.number,
            out=out.number,
            distance_bias=layer.distance_bias,
        )
        return out

    def gated_delta(self, layer: DeltaLayer, qkv: Slot, z: Slot, alpha: Slot, beta: Slot) -> Slot:
        out = self.slot()
        shape = delta_shape(layer.config, layer.epsilon)
        vectors = [layer.conv, layer.decay_rate, layer.time_bias, layer.norm]
        inputs = _numbers([qkv, z, alpha, beta])
        self.program.gated_delta(shape, layer.index * shape.layer_bytes, vectors, inputs, out.number)
        return out

    def experts(
        self, layer: ExpertLayer, x: Slot, scores: Slot, shared: Slot, shared_gate: Slot, residual: Slot
    ) -> Slot:
        out = self.slot()
        spare = [self.slot(), self.slot()]  # the op's working memory
        inputs = _numbers([x, scores, shared, shared_gate, residual])
        stacks = [layer.gate, layer.up, layer.down]
        self.program.experts(layer.config.num_used, stacks, inputs, _numbers(spare), out.number)
        return out

    def logits(self, x: Slot, head: _core.Weights, shortlists: int) -> Slot:
        out = self.slot()
        spare = self.slot()  # the op's working memory
        self.program.logits(x.number, head, shortlists, spare.number, out.number)
        return out

    def take_rows(self, sources: Sequence[Slot], indices: int) -> Slot:
        out = self.slot()
        self.program.take_rows(_numbers(sources), indices, out.number)
        return out

    def join_columns(self, left: Slot, right: Slot) -> Slot:
        out = self.slot()
        self.program.join_columns(left.number, right.number, out.number)
        return out
