"""Turns text in any script into the terms of the word index."""

import unicodedata
from itertools import pairwise

import regex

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
