"""Byte-level BPE on the tokenizers library, without the second that it takes to index a large vocabulary."""

import copy
import itertools
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from qwenlet.core.errors import ModelError

SHORT_TEXT = 200_000  # characters, in one call
MOST_PARTS = 500_000  # substrings of its distinct words; past this the whole model is quicker
SHORT_CALLS = 64  # after which the model is evidently here to stay


class Bpe:
    """A merge can apply to a word only if its result occurs in the word. So a short text is encoded by a model
    that holds just those merges, and the whole model is built when it is first worth its time and memory."""

    def __init__(self, splitter: Any, ids: dict[str, int], merges: Sequence[str], whole_words: bool) -> None:
        """`splitter` is a Tokenizer with a normalizer and a pre-tokenizer. A merge is two tokens with a space."""
        self.splitter, self._ids, self.merges, self._whole_words = splitter, ids, merges, whole_words
        self._calls = itertools.count()

    def encode(self, texts: list[str]) -> list[list[int]]:
        short = sum(map(len, texts)) <= SHORT_TEXT and next(self._calls) < SHORT_CALLS
        tokenizer = self._just_for(texts) if short and "_whole" not in vars(self) else self._whole
        return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def build_index(self) -> None:
        """Builds the whole model now. The library holds the GIL meanwhile."""
        _ = self._whole

    @cached_property
    def _whole(self) -> Any:
        return self._tokenizer(self._ids, self.merges)

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self._ids), default=0)

    def _just_for(self, texts: list[str]) -> Any:
        normalizer, pre_tokenizer = self.splitter.normalizer, self.splitter.pre_tokenizer
        normal = map(normalizer.normalize_str, texts) if normalizer else texts
        words = {word for text in normal for word, _ in pre_tokenizer.pre_tokenize_str(text)}
        if sum(len(word) * min(len(word), self._longest) for word in words) > 2 * MOST_PARTS:
            return self._whole
        parts = (w[i:j] for w in words for i in range(len(w)) for j in range(i + 1, min(len(w), i + self._longest) + 1))
        ids = {part: self._ids[part] for part in parts if part in self._ids}
        splits = {f"{token[:at]} {token[at:]}" for token in ids for at in range(1, len(token))}
        return self._tokenizer(ids, filter(splits.__contains__, self.merges))

    def _tokenizer(self, ids: dict[str, int], merges: Iterable[str]) -> Any:
        pairs = [merge.partition(" ")[::2] for merge in merges]
        if not all(left in ids and right in ids and left + right in ids for left, right in pairs):
            raise ModelError("The model's merges do not fit its vocabulary. Download it again.")
        tokenizer = copy.copy(self.splitter)
        tokenizer.model = tokenizers.models.BPE(ids, pairs, ignore_merges=self._whole_words)
        return tokenizer
