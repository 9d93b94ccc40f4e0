"""A review beside the file, the journal and the job, and what its routes give to whom."""

import base64
import io
import signal
import zipfile

import httpx
import openpyxl
import pytest
from helpers import DATA, read_lines
from PIL import Image
from server.review.invoices import draw_invoice, extract, invoice_text
from table_cases import csv_rows, run, write_csv

from qwenlet.core.errors import RequestError
from qwenlet.core.writer import FileInUse
from qwenlet.jobs.batch.writing import OutputFile
from qwenlet.jobs.journal import journal_path, open_journal
from qwenlet.server.review.changes import Change, Refusal
from qwenlet.server.review.rows import details
from qwenlet.server.review.session import JournalBusy, ReviewSession


def row_of(session, title):
    (key,) = (row["key"] for row in session.overview(None)["rows"] if row["title"] == title)
    return details(session.row(key), session.snapshot.form)


def change(session, title, action, *steps, **more):
    row = row_of(session, title)
    seen = row["values"][steps[0]] if steps else None
    return session.save(Change(key=row["key"], action=action, steps=list(steps), seen=seen, **more))


def problems(row):
    return [problem["text"] for problem in row["problems"]]


def quotes(row):
    return [[leaf["evidence"]["quote"] for leaf in line] for line in row["nodes"][-1]["items"]]


@pytest.mark.parametrize("ending", ["csv", "xlsx", "jsonl", "parquet"])
def test_corrections_reach_the_file_and_outlast_the_next_run(ending, inbox, tmp_path, monkeypatch):
    out = extract(inbox, tmp_path / f"out.{ending}")
    session = ReviewSession(out)
    change(session, "b.txt", "set", "total", text="940,20", picked={"quote": "940.20"})
    change(session, "b.txt", "set", "supplier", text="=1+1")
    change(session, "b.txt", "set", "due", text="")
    change(session, "b.txt", "remove", "lines", 0)
    change(session, "b.txt", "set", "lines", 1, "quantity", text="0")
    change(session, "b.txt", "add", "lines", 2)
    change(session, "b.txt", "set", "lines", 2, "item", text="007")
    saved = change(session, "b.txt", "accept")
    assert [saved["values"][name] for name in ("supplier", "due", "total")] == ["=1+1", None, 940.2]
    assert [list(line.values()) for line in saved["values"]["lines"]] == [
        ["Brass hinges", 40, 156],
        ["Linseed oil", 0, 87.5],
        ["007", None, None],
    ]
    assert quotes(saved) == [["Brass hinges", "40", "156.00"], ["Linseed oil", None, "87.50"], [None] * 3]
    assert saved["nodes"][5]["evidence"] == {"status": "corrected", "quote": "940.20", "page": None, "box": None}
    assert row_of(ReviewSession(out), "b.txt") == saved  # as after a kill
    session.write()
    extract(inbox, out)
    assert row_of(ReviewSession(out), "b.txt") == saved
    monkeypatch.setattr(OutputFile, "_edits_since", OutputFile.compared_with)  # which reads the file itself
    assert row_of(ReviewSession(out), "b.txt") == saved
    assert not list(tmp_path.glob("*.edited-*"))


def test_a_correction_is_checked_again_and_an_undone_accept_has_its_problems_back(inbox, tmp_path):
    out = extract(inbox, tmp_path / "out.jsonl")
    session = ReviewSession(out)
    (before,) = problems(row_of(session, "b.txt"))
    change(session, "b.txt", "accept")
    session.write()
    assert [read_lines(out)[1][name] for name in ("checked", "needs_review", "problems")] == [True, False, []]
    assert problems(change(session, "b.txt", "reopen")) == [before]
    session.write()
    assert [read_lines(out)[1][name] for name in ("checked", "needs_review", "problems")] == [False, True, [before]]
    assert problems(change(session, "b.txt", "set", "total", text="900")) == [before.replace("200.0", "900.0")]
    assert problems(change(session, "b.txt", "set", "total", text="940.2")) == []
    assert problems(change(session, "b.txt", "set", "number", text="")) == ["number: it was not found."]


def test_a_spreadsheet_s_edits_and_the_job_s_new_rows_join_the_review_s(inbox, tmp_path):
    out = extract(inbox, tmp_path / "out.xlsx")
    session = ReviewSession(out)
    change(session, "a.txt", "set", "number", text="mine")
    book = openpyxl.load_workbook(out)
    book["Answers"].cell(2, [cell.value for cell in book["Answers"][1]].index("supplier") + 1, "theirs")
    book["lines"].delete_rows(2)
    book.save(out)
    session.refresh()
    assert row_of(session, "a.txt")["values"]["supplier"] == "theirs"
    change(session, "a.txt", "set", "lines", 0, "quantity", text="41")
    (inbox / "d.txt").write_text(invoice_text(7))
    extract(inbox, out)
    session.refresh()
    row = row_of(session, "a.txt")
    assert (row["values"]["supplier"], row["values"]["number"], session.is_file_behind) == ("theirs", "mine", False)
    assert quotes(row) == [["Brass hinges", None, "156.00"], ["Linseed oil", "3", "87.50"]]
    assert row_of(session, "d.txt")["values"]["number"] == "INV-4107"


def test_a_failed_row_in_a_saved_workbook_has_no_corrections(inbox, tmp_path):
    (inbox / "d.pdf").write_bytes(b"%PDF-1.4 damaged")
    out = extract(inbox, tmp_path / "out.xlsx")
    openpyxl.load_workbook(out).save(out)
    session = ReviewSession(out)
    assert not any(row.corrections for row in session.snapshot.rows.values())
    assert "cannot be read as a PDF" in problems(change(session, "d.pdf", "set", "total", text="5"))[0]


def test_two_reviews_of_one_file_keep_each_other_s_cells(inbox, tmp_path):
    out = extract(inbox, tmp_path / "out.jsonl")
    one, other = ReviewSession(out), ReviewSession(out)
    change(one, "a.txt", "set", "lines", 0, "item", text="one")
    change(other, "a.txt", "set", "lines", 0, "quantity", text="2")
    other.write()
    assert read_lines(out)[0]["lines"][0] == {"item": "one", "quantity": 2, "amount": 540}


def test_a_file_that_a_spreadsheet_has_open_is_written_later(inbox, tmp_path, monkeypatch):
    monkeypatch.setattr("qwenlet.server.review.session.QUIET_SECONDS", 0)
    out = extract(inbox, tmp_path / "out.csv")
    session = ReviewSession(out)
    change(session, "a.txt", "set", "number", text="mine")
    (tmp_path / ".~lock.out.csv#").touch()
    session.write_if_due()
    assert "open in another program" in session.overview(None)["fault"]
    (tmp_path / ".~lock.out.csv#").unlink()

    def refuse(*_):
        raise FileInUse("as on Windows")

    with monkeypatch.context() as windows, pytest.raises(FileInUse, match="open in another program"):
        windows.setattr("qwenlet.core.writer._replace", refuse)
        session.write()
    change(session, "c.txt", "accept")
    assert csv_rows(out)[0]["number"] == "INV-4100"
    session.write()
    assert (csv_rows(out)[0]["number"], csv_rows(out)[2]["checked"]) == ("mine", "true")
    assert not session.overview(None)["fault"]


def test_while_the_job_holds_the_journal_rows_are_shown_and_slips_refused(inbox, tmp_path):
    out = extract(inbox, tmp_path / "out.csv")
    session = ReviewSession(out)
    with open_journal(journal_path(out)):
        with pytest.raises(Refusal):
            change(session, "a.txt", "set", "total", text="much")
        with pytest.raises(JournalBusy):
            change(session, "a.txt", "accept")
    assert change(session, "a.txt", "accept")["state"] == "checked"


def test_a_file_that_is_away_or_spoilt_is_reported_until_it_is_back(inbox, tmp_path):
    out = extract(inbox, tmp_path / "out.csv")
    session = ReviewSession(out)
    change(session, "a.txt", "set", "number", text="mine")
    session.write()
    away = out.rename(tmp_path / "away.csv")
    session.refresh()
    assert "Put it back" in session.overview(None)["fault"]
    write_csv(out, [row | {"lines": "[{oops"} for row in csv_rows(away)])
    session.refresh()
    assert not session.overview(None)["fault"]
    assert row_of(session, "a.txt")["values"]["number"] == "mine"
    assert "is no valid JSON" in problems(row_of(session, "a.txt"))[0]


def test_what_extract_did_not_write_is_refused(tmp_path):
    table = write_csv(tmp_path / "in.csv", [{"prompt": "Hi"}])
    with pytest.raises(RequestError, match="Name a file that qwenlet extract wrote"):
        run("review", table, model=None)
    assert not journal_path(table).exists()
    run("batch", table, "--max-tokens", 1, "-o", tmp_path / "out.csv")
    with pytest.raises(RequestError, match="not written by qwenlet extract"):
        run("review", tmp_path / "out.csv", model=None)


def keys(client):
    return {row["title"]: row["key"] for row in client.post("/review/overview", json={}).json()["rows"]}


def pages(client, key):
    """Returns a row's pages, or else the message."""
    outline = client.post("/review/outline", json={"key": key}).json()
    if "error" in outline:
        return outline["error"]["message"]
    return [one | client.post("/review/page", json=one | {"key": key}).json() for one in outline["pages"]]


def test_only_who_has_the_key_gets_in(inbox, tmp_path, serve):
    client = serve(extract(inbox, tmp_path / "out.csv"))
    with httpx.Client(base_url=client.base_url, timeout=120) as stranger:
        for route in ("overview", "row", "outline", "page", "change", "key"):
            assert stranger.post(f"/review/{route}", json={}).status_code == 401
        assert "default-src 'self'" in stranger.get("/").headers["content-security-policy"]
        assert client.get("/out.csv").status_code == 404
        ticket = {"x-ticket": client.app.ticket}
        assert stranger.post("/review/key", headers=ticket).json() == {"key": client.app.key}
        assert stranger.post("/review/key", headers=ticket).status_code == 401
    for headers in ({"host": "example.com"}, {"origin": "https://example.com"}):
        assert client.post("/review/overview", json={}, headers=headers).status_code == 403
    assert client.post("/review/change", json={"job": client.app.job, "action": "accept"}).status_code == 400
    assert client.post("/review/change", json={"job": "other", "key": "", "action": "accept"}).status_code == 409


def test_a_row_shows_the_file_that_it_was_read_from_and_no_other(inbox, tmp_path, serve):
    out = extract(inbox, tmp_path / "out.csv")
    (inbox / "private.txt").write_text("not of this job")
    write_csv(out, [row | {"file": row["file"].replace("a.txt", "private.txt")} for row in csv_rows(out)])
    (inbox / "b.txt").unlink()
    (inbox / "c.txt").write_text("another invoice")
    client = serve(out)
    found = {title: pages(client, key) for title, key in keys(client).items()}
    assert found["a.txt"][0]["text"] == invoice_text(0)
    assert "inbox/b.txt was moved or deleted" in found["b.txt"] and "no longer the file" in found["c.txt"]
    assert "no longer in the table" in pages(client, str(inbox / "private.txt"))
    for address in ({"part": 1, "index": 0}, {"part": -1, "index": 0}, {"part": 0, "index": 1}):
        assert "no such page" in client.post("/review/page", json=address | {"key": keys(client)["a.txt"]}).text


def test_a_table_s_cells_are_shown_as_the_job_took_them(inbox, tmp_path, serve):
    texts = [invoice_text(1), invoice_text(2), "inbox/a.txt"]
    table = write_csv(tmp_path / "texts.csv", [{"id": index, "text": text} for index, text in enumerate(texts)])
    client = serve(extract(table, tmp_path / "one.csv"))
    assert [pages(client, key)[0]["text"].strip() for key in keys(client).values()] == [one.strip() for one in texts]
    table = write_csv(inbox / "list.csv", [{"scan": "a.txt"}, {"scan": "b.txt"}])
    client = serve(extract(table, tmp_path / "other.csv", "--media", "scan"))
    (inbox / "b.txt").unlink()
    assert pages(client, keys(client)["a.txt"])[0]["text"] == invoice_text(0)
    assert "no such file" in pages(client, keys(client)["b.txt"])


@pytest.mark.parametrize("flag", ["--per-page", "--per-attachment"])
def test_pages_pictures_and_attachments_are_drawn(flag, inbox, tmp_path, serve):
    (inbox / "a.png").write_bytes((DATA / "media/red-left.png").read_bytes())
    with zipfile.ZipFile(inbox / "a.zip", "w") as archive:
        archive.write(draw_invoice(inbox / "a.pdf", 1, cover=True), "inner.pdf")
        archive.writestr("note.txt", "A note")
    client = serve(extract(inbox, tmp_path / "out.csv", flag))
    found = {title: pages(client, key) for title, key in keys(client).items() if ".txt" not in title}
    (picture,) = found["a.png"][0]["pictures"]
    red, green, _ = Image.open(io.BytesIO(base64.b64decode(picture["url"].partition(",")[2]))).getpixel((2, 100))
    assert picture["isPage"] and red > 2 * green
    if flag == "--per-page":
        (page,) = found["a.pdf#2"]
        assert [one["attachment"] for one in found["a.zip"]] == ["inner.pdf", "inner.pdf", "note.txt"]
    else:
        _, page = found["a.zip › inner.pdf"]
    (box,) = (word["box"] for word in page["words"] if word["text"] == "940.20")
    assert page["number"] == 2 and page["pictures"][0]["isPage"]
    assert box[2:] == pytest.approx([535 / 0.595, (640 - 223) / 0.640], abs=5)  # its end, and its baseline


def test_the_file_is_written_at_ctrl_c(inbox, tmp_path, start):
    out = extract(inbox, tmp_path / "out.csv")
    process = start(out)
    url, _, key = process.link.partition("/#key=")
    with httpx.Client(base_url=url, headers={"x-api-key": key}, timeout=120) as client:
        job = client.post("/review/overview", json={}).json()["job"]
        client.post("/review/change", json={"job": job, "key": keys(client)["b.txt"], "action": "accept"})
    process.send_signal(signal.SIGINT)
    assert process.wait(120) == 0
    assert [row["checked"] for row in csv_rows(out)] == ["false", "true", "false"]
