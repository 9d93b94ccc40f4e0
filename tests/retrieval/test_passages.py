"""Splitting pages into passages, and text into terms."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qwenlet.documents.pages import Anchor, Page
from qwenlet.retrieval.passages import WINDOW_CHARACTERS, Splitter
from qwenlet.retrieval.ranking import terms_of


def token_starts(text):
    return [match.start() for match in re.finditer(r"\w{1,4}|\S", text)]


def passages(*texts, room=60, name="a.md"):
    splitter = Splitter(token_starts, room, name)
    pages = [
        Page([text], number, is_plain_text=not name.endswith((".md", ".pptx"))) for number, text in enumerate(texts, 1)
    ]
    return [passage for page in pages for passage, _ in splitter.split(page)]


def split(text, room=60):
    return [passage.text for passage in passages(text, room=room)]


def table(*rows):
    lines = [f"| {' | '.join(row.split(','))} |\n" for row in rows]
    return "".join([lines[0], "|" + " --- |" * len(rows[0].split(",")) + "\n", *lines[1:]])


def items(name, count=30):
    return [f"{name} {number},{number}.50,7" for number in range(count)]


@given(st.lists(st.sampled_from([" ", ". ", "\n", "\n\n", "\n# ", "。", "", "\n| ", " " * 3000]), max_size=300))
def test_nothing_is_lost_and_every_passage_fits(separators):
    text = "".join(chr(0x4E00 + index) + separator for index, separator in enumerate(separators))
    found = passages(text)
    assert set("".join(passage.with_headings for passage in found)) >= set(text) - {" ", "\n", "#"}
    assert all(0 < len(token_starts(passage.text)) <= 60 and passage.text in text for passage in found)


@given(st.lists(st.lists(st.sampled_from(["", "w", "9"]), min_size=3, max_size=3), min_size=1, max_size=40))
def test_no_cell_of_any_table_is_lost(rows):
    cells = [[cell and f"{cell}{100 + 3 * y + x}" for x, cell in enumerate(row)] for y, row in enumerate(rows)]
    found = passages(table(*map(",".join, cells)))
    words = set(re.findall(r"\w+", " ".join(passage.with_headings for passage in found)))
    assert words == {cell for row in cells for cell in row} - {""}


def test_a_passage_has_its_own_headings_and_never_the_next():
    text = "Intro.\n# Hire\n## Mixers\nDeposit 50.\n```\n# code\n```\n## Saws\n## Diggers\n### Terms\nDeposit 900.\n"
    found = passages(text, "Fuel is extra.\r\n\r\nSales\r\n=====\r\nCash only.")
    assert [(passage.headings, passage.text) for passage in found] == [
        ((), "Intro."),
        (("Hire", "Mixers"), "Deposit 50.\n```\n# code\n```"),
        (("Hire", "Saws"), "## Saws"),
        (("Hire", "Diggers", "Terms"), "Deposit 900."),
        (("Hire", "Diggers", "Terms"), "Fuel is extra."),
        (("Sales",), "Cash only."),
    ]


def test_no_heading_is_taken_from_a_comment_or_from_the_last_slide():
    assert [passage.headings for passage in passages("# a comment\nkey: 1", name="a.yaml")] == [()]
    assert [passage.headings for passage in passages("Rent\n----\n900.", name="a.txt")] == [("Rent",)]
    assert [passage.headings for passage in passages("# One\nA.", "B.", name="a.pptx")] == [("One",), ()]


@pytest.mark.parametrize("gap", ["\n", "\n\n", "\r\n\r\n"])
def test_a_short_line_before_a_paragraph_is_its_heading(gap):
    body = "It is hired by the day, and comes back clean. " * 6
    parts = ["1. Mixers", f"{body}Deposit 50.", "Mini diggers", f"{body}Deposit 900."]
    found = passages(gap.join(parts), name="a.txt")
    assert [passage.headings for passage in found if "Deposit" in passage.text] == [("1. Mixers",), ("Mini diggers",)]


def test_a_wrapped_line_is_no_heading():
    text = "It was sold.\nThe company then said that\nLondon would keep its own office open.\n"
    assert [passage.headings for passage in passages(text)] == [()]


HEAD = "Item,Price,Stock"


@pytest.mark.parametrize(
    ("rows", "head", "titles"),
    [
        (["Stock,,", ",,", HEAD, *items("rope")], [HEAD], ("Stock",)),
        (["Stock,,", "As of May,,", HEAD, *items("rope")], [HEAD], ("Stock, As of May",)),
        ([",,", HEAD, *items("rope")], [HEAD], ()),
        (["By,Ann,", ",,", HEAD, *items("rope")], [HEAD], ()),
        (["Name,Wage,Age", *items("Ann"), ",,", "Stock,,", HEAD, *items("rope")], [HEAD], ("Stock",)),
        ([HEAD, *items("nail"), ",,", *items("rope")], [HEAD], ()),
        ([HEAD, *items("nail"), ",,", "North,,", *items("rope")], [HEAD], ("North",)),
        (["Sales,,", "Item,2024,2025", *items("rope")], ["Item,2024,2025"], ("Sales",)),
        (["Item,Price,Price", "Item,Net,Gross", *items("rope")], ["Item,Price,Price", "Item,Net,Gross"], ()),
        ([f"Item,{'Long name ' * 20}x,Stock", *items("rope")], [f"Item,{'Long name ' * 20}x,Stock"], ()),
    ],
)
def test_rows_have_their_true_column_names(rows, head, titles):
    found = [passage for passage in passages(table(*rows), room=150) if "rope 2" in passage.text]
    assert len(found) > 1
    assert all(passage.text.startswith(table(*head)) and passage.headings == titles for passage in found)


def test_a_table_keeps_its_names_on_the_next_page():
    _, second = passages(table(HEAD, *items("nail", 1)), table(*items("rope", 2)), room=510)
    assert second.text == table(HEAD, *items("rope", 2)).strip()


def test_a_csv_file_keeps_its_names():
    found = passages("\n".join([HEAD, *items("A. rope")]), name="a.csv")
    assert len(found) > 3
    assert all(passage.text.startswith(f"{HEAD}\nA. rope") for passage in found)


def test_the_headings_start_with_the_sheet():
    text = table(HEAD, *items("rope", 1))
    anchors = [Anchor(2, 6, sheet="May", cell="B2"), Anchor(text.index("rope"), len(text), sheet="May", cell="B3")]
    [(passage, _)] = Splitter(token_starts, 510).split(Page([text], anchors=anchors))
    assert (passage.headings, passage.sheet, passage.cell) == (("May",), "May", "B3")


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
