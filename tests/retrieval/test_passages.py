"""Splitting pages into passages, and text into terms."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qwenlet.retrieval.ranking import terms_of
from qwenlet.retrieval.updating import WINDOW_CHARACTERS, Splitter


def token_starts(text):
    return [match.start() for match in re.finditer(r"\w{1,4}|\S", text)]


def split(text, room=60):
    return list(Splitter(token_starts, room).split(text))


@given(st.lists(st.sampled_from([" ", ". ", "\n", "\n\n", "\n# ", "。", "", "\n| ", " " * 3000]), max_size=300))
def test_nothing_is_lost_and_every_passage_fits(separators):
    text = "".join(chr(0x4E00 + index) + separator for index, separator in enumerate(separators))
    found = split(text)
    assert set("".join(found).replace("\n", "").replace(" ", "")) == set(text) - {" ", "\n"}
    assert all(0 < len(token_starts(passage)) <= 60 and passage in text for passage in found)


def test_a_long_text_is_cut_between_sentences_across_windows():
    sentences = [f"Sentence {number} ends here." for number in range(3 * WINDOW_CHARACTERS // 24)]
    assert " ".join(split(" ".join(sentences))) == " ".join(sentences)


def test_a_cut_within_a_sentence_overlaps():
    first, second, *_ = split(" ".join(f"w{number}" for number in range(100)))
    assert first.endswith("w39")
    assert second.startswith("w24 ")


def test_each_passage_of_a_table_has_its_head():
    head = "| Item | Price |\n| --- | --- |\n"
    rows = [f"| rope {number} | {number}.50 |" for number in range(100)]
    found = split(head + "\n".join(rows), room=510)
    assert len(found) > 3
    assert all(passage.startswith(head) for passage in found)
    assert [row for passage in found for row in passage.removeprefix(head).splitlines()] == rows


@pytest.mark.parametrize(
    ("query", "text"),
    [
        ("cafe", "Le CAFÉ ferme."),
        ("strasse", "Die Straße"),
        ("договор", "Условия договора"),
        ("οδος", "Η ΟΔΌΣ"),
        ("istanbul", "İSTANBUL"),
        ("租金", "每月的租金是三千元"),
        ("猫", "我的猫很小"),
        ("データ", "ﾃﾞｰﾀを保存する"),
        ("계약", "계약은 유효하다"),
        ("สัญญา", "ต่อสัญญาเช่าบ้าน"),
        ("किराया", "मासिक किराया देना है।"),
        ("كتب", "كَتَبَ"),
        ("invoice", "in\u00advoice"),
        ("4711", "編號INV-4711號"),
        ("file", "ﬁle"),
    ],
)
def test_words_are_found_in_any_script(query, text):
    assert set(terms_of(query)) & set(terms_of(text))
    assert not set(terms_of(query)) & set(terms_of("nothing 别的 ничего"))


@given(st.text())
def test_terms_hold_none_of_the_query_languages_syntax(text):
    assert not any(re.search(r"[^a-zA-Z0-9\x80-\U0010ffff]", term) or not term for term in terms_of(text))
