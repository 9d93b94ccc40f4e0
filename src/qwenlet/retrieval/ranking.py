"""Scores every passage for a query: by its terms, in any script, and by its embedding."""

import math
import unicodedata
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import regex

from qwenlet.core.tensors import Floats
from qwenlet.retrieval.store import DamageError, Ids, IndexStore

WORD_WEIGHT = 8.0  # a passage with all of a query's words gains this many standard deviations of similarity
MAX_TERMS = 256  # of a query; the rarest count
COMMON_PASSAGES = 2000  # a term in more, and in over a quarter of all, costs much and says little
STEM_LETTERS = 5

# Scripts without spaces between words, and Korean, which joins particles to them.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = r"[\p{L}\p{M}\p{N}]"
_RUNS = regex.compile(rf"([[{_UNSPACED}]&&{_WORD}]+)|([{_WORD}--[{_UNSPACED}]]+)", regex.VERSION1)
_LETTERS = regex.compile(r".\p{M}*")
_HAN = regex.compile(r"\p{Han}")
# What people leave out when they type: accents, Hebrew's and Arabic's vowels, soft hyphens and joiners.
_OPTIONAL = regex.compile(
    r"[[\u0300-\u036f\u0591-\u05c7\u0610-\u061a\u064b-\u065f\u0670]&&\p{M}]|[\u00ad\u0640\u200c\u200d]", regex.VERSION1
)


def terms_of(text: str) -> list[str]:
    """Returns the terms in order, with repeats. They hold no ASCII but letters and digits."""
    terms = []
    for unspaced, word in _RUNS.findall(_folded(text)):
        if unspaced:
            terms += _pairs(unspaced)
        elif word.isalpha() and len(word) > STEM_LETTERS:
            # Its beginning stands in for a stem in every language, and the whole word keeps an exact match ahead.
            terms += [word, word[:STEM_LETTERS]]
        else:
            terms.append(word)
    return terms


def _folded(text: str) -> str:
    if text.isascii():
        return text.lower()
    decomposed = unicodedata.normalize("NFKD", text).casefold()
    return unicodedata.normalize("NFC", _OPTIONAL.sub("", decomposed)).replace("ı", "i")


def _pairs(run: str) -> list[str]:
    """Every two neighbouring letters, and each Chinese character, which can be a word by itself."""
    letters: list[str] = _LETTERS.findall(run)
    pairs = [first + second for first, second in pairwise(letters)]
    return pairs + _HAN.findall(run) if pairs else letters


@dataclass(frozen=True)
class PassageScores:
    """How well each passage of an index matches a query, by meaning and by words."""

    ids: Ids
    similarity: Floats  # of its embedding to the query's, in standard deviations from the mean of all
    coverage: Floats  # its BM25, where 1 is a passage of usual length that has each of the query's terms once

    def scores(self) -> Floats:
        """Neither part is scaled to its best passage, so words that barely match, as across languages, barely count."""
        combined: Floats = self.similarity + WORD_WEIGHT * self.coverage
        return combined


def score_passages(store: IndexStore, query: str, vector: Floats) -> PassageScores:
    """Scores every passage of an index, which must have at least one."""
    id_blocks = []
    cosine_blocks = []
    for ids, vectors in store.vector_blocks(len(vector)):
        id_blocks.append(ids)
        cosine_blocks.append(np.einsum("pw,w->p", vectors, vector))
    ids = np.concatenate(id_blocks)
    cosines = np.concatenate(cosine_blocks)
    similarity = (cosines - cosines.mean()) / (cosines.std() + 1e-4)
    return PassageScores(ids, similarity, _coverage(store, query, ids))


def _coverage(store: IndexStore, query: str, ids: Ids) -> Floats:
    total = len(ids)
    counts = {term: store.num_passages_with(term) for term in terms_of(query)}
    present = sorted((term for term, count in counts.items() if count), key=counts.__getitem__)
    common = max(COMMON_PASSAGES, total // 4)
    telling = [term for term in present if counts[term] <= common] or present
    weights = {term: _rarity(count, total) * term_weight(term) for term, count in counts.items()}
    scores = np.zeros(total, np.float32)
    for term in telling[:MAX_TERMS]:
        found, bm25 = store.passages_with(term)
        places = np.searchsorted(ids, found)
        if not np.array_equal(ids.take(places, mode="clip"), found):
            raise DamageError("a word's passage is missing")
        scores[places] += bm25 / _fts5_rarity(counts[term], total) * weights[term]
    return scores / sum(weights.values()) if weights else scores


def term_weight(term: str) -> float:
    """Short words in an alphabet are mostly grammar, which a few passages are too few to show by their counts."""
    if term.isalpha() and term.islower():
        return min(len(term) / STEM_LETTERS, 1) ** 2
    return 1


def _rarity(count: int, total: int) -> float:
    """The inverse document frequency that stays above 0. FTS5's is nothing for any term among two passages."""
    return math.log(1 + (total - count + 0.5) / (count + 0.5))


def _fts5_rarity(count: int, total: int) -> float:
    rarity = math.log((total - count + 0.5) / (count + 0.5))
    return rarity if rarity > 0 else 1e-6
