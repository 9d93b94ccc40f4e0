"""The review in a real browser."""

import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import read_lines, wait_for
from playwright.sync_api import expect
from server.review.invoices import draw_invoice, extract, invoice_text
from server.web.conftest import PATIENCE_MS

from qwenlet.extract.output import ExtractOutput, saved_form
from qwenlet.jobs.journal import journal_path, open_journal

DESKTOP = {"viewport": {"width": 1360, "height": 760}}
PHONE = {"viewport": {"width": 360, "height": 720}, "has_touch": True, "is_mobile": True}


class Tab:
    """A page of the review, and what a reviewer does with it."""

    def __init__(self, context, link):
        self.page = context.new_page()
        self.keys = self.page.keyboard
        self.title = self.page.locator("#title")
        self.saving = self.page.locator("#saving")
        self.page.goto(link)
        expect(self.title).not_to_be_empty()

    def box(self, path):
        return self.page.get_by_label(path, exact=True)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def correct(self, path, text):
        self.box(path).fill(text)
        self.keys.press("Enter")

    def saved(self):
        expect(self.saving).to_have_attribute("data-state", "saved")

    def written(self):
        expect(self.saving).to_contain_text("Saved in")

    def stop_refreshing(self):
        self.page.route("**/review/overview", lambda route: None)

    def photograph(self, name):
        if folder := os.environ.get("QWENLET_SCREENSHOTS"):
            self.page.screenshot(path=Path(folder, f"{name}.png"))


@pytest.fixture
def window(browser):
    """Returns a function that gives a browser profile. Script errors and requests to other hosts fail the test."""
    faults = []
    contexts = []

    def opened(**device):
        context = browser.new_context(**device or DESKTOP)
        context.set_default_timeout(PATIENCE_MS)
        context.on("weberror", lambda error: faults.append(error.error.stack))
        context.on("request", lambda one: one.url.startswith("http://127.0.0.1:") or faults.append(one.url))
        context.on("console", lambda one: re.search("Security Policy|Trusted", one.text) and faults.append(one.text))
        contexts.append(context)
        return context

    yield opened
    for context in contexts:
        context.close()
    assert not faults


@pytest.fixture(autouse=True)
def quick_writes(monkeypatch):
    monkeypatch.setattr("qwenlet.server.review.session.QUIET_SECONDS", 0)


def test_a_review_by_keyboard(inbox, tmp_path, serve, window):
    out = extract(inbox, tmp_path / "out.jsonl")
    tab = Tab(window(), serve(out).link)
    assert "key=" not in tab.page.url
    expect(tab.title).to_have_text("b.txt")
    expect(tab.page.locator("#problems")).to_contain_text("net + tax == total fails")
    expect(tab.box("net")).to_be_focused()
    tab.keys.press("Tab")
    tab.keys.press("Tab")
    expect(tab.page.locator("mark")).to_have_text("200.00")
    tab.keys.type("940,20")
    expect(tab.saving).to_have_text("Not saved yet")
    tab.keys.press("Enter")
    expect(tab.box("total")).to_have_value("940.20")
    expect(tab.page.locator("#problems")).to_be_hidden()
    tab.keys.press("Enter")
    expect(tab.title).to_have_text("a.txt")
    tab.keys.press("Control+z")
    expect(tab.title).to_have_text("b.txt")
    expect(tab.page.locator("#counts")).to_have_text("0 of 3 checked")
    tab.keys.press("Enter")
    expect(tab.title).to_have_text("a.txt")

    tab.correct("due", "01/02/2026")
    tab.keys.press("Enter")  # which accepts no row with a refused value
    expect(tab.page.locator("#values .refusal:visible")).to_contain_text("could be 2026-02-01 or 2026-01-02")
    expect(tab.saving).to_have_text("1 change not saved")
    tab.photograph("refused")
    tab.keys.press("Tab")
    tab.keys.press("Enter")
    expect(tab.box("due")).to_have_value("2026-02-01")
    tab.correct("tax", "1")
    expect(tab.box("tax")).to_have_value("1.00")
    tab.keys.press("Control+z")
    expect(tab.box("tax")).to_have_value("156.70")
    tab.keys.type("a slip")
    tab.keys.press("Escape")
    tab.keys.press("PageDown")
    expect(tab.title).to_have_text("c.txt")
    tab.written()
    assert [(row["checked"], row["due"], row["total"]) for row in read_lines(out)] == [
        (False, "2026-02-01", 940.2),
        (True, "2025-11-28", 940.2),
        (False, "2025-11-28", 940.2),
    ]


def test_a_row_is_accepted_again_while_its_reopening_is_on_its_way(inbox, tmp_path, serve, window):
    out = extract(inbox, tmp_path / "out.jsonl")
    tab = Tab(window(), serve(out).link)
    tab.keys.press("Enter")
    expect(tab.title).to_have_text("a.txt")
    tab.saved()
    held = []
    tab.page.route("**/review/change", lambda route: held.append(route), times=1)
    tab.keys.press("Control+z")
    expect(tab.title).to_have_text("b.txt")
    tab.keys.press("Enter")
    wait_for(lambda: tab.page.title() and held)
    held[0].continue_()
    expect(tab.title).to_have_text("a.txt")
    tab.written()
    assert [row["checked"] for row in read_lines(out)] == [False, True, False]


def test_a_value_is_lit_up_on_its_page_and_picked_from_it(inbox, tmp_path, serve, window):
    (tmp_path / "invoices").mkdir()
    for number in range(1, 10):
        deposit = {3: "200.00", 7: "150.00"}.get(number)
        draw_invoice(tmp_path / "invoices" / f"invoice-{4100 + number}.pdf", number, deposit, cover=number == 3)
    out = extract(tmp_path / "invoices", tmp_path / "invoices.xlsx")
    link = serve(out).link
    tab = Tab(window(**DESKTOP, device_scale_factor=1.5), link)
    tab.box("total").focus()
    expect(tab.page.locator(".page-label")).to_have_text("Page 2 of 2")
    lit, sheet = tab.page.locator(".lit"), tab.page.locator(".sheet").bounding_box()
    x, y = sheet["x"] + sheet["width"] * 520 / 595, sheet["y"] + sheet["height"] * (640 - 201) / 640
    wait_for(lambda: (box := lit.bounding_box()) and 0 < y - box["y"] < box["height"])
    assert 0 < x - lit.bounding_box()["x"] < lit.bounding_box()["width"]
    tab.page.get_by_title("940.20").click()
    expect(tab.page.locator("#use")).to_contain_text("Use “940.20” for total")
    tab.photograph("review")
    tab.keys.press("Enter")
    expect(tab.box("total")).to_have_value("940.20")
    wait_for(lambda: lit.bounding_box()["y"] + lit.bounding_box()["height"] < y)

    tab.box("supplier").focus()
    tab.page.get_by_title("Sawmill").click()
    tab.page.get_by_title("Easterby").click(modifiers=["Shift"])
    tab.page.locator("#use").click()
    expect(tab.box("supplier")).to_have_value("Sawmill Lane, Easterby")
    tab.button("Undo").click()
    expect(tab.box("supplier")).to_have_value("Tern Hardware Ltd")
    tab.saved()
    tab.button("Previous page").click()
    expect(tab.page.get_by_title("overleaf.")).to_be_visible()
    expect(lit).to_be_hidden()

    phone = Tab(window(**PHONE), link)
    expect(phone.title).to_have_text("invoice-4107.pdf")
    phone.box("total").tap()
    expect(phone.page.locator(".lit")).to_be_in_viewport()
    phone.page.get_by_title("940.20").tap()
    phone.photograph("phone")
    phone.page.locator("#use").tap()
    expect(phone.box("total")).to_have_value("940.20")
    assert phone.page.evaluate("document.documentElement.scrollWidth") == 360
    phone.page.locator("#accept").tap()
    expect(phone.title).to_have_text("invoice-4101.pdf")
    phone.button("Rows").tap()
    phone.photograph("phone-list")
    phone.page.locator("#rows button", has_text="4109").tap()
    expect(phone.title).to_have_text("invoice-4109.pdf")


def test_two_tabs_keep_each_other_s_corrections(inbox, tmp_path, serve, window):
    out = extract(inbox, tmp_path / "out.jsonl")
    link = serve(out).link
    context = window()
    one, other = Tab(context, link), Tab(context, link)
    other.stop_refreshing()
    one.correct("lines[2].item", "Tung oil")
    one.correct("number", "first")
    one.button("Remove lines[0]").click()
    expect(one.box("lines[0].item")).to_have_value("Brass hinges")
    one.saved()

    expect(other.box("lines[0].item")).to_have_value("Oak boards")
    other.box("lines[2].quantity").fill("4")
    other.page.route("**/review/change", lambda route: route.abort())
    one.page.route("**/review/change", lambda route: route.abort())
    other.correct("number", "second")
    other.page.unroute("**/review/change")
    expect(other.page.locator("#values .refusal:visible")).to_contain_text("changed to 'first' elsewhere")
    one.page.unroute("**/review/change")
    other.button("first").click()
    other.button("Add to lines").click()
    expect(other.box("lines[2].item")).to_be_focused()
    other.keys.type("Delivery")
    other.keys.press("Enter")
    expect(one.box("lines[2].item")).to_have_value("Delivery")
    one.button("Undo").click()
    expect(one.box("lines[0].item")).to_have_value("Oak boards")
    one.button("Add to lines").click()
    expect(one.box("lines[4].item")).to_be_focused()
    one.keys.press("Control+z")
    expect(one.box("lines[4].item")).to_have_count(0)
    one.written()
    row = read_lines(out)[1]
    assert row["number"] == "first"
    assert [(line["item"], line["quantity"]) for line in row["lines"]] == [
        ("Oak boards", 12),
        ("Brass hinges", 40),
        ("Tung oil", 4),
        ("Delivery", None),
    ]


def test_nothing_is_lost_to_a_reload_a_running_job_or_a_kill(inbox, tmp_path, start, window):
    out = extract(inbox, tmp_path / "out.jsonl")
    process = start(out)
    context = window()
    tab = Tab(context, process.link)
    tab.keys.press("PageDown")
    expect(tab.title).to_have_text("a.txt")
    tab.saved()
    with open_journal(journal_path(out)):
        tab.box("number").fill("typed before a reload")
        tab.page.reload()
        expect(tab.box("number")).to_have_value("typed before a reload")
        expect(tab.page.locator("#fault")).to_contain_text("extract is working")
    tab.saved()
    tab.correct("supplier", "saved before a kill")
    tab.saved()
    process.kill()
    process.wait()
    tab.correct("tax", "1")
    tab.correct("tax", "2")
    expect(tab.saving).to_have_text("2 changes not saved")
    expect(tab.page.locator("#fault")).to_contain_text("not running")
    tab.photograph("stopped")
    tab.page.close()

    process = start(out)
    tab = Tab(context, process.link)
    tab.saved()
    process.terminate()
    process.wait()
    row = read_lines(out)[0]
    assert (row["number"], row["supplier"], row["tax"]) == ("typed before a reload", "saved before a kill", 2)


def test_a_document_s_text_stays_text_and_a_missing_one_says_so(inbox, tmp_path, serve, window):
    markup = '<img src="x" onerror="throw x"> <b>bold</b>'
    (inbox / "b.txt").write_text(f"{markup}\nAbout 12 of them\n{invoice_text(1, '200.00')}")
    out = extract(inbox, tmp_path / "out.jsonl")
    (inbox / "a.txt").unlink()
    tab = Tab(window(**DESKTOP, color_scheme="dark"), serve(out).link)
    tab.correct("total", markup)
    expect(tab.page.locator("#values .refusal:visible")).to_contain_text("<b>bold</b>")
    expect(tab.page.locator(".sheet")).to_contain_text(markup)
    expect(tab.page.locator("main :is(img, b:not([id]))")).to_have_count(0)
    tab.photograph("text")
    tab.box("lines[0].quantity").focus()
    expect(tab.page.locator("mark")).to_have_text("12")
    assert tab.page.locator("mark").evaluate("mark => mark.previousSibling.data").endswith("Oak boards ")
    tab.box("number").focus()
    tab.page.locator(".sheet pre").click(position={"x": 10, "y": 33})
    tab.keys.press("Enter")
    expect(tab.box("number")).to_have_value("About")
    tab.keys.press("PageDown")
    expect(tab.page.locator(".desk")).to_contain_text("a.txt was moved or deleted")
    expect(tab.page.locator("#refusals")).to_contain_text("Not saved: b.txt, total")


def multiply(out, num_rows):
    """Makes a job's rows many, without answering each."""
    with open_journal(journal_path(out)) as journal:
        output = ExtractOutput(out, journal, saved_form(journal))
        rows = list(output.rows())
        chosen = [rows[number == num_rows] for number in range(1, num_rows + 1)]
        many = [replace(row, key=f"k-{n}", record=row.record | {"row": n}) for n, row in enumerate(chosen, 1)]
        output.write(lambda: iter(many))


def test_of_a_long_list_only_the_lines_in_view_are_drawn(inbox, tmp_path, serve, window):
    out = extract(inbox, tmp_path / "out.jsonl")
    multiply(out, 500)
    client = serve(out)
    tab = Tab(window(), f"{client.base_url}/#ticket={client.app.ticket}")  # as the command opens it
    expect(tab.page.locator("#number")).to_have_text("Row 500")
    expect(tab.page.locator("#counts")).to_have_text("0 of 500 checked · 1 in doubt")
    assert tab.page.locator("#rows button").count() < 40
    tab.page.locator("#rows").evaluate("list => { list.scrollTop = list.scrollHeight }")
    expect(tab.page.locator("#rows [data-state=doubtful]")).to_have_count(0)
    tab.page.locator("#rows button").last.click()
    expect(tab.page.locator("#number")).to_have_text("Row 499")
