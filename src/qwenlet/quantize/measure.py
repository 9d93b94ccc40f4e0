"""Runs a checkpoint over text: for how much each weight matters, and for how far a quantized copy has moved."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from qwenlet.backends.native import NativeBackend
from qwenlet.checkpoint.base import Checkpoint
from qwenlet.core.batch import Memory, SequenceState, Span, pages_for
from qwenlet.core.errors import RequestError
from qwenlet.core.ops import ExpertLayer, Ops, Tensor
from qwenlet.core.report import progress
from qwenlet.core.tensors import Floats
from qwenlet.documents.text import read_file
from qwenlet.engine.sampling import log_softmax
from qwenlet.model.decoder import Decoder, sequence_bytes
from qwenlet.model.layers import Layers
from qwenlet.model.rope import Rope

WINDOW_TOKENS = 512  # prefilled as one sequence
CHUNK_TOKENS = 64  # in one step
FEWEST_TOKENS = 16
CALIBRATION_WINDOWS = 32
CHECK_WINDOWS = 16
PRODUCTS = ("linear", "linears", "swiglu", "experts")  # the ops that multiply by weights

Windows = Sequence[Sequence[int]]


@dataclass(frozen=True)
class QualityReport:
    """How a quantized model predicts a text, beside its source."""

    tokens: int
    source_perplexity: float
    perplexity: float
    kl_divergence: float  # per token, from the source
    top1_agreement: float


def read_windows(path: Path, checkpoint: Checkpoint, most: int) -> Windows:
    """Tokenizes a file, and returns at most this many windows, spread evenly over it."""
    ids = checkpoint.load_tokenizer().encode(read_file(path))
    if len(ids) < FEWEST_TOKENS:
        raise RequestError(f"{path} has only {len(ids)} tokens. Use some pages of the text that the model will see.")
    size = min(WINDOW_TOKENS, checkpoint.config.context)
    num_windows = max(1, len(ids) // size)
    starts = size * np.linspace(0, num_windows - 1, min(num_windows, most)).astype(int)
    return [ids[start : start + size] for start in starts]


def importance_matrix(backend: NativeBackend, checkpoint: Checkpoint, windows: Windows) -> dict[str, Floats]:
    """For each matrix, the mean square of each column's input, scaled to a mean of about 1."""
    checkpoint = checkpoint.without_mtp()
    config = checkpoint.config
    layers = Layers(backend, config, checkpoint.tensors, "f16")
    rope = Rope(config.rope, config.attention.rotary_size)
    names: list[str] = []  # of the matrices whose inputs a step returns; known once it has been traced

    def step(ops: Ops, x: Tensor, rotation: Tensor) -> list[Tensor]:
        watching = _Watching(ops)
        hidden = layers.trunk(cast(Ops, watching), x, rotation)
        inputs = watching.inputs | {id(layers.head): hidden}
        names[:] = [name for name in checkpoint.tensors if id(layers.matrix(name)) in inputs]
        return [inputs[id(layers.matrix(name))] for name in names]

    program = backend.compile(step, 2, 0)
    squares: dict[str, NDArray[np.float64]] = {}
    with progress("Calibrating", len(windows), counted=True) as show:
        for num_done, window in enumerate(windows, 1):
            for span in _spans(backend, checkpoint, "f16", window):
                indices = span.state.length + np.arange(len(span.tokens), dtype=np.int32)
                rotation = rope(indices[:, None].repeat(3, 1))
                inputs = program([span], (backend.embed(layers.embedding, span.tokens), rotation), ())
                for name, x in zip(names, inputs):
                    squares[name] = squares.get(name, 0) + np.einsum("ij,ij->j", x, x).astype(np.float64)
            show(num_done)
    return {name: _importance(sums) for name, sums in squares.items() if 0 < sums.mean() < math.inf}


def scored(
    backend: NativeBackend, checkpoint: Checkpoint, kv_type: str, windows: Windows, label: str
) -> Iterator[tuple[Floats, Sequence[int]]]:
    """Yields log-probabilities over each window's second half, where there is context, and the tokens that followed."""
    checkpoint = checkpoint.without_mtp()
    decoder = Decoder(backend, checkpoint.config, checkpoint.tensors, kv_type)
    with progress(label, len(windows), counted=True) as show:
        for num_done, window in enumerate(windows, 1):
            for span in _spans(backend, checkpoint, kv_type, window[:-1]):
                end = span.state.length + len(span.tokens)
                span.num_logits = min(max(end - len(window) // 2, 0), len(span.tokens))
                (output,) = decoder.forward([span])
                if span.num_logits:
                    yield log_softmax(output.logits), window[end + 1 - span.num_logits : end + 1]
            show(num_done)


def compare(
    backend: NativeBackend, source: Checkpoint, copy: Checkpoint, windows: Windows, folder: Path
) -> QualityReport:
    """Runs both models, one at a time. The source's log-probabilities wait in a file in the folder."""
    num_tokens = 0
    num_agreeing = 0
    source_loss = 0.0
    loss = 0.0
    divergence = 0.0
    with tempfile.TemporaryFile(dir=folder) as file:
        for logprobs, following in scored(backend, source, "f32", windows, "Running the source"):
            source_loss += _loss(logprobs, following)
            np.save(file, (logprobs - logprobs.max(1, keepdims=True)).astype(np.float16))  # exact near the top
        file.seek(0)
        for logprobs, following in scored(backend, copy, "f16", windows, "Running the quantized model"):
            wanted = log_softmax(np.load(file).astype(np.float32))
            loss += _loss(logprobs, following)
            divergence += float((np.exp(wanted) * (wanted - logprobs)).sum(dtype=np.float64))
            num_agreeing += int((wanted.argmax(1) == logprobs.argmax(1)).sum())
            num_tokens += len(following)
    return QualityReport(
        tokens=num_tokens,
        source_perplexity=math.exp(source_loss / num_tokens),
        perplexity=math.exp(loss / num_tokens),
        kl_divergence=divergence / num_tokens,
        top1_agreement=num_agreeing / num_tokens,
    )


def _loss(logprobs: Floats, following: Sequence[int]) -> float:
    return -float(logprobs[np.arange(len(following)), following].sum())


def _importance(squares: NDArray[np.float64]) -> Floats:
    """The floor keeps a column that this text happens not to use from being given up."""
    floor = 0.05 * np.median(squares) / squares.mean()
    importance: Floats = (squares / squares.mean() + floor + 1e-6).astype(np.float32)
    return importance


def _spans(backend: NativeBackend, checkpoint: Checkpoint, kv_type: str, ids: Sequence[int]) -> Iterator[Span]:
    """The steps that prefill these tokens as one new sequence."""
    page_bytes, state_bytes = sequence_bytes(backend, checkpoint.config, kv_type)
    pages: list[Memory] = [backend.allocate(page_bytes) for _ in range(pages_for(len(ids)))]
    recurrent = backend.allocate(state_bytes) if state_bytes else None
    for first in range(0, len(ids), CHUNK_TOKENS):
        yield Span(SequenceState(first, pages, recurrent), ids[first : first + CHUNK_TOKENS], prefill=True)


class _Watching:
    """Implements Ops, and notes which tensor each matrix multiplies."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self.inputs: dict[int, Tensor] = {}  # by the matrix's id

    def __getattr__(self, name: str) -> Any:
        op = getattr(self._ops, name)

        def watched(first: Any, *others: Any, **options: Any) -> Any:
            if isinstance(first, ExpertLayer):
                self._note(others[0], [first.gate, first.up])
            else:
                self._note(first, others)
            return op(first, *others, **options)

        return watched if name in PRODUCTS else op

    def _note(self, x: Tensor, matrices: Sequence[object]) -> None:
        for matrix in matrices:
            self.inputs[id(matrix)] = x
