"""The one owner of a loaded embedding model or reranker."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np

from qwenlet.backends.native import NativeBackend
from qwenlet.checkpoint.embedder import DEFAULT_EMBEDDER, TextKind
from qwenlet.checkpoint.embedder_tokenizer import EncodedInput
from qwenlet.core.errors import ModelError, RequestError
from qwenlet.core.ops import Backend
from qwenlet.core.parallel import raise_if_cancelled
from qwenlet.core.report import listed, notice
from qwenlet.core.semaphore import FairSemaphore
from qwenlet.core.tensors import Floats, Ints
from qwenlet.hub.locate import locate_embedder
from qwenlet.model.pooling import apply_modules, normalized, pool, sigmoid
from qwenlet.runtime.embedder_loading import EmbedderParts, assemble_embedder, fingerprint
from qwenlet.runtime.ownership import ClosedByWith, PartsOwner

GROUP_TEXTS = 64  # tokenized or run at a time; between two groups, other callers get their turn
GROUP_CHARACTERS = 200_000  # after which a group to tokenize takes no more texts
LARGE_CALL_TEXTS = 1024  # calls with more take turns, so that they do not all hold their vectors at once
CHARACTERS_PER_TOKEN = 64  # far above any real text's mean, so what lies past it is not even tokenized
MAX_RERANKED_CHARACTERS = 1_000_000  # in one document


@dataclass(frozen=True)
class Embeddings:
    vectors: Floats  # [texts, width], each of length 1
    num_tokens: int
    notice: str | None  # says which texts were cut, if any were


@dataclass(frozen=True)
class RerankScores:
    values: Floats  # [documents]; higher is more relevant
    num_tokens: int


class LoadedEmbedder(PartsOwner[EmbedderParts]):
    """Owns the weights and the tokenizer. Safe from any thread; a call in progress outlasts `close`."""

    def __init__(
        self,
        name: str | os.PathLike[str] = DEFAULT_EMBEDDER,
        backend: Backend | None = None,
        *,
        source: str | None = None,
        threads: int | None = None,
        exact: bool = False,
    ) -> None:
        """Downloads and loads a model. It runs on the CPU, on the threads of `backend` if that is the CPU's."""
        if not isinstance(backend, NativeBackend):
            backend = NativeBackend(backend.threads if backend else threads)
        self.name = os.fspath(name)
        self.folder = locate_embedder(self.name, source)
        parts = assemble_embedder(self.folder, backend, exact)
        super().__init__(parts)
        self._running = FairSemaphore()
        self._large_calls = FairSemaphore()
        self.is_reranker = parts.is_reranker
        self.width = parts.width
        self.max_tokens = parts.text.max_tokens

    def fingerprint(self) -> str:
        """Equal for two models whose vectors can be compared with each other."""
        return fingerprint(self.folder, self._parts)

    def token_starts(self, text: str) -> list[int]:
        """Returns the index of the character at which each of a text's tokens begins."""
        return self._parts.tokenizer.token_starts(text)

    def room_for(self, kind: TextKind | None) -> int:
        """The most tokens in a text of this kind, once its prefix and the special tokens have theirs."""
        parts = self._parts
        [prefix] = parts.tokenizer.encode([parts.text.prefixes.for_kind(kind)])
        return self.max_tokens - parts.tokenizer.num_special - len(prefix)

    def embed(
        self,
        texts: Sequence[str],
        kind: TextKind | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> Embeddings:
        """Embeds texts. One that is too long is refused before anything is run, or with `truncate` cut and reported."""
        parts = self._parts
        if self.is_reranker:
            raise RequestError(f"{self.name} is a reranker, which gives no embeddings. Use {DEFAULT_EMBEDDER}.")
        if dimensions is not None and not (type(dimensions) is int and 1 <= dimensions <= self.width):
            raise RequestError(f"dimensions must be from 1 to {self.width} for this model, not {dimensions!r:.40}.")
        with self._turn_for(len(texts)):
            encoded, cut = self._encode(parts, texts, parts.text.prefixes.for_kind(kind), truncate)
            vectors = np.empty((len(texts), dimensions or self.width), np.float32)
            for first in range(0, len(texts), GROUP_TEXTS):
                rows = slice(first, first + GROUP_TEXTS)
                vectors[rows] = normalized(self._run(parts, encoded[rows])[:, :dimensions])
        return Embeddings(vectors, sum(len(text.ids) for text in encoded), self._cut_notice(cut))

    def rerank(self, query: str, documents: Sequence[str]) -> RerankScores:
        """Scores how well each document answers a query: from 0 to 1 with a reranker, and otherwise by cosine.

        A document that is too long is read in overlapping windows, and gets the score of its best one.
        """
        parts = self._parts
        for index, text in enumerate(documents):
            if len(text) > MAX_RERANKED_CHARACTERS:
                raise RequestError(f"Document {index} has over {MAX_RERANKED_CHARACTERS:,} characters. Split it.")
        [query_ids] = parts.tokenizer.encode([query[: self.max_tokens * CHARACTERS_PER_TOKEN]])
        most = self.max_tokens * 3 // 4 - parts.tokenizer.num_special_in_pair
        if len(query_ids) > most or len(query) > self.max_tokens * CHARACTERS_PER_TOKEN:
            raise RequestError(f"The query is longer than the {most:,} tokens that this model has for it. Shorten it.")
        if self.is_reranker:
            return self._cross_encode(parts, query_ids, documents)
        return self._compare(parts, query, documents)

    def _turn_for(self, num_texts: int) -> AbstractContextManager[None]:
        return self._large_calls if num_texts > LARGE_CALL_TEXTS else nullcontext()

    def _cross_encode(self, parts: EmbedderParts, query_ids: Ints, documents: Sequence[str]) -> RerankScores:
        room = self.max_tokens - parts.tokenizer.num_special_in_pair - len(query_ids)
        frame = partial(parts.tokenizer.pair, query_ids)
        return self._best_windows(parts, documents, room, frame, lambda outputs: sigmoid(outputs[:, 0]))

    def _compare(self, parts: EmbedderParts, query: str, documents: Sequence[str]) -> RerankScores:
        wanted = self.embed([query], "query")
        [prefix] = parts.tokenizer.encode([parts.text.prefixes.document.rstrip()])
        num_unpooled = 0 if parts.layout.pools_prefix else len(prefix)

        def frame(window: Ints) -> EncodedInput:
            return parts.tokenizer.single(np.append(prefix, window), num_unpooled)

        def cosines(outputs: Floats) -> Floats:
            values: Floats = np.einsum("tw,w->t", normalized(outputs), wanted.vectors[0])
            return values

        scores = self._best_windows(parts, documents, max(self.room_for("document"), 1), frame, cosines)
        return RerankScores(scores.values, wanted.num_tokens + scores.num_tokens)

    def _best_windows(
        self,
        parts: EmbedderParts,
        documents: Sequence[str],
        window_tokens: int,
        frame: Callable[[Ints], EncodedInput],
        score: Callable[[Floats], Floats],
    ) -> RerankScores:
        """Gives each document the score of its best window. Only one group of windows exists at a time."""
        windows = (
            (index, frame(window))
            for index, ids in enumerate(_tokenized(parts, documents))
            for window in _windows(ids, window_tokens)
        )
        best = np.full(len(documents), -np.inf, np.float32)
        num_tokens = 0
        while group := list(itertools.islice(windows, GROUP_TEXTS)):
            texts = [text for _, text in group]
            np.maximum.at(best, [index for index, _ in group], score(self._run(parts, texts)))
            num_tokens += sum(len(text.ids) for text in texts)
        return RerankScores(best, num_tokens)

    def _encode(
        self, parts: EmbedderParts, texts: Sequence[str], prefix: str, truncate: bool
    ) -> tuple[list[EncodedInput], list[int]]:
        """Returns what the model reads for each text, and the indices of the texts that were cut."""
        tokenizer = parts.tokenizer
        room = self.max_tokens - tokenizer.num_special
        most_characters = self.max_tokens * CHARACTERS_PER_TOKEN
        num_unpooled = 0 if parts.layout.pools_prefix else len(tokenizer.encode([prefix])[0])
        encoded = []
        cut = []
        for index, ids in enumerate(_tokenized(parts, (prefix + text[:most_characters] for text in texts))):
            is_whole = len(texts[index]) <= most_characters
            if len(ids) > room or not is_whole:
                if not truncate:
                    num_tokens = len(ids) + tokenizer.num_special
                    raise self._too_long(
                        index, f"{num_tokens:,} tokens" if is_whole else f"{len(texts[index]):,} characters"
                    )
                cut.append(index)
            encoded.append(tokenizer.single(ids[:room], num_unpooled))
            if not len(encoded[-1].ids):
                raise RequestError(f"Input {index} is empty, and this model has no vector for that. Leave it out.")
        return encoded, cut

    def _too_long(self, index: int, size: str) -> RequestError:
        return RequestError(
            f"Input {index} has {size}, and this model's maximum context length is {self.max_tokens:,} tokens. "
            "Split the text, or set truncate to embed only its beginning."
        )

    def _cut_notice(self, cut: Sequence[int]) -> str | None:
        if not cut:
            return None
        subject = f"Input {cut[0]} was" if len(cut) == 1 else f"Inputs {listed(cut, 10)} were"
        return f"{subject} cut to the model's {self.max_tokens:,} tokens. Split longer texts to have all of them count."

    def _run(self, parts: EmbedderParts, group: Sequence[EncodedInput]) -> Floats:
        """Returns [texts, width], pooled and taken through the model's last modules."""
        layout = parts.layout
        with self._running:
            states = parts.network.hidden_states(group)
            pooled = {text: pool(hidden, layout.pooling, text.num_unpooled) for text, hidden in states}
        results = apply_modules(np.array([pooled[text] for text in group]), layout.modules)
        if not np.isfinite(results).all():
            raise ModelError(f"{self.name} gives values that are not finite. Download it again.")
        return results


def _tokenized(parts: EmbedderParts, texts: Iterable[str]) -> Iterator[Ints]:
    """Tokenizes in groups that are small enough to take little memory, and to stop soon when the caller leaves."""
    group: list[str] = []
    for text in texts:
        group.append(text)
        if len(group) == GROUP_TEXTS or sum(map(len, group)) >= GROUP_CHARACTERS:
            raise_if_cancelled()
            yield from parts.tokenizer.encode(group)
            group = []
    yield from parts.tokenizer.encode(group)


def _windows(ids: Ints, size: int) -> list[Ints]:
    """Covers the tokens with windows of one size, which overlap by at least a quarter."""
    last_start = max(len(ids) - size, 0)
    starts = [*range(0, last_start, size - size // 4), last_start]
    return [ids[start : start + size] for start in starts]


def load_embedder(
    model: str | os.PathLike[str] = DEFAULT_EMBEDDER,
    quant: str | None = None,
    threads: int | None = None,
    source: str | None = None,
) -> "Embedder":
    """Loads an embedding model or a reranker by Hub repo or folder, downloading it if need be.

    Products run in 8 bits, or with `quant="none"` at the stored precision.
    """
    if quant not in (None, "q8_0", "none"):
        raise RequestError(f"quant must be q8_0 or none for an embedding model, not {quant!r:.40}.")
    if not isinstance(model, str | os.PathLike):
        raise RequestError(f"model must be a name or a path, not {model!r:.40}.")
    return Embedder(LoadedEmbedder(model, source=source, threads=threads, exact=quant == "none"))


class Embedder(ClosedByWith):
    """A model that `load_embedder` returned. It is safe to call from many threads."""

    def __init__(self, loaded: LoadedEmbedder) -> None:
        self._loaded = loaded

    def close(self) -> None:
        """Frees the model's memory."""
        self._loaded.close()

    def embed(
        self,
        texts: Iterable[str],
        kind: TextKind | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> Floats:
        """Returns float32 [texts, width], each row of length 1.

        `kind` is "query" or "document", and adds the prefix that the model expects for it. `dimensions` keeps only
        the first so many. A text past the model's length is an error, or with `truncate` is cut, with a notice.
        """
        if kind not in (None, "query", "document"):
            raise RequestError(f'kind must be "query" or "document", not {kind!r:.40}.')
        embeddings = self._loaded.embed(_strings("texts", texts), kind, dimensions, truncate)
        if embeddings.notice:
            notice("%s", embeddings.notice)
        return embeddings.vectors

    def rerank(self, query: str, documents: Iterable[str]) -> Floats:
        """Returns float32 [documents]: how well each answers the query, from 0 to 1, or for an embedder by cosine."""
        if not isinstance(query, str):
            raise RequestError(f"query must be a string, not {query!r:.40}.")
        return self._loaded.rerank(query, _strings("documents", documents)).values


def _strings(name: str, given: Iterable[str]) -> list[str]:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise RequestError(f'{name} must be a list of strings, as in ["a red kite"], not {given!r:.40}.')
    texts = list(given)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise RequestError(f"{name}[{index}] must be a string, not {text!r:.40}.")
    return texts
