"""Predicts the memory that a model takes."""

from dataclasses import dataclass

from qwenlet.checkpoint.base import Checkpoint
from qwenlet.core.batch import PAGE_TOKENS, pages_for
from qwenlet.core.config import ModelConfig, is_matrix
from qwenlet.core.ops import Backend
from qwenlet.engine.chunks import CHUNK_TOKENS
from qwenlet.engine.reuse import fallback_marks
from qwenlet.model.decoder import DRAFT_HEAD_ROWS, mirror_bytes, sequence_bytes

PYTHON_BYTES = 90 * 10**6
TOKENIZER_BYTES_PER_ENTRY = 700
TOKENIZING_BYTES_PER_TOKEN = 60  # a prompt's text, and its ids in the request and in each snapshot
THREAD_BYTES = 10**6


@dataclass(frozen=True)
class MemoryPlan:
    """The sizes of a model's parts, in bytes."""

    weights: int
    runtime: int  # Python, the tokenizer and one step's activations
    page: int  # of the KV cache
    state: int  # the recurrent state of one sequence
    mirror: int = 0  # for each page of a running sequence, on a device that needs its KV cache in one piece

    def sequence(self, num_tokens: int) -> int:
        """The KV cache and the recurrent state of one running sequence."""
        return self.state + pages_for(num_tokens) * (self.page + self.mirror)

    def tokens_within(self, cache_budget: int) -> int:
        """The length of the longest sequence that this budget holds."""
        return max(cache_budget - self.state, 0) // (self.page + self.mirror) * PAGE_TOKENS

    def snapshots(self, num_tokens: int) -> int:
        """What the prefix cache adds during the prefill of one prompt."""
        return self.state * (2 + len(fallback_marks(0, num_tokens)))

    def conversation(self, num_tokens: int) -> int:
        """The whole process, with one prompt of this length."""
        cache = self.sequence(num_tokens) + self.snapshots(num_tokens)
        return self.weights + self.runtime + cache + TOKENIZING_BYTES_PER_TOKEN * num_tokens

    def ceiling(self, cache_budget: int) -> int:
        """The whole process when running requests and snapshots fill this cache budget, with no vision tower."""
        return self.weights + self.runtime + cache_budget


def plan_memory(backend: Backend, checkpoint: Checkpoint, kv_type: str) -> MemoryPlan:
    """Works out the plan from the checkpoint's header, without loading any weights."""
    config = checkpoint.config
    tokenizer = TOKENIZER_BYTES_PER_ENTRY * config.vocab_size
    runtime = PYTHON_BYTES + tokenizer + _activation_bytes(config) + THREAD_BYTES * backend.threads
    page, state = sequence_bytes(backend, config, kv_type)
    return MemoryPlan(_weight_bytes(backend, checkpoint), runtime, page, state, mirror_bytes(backend, config, kv_type))


def _weight_bytes(backend: Backend, checkpoint: Checkpoint) -> int:
    config = checkpoint.config
    sizes = {
        name: backend.matrix_bytes(tensor) if is_matrix(name, tensor.shape) else tensor.size_bytes
        for name, tensor in checkpoint.tensors.items()
    }
    total = sum(sizes.values())
    if not config.tied:  # the embedding then stays on disk
        total -= sizes["token_embd"]
    if config.has_mtp:  # drafts come from a copy of some rows of the head
        num_rows = checkpoint.tensors[config.head_name].num_rows
        total += sizes[config.head_name] * min(DRAFT_HEAD_ROWS, config.vocab_size) // num_rows
    return total


def _activation_bytes(config: ModelConfig) -> int:
    total = 4 * CHUNK_TOKENS * (6 * config.ffn_size + 8 * config.hidden_size)
    if config.experts:
        total += 8 * CHUNK_TOKENS * config.experts.num_used * (config.hidden_size + config.experts.ffn_size)
    return total
