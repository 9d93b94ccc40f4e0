"""Runs a checkpoint over text: for how much each weight matters, and for how far a quantized copy has moved."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from qwenlet.backends.native import NativeBackend
from qwenlet.checkpoint.base import Checkpoint
from qwenlet.core.batch import Memory, SequenceState, Span, pages_for
from qwenlet.core.errors import RequestError
from qwenlet.core.ops import ExpertLayer, Matrix, Ops, Tensor
from qwenlet.core.report import progress
from qwenlet.core.tensors import Floats
from qwenlet.engine.sampling import log_softmax
from qwenlet.media.text import read_file
from qwenlet.model.decoder import Decoder, SpanOutput, sequence_bytes
from qwenlet.model.layers import Layers
from qwenlet.model.rope import Rope

WINDOW, CHUNK = 512, 64  # tokens read as one sequence, and in one step
CALIBRATION_WINDOWS, CHECK_WINDOWS = 32, 16

Windows = Sequence[Sequence[int]]


def read_windows(path: Path, checkpoint: Checkpoint, most: int) -> Windows:
    """Spread evenly over the text."""
    ids, size = checkpoint.load_tokenizer().encode(read_file(path)), min(WINDOW, checkpoint.config.context)
    if len(ids) < 16:
        raise RequestError(f"{path} has only {len(ids)} tokens. Use some pages of the text that the model will see.")
    count = max(1, len(ids) // size)
    return [ids[i * size :][:size] for i in np.linspace(0, count - 1, min(count, most)).astype(int)]


def _spans(backend: NativeBackend, checkpoint: Checkpoint, kv_type: str, ids: Sequence[int]) -> Iterator[Span]:
    page_bytes, state_bytes = sequence_bytes(backend, checkpoint.config, kv_type)
    pages: list[Memory] = [backend.allocate(page_bytes) for _ in range(pages_for(len(ids)))]
    recurrent = backend.allocate(state_bytes) if state_bytes else None
    for first in range(0, len(ids), CHUNK):
        yield Span(SequenceState(first, pages, recurrent), ids[first : first + CHUNK])


class _Watching:
    """Implements Ops, and notes which tensor each matrix multiplies."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self.inputs: dict[int, Tensor] = {}

    def __getattr__(self, name: str) -> Any:
        def watched(*arguments: Any, **more: Any) -> Any:
            x, matrices = arguments[0], cast(Sequence[Matrix], arguments[1:])
            if isinstance(x, ExpertLayer):
                x, matrices = arguments[1], (x.gate, x.up)
            self.inputs |= {id(matrix): x for matrix in matrices}
            return getattr(self._ops, name)(*arguments, **more)

        return watched if name in ("linear", "linears", "swiglu", "experts") else getattr(self._ops, name)


def importance_matrix(backend: NativeBackend, checkpoint: Checkpoint, windows: Windows) -> dict[str, Floats]:
    """The mean square of each column's input, scaled to a mean of about 1."""
    checkpoint = checkpoint.without_mtp()
    config, names = checkpoint.config, list[str]()
    layers, rope = Layers(backend, config, checkpoint.tensors, "f16"), Rope(config.rope, config.attention.rotary_size)

    def step(ops: Ops, x: Tensor, rotation: Tensor) -> list[Tensor]:
        watching = _Watching(ops)
        hidden = layers.trunk(cast(Ops, watching), x, rotation)
        inputs = watching.inputs | {id(layers.head): hidden}
        names[:] = [name for name in checkpoint.tensors if id(layers.matrix(name)) in inputs]
        return [inputs[id(layers.matrix(name))] for name in names]

    program, sums = backend.compile(step, 2, 0), dict[str, Any]()
    with progress("Calibrating", len(windows), counted=True) as show:
        for num_done, window in enumerate(windows, 1):
            for span in _spans(backend, checkpoint, "f16", window):
                positions = np.arange(len(span.tokens), dtype=np.int32)[:, None].repeat(3, 1) + span.state.length
                inputs = program([span], (backend.embed(layers.embedding, span.tokens), rope(positions)), ())
                for name, x in zip(names, inputs):
                    sums[name] = sums.get(name, 0) + np.einsum("ij,ij->j", x, x).astype(np.float64)
            show(num_done)
    # The floor keeps a column that this text happens not to use from being given up.
    return {
        n: (s / s.mean() + 0.05 * np.median(s) / s.mean() + 1e-6).astype(np.float32)
        for n, s in sums.items()
        if 0 < s.mean() < math.inf
    }


def scored(
    backend: NativeBackend, checkpoint: Checkpoint, kv_type: str, windows: Windows, label: str
) -> Iterator[tuple[Floats, Sequence[int]]]:
    """Log-probabilities over the second half of each window, where there is context, with the tokens that followed."""
    checkpoint = checkpoint.without_mtp()
    decoder = Decoder(backend, checkpoint.config, checkpoint.tensors, kv_type)
    with progress(label, len(windows), counted=True) as show:
        for num_done, window in enumerate(windows, 1):
            for span in _spans(backend, checkpoint, kv_type, window[:-1]):
                end = span.state.length + len(span.tokens)
                span.num_logits = min(max(end - len(window) // 2, 0), len(span.tokens))
                output: SpanOutput = decoder.forward([span])[0]
                if span.num_logits:
                    yield log_softmax(output.logits), window[end + 1 - span.num_logits : end + 1]
            show(num_done)


def compare(
    backend: NativeBackend, source: Checkpoint, copy: Checkpoint, windows: Windows, folder: Path
) -> dict[str, float]:
    """One model is in memory at a time. The source's log-probabilities wait in a file in the folder."""
    count = same = 0
    source_loss = loss = divergence = 0.0
    with tempfile.TemporaryFile(dir=folder) as file:
        for logprobs, following in scored(backend, source, "f32", windows, "Running the source"):
            source_loss -= float(logprobs[np.arange(len(following)), following].sum())
            np.save(file, (logprobs - logprobs.max(1, keepdims=True)).astype(np.float16))  # exact near the top
        file.seek(0)
        for logprobs, following in scored(backend, copy, "f16", windows, "Running the quantized model"):
            wanted = log_softmax(np.load(file).astype(np.float32))
            loss -= float(logprobs[np.arange(len(following)), following].sum())
            divergence += float((np.exp(wanted) * (wanted - logprobs)).sum(dtype=np.float64))
            same, count = same + int((wanted.argmax(1) == logprobs.argmax(1)).sum()), count + len(following)
    return {
        "tokens": count,
        "source_perplexity": math.exp(source_loss / count),
        "perplexity": math.exp(loss / count),
        "kl_divergence": divergence / count,
        "top1_agreement": same / count,
    }
