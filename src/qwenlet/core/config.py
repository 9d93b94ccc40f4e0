"""A model's dimensions, whatever file they came from.

Stored files are found by a hash of `repr(ModelConfig)`, so these classes keep their names and their fields' order.
A new setting goes into a subclass, which leaves every other model's hash as it is.
"""

from dataclasses import dataclass, fields

from qwenlet.core.errors import ModelError

KV_TYPES = ("f16", "q8", "f32")
LLAMA_LIKE = ("llama", "smollm3")  # no norms on queries and keys, whose rows llama.cpp stores in another order
LARGEST_SIZE = 1 << 24

Shapes = dict[str, tuple[int, ...]]


def _check_sizes(config: object, head_fields: tuple[str, ...]) -> None:
    """Checks every whole-number field of a config, and that the kernels can run the head sizes among them."""
    for field in fields(config):  # type: ignore[arg-type]
        value = getattr(config, field.name)
        if field.type is int and not (type(value) is int and 0 < value <= LARGEST_SIZE):
            raise ModelError(f"The model's {field.name} is {value!r}, which cannot be right. Download it again.")
        if field.name in head_fields and (value % 16 or value > 512):
            raise ModelError(f"The model's {field.name} is {value}; qwenlet runs multiples of 16 up to 512.")


@dataclass(frozen=True)
class AttentionConfig:
    """The heads of an attention layer."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    rotary_size: int  # the leading dimensions of a head, which are rotated
    gated: bool  # each query head is followed by a gate for its output
    qk_norm: bool

    def __post_init__(self) -> None:
        _check_sizes(self, ("head_size",))
        if self.num_heads % self.num_kv_heads or self.rotary_size % 2 or self.rotary_size > self.head_size:
            raise ModelError(f"The model's attention sizes do not fit together ({self}). Download it again.")


@dataclass(frozen=True)
class DeltaConfig:
    """The heads of a gated DeltaNet layer."""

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
        """The width of the convolution: queries, keys and values."""
        return 2 * self.key_width + self.value_width


@dataclass(frozen=True)
class ExpertConfig:
    """The routed experts of a mixture."""

    num_experts: int
    num_used: int  # by each token, beside the shared one
    ffn_size: int

    def __post_init__(self) -> None:
        _check_sizes(self, ())
        if self.num_used > self.num_experts or self.ffn_size % 32:
            raise ModelError(f"The model's experts do not fit together ({self}); their width must be a multiple of 32.")


@dataclass(frozen=True)
class RopeConfig:
    """The frequencies of the rotary position embedding."""

    base: float
    trained_context: int
    yarn_factor: float = 1.0
    divisors: tuple[float, ...] = ()  # one per frequency, as Llama 3 has

    def __post_init__(self) -> None:
        _check_sizes(self, ())
        if not (self.base > 1 and self.yarn_factor >= 1):
            raise ModelError(f"The model's rope settings cannot be right ({self}). Download it again.")

    def rotates(self, layer: int) -> bool:
        """Whether a layer's queries and keys are rotated."""
        return True


@dataclass(frozen=True)
class SkippingRopeConfig(RopeConfig):
    """The same where some layers have no position embedding, as in SmolLM3."""

    skipped_layers: tuple[int, ...] = ()

    def rotates(self, layer: int) -> bool:
        return layer not in self.skipped_layers


@dataclass(frozen=True)
class ModelConfig:
    """The text model."""

    architecture: str  # qwen35, qwen3, llama or smollm3
    vocab_size: int
    hidden_size: int
    ffn_size: int
    context: int
    epsilon: float
    recurrent: tuple[bool, ...]  # per layer: DeltaNet, or else attention
    attention: AttentionConfig
    delta: DeltaConfig | None
    rope: RopeConfig
    tied: bool  # the output head is the table of embeddings
    has_mtp: bool
    experts: ExpertConfig | None = None  # then `ffn_size` is the shared expert's

    def __post_init__(self) -> None:
        _check_sizes(self, ())
        unit = 32 if self.experts else 16
        if self.hidden_size % unit:
            raise ModelError(f"The model's width is {self.hidden_size}; qwenlet runs multiples of {unit}.")
        if not self.recurrent or not 0 < self.epsilon < 1:
            raise ModelError("The model's number of layers or its norm epsilon cannot be right. Download it again.")

    @property
    def num_layers(self) -> int:
        return len(self.recurrent)

    @property
    def head_name(self) -> str:
        """The name of the tensor that gives the logits."""
        return "token_embd" if self.tied else "output"

    @property
    def ffn_ending(self) -> str:
        """What ends the names of the feed-forward matrices that every token uses."""
        return "_shexp" if self.experts else ""

    def share_used(self, name: str) -> float:
        """How much of a tensor one token's products touch."""
        if self.experts and name.endswith("_exps"):
            return self.experts.num_used / self.experts.num_experts
        return 1

    def tensor_shapes(self) -> Shapes:
        """Every tensor in the order of use, by its GGUF name without `.weight`. The MTP layer follows the last."""
        width = self.hidden_size
        shapes: Shapes = {}
        if not self.tied:
            shapes["token_embd"] = (self.vocab_size, width)
        for index, recurrent in enumerate(self.recurrent):
            shapes |= self._layer_shapes(index, recurrent)
        shapes["output_norm"] = (width,)
        shapes[self.head_name] = (self.vocab_size, width)
        if self.has_mtp:
            prefix = f"blk.{self.num_layers}.nextn"
            for norm in ("enorm", "hnorm", "shared_head_norm"):
                shapes[f"{prefix}.{norm}"] = (width,)
            shapes[f"{prefix}.eh_proj"] = (width, 2 * width)
            shapes |= self._layer_shapes(self.num_layers, recurrent=False)
        return shapes

    def _layer_shapes(self, index: int, recurrent: bool) -> Shapes:
        mixer = self._delta_shapes(self.delta) if recurrent and self.delta else self._attention_shapes()
        shapes = {
            "attn_norm": (self.hidden_size,),
            **mixer,
            "post_attention_norm": (self.hidden_size,),
            **self._ffn_shapes(),
        }
        return {f"blk.{index}.{name}": shape for name, shape in shapes.items()}

    def _delta_shapes(self, delta: DeltaConfig) -> Shapes:
        width = self.hidden_size
        return {
            "attn_qkv": (delta.channels, width),
            "attn_gate": (delta.value_width, width),
            "ssm_alpha": (delta.num_value_heads, width),
            "ssm_beta": (delta.num_value_heads, width),
            "ssm_a": (delta.num_value_heads,),
            "ssm_dt": (delta.num_value_heads,),
            "ssm_conv1d": (delta.channels, delta.conv_width),
            "ssm_norm": (delta.value_size,),
            "ssm_out": (width, delta.value_width),
        }

    def _attention_shapes(self) -> Shapes:
        width = self.hidden_size
        attention = self.attention
        query_width = attention.num_heads * attention.head_size
        kv_width = attention.num_kv_heads * attention.head_size
        shapes: Shapes = {
            "attn_q": (2 * query_width if attention.gated else query_width, width),
            "attn_k": (kv_width, width),
            "attn_v": (kv_width, width),
            "attn_output": (width, query_width),
        }
        if attention.qk_norm:
            shapes["attn_q_norm"] = (attention.head_size,)
            shapes["attn_k_norm"] = (attention.head_size,)
        return shapes

    def _ffn_shapes(self) -> Shapes:
        width = self.hidden_size
        shared: Shapes = {
            f"ffn_gate{self.ffn_ending}": (self.ffn_size, width),
            f"ffn_up{self.ffn_ending}": (self.ffn_size, width),
            f"ffn_down{self.ffn_ending}": (width, self.ffn_size),
        }
        experts = self.experts
        if not experts:
            return shared
        return {
            "ffn_gate_inp": (experts.num_experts, width),
            "ffn_gate_inp_shexp": (1, width),
            **shared,
            "ffn_gate_exps": (experts.num_experts * experts.ffn_size, width),
            "ffn_up_exps": (experts.num_experts * experts.ffn_size, width),
            "ffn_down_exps": (experts.num_experts * width, experts.ffn_size),
        }


def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Whether a tensor takes part in matrix products. The others stay in F32."""
    return len(shape) == 2 and not name.endswith("ssm_conv1d")
