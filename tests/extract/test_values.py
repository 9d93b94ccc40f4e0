"""Fields, printed dates and numbers, quotes and rules."""

import datetime
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import qwenlet
from qwenlet.chat.options import Options
from qwenlet.extract.results import Form
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.quotes import QuotedText
from qwenlet.schema.reading import read_schema
from qwenlet.tables.printed import find_printed, parse_printed
from qwenlet.tables.spelling import Spelling

UNKNOWN = Spelling(None)
FORMATS = {"%d/%m/%Y": "dmy", "%m-%d-%y": "mdy", "%y/%m/%d": "ymd", "%d.%m.%Y": None, "%Y-%m-%d": None}
FORMATS |= dict.fromkeys(["%d %B %Y", "%b %d, %Y", "%d-%b-%y", "%A, %B %d, %Y 10:30", "%Y年%m月%d日"])


@given(st.dates(datetime.date(1970, 1, 1), datetime.date(2068, 1, 1)), st.sampled_from(list(FORMATS)))
def test_a_date_is_read_rightly_or_not_at_all(date, form):
    text = date.strftime(form)
    assert parse_printed(text, "date", Spelling(None, FORMATS[form])) == date.isoformat()
    assert [date in one.readings.values() for one in find_printed(f"No. 5, of {text}. Total 7", "date")] == [True]
    if FORMATS[form] in ("dmy", "mdy") and date.month != date.day <= 12:
        with pytest.raises(ValueError, match="could be"):
            parse_printed(text, "date", UNKNOWN)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("|Fee|- £12.50|", [-12.5]),
        ("| Fee | − € 12,50 |", [-12.5]),
        ("|Fee|€ - 12.50|", [-12.5]),
        ("|Fee|12,50 -|30,25|", [-12.5, 30.25]),
        ("|Fee|12,50 € -|", [-12.5]),
        ("Fee 12,50− paid", [-12.5]),
        ("Round off (-)0.40", [-0.4]),
        ("Fee ‐12.50 or －3.25", [-12.5, -3.25]),
        ("|Fee|(12,50 €)|( 3.25 )|", [-12.5, -3.25]),
        ("| Costs | (70.25 | ) | 36.8 | % |", [-70.25, 36.8]),
        ("Net loss (450)\nTax 3", [-450, 3]),
        ("within thirty (30) days, five hundred dollars ($500).", [30, 500]),
        ("a result of EUR (450) for the year", [-450]),
        ("Rent - 450.25", [450.25]),
        ("- 12 bolts\n|- 14 nuts|", [12, 14]),
        ("| 450 | - | 20 |", [450, 20]),
        ("10 - 20, or 30– 40", [10, 20, 30, 40]),
        ("Fr. 450.- (about 12 €)", [450, 12]),
    ],
)
def test_a_number_in_a_document_has_its_sign_and_no_other(text, values):
    assert [parse_printed(one.text, "number", UNKNOWN) for one in find_printed(text, "number")] == values


@pytest.mark.parametrize(
    "text",
    ["1O0", "1h30", "2x3", "12 TEUR", "12 Tsd. €", "2 hundred", "12 dozen", "45¢", "45p", "50 cents", "<5", "≥ 5"],
)
def test_digits_that_do_not_give_the_value_by_themselves_are_refused(text):
    with pytest.raises(ValueError, match="cannot be read"):
        parse_printed(text, "number", UNKNOWN)


def test_a_unit_may_have_a_digit():
    assert [parse_printed(text, "number", UNKNOWN) for text in ("45m2", "45 cm3", "4.5e1")] == [45] * 3


@pytest.mark.parametrize(
    "text", ["the 3rd day of March, 2016", "3 de marzo del 2016", "3 Mar '16", "10:30 - 3 Mar 2016"]
)
def test_dates_as_contracts_and_receipts_write_them(text):
    assert parse_printed(text, "date", UNKNOWN) == "2016-03-03"


@pytest.mark.parametrize("text", ["1-3 March 2016", "1st to 3rd March 2016", "1.–3. März 2016"])
def test_a_span_of_days_is_no_date(text):
    with pytest.raises(ValueError, match="cannot be read"):
        parse_printed(text, "date", UNKNOWN)


@given(
    st.integers(-(10**12), 10**12),
    st.sampled_from([",.", ".,", " ,", "'."]),
    st.sampled_from(["{} €", "RM{}", "{} kg"]),
)
def test_an_amount_is_read_with_its_sign_and_every_digit(cents, marks, form):
    amount = Decimal(cents).scaleb(-2)
    text = form.format(f"{amount:,.2f}".translate({ord(","): marks[0], ord("."): marks[1]}))
    assert Decimal(parse_printed(text, "number", UNKNOWN).text) == amount


@pytest.mark.parametrize(
    ("text", "kind", "value"),
    [
        ("02 Juillet 2015", "date", "2015-07-02"),
        ("1. März 2026", "date", "2026-03-01"),
        ("3 de mayo de 2026", "date", "2026-05-03"),
        ("2026. 5. 3.", "date", "2026-05-03"),
        ("(45.00)", "number", -45),
        ("- € 45,00", "number", -45),
        ("450.00-", "number", -450),
        ("Rs.1939", "number", 1939),
        ("1,234", "integer", 1234),
        ("12 pcs", "integer", 12),
        ("1,234", "number", None),
        ("1.2 million", "number", None),
        ("50.00 DR", "number", None),
        ("10^5", "number", None),
        ("2 x 3.50", "number", None),
        ("2.5", "integer", None),
        ("31/02/2026", "date", None),
        ("March 2026", "date", None),
    ],
)
def test_printed_values(text, kind, value):
    if value is None:
        with pytest.raises(ValueError, match=r"could be|cannot be read"):
            parse_printed(text, kind, UNKNOWN)
    else:
        assert parse_printed(text, kind, UNKNOWN) == value


@given(st.text("ab1.,-\n*É語 ", max_size=60), st.text("ab1.,- é語", max_size=20))
def test_any_quote_s_span_is_within_the_text(text, quote):
    assert all(0 <= start < end <= len(text) for start, end in QuotedText(text).find(quote))


def test_a_slip_is_never_in_a_number_or_a_negation():
    text = "The deposit of 1,500 euros is not refunded after the hire has begun."
    assert QuotedText(text).find("deposit of 1,500 euro is not refunded after the hire") == [(4, 57)]
    for other in (
        "deposit of 1,600 euros is not refunded after the hire",
        "deposit of 1,500 euros is refunded after the hire",
    ):
        assert QuotedText(text).find(other) == []
    assert QuotedText(text).find("500") == QuotedText(text).find("posit") == []


def test_fields_may_be_optional_described_and_lists_of_objects():
    fields = read_schema('due date?, note?, total float|null "with tax, in EUR"\nlines[](item, n int)').json[
        "properties"
    ]
    assert fields["due"] == {"type": ["string", "null"], "format": "date"}
    assert fields["note"] == {"type": ["string", "null"]}
    assert fields["total"] == {"type": ["number", "null"], "description": "with tax, in EUR"}
    assert fields["lines"]["items"]["properties"] == {"item": {"type": "string"}, "n": {"type": "integer"}}


@pytest.mark.parametrize(
    "fields", ["x int|str", "x float|unknown", "x[](a", "x[]()", "x(" * 9 + "a" + ")" * 9, 'x "open']
)
def test_a_bad_field_is_refused(fields):
    with pytest.raises(qwenlet.Error):
        read_schema(fields)


@given(st.text('ab ,?|()[]"\n:', max_size=30))
def test_no_text_crashes_the_reader_of_fields(text):
    try:
        assert read_schema(text).json["required"]
    except qwenlet.Error as error:
        assert "schema" in str(error)


def check(rule):
    schema = "net float, tax float?, total float, name, day date, due date, lines[](n int, price float, amount float)"
    return Form(RowFormat(options=Options(schema=schema)), [rule]).checks[0]


VALUES = {"net": 0.1, "tax": 0.2, "total": 0.3, "name": "Oak", "day": "2026-01-31", "due": "2026-03-02"}
VALUES["lines"] = [{"n": 3, "price": 0.033, "amount": 0.1}, {"n": 1, "price": None, "amount": 0.2}]


@pytest.mark.parametrize(
    ("rule", "holds"),
    [
        ("net + tax == total", True),
        ("net + tax == total + 0.001", False),
        ("sum(lines.amount) == total and len(lines) == 2", True),
        ("lines.n * lines.price == lines.amount", True),
        ("lines.n > 1", False),
        ("due - day == 30 and day >= '2026-01-01' and plausible(due)", True),
        ("name in ['Oak', 'Ash']", True),
        ("iban(name)", False),
        ("name == total", False),
        ("total / 0 == 1", False),
        ("name * 1000000000 == name", False),
    ],
)
def test_rules(rule, holds):
    assert (check(rule).fault(VALUES) is None) == holds


def test_a_rule_that_needs_a_null_does_not_apply():
    assert check("net + tax == total").fault(VALUES | {"tax": None}) is None


@pytest.mark.parametrize(
    "rule",
    [
        "__import__('os')",
        "name.__class__ == 1",
        "open(name) == 1",
        "9**9**9 > net",
        "net + tax",
        "nett == 1",
        "net = 1",
        "[x for x in lines] == 1",
        "(lambda: 1)() == net",
        "lines[0] == 1",
        "-" * 900 + "net ==",
    ],
)
def test_a_rule_cannot_run_code(rule):
    with pytest.raises(qwenlet.Error, match="is no rule"):
        check(rule)
