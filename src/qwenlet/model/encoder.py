"""A BERT-type encoder, run on batches of texts that are packed end to end."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qwenlet.checkpoint.embedder_tokenizer import EncodedInput
from qwenlet.checkpoint.encoder import EncoderCheckpoint
from qwenlet.core.batch import SequenceState, Span
from qwenlet.core.ops import Backend, Program, Traceable
from qwenlet.core.parallel import raise_if_cancelled
from qwenlet.core.tensors import Floats
from qwenlet.model.encoder_layer import Compress, LayerBuilder, Smoothing
from qwenlet.model.packing import ReusedPages, WordTable, batches
from qwenlet.model.pooling import normalized

BATCH_TOKENS = 1056  # four of the products' groups of tokens; the activations stay in the last cache
BATCH_PAGES = 32

# Run at loading, to find the large channels and to check the 8-bit weights. Both show most at special tokens and
# punctuation, in any language, and so in the shortest texts.
SAMPLE_TEXTS = (
    "",
    "Why?",
    "The ferry leaves at 7:45, and a return ticket costs 12 pounds.",
    "Wie spät ist es jetzt? 现在几点? x = f(y)",
)
SHORT_TOKENS = 12
MAX_SAMPLE_ERROR = 4e-4  # of a cosine; the worst of many texts is about twice the sample's


@dataclass(frozen=True)
class _Batch:
    state: Floats  # [tokens, width], which each layer overwrites
    no_rotation: Floats
    starts: list[int]  # each text's first row
    writing: list[Span]
    reading: list[Span]

    def first_tokens(self) -> "_Batch":
        """The same texts with only their first tokens as queries, which still see every key."""
        count = len(self.starts)
        reading = [Span(span.state, range(1)) for span in self.reading]
        return _Batch(self.state[self.starts], self.no_rotation[:count], list(range(count)), [], reading)


class Encoder:
    """Gives the hidden states of texts. It serves one caller at a time."""

    def __init__(self, backend: Backend, checkpoint: EncoderCheckpoint, first_only: bool) -> None:
        """With `first_only`, the last layer runs only on each text's first token. It then needs `load_weights`."""
        self._backend = backend
        self._checkpoint = checkpoint
        self._first_only = first_only
        self._norms = [checkpoint.embedding_norm, *(layer.ffn_norm for layer in checkpoint.layers)]
        self._words = WordTable(checkpoint.words)
        self._positions = checkpoint.positions + checkpoint.segments[0]
        self._to_second_segment = checkpoint.segments[:2][-1] - checkpoint.segments[0]
        self._pages = ReusedPages(backend, backend.attention_bytes(checkpoint.attention, "f32"), BATCH_PAGES)
        self._exact: Mapping[str, Program] | None = None
        self._compressed: Mapping[str, Program] | None = None
        self.exact_tokens = len(checkpoint.positions)  # texts of up to this many run at the stored precision

    def load_weights(self, compress: Compress | None, sample: Sequence[EncodedInput]) -> None:
        """With `compress`, products run in 8 bits wherever `sample`, SAMPLE_TEXTS tokenized, shows that they may."""
        if compress:
            smoothings, expected = self._calibrate(sample)
            self._compressed = self._compile(compress, smoothings)
            actual = self._run(self._compressed, self._batch(sample))
            errors = np.array([_error(ours, exact[: len(ours)]) for ours, exact in zip(actual, expected)])
            is_short = np.array([len(text.ids) <= SHORT_TOKENS for text in sample])
            if errors[~is_short].max(initial=0) <= MAX_SAMPLE_ERROR:
                self.exact_tokens = 0 if errors.max() <= MAX_SAMPLE_ERROR else SHORT_TOKENS
            else:
                self._compressed = None
        if self.exact_tokens:
            self._exact = self._compile(None, [None] * len(self._checkpoint.layers))

    def _calibrate(self, sample: Sequence[EncodedInput]) -> tuple[list[Smoothing], list[Floats]]:
        """Runs the sample at the stored precision, with one layer in memory at a time."""
        builder = LayerBuilder(self._backend, self._checkpoint, None)
        batch = self._batch(sample)
        inputs = [batch.state, batch.no_rotation]
        smoothings = []
        for stored, norm in zip(self._checkpoint.layers, self._norms):
            layer = builder.layer(stored, norm)
            self._backend.compile(layer.write, 2, 0)(batch.writing, inputs, ())
            batch.state[:], *shown = self._backend.compile(layer.read_and_show, 2, 0)(batch.reading, inputs, ())
            smoothings.append(Smoothing.measured(*shown))
        [hidden] = self._backend.compile(builder.norm(self._norms[-1]).alone, 1, 0)([], [batch.state], ())
        return smoothings, np.split(hidden.copy(), batch.starts[1:])

    def _compile(self, compress: Compress | None, smoothings: Sequence[Smoothing | None]) -> Mapping[str, Program]:
        builder = LayerBuilder(self._backend, self._checkpoint, compress)
        steps = {"norm": Traceable(builder.norm(self._norms[-1]).alone, 1)}
        for index, stored in enumerate(self._checkpoint.layers):
            layer = builder.layer(stored, self._norms[index], smoothings[index])
            steps[f"write {index}"] = Traceable(layer.write, 2)
            steps[f"read {index}"] = Traceable(layer.read, 2)
        return self._backend.compile_family(steps)

    def hidden_states(self, texts: Sequence[EncodedInput]) -> Iterator[tuple[EncodedInput, Floats]]:
        """Yields each text, in any order, with its [tokens, width], or [1, width], which is valid until the next."""
        exact = [text for text in texts if len(text.ids) <= self.exact_tokens]
        others = [text for text in texts if len(text.ids) > self.exact_tokens]
        for programs, group in ((self._exact, exact), (self._compressed, others)):
            for some in batches(group, BATCH_TOKENS, BATCH_PAGES):
                assert programs
                yield from zip(some, self._run(programs, self._batch(some)))

    def _run(self, programs: Mapping[str, Program], batch: _Batch) -> list[Floats]:
        num_layers = len(self._checkpoint.layers)
        for index in range(num_layers):
            raise_if_cancelled()
            programs[f"write {index}"](batch.writing, [batch.state, batch.no_rotation], ())
            if self._first_only and index == num_layers - 1:
                batch = batch.first_tokens()
            [batch.state[:]] = programs[f"read {index}"](batch.reading, [batch.state, batch.no_rotation], ())
        [hidden] = programs["norm"]([], [batch.state], ())
        return np.split(hidden, batch.starts[1:])

    def _batch(self, texts: Sequence[EncodedInput]) -> _Batch:
        state = self._words[np.concatenate([text.ids for text in texts])]
        no_rotation = np.tile(np.array([1, 0], np.float32), (len(state), 1))
        batch = _Batch(state, no_rotation, [], [], [])
        start = 0
        for text, pages in zip(texts, self._pages.lend([len(text.ids) for text in texts])):
            length = len(text.ids)
            rows = state[start : start + length]
            rows += self._positions[:length]
            if text.second_start is not None:
                rows[text.second_start :] += self._to_second_segment
            batch.starts.append(start)
            batch.writing.append(Span(SequenceState(0, pages), range(length)))
            batch.reading.append(Span(SequenceState(length, pages), range(length)))
            start += length
        return batch


def _error(actual: Floats, expected: Floats) -> float:
    """1 less the cosine of the two means."""
    first, second = normalized(np.array([actual.mean(axis=0), expected.mean(axis=0)]))
    return 1 - float((first * second).sum())
