"""The layers of Qwen3.5. Llama, SmolLM3 and Qwen3 are the case with attention only."""

from collections.abc import Mapping

import numpy as np

from qwenlet.core.config import DeltaConfig, ModelConfig, is_matrix
from qwenlet.core.ops import AttentionLayer, Backend, DeltaLayer, ExpertLayer, Matrix, Ops, Tensor, Vector
from qwenlet.core.tensors import StoredTensor


class Layers:
    """Holds a model's weights on a backend, and states its layers as ops.

    Weights follow GGUF's names and conventions: norms have their 1 added, and value heads are tiled.
    """

    def __init__(self, backend: Backend, config: ModelConfig, stored: Mapping[str, StoredTensor], kv_type: str) -> None:
        self.config = config
        self._kv_type = kv_type
        shapes = config.tensor_shapes()
        matrix_names = [name for name, shape in shapes.items() if is_matrix(name, shape)]
        if not config.tied:
            matrix_names.remove("token_embd")  # only a few of its rows are ever needed, so it stays in its file
        matrices = backend.matrices([stored[name] for name in matrix_names])
        self._weights = dict(zip(matrix_names, matrices))
        for name, shape in shapes.items():
            if not is_matrix(name, shape):
                self._weights[name] = backend.vector(stored[name].floats().T)  # a convolution is [width, channels]
        self.head = self._weights[config.head_name]
        self.embedding = self._weights.get("token_embd", stored["token_embd"])
        angle_zero = np.repeat(np.array([1, 0], np.float32), config.attention.rotary_size // 2)  # cosines, then sines
        self._angle_zero = backend.vector(angle_zero)
        self._zeros = backend.vector(np.zeros_like(angle_zero))

    def matrix(self, name: str) -> Matrix:
        """Returns a loaded matrix by its name, or None."""
        return self._weights.get(name)

    def trunk(self, ops: Ops, x: Tensor, rotation: Tensor) -> Tensor:
        """Takes embeddings through every layer and the last norm."""
        for layer in range(self.config.num_layers):
            x = self._layer(ops, layer, x, rotation)
        return ops.norm(x, self._weights["output_norm"], self.config.epsilon)

    def fill_caches(self, ops: Ops, x: Tensor, rotation: Tensor) -> None:
        """Like `trunk` when its output is not wanted: a last layer of attention only writes its keys and values."""
        last = self.config.num_layers - 1
        for layer in range(last):
            x = self._layer(ops, layer, x, rotation)
        if self.config.recurrent[last]:
            self._layer(ops, last, x, rotation)
        else:
            self._write_keys_and_values(ops, last, x, rotation)

    def mtp(self, ops: Ops, embedded: Tensor, previous: Tensor, rotation: Tensor) -> Tensor:
        """From a token and the model's output for the token before it, predicts this token's output."""
        layer = self.config.num_layers
        x = self._layer(ops, layer, self._mtp_input(ops, embedded, previous), rotation)
        return self._norm(ops, x, layer, "nextn.shared_head_norm")

    def fill_mtp(self, ops: Ops, embedded: Tensor, previous: Tensor, rotation: Tensor) -> None:
        """Writes the MTP layer's keys and values, which takes only three small products."""
        self._write_keys_and_values(ops, self.config.num_layers, self._mtp_input(ops, embedded, previous), rotation)

    def _write_keys_and_values(self, ops: Ops, layer: int, x: Tensor, rotation: Tensor) -> None:
        normed = self._norm(ops, x, layer, "attn_norm")
        k, v = ops.linears(normed, *self._parts(layer, "attn_k", "attn_v"))
        ops.attention(self._attention_layer(layer), None, k, v, self._rotation(ops, layer, rotation))

    def _mtp_input(self, ops: Ops, embedded: Tensor, previous: Tensor) -> Tensor:
        layer = self.config.num_layers
        joined = ops.join_columns(
            self._norm(ops, embedded, layer, "nextn.enorm"),
            self._norm(ops, previous, layer, "nextn.hnorm"),
        )
        return ops.linear(joined, self._part(layer, "nextn.eh_proj"))

    def _layer(self, ops: Ops, layer: int, x: Tensor, rotation: Tensor) -> Tensor:
        is_recurrent = layer < self.config.num_layers and self.config.recurrent[layer]
        if is_recurrent and self.config.delta:
            x = self._delta_net(ops, layer, x, self.config.delta)
        else:
            x = self._attention(ops, layer, x, rotation)
        return self._feed_forward(ops, layer, x)

    def _delta_net(self, ops: Ops, layer: int, x: Tensor, config: DeltaConfig) -> Tensor:
        normed = self._norm(ops, x, layer, "attn_norm")
        qkv, z, alpha, beta = ops.linears(normed, *self._parts(layer, "attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta"))
        delta = DeltaLayer(
            config=config,
            epsilon=self.config.epsilon,
            index=self.config.recurrent[:layer].count(True),
            conv=self._part(layer, "ssm_conv1d"),
            decay_rate=self._part(layer, "ssm_a"),
            time_bias=self._part(layer, "ssm_dt"),
            norm=self._part(layer, "ssm_norm"),
        )
        mixed = ops.gated_delta(delta, qkv, z, alpha, beta)
        return ops.linear(mixed, self._part(layer, "ssm_out"), residual=x)

    def _attention(self, ops: Ops, layer: int, x: Tensor, rotation: Tensor) -> Tensor:
        normed = self._norm(ops, x, layer, "attn_norm")
        q, k, v = ops.linears(normed, *self._parts(layer, "attn_q", "attn_k", "attn_v"))
        attended = ops.attention(self._attention_layer(layer), q, k, v, self._rotation(ops, layer, rotation))
        return ops.linear(attended, self._part(layer, "attn_output"), residual=x)

    def _rotation(self, ops: Ops, layer: int, rotation: Tensor) -> Tensor:
        """A layer without rope turns by the angle 0, which a norm with no weight gives each token as its bias."""
        if self.config.rope.rotates(layer):
            return rotation
        return ops.norm(rotation, self._zeros, self.config.epsilon, bias=self._angle_zero)

    def _attention_layer(self, layer: int) -> AttentionLayer:
        return AttentionLayer(
            config=self.config.attention,
            epsilon=self.config.epsilon,
            kv_type=self._kv_type,
            index=self.config.recurrent[:layer].count(False),
            q_norm=self._weights.get(f"blk.{layer}.attn_q_norm"),
            k_norm=self._weights.get(f"blk.{layer}.attn_k_norm"),
        )

    def _feed_forward(self, ops: Ops, layer: int, x: Tensor) -> Tensor:
        normed = self._norm(ops, x, layer, "post_attention_norm")
        ending = self.config.ffn_ending
        gate, up, down = self._parts(layer, f"ffn_gate{ending}", f"ffn_up{ending}", f"ffn_down{ending}")
        if not self.config.experts:
            return ops.linear(ops.swiglu(normed, gate, up), down, residual=x)
        scores, shared_gate = ops.linears(normed, *self._parts(layer, "ffn_gate_inp", "ffn_gate_inp_shexp"))
        shared = ops.linear(ops.swiglu(normed, gate, up), down)
        experts = ExpertLayer(self.config.experts, *self._parts(layer, "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"))
        return ops.experts(experts, normed, scores, shared, shared_gate, residual=x)

    def _norm(self, ops: Ops, x: Tensor, layer: int, name: str) -> Tensor:
        return ops.norm(x, self._part(layer, name), self.config.epsilon)

    def _part(self, layer: int, name: str) -> Matrix | Vector:
        return self._weights[f"blk.{layer}.{name}"]

    def _parts(self, layer: int, *names: str) -> list[Matrix | Vector]:
        return [self._part(layer, name) for name in names]
