"""The tokenizer of an embedding model or a reranker."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers

from qwenlet.checkpoint.tokenizer import valid_text
from qwenlet.core.errors import ModelError
from qwenlet.core.tensors import Ints


@dataclass(frozen=True, eq=False)
class EncodedInput:
    """What a model reads at once: one text or a pair, with the special tokens around them."""

    ids: Ints
    second_start: int | None = None  # where the tokens of the second segment begin, if the model tells them apart
    num_unpooled: int = 0  # leading tokens that pooling leaves out


class EmbedderTokenizer:
    """Tokenizes texts bare, and frames them with special tokens in a second step, so that they can be cut between."""

    def __init__(self, folder: Path, lower_case: bool) -> None:
        path = folder / "tokenizer.json"
        if not path.exists():
            raise ModelError(f"{folder} has no tokenizer.json. Save the model again with a current transformers.")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_buffer(path.read_bytes())
        except (ValueError, OSError) as error:
            raise ModelError(f"{path} cannot be read ({error!s:.200}). Download it again.") from error
        splitters = tokenizers.pre_tokenizers
        if isinstance(self._tokenizer.pre_tokenizer, splitters.Metaspace):
            # SentencePiece and transformers make no token of a last space, but some converted files would.
            both = [splitters.WhitespaceSplit(), self._tokenizer.pre_tokenizer]
            self._tokenizer.pre_tokenizer = splitters.Sequence(both)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # "[SEP]" in a text is text
        self._lower_case = lower_case
        self._single = self._frame("a")
        self._pair = self._frame("a", "a")
        self._tells_segments_apart = any(self._tokenizer.encode("a", "a").type_ids)
        self.num_special = sum(map(len, self._single))
        self.num_special_in_pair = sum(map(len, self._pair))

    def _frame(self, first: str, second: str | None = None) -> list[Ints]:
        """The special tokens before, between and after one or two texts."""
        encoding = self._tokenizer.encode(first, second)
        gaps: list[list[int]] = [[], []] if second is None else [[], [], []]
        gap = 0
        for token, sequence in zip(encoding.ids, encoding.sequence_ids):
            if sequence is None:
                gaps[gap].append(token)
            else:
                gap = sequence + 1
        return [np.array(tokens, np.int32) for tokens in gaps]

    def encode(self, texts: Sequence[str]) -> list[Ints]:
        """Returns each text's tokens, with no special ones."""
        prepared = [valid_text(text.lower() if self._lower_case else text) for text in texts]
        encodings = self._tokenizer.encode_batch_fast(prepared, add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def token_starts(self, text: str) -> list[int]:
        """Returns the index of the character at which each of a text's tokens begins."""
        encoding = self._tokenizer.encode(valid_text(text), add_special_tokens=False)
        return [start for start, _ in encoding.offsets]

    def single(self, ids: Ints, num_prefix_tokens: int = 0) -> EncodedInput:
        """Frames one text. Pooling leaves out a prefix of this many tokens, and the special tokens before it."""
        before, after = self._single
        num_unpooled = len(before) + num_prefix_tokens if num_prefix_tokens else 0
        return EncodedInput(np.concatenate((before, ids, after)), num_unpooled=num_unpooled)

    def pair(self, first: Ints, second: Ints) -> EncodedInput:
        """Frames a query and a document for a cross-encoder."""
        before, between, after = self._pair
        second_start = len(before) + len(first) + len(between)
        ids = np.concatenate((before, first, between, second, after))
        return EncodedInput(ids, second_start if self._tells_segments_apart else None)
