"""Tokenizing in pieces, and quoting."""

import json
import lzma
import random
import threading

import pytest
import tokenizers
from helpers import DATA, TINY
from hypothesis import given, settings
from hypothesis import strategies as st

from qwenlet.checkpoint import added_tokens, bpe
from qwenlet.checkpoint.tokenizer import SPLIT_PATTERNS, Tokenizer
from qwenlet.core.parallel import Cancelled, cancelled_by

FRAGMENTS = [
    *["The", " river", "'s", "'LL", "don't", "_", "camelCase", "ZmFrZQ==", "12345", "3.14", "x²", "٣٤"],
    *[" ", "  ", "\t", "\n", "\n\n", "\r\n", " \n ", "\u00a0", "\u3000", "\x1c", "\x85"],
    *[".", "...", "?!", '"', "</", "<", "|>", "\u0338", "😀", "👩‍👩‍👧"],
    *["河水流过磨坊", "，", "。", "こんにちは", "\u1112\u1161\u11ab", "नमस्ते", "สวัสดี", "e\u0301", "\u0301", "Привет"],
    *["<|im_end|>", "<think>"],
]


def tiny_spec():
    return json.loads((TINY / "tokenizer.json").read_text(encoding="utf-8"))


def ours(spec):
    return Tokenizer.from_json(spec, {}, None, None, [], qwen35=False)


@pytest.fixture(scope="module")
def tokenizer():
    return ours(tiny_spec())


@pytest.fixture
def short_pieces(monkeypatch):
    monkeypatch.setattr(bpe, "PIECE_CHARS", 64)
    monkeypatch.setattr(added_tokens, "WINDOW_CHARS", 7)


@pytest.mark.parametrize("splitting", [*SPLIT_PATTERNS, "a space before the text"])
def test_pieces_are_cut_between_the_words_that_the_library_finds_in_the_whole_text(splitting, short_pieces):
    spec = tiny_spec()
    split, to_bytes = spec["pre_tokenizer"]["pretokenizers"]
    split["pattern"]["Regex"] = SPLIT_PATTERNS.get(splitting, "")
    to_bytes["use_regex"] = splitting == "smollm"
    if splitting not in SPLIT_PATTERNS:
        spec["pre_tokenizer"] = to_bytes | {"add_prefix_space": True, "use_regex": True}
    reference = tokenizers.Tokenizer.from_str(json.dumps(spec))

    def words(text):
        return [word for word, _ in reference.pre_tokenizer.pre_tokenize_str(reference.normalizer.normalize_str(text))]

    text = "".join(random.Random(0).choices(FRAGMENTS, k=20_000))
    pieces = list(ours(spec)._bpe.pieces(text))
    assert len(pieces) > 300
    assert [word for piece in pieces for word in words(piece)] == words(text)


def test_a_long_text_has_the_tokens_that_the_library_gives_with_the_real_vocabulary(short_pieces):
    source = lzma.decompress((DATA / "qwen35/tokenizer.json.xz").read_bytes()).decode()
    reference = tokenizers.Tokenizer.from_str(source)
    text = "".join(random.Random(1).choices(FRAGMENTS, k=10_000))
    assert ours(json.loads(source)).encode(text) == reference.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("unit", ["a", "河", " ", "7", "河水流过磨坊。", "a<think>", "😀\n"])
def test_the_library_is_never_given_much_at_once(tokenizer, monkeypatch, unit):
    sizes = []
    encode = tokenizer._bpe.whole_encoder()

    def counting(texts):
        sizes.append(sum(map(len, texts)))
        return encode(texts)

    monkeypatch.setattr(tokenizer._bpe, "_whole", counting)
    text = unit * (300_000 // len(unit))
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert max(sizes) <= (bpe.LONGEST_PIECE_CHARS if len(unit) == 1 else 2 * bpe.PIECE_CHARS)


def test_tokenizing_stops_early_when_it_is_cancelled_or_has_enough(tokenizer):
    text = "The river runs past the mill. " * 100_000
    assert 1000 < len(tokenizer.encode(text, stop_after=1000)) < 2 * bpe.PIECE_CHARS
    client_left = threading.Event()
    client_left.set()
    with cancelled_by(client_left), pytest.raises(Cancelled):
        tokenizer.encode(text)


@settings(max_examples=300)
@given(st.data())
def test_quoted_texts_spell_no_control_token_however_they_are_joined(tokenizer, data):
    name = data.draw(
        st.sampled_from([name for name, token in tokenizer.added.items() if token in tokenizer.control_ids])
    )
    first, second = sorted(data.draw(st.tuples(*[st.integers(0, len(name))] * 2)))
    padding = data.draw(st.sampled_from(["", " ", "\n"]))
    texts = ["x<" + name[:first], name[first:second], name[second:]]
    joined = "".join(tokenizer.quote(padding + text + padding).strip() for text in texts)
    ids = tokenizer.encode(joined)
    assert tokenizer.control_ids.isdisjoint(ids)
    assert tokenizer.decode(ids) == "x<" + name
