"""What a loaded model says about itself."""

from collections.abc import Mapping
from dataclasses import dataclass

from qwenlet.core.config import ModelConfig
from qwenlet.runtime.memory import MemoryPlan


@dataclass(frozen=True)
class ModelFacts:
    """What stays the same while a model is loaded."""

    config: ModelConfig
    memory: MemoryPlan
    tensor_bytes: Mapping[str, int]  # by the tensor's name
    num_tokens: int  # that can be generated; the rest of the vocabulary pads the embedding
    is_base: bool  # it has no chat format
    kernels: str  # what does the arithmetic, for people
    threads: int

    @property
    def context(self) -> int:
        return self.config.context


@dataclass(frozen=True)
class EngineStats:
    """What a model's engine is doing now, and has done so far."""

    num_running: int
    num_waiting: int
    cache_bytes: int
    num_drafted: int
    num_accepted: int
    kernel_seconds: float
