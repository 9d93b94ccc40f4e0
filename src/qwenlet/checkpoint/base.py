"""A model as its files describe it, in one shape for every format."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import xxhash

from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.core.config import ModelConfig
from qwenlet.core.errors import Error, ModelError
from qwenlet.core.tensors import StoredTensor

MAX_LAYERS = 1024


@dataclass(frozen=True)
class Checkpoint:
    config: ModelConfig
    tensors: Mapping[str, StoredTensor]  # as config.tensor_shapes() names them, in GGUF's conventions
    paths: list[Path]  # of the weights
    load_tokenizer: Callable[[], Tokenizer]
    chat_template: str | None  # None for a Base model
    sampling: Mapping[str, float] = field(default_factory=dict)  # what its publisher suggests

    def content_sample(self, *more: object) -> str:
        """A hash of the settings and of one row of each tensor, which any training changes."""
        digest = xxhash.xxh3_128(repr((self.config, *more)).encode())
        for name, tensor in self.tensors.items():
            digest.update(f"{name} {tensor.type.name}".encode() + tensor.read(0, 1).tobytes())
        return digest.hexdigest()

    def fingerprint(self) -> str:
        """Also changes whenever a file is written."""
        return self.content_sample([(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, self.paths)])

    def without_mtp(self) -> "Checkpoint":
        config = replace(self.config, has_mtp=False)
        return replace(self, config=config, tensors={name: self.tensors[name] for name in config.tensor_shapes()})


def foreign(source: Path, architecture: object) -> ModelError:
    return ModelError(
        f"{source} holds a model of the kind {architecture!r:.60}. qwenlet runs Qwen3.5, Qwen3 and Llama "
        "models; try `-m 4b`."
    )


def require_shape(source: Path, name: str, tensor: StoredTensor | None, shape: tuple[int, ...]) -> StoredTensor:
    if tensor is None:
        raise ModelError(f"{source} lacks the tensor {name}. Download the whole model again.")
    if tensor.shape[-1] == shape[-1] and tensor.num_rows == math.prod(shape[:-1]):
        return replace(tensor, shape=shape)  # a stack of experts, or a matrix of one row saved as a vector
    raise ModelError(f"In {source}, {name} has the shape {tensor.shape} and should have {shape}. Download it again.")


def layer_count(value: object) -> int:
    if not (isinstance(value, int) and 0 < value <= MAX_LAYERS):
        raise ValueError(f"{value!r:.40} layers")
    return value


@contextmanager
def reading_settings(source: Path) -> Iterator[None]:
    """Settings in a stranger's file can be absent or of any type."""
    try:
        yield
    except Error:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        problem = "lacks the setting" if isinstance(error, KeyError) else "has a bad setting:"
        raise ModelError(f"{source} {problem} {error!s:.200}. Download it again.") from error
