"""A decoder that is used to embed text, such as Qwen3-Embedding."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from qwenlet.checkpoint.base import Checkpoint
from qwenlet.checkpoint.embedder_tokenizer import EncodedInput
from qwenlet.core.batch import SequenceState, Span
from qwenlet.core.config import is_matrix
from qwenlet.core.ops import Backend, Ops, Tensor
from qwenlet.core.parallel import raise_if_cancelled
from qwenlet.core.tensors import Q8_0, Floats, Quantize
from qwenlet.model.decoder import sequence_bytes
from qwenlet.model.layers import Layers
from qwenlet.model.packing import ReusedPages, WordTable, batches
from qwenlet.model.rope import Rope

STEP_TOKENS = 528  # in one call, so that other models get their turns on the threads
BATCH_PAGES = 8


class CausalEncoder:
    """Gives the hidden states of texts. It serves one caller at a time."""

    def __init__(self, backend: Backend, checkpoint: Checkpoint, quantize: Quantize | None) -> None:
        """With `quantize`, products run in 8 bits and keys and values in 16. Without it, nothing is rounded."""
        kv_type = "f16" if quantize else "f32"
        config = checkpoint.config
        tensors = dict(checkpoint.tensors)
        self._words = WordTable(tensors["token_embd"])
        # No logits are computed, so the output head is cut down to one row.
        tensors[config.head_name] = replace(tensors[config.head_name], shape=(1, config.hidden_size))
        if quantize:
            for name, tensor in tensors.items():
                if is_matrix(name, tensor.shape) and tensor.shape[-1] % Q8_0.block_values == 0:
                    tensors[name] = tensor.quantized(Q8_0, quantize)
        layers = Layers(backend, config, tensors, kv_type)

        def step(ops: Ops, x: Tensor, rotation: Tensor) -> list[Tensor]:
            return [layers.trunk(ops, x, rotation)]

        self._step = backend.compile(step, 2, 0)
        self._rope = Rope(config.rope, config.attention.rotary_size)
        page_bytes, _ = sequence_bytes(backend, config, kv_type)
        self._pages = ReusedPages(backend, page_bytes, BATCH_PAGES)

    def hidden_states(self, texts: Sequence[EncodedInput]) -> Iterator[tuple[EncodedInput, Floats]]:
        """Yields each text with its [tokens, width]."""
        for batch in batches(texts, STEP_TOKENS, BATCH_PAGES):
            yield from zip(batch, self._run(batch))

    def _run(self, texts: Sequence[EncodedInput]) -> list[Floats]:
        """Several texts take one step together. A text that is too long for a step comes alone, and takes several."""
        lengths = [len(text.ids) for text in texts]
        pages = self._pages.lend(lengths)
        steps = []
        for first in range(0, max(lengths), STEP_TOKENS):
            raise_if_cancelled()
            pieces = [text.ids[first : first + STEP_TOKENS] for text in texts]
            spans = [Span(SequenceState(first, own), range(len(piece))) for piece, own in zip(pieces, pages)]
            positions = np.concatenate([np.arange(first, first + len(piece), dtype=np.int32) for piece in pieces])
            rotation = self._rope(positions[:, None].repeat(3, axis=1))
            [hidden] = self._step(spans, [self._words[np.concatenate(pieces)], rotation], ())
            steps.append(hidden.copy())
        return np.split(np.concatenate(steps), np.cumsum(lengths[:-1], dtype=int))
