"""A model's dimensions, whatever file they came from."""

from dataclasses import dataclass, fields

from qwenlet.core.errors import ModelError

KV_TYPES = ("f16", "q8", "f32")


def _check_sizes(config: object, head_fields: tuple[str, ...]) -> None:
    for field in fields(config):  # type: ignore[arg-type]
        value = getattr(config, field.name)
        if field.type is int and not (type(value) is int and 0 < value <= 1 << 24):
            raise ModelError(f"The model's {field.name} is {value!r}, which cannot be right. Download it again.")
        if field.name in head_fields and (value % 16 or value > 512):
            raise ModelError(f"The model's {field.name} is {value}; qwenlet runs multiples of 16 up to 512.")


@dataclass(frozen=True)
class AttentionConfig:
    num_heads: int
    num_kv_heads: int
    head_size: int
    rotary_size: int
    gated: bool
    qk_norm: bool

    def __post_init__(self) -> None:
        _check_sizes(self, ("head_size",))
        if self.num_heads % self.num_kv_heads or self.rotary_size % 2 or self.rotary_size > self.head_size:
            raise ModelError(f"The model's attention sizes do not fit together ({self}). Download it again.")


@dataclass(frozen=True)
class DeltaConfig:
    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    conv_width: int

    def __post_init__(self) -> None:
        _check_sizes(self, ("key_size", "value_size"))
        if self.num_value_heads % self.num_key_heads or self.conv_width > 4:
            raise ModelError(f"The model's DeltaNet sizes do not fit together ({self}). Download it again.")

    @property
    def key_width(self) -> int:
        return self.num_key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.num_value_heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.key_width + self.value_width


@dataclass(frozen=True)
class ExpertConfig:
    num_experts: int
    num_used: int  # by each token, beside the shared one
    ffn_size: int

    def __post_init__(self) -> None:
        _check_sizes(self, ())
        if self.num_used > self.num_experts or self.ffn_size % 32:
            raise ModelError(f"The model's experts do not fit together ({self}); their width must be a multiple of 32.")


@dataclass(frozen=True)
class RopeConfig:
    base: float
    trained_context: int
    yarn_factor: float = 1.0
    divisors: tuple[float, ...] = ()  # one per frequency, as Llama 3 has

    def __post_init__(self) -> None:
        _check_sizes(self, ())
        if not (self.base > 1 and self.yarn_factor >= 1):
            raise ModelError(f"The model's rope settings cannot be right ({self}). Download it again.")


@dataclass(frozen=True)
class ModelConfig:
    architecture: str  # qwen35, qwen3 or llama
    vocab_size: int
    hidden_size: int
    ffn_size: int
    context: int
    epsilon: float
    recurrent: tuple[bool, ...]  # per layer: DeltaNet, or else attention
    attention: AttentionConfig
    delta: DeltaConfig | None
    rope: RopeConfig
    tied: bool
    has_mtp: bool
    experts: ExpertConfig | None = None  # then `ffn_size` is the shared expert's

    def __post_init__(self) -> None:
        _check_sizes(self, ())
        if self.hidden_size % (unit := 32 if self.experts else 16):
            raise ModelError(f"The model's width is {self.hidden_size}; qwenlet runs multiples of {unit}.")
        if not self.recurrent or not 0 < self.epsilon < 1:
            raise ModelError("The model's number of layers or its norm epsilon cannot be right. Download it again.")

    @property
    def num_layers(self) -> int:
        return len(self.recurrent)

    @property
    def head_name(self) -> str:
        return "token_embd" if self.tied else "output"

    @property
    def ffn_ending(self) -> str:
        return "_shexp" if self.experts else ""

    def share_used(self, name: str) -> float:
        """How much of a tensor one token's products touch."""
        return self.experts.num_used / self.experts.num_experts if self.experts and name.endswith("_exps") else 1

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor in the order of use, by its GGUF name without `.weight`. The MTP layer follows the last."""
        width, table = self.hidden_size, (self.vocab_size, self.hidden_size)
        shapes: dict[str, tuple[int, ...]] = {} if self.tied else {"token_embd": table}
        for index, recurrent in enumerate(self.recurrent):
            shapes |= self._layer_shapes(index, recurrent)
        shapes |= {"output_norm": (width,), self.head_name: table}
        if self.has_mtp:
            prefix = f"blk.{self.num_layers}.nextn"
            shapes |= {f"{prefix}.{norm}": (width,) for norm in ("enorm", "hnorm", "shared_head_norm")}
            shapes |= {f"{prefix}.eh_proj": (width, 2 * width)} | self._layer_shapes(self.num_layers, False)
        return shapes

    def _layer_shapes(self, index: int, recurrent: bool) -> dict[str, tuple[int, ...]]:
        width, attention, delta = self.hidden_size, self.attention, self.delta
        shapes: dict[str, tuple[int, ...]] = {"attn_norm": (width,)}
        if recurrent and delta:
            heads = delta.num_value_heads
            shapes |= {"attn_qkv": (delta.channels, width), "attn_gate": (delta.value_width, width)}
            shapes |= {"ssm_alpha": (heads, width), "ssm_beta": (heads, width), "ssm_a": (heads,), "ssm_dt": (heads,)}
            shapes |= {"ssm_conv1d": (delta.channels, delta.conv_width), "ssm_norm": (delta.value_size,)}
            shapes |= {"ssm_out": (width, delta.value_width)}
        else:
            queries, keys = attention.num_heads * attention.head_size, attention.num_kv_heads * attention.head_size
            shapes |= {"attn_q": (queries * (1 + attention.gated), width), "attn_k": (keys, width)}
            shapes |= {"attn_v": (keys, width), "attn_output": (width, queries)}
            if attention.qk_norm:
                shapes |= {"attn_q_norm": (attention.head_size,), "attn_k_norm": (attention.head_size,)}
        shapes["post_attention_norm"] = (width,)
        if self.experts:
            count, inner = self.experts.num_experts, self.experts.ffn_size
            shapes |= {"ffn_gate_inp": (count, width), "ffn_gate_inp_shexp": (1, width)}
        end = self.ffn_ending
        shapes |= {f"ffn_gate{end}": (self.ffn_size, width), f"ffn_up{end}": (self.ffn_size, width)}
        shapes[f"ffn_down{end}"] = (width, self.ffn_size)
        if self.experts:
            shapes |= {"ffn_gate_exps": (count * inner, width), "ffn_up_exps": (count * inner, width)}
            shapes["ffn_down_exps"] = (count * width, inner)
        return {f"blk.{index}.{name}": shape for name, shape in shapes.items()}


def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Whether a tensor takes part in matrix products. The others stay in F32."""
    return len(shape) == 2 and not name.endswith("ssm_conv1d")
