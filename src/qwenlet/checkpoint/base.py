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
WHAT_RUNS = "qwenlet runs Qwen3.5, Qwen3, Llama and SmolLM3 models; try `-m 4b`."

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Checkpoint:
    """A model's settings, and tensors that are still in their files."""

    config: ModelConfig
    tensors: Mapping[str, StoredTensor]  # as config.tensor_shapes() names them, in GGUF's conventions
    paths: list[Path]  # of the weights
    load_tokenizer: Callable[[], Tokenizer]
    chat_template: str | None  # None for a Base model
    sampling: Mapping[str, float] = field(default_factory=dict)  # what its publisher suggests
    title: str = ""  # what it calls itself
    from_gguf: bool = False

    def content_sample(self, *more: object) -> str:
        """A hash of the settings and of one row of each tensor, which any training changes."""
        digest = xxhash.xxh3_128(repr((self.config, *more)).encode())
        for name, tensor in self.tensors.items():
            digest.update(f"{name} {tensor.type.name}".encode() + tensor.read(0, 1).tobytes())
        return digest.hexdigest()

    def fingerprint(self) -> str:
        """A content sample that also changes whenever a file is written."""
        stats = [path.stat() for path in self.paths]
        return self.content_sample([(stat.st_size, stat.st_mtime_ns) for stat in stats])

    def without_mtp(self) -> "Checkpoint":
        """The same model with no MTP head."""
        config = replace(self.config, has_mtp=False)
        return replace(self, config=config, tensors={name: self.tensors[name] for name in config.tensor_shapes()})


class TensorInventory:
    """The tensors in a model's files. It remembers which were taken, so that none is left out unnoticed."""

    def __init__(self, source: Path, tensors: Mapping[str, StoredTensor]) -> None:
        self.source = source
        self.tensors = dict(tensors)
        self._taken: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def take(self, name: str, shape: Shape) -> StoredTensor:
        """Returns a tensor, which must be there and have this shape."""
        self._taken.add(name)
        return require_shape(self.source, name, self.tensors.get(name), shape)

    def left_over(self) -> list[str]:
        """The names of those that nobody has taken."""
        return [name for name in self.tensors if name not in self._taken]


def foreign(source: Path, architecture: object) -> ModelError:
    """The error for a model of another architecture."""
    return ModelError(f"{source} holds a model of the kind {architecture!r:.60}. {WHAT_RUNS}")


def require_shape(source: Path, name: str, tensor: StoredTensor | None, shape: Shape) -> StoredTensor:
    """Returns the tensor in this shape, or raises ModelError if it is missing or has other rows."""
    if tensor is None:
        raise ModelError(f"{source} lacks the tensor {name}. Download the whole model again.")
    if tensor.shape[-1] == shape[-1] and tensor.num_rows == math.prod(shape[:-1]):
        return replace(tensor, shape=shape)  # a stack of experts, or a matrix of one row saved as a vector
    raise ModelError(f"In {source}, {name} has the shape {tensor.shape} and should have {shape}. Download it again.")


def layer_count(value: object) -> int:
    """Returns a number of layers that is small enough to loop over. Use it inside `reading_settings`."""
    if not (isinstance(value, int) and 0 < value <= MAX_LAYERS):
        raise ValueError(f"{value!r:.40} layers")
    return value


@contextmanager
def reading_settings(source: Path) -> Iterator[None]:
    """Turns a setting that is absent or of the wrong type, as in any stranger's file, into a ModelError."""
    try:
        yield
    except Error:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        problem = "lacks the setting" if isinstance(error, KeyError) else "has a bad setting:"
        raise ModelError(f"{source} {problem} {error!s:.200}. Download it again.") from error
