"""Byte-level BPE on the tokenizers library, in pieces, and without waiting for it to index a large vocabulary."""

import copy
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import tokenizers

from qwenlet.core.errors import ModelError
from qwenlet.core.parallel import process_lock

SHORT_TEXT = 200_000  # characters
MOST_PARTS = 500_000  # substrings of a text's distinct words; past this the whole model is quicker
SHORT_CALLS = 64  # after which the model is evidently here to stay

# The library takes some hundred bytes for each byte that it is given at once, and cannot be interrupted.
PIECE_CHARS = 1 << 14
LONGEST_PIECE_CHARS = 1 << 17
# Where a word may end: at the edge of letters and digits, beside white space, or between a letter and a digit.
WORD_EDGE = re.compile(r"\b|(?<=\S)(?=\s)|(?<=\n)(?=\S)|(?<=[A-Za-z])(?=[0-9])")
MOST_EDGES_TRIED = 256
CHARS_AROUND_EDGE = 64

Encoder = Callable[[list[str]], list[list[int]]]

_building = process_lock()  # a forked process may still tokenize


class Bpe:
    """A vocabulary with its merges, and the rules that split text into words.

    A merge can apply to a word only if its result occurs in the word. So a short text is encoded by a model
    that holds just those merges, and the whole model is built when it is first worth its time and memory.
    """

    def __init__(self, splitter: Any, ids: dict[str, int], merges: Sequence[str], whole_words: bool) -> None:
        """`splitter` is a Tokenizer with a normalizer and a pre-tokenizer. A merge is two tokens with a space."""
        self.splitter = splitter
        self.merges = merges
        self._ids = ids
        self._whole_words = whole_words
        self._calls = itertools.count()
        self._whole: Encoder | None = None
        self._longest_token = 0  # until it is needed

    def pieces(self, text: str) -> Iterator[str]:
        """Cuts a text between words, so that its pieces encode to the tokens of the whole.

        Only a single word of over 100,000 characters is cut inside, and may then be spelled with other tokens there.
        """
        start = 0
        while len(text) - start > 2 * PIECE_CHARS:
            end = self._end_of_piece(text, start)
            yield text[start:end]
            start = end
        if start < len(text):
            yield text[start:]

    def encoder_for(self, pieces: Iterable[str], num_chars: int) -> Encoder:
        """A function that encodes these pieces, which have about that many characters in all, some at a time."""
        if self._whole or num_chars > SHORT_TEXT or next(self._calls) >= SHORT_CALLS:
            return self.whole_encoder()
        words = {word for piece in pieces for word in self._words(piece)}
        self._longest_token = self._longest_token or max(map(len, self._ids), default=0)
        if sum(len(word) * min(len(word), self._longest_token) for word in words) > 2 * MOST_PARTS:
            return self.whole_encoder()
        ids = {part: self._ids[part] for word in words for part in self._parts(word) if part in self._ids}
        splits = {f"{token[:at]} {token[at:]}" for token in ids for at in range(1, len(token))}
        return self._encoder(ids, filter(splits.__contains__, self.merges))

    def whole_encoder(self) -> Encoder:
        """A function that encodes any text. The library holds the GIL while the first call builds it."""
        if self._whole:
            return self._whole
        with _building:
            self._whole = self._whole or self._encoder(self._ids, self.merges)
            return self._whole

    def _end_of_piece(self, text: str, start: int) -> int:
        """The first edge after PIECE_CHARS at which a cut leaves the words on both sides as they are."""
        latest = start + LONGEST_PIECE_CHARS
        edges = WORD_EDGE.finditer(text, start + PIECE_CHARS, latest)
        for edge in itertools.islice(edges, MOST_EDGES_TRIED):
            at = edge.start()
            before = text[at - CHARS_AROUND_EDGE : at]
            after = text[at : at + CHARS_AROUND_EDGE]
            if at < latest and self._words(before) + self._words(after) == self._words(before + after):
                return at
        return latest

    def _words(self, text: str) -> list[str]:
        if self.splitter.normalizer:
            text = self.splitter.normalizer.normalize_str(text)
        return [word for word, _ in self.splitter.pre_tokenizer.pre_tokenize_str(text)]

    def _parts(self, word: str) -> Iterator[str]:
        """The substrings that are short enough to be tokens."""
        for start in range(len(word)):
            for end in range(start + 1, min(len(word), start + self._longest_token) + 1):
                yield word[start:end]

    def _encoder(self, ids: dict[str, int], merges: Iterable[str]) -> Encoder:
        pairs = [merge.partition(" ")[::2] for merge in merges]
        if not all(left in ids and right in ids and left + right in ids for left, right in pairs):
            raise ModelError("The model's merges do not fit its vocabulary. Download it again.")
        tokenizer = copy.copy(self.splitter)
        tokenizer.model = tokenizers.models.BPE(ids, pairs, ignore_merges=self._whole_words)
        return partial(_encode, tokenizer)


def _encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """Equal ids become one object, so that a long prompt takes little more than a pointer for each token."""
    objects: dict[int, int] = {}
    encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    return [[objects.setdefault(token, token) for token in encoding.ids] for encoding in encodings]
