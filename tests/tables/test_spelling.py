"""Numbers and dates as people write them."""

import datetime
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import qwenlet
from qwenlet.tables.spelling import Spelling


@given(st.integers(-(10**15), 10**15), st.sampled_from([",.", ".,", " ,", "\u00a0,", "'.", "\0,", "\0."]))
def test_an_amount_reads_the_same_in_every_spelling(cents, marks):
    amount = Decimal(cents).scaleb(-2)
    text = f"{amount:,.2f}".translate({ord(","): marks[0].strip("\0"), ord("."): marks[1]})
    assert Spelling(None).number(text) == Spelling(None).number(f"{text} €") == amount


@pytest.mark.parametrize("text", ["", "1.2.3", "12-34", "1,23,4", "2026-03-01", "A1", "1 2", "192.168.0.1", "--1"])
def test_other_digits_are_no_number(text):
    assert Spelling().number(text) is None


def test_a_table_s_other_cells_settle_an_ambiguous_one():
    assert Spelling.of(["1.234", "5,50"], ",").number("1.234") == 1234
    assert Spelling.of(["1.234", "5.50"], ";").number("1.234") == Decimal("1.234")
    assert Spelling.of(["1,234"], ",").number("1,234") == 1234
    assert Spelling.of(["01/02/2026", "13/02/2026"], ",").date("01/02/2026") == datetime.date(2026, 2, 1)
    assert Spelling.of(["01/02/2026", "02/13/2026"], ",").date("01/02/2026") == datetime.date(2026, 1, 2)


def test_what_nothing_settles_is_refused():
    with pytest.raises(qwenlet.Error, match=r"could be 1\.234 or 1234\. Say which with --decimal"):
        Spelling.of(["1.234"], ";").number("1.234")
    with pytest.raises(qwenlet.Error, match="--dates"):
        Spelling.of(["01/02/2026"], ",").date("01/02/2026")
