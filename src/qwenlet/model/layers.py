"""The layers of Qwen3.5. Llama and Qwen3 are the case with attention only."""

from collections.abc import Mapping

from qwenlet.core.config import ModelConfig, is_matrix
from qwenlet.core.ops import AttentionLayer, Backend, DeltaLayer, ExpertLayer, Matrix, Ops, Tensor
from qwenlet.core.tensors import StoredTensor


class Layers:
    """Weights follow GGUF's names and conventions: norms have their 1 added and value heads are tiled."""

    def __init__(self, backend: Backend, config: ModelConfig, stored: Mapping[str, StoredTensor], kv_type: str) -> None:
        self.config, self._kv_type = config, kv_type
        shapes = config.tensor_shapes()
        names = [name for name, shape in shapes.items() if is_matrix(name, shape)]
        if not config.tied:
            names.remove("token_embd")  # only a few of its rows are ever needed, so it stays in its file
        self._weights = dict(zip(names, backend.matrices([stored[name] for name in names])))
        self._weights |= {n: backend.vector(stored[n].floats().T) for n, s in shapes.items() if not is_matrix(n, s)}
        self.head = self._weights[config.head_name]
        self.embedding = self._weights.get("token_embd", stored["token_embd"])

    def matrix(self, name: str) -> Matrix:
        return self._weights.get(name)

    def trunk(self, ops: Ops, x: Tensor, rotation: Tensor) -> Tensor:
        for layer in range(self.config.num_layers):
            x = self._layer(ops, layer, x, rotation)
        return self._norm(ops, x, "output_norm")

    def mtp(self, ops: Ops, embedded: Tensor, previous: Tensor, rotation: Tensor) -> Tensor:
        """From a token and the model's output for the token before it, a stand-in for this token's output."""
        layer = self.config.num_layers
        x = self._layer(ops, layer, self._mtp_input(ops, embedded, previous), rotation)
        return self._norm(ops, x, f"blk.{layer}.nextn.shared_head_norm")

    def fill_mtp(self, ops: Ops, embedded: Tensor, previous: Tensor, rotation: Tensor) -> None:
        """Writes the MTP layer's keys and values, which takes only three small products."""
        layer, w = self.config.num_layers, self._weights
        x = self._norm(ops, self._mtp_input(ops, embedded, previous), f"blk.{layer}.attn_norm")
        k, v = ops.linears(x, w[f"blk.{layer}.attn_k"], w[f"blk.{layer}.attn_v"])
        ops.attention(self._attention_layer(layer), None, k, v, rotation)

    def _mtp_input(self, ops: Ops, embedded: Tensor, previous: Tensor) -> Tensor:
        at = f"blk.{self.config.num_layers}.nextn."
        joined = ops.join_columns(self._norm(ops, embedded, at + "enorm"), self._norm(ops, previous, at + "hnorm"))
        return ops.linear(joined, self._weights[at + "eh_proj"])

    def _layer(self, ops: Ops, layer: int, x: Tensor, rotation: Tensor) -> Tensor:
        at, w, config = f"blk.{layer}.", self._weights, self.config
        normed = self._norm(ops, x, at + "attn_norm")
        if config.delta and layer < config.num_layers and config.recurrent[layer]:
            inputs = ops.linears(
                normed, w[at + "attn_qkv"], w[at + "attn_gate"], w[at + "ssm_alpha"], w[at + "ssm_beta"]
            )
            vectors = w[at + "ssm_conv1d"], w[at + "ssm_a"], w[at + "ssm_dt"], w[at + "ssm_norm"]
            delta = DeltaLayer(config.delta, config.epsilon, sum(config.recurrent[:layer]), *vectors)
            x = ops.linear(ops.gated_delta(delta, *inputs), w[at + "ssm_out"], residual=x)
        else:
            q, k, v = ops.linears(normed, w[at + "attn_q"], w[at + "attn_k"], w[at + "attn_v"])
            attended = ops.attention(self._attention_layer(layer), q, k, v, rotation)
            x = ops.linear(attended, w[at + "attn_output"], residual=x)
        normed = self._norm(ops, x, at + "post_attention_norm")
        gate, up, down = (w[f"{at}ffn_{part}{config.ffn_ending}"] for part in ("gate", "up", "down"))
        if not config.experts:
            return ops.linear(ops.swiglu(normed, gate, up), down, residual=x)
        scores, shared_gate = ops.linears(normed, w[at + "ffn_gate_inp"], w[at + "ffn_gate_inp_shexp"])
        experts = ExpertLayer(config.experts, *(w[f"{at}ffn_{part}_exps"] for part in ("gate", "up", "down")))
        return ops.experts(experts, normed, scores, ops.linear(ops.swiglu(normed, gate, up), down), shared_gate, x)

    def _attention_layer(self, layer: int) -> AttentionLayer:
        config = self.config
        norms = self._weights.get(f"blk.{layer}.attn_q_norm"), self._weights.get(f"blk.{layer}.attn_k_norm")
        return AttentionLayer(
            config.attention, config.epsilon, self._kv_type, config.recurrent[:layer].count(False), *norms
        )

    def _norm(self, ops: Ops, x: Tensor, name: str) -> Tensor:
        return ops.norm(x, self._weights[name], self.config.epsilon)
