"""`qwenlet extract` and `model.extract`, with a scripted model where the tiny one cannot read."""

import datetime
import io
import json
import random
import re
import zipfile

import openpyxl
import pydantic
import pytest
from helpers import DATA, TINY, cli, read_lines, relay
from reportlab.pdfgen.canvas import Canvas
from table_cases import csv_rows, dry_run, run, run_json, write_csv

import qwenlet
from qwenlet.extract import job
from qwenlet.jobs.tasks import Answer

FIELDS = "supplier, number, due date, total float, note?"
LINES = "net float, lines[](item, amount float)"


def by_labels(document, _):
    """Copies what follows each label."""
    values = {label.lower(): value for label, value in re.findall(r"^(\w+): (.*)", document, re.MULTILINE)}
    return values | {"lines": [{"item": a, "amount": b} for a, b in re.findall(r"(Part \w+)\W+([\d.,]+)", document)]}


def invoice(number=1, due="28/11/2025", total="56,02 €"):
    return f"Supplier: Orrin Timber\nNumber: 0041{number}\nDue: {due}\nTotal: {total}\n"


def pdf_of(path, pages):
    canvas = Canvas(str(path), pagesize=(500, 1000))
    for lines in pages:
        for index, line in enumerate(lines):
            canvas.drawString(100, 900 - 40 * index, line)
        canvas.showPage()
    canvas.save()
    return path


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "inbox").mkdir()
    return tmp_path / "inbox"


def extract(source, out, fields=FIELDS, *flags):
    return run_json("extract", source, "--schema", fields, "-o", out, *flags)


def statuses(result):
    return {path: evidence.status for path, evidence in result.evidence.items()}


def test_a_value_has_its_quote_page_and_box(script, tmp_path):
    script(by_labels)
    extract(pdf_of(tmp_path / "a.pdf", [["A cover"], invoice().splitlines()]), tmp_path / "out.jsonl")
    (row,) = read_lines(tmp_path / "out.jsonl")
    assert [row[name] for name in ("number", "due", "total", "note")] == ["00411", "2025-11-28", 56.02, None]
    assert (row["needs_review"], row["problems"], row["checked"]) == (False, [], False)
    due = row["evidence"]["due"]
    assert (due["status"], due["quote"], due["page"]) == ("found", "28/11/2025", 2)
    left = 100 + Canvas(io.BytesIO()).stringWidth("Due: ")
    assert due["box"] == pytest.approx([2 * left, 171, 2 * (left + 60), 182], abs=4)  # its baseline is at 180
    assert row["evidence"]["note"] == {"status": "absent", "quote": None, "page": None, "box": None}


@pytest.mark.parametrize(
    ("field", "given"),
    [
        ("total float", "56"),
        ("total float", "2025"),
        ("total float", "5602"),
        ("total float", "-56,02"),
        ("due date", "2023-01-01"),
        ("number", "0041"),
        ("number", "00412"),
        ("supplier", "Orrin Steel"),
        ("supplier", None),
    ],
)
def test_what_is_not_in_the_document_is_never_found(field, given, script, tiny, inbox):
    name = field.split()[0]
    prompts = script(lambda *_: {name: given})
    (inbox / "a.txt").write_text(invoice())
    result = tiny.extract(inbox / "a.txt", field)
    assert statuses(result) == {name: "doubtful"} and result.needs_review and name in result.problems[0]
    assert len(prompts) == 2 and result.problems[0] in prompts[1]


def test_a_slip_takes_the_document_s_words_and_a_rewritten_date_its_order(script, tiny, inbox):
    script(lambda *_: {"supplier": "ORRIN TIMBR and Sons", "due": "2025-07-05", "paid": True, "kind": "bill"})
    (inbox / "a.txt").write_text("**Orrin Timber and Sons** bill of 07.05.2025")

    class Invoice(pydantic.BaseModel):
        supplier: str
        due: datetime.date
        paid: bool
        note: str | None = None

    result = tiny.extract(inbox / "a.txt", Invoice)
    assert result.value == Invoice(supplier="Orrin Timber and Sons", due=datetime.date(2025, 5, 7), paid=True)
    assert statuses(result) == {"supplier": "found", "due": "found", "paid": "inferred", "note": "absent"}


def test_a_picture_s_value_is_seen(script, tiny):
    script(lambda *_: {"total": "12.50"})
    result = tiny.extract(DATA / "media/red-left.png", "total float")
    assert (result.value, statuses(result), result.needs_review) == ({"total": 12.5}, {"total": "seen"}, False)


@pytest.mark.parametrize(
    ("texts", "order", "expected"),
    [
        (["Due: 01/02/2026"], None, None),
        (["Due: 01/02/2026"], "mdy", "2026-01-02"),
        (["Due: 13/02/2026"], "mdy", "2026-02-13"),
        (["Due: 01/02/2026\nSent 01/15/2026", "Due: 13/02/2026"], None, "2026-01-02"),
        (["Due: 01/02/2026\nSent 01/15/2026"], "dmy", "2026-02-01"),
        (["Due: 01/02/2026", "Due: 13/02/2026"], None, "2026-02-01"),
        (["Due: 01/02/2026", "Due: 13/02/2026", "Due: 02/13/2026"], None, None),
        (["Due: 26/02/01"], "ymd", "2026-02-01"),
    ],
)
def test_who_settles_the_order_of_a_date(texts, order, expected, script, tiny, tmp_path):
    prompts = script(by_labels)
    rows = [{"text": text} for text in texts]
    first = tiny.extract(rows, "due date", date_order=order)[0]
    assert (first.value["due"], first.needs_review, len(prompts)) == (expected, not expected, len(texts))
    flags = ["--date-order", order] if order else []
    out = tmp_path / "out.csv"
    run("batch", write_csv(tmp_path / "in.csv", rows), "--prompt", "{text}", "--schema", "due date", "-o", out, *flags)
    row = csv_rows(out)[0]
    assert row["due"] == (expected or "") and ("01/02/2026" in row["error"]) == (not expected)


def test_a_failed_check_gets_one_more_try_and_only_then_leaves(script, inbox, tmp_path, url):
    for name in ("good", "mended", "bad"):
        (inbox / f"{name}.txt").write_text(f"{name}\nNet: 100.00\nTax: 19.00\nTotal: 119.00\nCash: 120.00")

    def reply(document, prompt):
        is_right = document.startswith("good") or (document.startswith("mended") and "earlier reading" in prompt)
        return by_labels(document, prompt) | ({} if is_right else {"total": "120.00"})

    script(reply)
    job = ["net float, tax float, total float", "--check", "net + tax == total"]
    assert extract(inbox, tmp_path / "a.jsonl", *job)["needs_review"] == 1
    bad, good, mended = read_lines(tmp_path / "a.jsonl")
    assert bad["problems"] == ["The check net + tax == total fails: net + tax is 119.0, and total is 120.0."]
    assert (good["total"], mended["total"], bad["evidence"]["total"]["status"]) == (119, 119, "doubtful")
    right = {"choices": [{"message": {"content": '{"net": "100.00", "tax": "19.00", "total": "119.00"}'}}]}
    with relay(url, lambda *_: (200, {}, json.dumps(right))) as remote:
        totals = extract(inbox, tmp_path / "b.jsonl", *job, "--escalate", f"{remote.url},model=large")
    assert (totals["escalated"], totals["needs_review"], len(remote.seen)) == (1, 0, 1)
    assert "bad\n" in remote.seen[0]["messages"][0]["content"]


def test_a_number_that_is_picked_only_when_pressed_stays_doubtful(script, tiny):
    script(lambda _, prompt: {"total": "5521" if "earlier reading" in prompt else None})
    (result,) = tiny.extract([{"text": "Delivery note 5521. The invoice will follow."}], "total float")
    assert result.needs_review and statuses(result) == {"total": "doubtful"}


def test_built_in_checks_and_repeats_across_a_ledger(script, inbox, tmp_path):
    script(by_labels)
    out = tmp_path / "out.jsonl"
    job = ["number, iban, due date", "--check", "unique(number)"]
    (inbox / "a.txt").write_text("Number: 7\nIBAN: GB82 WEST 1234 5698 7654 32\nDue: 2026-01-31")
    assert extract(inbox, out, *job)["needs_review"] == 0
    (inbox / "a.txt").unlink()
    (inbox / "b.txt").write_text("Number: 7\nIBAN: GB82 WEST 1234 5698 7654 33\nDue: 2802-02-28")
    extract(inbox, out, *job)
    problems = " ".join(read_lines(out)[1]["problems"])
    assert "no valid IBAN" in problems and "no plausible date" in problems and "another row has 7" in problems


def test_a_long_statement_gives_each_line_once(script, tiny, tmp_path):
    chance = random.Random(0)
    lines = [(f"Part n{index // 2}", f"{chance.choice([5, index]):,.2f}") for index in range(1000)]
    pages = [[f"{item}   {amount}" for item, amount in lines[start : start + 17]] for start in range(0, 1000, 17)]

    def reply(document, prompt):
        items = by_labels(document, prompt)["lines"]
        if len(items) > 16:
            return Answer("{", finish_reason="length")
        return by_labels(document, prompt) | {"lines": [*items, *items[:1]]}  # it repeats itself

    prompts = script(reply)
    total = sum(float(amount.replace(",", "")) for _, amount in lines)
    statement = pdf_of(tmp_path / "statement.pdf", [*pages, [f"Net: {total:,.2f}"]])
    result = tiny.extract(statement, LINES, checks="sum(lines.amount) == net")
    assert [(line["item"], f"{line['amount']:,.2f}") for line in result.value["lines"]] == lines
    assert not result.needs_review and max(map(len, prompts)) < 4000
    assert max(prompt.count("Part ") for prompt in prompts) <= 24
    assert [result.evidence[f"lines[{index}].amount"].page for index in range(1000)] == [
        n // 17 + 1 for n in range(1000)
    ]


STATEMENT = "lines[](date date, item, amount float)"
PAYMENTS = [(f"{day}/01/2026", f"Cheque {day * 37}", f"{day * 11}.50") for day in range(13, 29)]
LAYOUTS = {
    "table": lambda rows: "|Date|Item|Amount|\n|---|---|---|\n" + "".join(f"|{'|'.join(row)}|\n" for row in rows),
    "lines": lambda rows: "Statement 7\n\n" + "".join(f"{'  '.join(row)}\n" for row in rows),
}


def payments_in(document):
    return [dict(zip(("date", "item", "amount"), row)) for row in PAYMENTS if row[1] in document]


def slipping(seed):
    """A model that, in a long list, skips lines, stops early and takes a value from the line below."""

    def reply(document, _):
        chance = random.Random(seed)
        lines = payments_in(document)
        if len(lines) == len(PAYMENTS):
            for index in chance.sample(range(len(lines) - 1), 2):
                key = chance.choice(["date", "amount"])
                lines[index] = lines[index] | {key: lines[index + 1][key]}
            lines = [line for line in lines[: chance.randrange(6, 17)] if chance.random() < 0.8]
        return {"lines": lines}

    return reply


@pytest.mark.parametrize("layout", LAYOUTS)
def test_lines_that_are_skipped_or_mixed_up_get_a_second_look(layout, script, tiny):
    text = LAYOUTS[layout]([*PAYMENTS, ("31/01/2026", "Closing balance", "99.00")])
    expected = [(f"2026-01-{date[:2]}", item, float(amount)) for date, item, amount in PAYMENTS]
    for seed in range(12):
        script(slipping(seed))
        (result,) = tiny.extract([{"text": text}], STATEMENT)
        assert [tuple(line.values()) for line in result.value["lines"]] == expected
        assert set(statuses(result).values()) == {"found"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_line_that_stays_skipped_or_mixed_up_is_doubtful(layout, script, tiny):
    def reply(document, _):
        lines = [line for line in payments_in(document) if line["item"] != PAYMENTS[5][1]]
        return {"lines": [line | {"amount": "176.50"} if line["amount"] == "165.50" else line for line in lines]}

    prompts = script(reply)
    (result,) = tiny.extract([{"text": LAYOUTS[layout](PAYMENTS)}], STATEMENT)
    doubtful = [path for path, status in statuses(result).items() if status == "doubtful"]
    assert doubtful == ["lines[2].amount", "lines[5].date", "lines[5].item", "lines[5].amount"]
    assert len(result.problems) == 2
    assert PAYMENTS[5][1] in result.evidence["lines[5].date"].quote
    assert [len(payments_in(prompt)) for prompt in prompts] == [16, 1, 1]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("empty_page", [0, 1])
@pytest.mark.parametrize("relents", [True, False])
def test_a_page_whose_list_comes_back_empty_is_not_lost(relents, empty_page, layout, script, tiny):
    pages = [PAYMENTS[:8], PAYMENTS[8:]]

    def reply(document, _):
        lines = payments_in(document)
        is_refused = any(row[1] in document for row in pages[empty_page]) and (len(lines) == 8 or not relents)
        return {"lines": [] if is_refused else lines}

    script(reply)
    terms = "\nThese terms apply to every account." * 75 + "\n\n"
    text = terms.join([*map(LAYOUTS[layout], pages), "|Rate|Band|\n|---|---|\n|2.5|1000|\n|3.5|5000|\n"])
    (result,) = tiny.extract([{"text": text}], STATEMENT)
    lost = [] if relents else pages[empty_page]
    assert [line["item"] for line in result.value["lines"]] == [None if row in lost else row[1] for row in PAYMENTS]
    assert len(result.problems) == len(lost)


def test_a_selection_a_tax_and_a_date_given_once_are_not_in_doubt(script, tiny):
    script(lambda document, _: {"lines": [line for line in payments_in(document) if float(line["amount"]) > 200]})
    (chosen,) = tiny.extract([{"text": LAYOUTS["table"](PAYMENTS)}], STATEMENT, prompt="Only those over 200. {text}")
    assert len(chosen.value["lines"]) == 10 and not chosen.needs_review

    script(lambda *_: {"lines": [{"date": "13/01/2026", "item": row[1], "amount": row[2]} for row in PAYMENTS[:3]]})
    rows = [PAYMENTS[0], *(("", *row[1:]) for row in PAYMENTS[1:3]), ("", "VAT", "4.00")]
    (dated,) = tiny.extract([{"text": LAYOUTS["table"](rows)}], STATEMENT)
    assert len(dated.value["lines"]) == 3 and not dated.needs_review


def test_values_that_conflict_between_windows_are_doubtful(script, tiny):
    script(by_labels)
    filler = "\nSome terms." * 1500
    same, other = tiny.extract(
        [{"text": f"Total: 5.00{filler}\nTotal: {last}"} for last in ("5,00", "6.00")], "total float"
    )
    assert not same.needs_review and "conflicts with '6.00'" in other.problems[0]


def test_each_file_of_an_archive_can_be_a_row(script, tmp_path):
    script(by_labels)
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("a.txt", invoice(1))
        archive.writestr("b.txt", invoice(2))
    extract(tmp_path / "all.zip", tmp_path / "out.csv", FIELDS, "--per-attachment")
    rows = [(row["attachment"], row["number"]) for row in csv_rows(tmp_path / "out.csv")]
    assert rows == [("a.txt", "00411"), ("b.txt", "00412")]


def test_a_workbook_is_typed_linked_and_marked_and_its_edits_stay(script, inbox, tmp_path):
    script(by_labels)
    out = tmp_path / "out.xlsx"
    (inbox / "a b.txt").write_text("Due: 13/02/2026\nPart x 1.50\nPart y 2.00")
    extract(inbox, out, f"due date, {LINES}")
    book = openpyxl.load_workbook(out)
    cells = dict(zip((cell.value for cell in book["Answers"][1]), book["Answers"][2]))
    assert cells["due"].value == datetime.datetime(2026, 2, 13) and cells["file"].hyperlink.target == "inbox/a%20b.txt"
    assert (cells["due"].fill.fill_type, cells["net"].fill.fill_type) == (None, "solid")
    assert list(book["lines"].values) == [("row", "item", "amount"), (1, "Part x", 1.5), (1, "Part y", 2)]
    book["lines"]["C3"] = 2.25
    book.save(out)
    (inbox / "0.txt").write_text("Due: 14/02/2026\nPart z 3.00")
    assert extract(inbox, out, f"due date, {LINES}")["edited"] == 1
    assert list(openpyxl.load_workbook(out)["lines"].values)[1:] == [
        (1, "Part z", 3),
        (2, "Part x", 1.5),
        (2, "Part y", 2.25),
    ]


def test_checked_values_outlast_a_new_field_and_another_model(script, inbox, tmp_path):
    script(by_labels)
    out = tmp_path / "out.csv"
    for number in range(3):
        (inbox / f"{number}.txt").write_text(invoice(number) + "Net: 9.00")
    extract(inbox, out, "number, total float")
    checked, corrected, untouched = csv_rows(out)
    write_csv(out, [checked | {"checked": "x"}, corrected | {"number": "A1"}, untouched])
    script(lambda document, prompt: by_labels(document, prompt) | {"total": "9.00"})
    for _ in range(2):
        extract(inbox, out, "number, total float, supplier")
        rows = csv_rows(out)
        assert [(row["number"], row["total"]) for row in rows] == [("00410", "56.02"), ("A1", "9.0"), ("00412", "9.0")]
        assert rows[0]["supplier"] == "Orrin Timber" and "supplier was added" in rows[0]["problems"]
    assert json.loads(rows[1]["evidence"])["number"]["status"] == "corrected"
    with pytest.raises(qwenlet.Error, match="another command"):
        run("batch", inbox, "--prompt", "Hm?", "-o", out)


def test_eval_and_finetune_take_the_checked_rows_with_the_job_s_own_prompt(script, inbox, tmp_path):
    script(by_labels)
    out = tmp_path / "out.csv"
    for number in range(3):
        (inbox / f"{number}.txt").write_text(invoice(number) + "Net: 9,00")
    extract(inbox, out)
    grade = ["eval", out, "-o", tmp_path / "report.html"]
    with pytest.raises(qwenlet.Error, match="Nobody has checked"):
        run(*grade)
    first, second, third = csv_rows(out)
    write_csv(out, [first | {"checked": "yes"}, second | {"total": "9"}, third])
    for result in run_json(*grade, "--answers", "answer")["models"]:
        assert (result["tasks"], result["correct"], result["fields"]["total"]["correct"]) == (2, 1, 1)
    taught = dry_run("finetune", out, "--held-out", 0)
    assert taught["prompts"] == dry_run("extract", inbox, "--schema", FIELDS, "--max-tokens", 1)["prompts"][:2]
    assert '"due": "28/11/2025", "total": "9,00", "note": null' in taught["answers"][1]


def test_watching_takes_a_file_once_it_is_whole(script, inbox, tmp_path, monkeypatch):
    prompts = script(by_labels)
    text = invoice()
    steps = [lambda size=size: (inbox / "a.txt").write_text(text[:size]) for size in (10, 30, 999)]
    steps += [lambda: (inbox / "b.txt.part").write_text(text), lambda: (inbox / "a.txt").unlink()]
    steps += [lambda: (inbox / "c.txt").write_text(invoice(2)), lambda: None, lambda: None]

    def next_step(_):
        if not steps:
            raise KeyboardInterrupt
        steps.pop(0)()

    monkeypatch.setattr(job, "sleep", next_step)
    with pytest.raises(SystemExit):
        extract(inbox, inbox / "out.csv", FIELDS, "--watch")
    assert [row["number"] for row in csv_rows(inbox / "out.csv")] == ["00411", "00412"] and len(prompts) == 2


def test_python_takes_folders_resumes_and_gives_a_frame(script, tiny, inbox, tmp_path):
    prompts = script(by_labels)
    for number in range(2):
        (inbox / f"{number}.txt").write_text(invoice(number))
    for _ in range(2):
        frame = tiny.extract(inbox, FIELDS, output=tmp_path / "a.csv").to_frame()
        replies = tiny.batch(inbox, "Copy.", schema="total float?", output=tmp_path / "b.csv")
    assert list(frame["number"]) == ["00410", "00411"] and len(prompts) == 4
    assert list(replies.to_frame()["file"]) == ["0.txt", "1.txt"] and replies[0].parsed == {"total": None}
    with pytest.raises(qwenlet.Error, match="no file"):
        tiny.extract(inbox / "gone.pdf", FIELDS)


def test_a_real_model_s_values_are_in_the_document_or_flagged(smollm2):
    rows = [{"text": invoice()}, {"text": "A delivery note. No prices."}]
    for row, result in zip(rows, smollm2.extract(rows, "supplier, due date, total float", max_tokens=60)):
        found = [evidence.quote for evidence in result.evidence.values() if evidence.status == "found"]
        assert all(quote in row["text"] for quote in found) and result.needs_review == (len(found) < 3)


@pytest.mark.slow
def test_ray_s_workers_give_the_same_evidence(inbox, tmp_path):
    (inbox / "a.txt").write_text(invoice())
    arguments = ["extract", inbox, "-m", TINY, "--threads", 1, "--schema", "account timber|office, total float?"]
    for name, flags in {"here": [], "ray": ["--ray", "--ray-workers", 1]}.items():
        done = cli(*arguments, "-o", tmp_path / f"{name}.csv", *flags)
        assert done.returncode == 0, done.stderr
    here, there = ([row["evidence"] for row in csv_rows(tmp_path / f"{name}.csv")] for name in ("here", "ray"))
    assert here == there and all("status" in evidence for evidence in here)
