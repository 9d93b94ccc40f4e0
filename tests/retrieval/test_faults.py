"""What an index keeps and forgets when files go, shares are away, decoders crash and disks fail."""

import random
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import DATA
from indexed_notes import NOTES
from PIL import Image

from qwenlet.core.errors import RequestError
from qwenlet.documents import folders
from qwenlet.documents.pages import Figure, Page
from qwenlet.media import decoders
from qwenlet.retrieval import updating
from qwenlet.retrieval.catalog import index_path, list_indexes
from qwenlet.retrieval.reading import IndexingOptions, _with_transcript
from qwenlet.retrieval.store import WITH_OWN_TEXT, IndexStore

FERRY = "The ferry leaves at noon."
OCR = IndexingOptions(transcribe=lambda page: replace(page, content=[FERRY]))

RELEASED = DATA / "released/index-0.2.0"


def index_file():
    return Path(list_indexes()[0].path)


def execute(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement).fetchall()


@pytest.fixture
def scanned(search, folder):
    """The notes, with a scan in a subfolder, which has been read."""
    Image.new("RGB", (600, 800), "red").save(folder / "garden/scan.png")
    assert search("ferry", options=OCR)[0].text == FERRY
    return folder


@pytest.mark.parametrize("is_killed", [False, True])
def test_nothing_stays_of_deleted_and_changed_files(search, scanned, monkeypatch, is_killed):
    (scanned / "xylophone.md").write_text("# Quokka\n\nZanzibar 98765")
    (scanned / "yttrium.pdf").write_bytes(b"%PDF-1.7 and no more")
    search("a")
    traces = [b"ylophone", b"ttrium", b"uokka", b"bar", b"98765", b"erry", b"noon", b"tenan", b"kites"]
    assert all(trace in index_file().read_bytes() for trace in traces)
    for path in (*scanned.glob("[xy]*"), *scanned.glob("garden/*")):
        path.unlink()
    (scanned / "lease.txt").write_text("It is void.")
    if is_killed:
        with monkeypatch.context() as patch:
            patch.setattr(IndexStore, "purge", lambda store: None)
            search("a")
    search("a")
    stored = b"".join(path.read_bytes() for path in index_file().parent.iterdir())
    assert [trace for trace in traces if trace in stored] == []
    assert execute(index_file(), "SELECT count(*) FROM vectors") == [(4,)]


def test_an_empty_mount_point_wipes_nothing(search, embedder, scanned):
    away = scanned.rename(scanned.with_name("away"))
    scanned.mkdir()
    with pytest.raises(RequestError, match=r"mount it.*qwenlet rm index:notes-"):
        search("ferry")
    scanned.rmdir()
    away.rename(scanned)
    assert search("ferry")[0].text == FERRY
    assert embedder.embedded == []


@pytest.mark.parametrize("fault", ["unmounted", "unlistable"])
def test_a_subfolder_out_of_reach_is_kept_and_not_searched(search, embedder, scanned, monkeypatch, caplog, fault):
    garden = scanned / "garden"
    entries = folders._entries

    def refuse_garden(path, prefix):
        if path.endswith("garden"):
            raise PermissionError(13, "Permission denied")
        return entries(path, prefix)

    with monkeypatch.context() as patch:
        if fault == "unmounted":
            away = garden.rename(scanned.with_name("away"))
            garden.mkdir()
        else:
            patch.setattr(folders, "_entries", refuse_garden)
        (scanned / "a.txt").unlink()
        for _ in range(2):
            assert sorted(hit.name for hit in search("ferry")) == ["b.txt", "lease.txt", "zh.txt"]
    assert caplog.text.count("keeps 2 files") == 1
    if fault == "unmounted":
        garden.rmdir()
        away.rename(garden)
    assert search("ferry")[0].text == FERRY
    assert embedder.embedded == []


def test_a_file_whose_decoder_crashed_is_tried_again(search, folder, monkeypatch, caplog):
    shutil.copy(RELEASED / "share/report.pdf", folder)
    work = decoders._Child.work

    def crash(child, *arguments):
        child._started().kill()
        return work(child, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(decoders._Child, "work", crash)
        assert len(search("boiler")) == len(NOTES)
    assert "report.pdf could not be indexed" in caplog.text
    assert search("boiler")[0].name == "report.pdf"


def test_damage_to_any_page_is_never_a_wrong_result(search, folder, caplog):
    expected = search("rent")
    path = index_file()
    whole = path.read_bytes()
    generator = random.Random(0)
    for end in range(16384, len(whole) + 1, 16384):
        for rubbish in (bytes(16384), generator.randbytes(200)):
            path.write_bytes(whole[: end - len(rubbish)] + rubbish + whole[end:])
            assert search("rent") == expected
    assert "is damaged, so it is built again" in caplog.text


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE passages SET text = 'other words'",
        "UPDATE vectors SET vector = zeroblob(length(vector))",
        "DELETE FROM vectors",
        "DROP TABLE words",
        "UPDATE about SET embedder = 'another'",
    ],
)
def test_a_rebuilt_index_keeps_its_transcripts(search, scanned, caplog, statement):
    execute(index_file(), statement)
    assert search("ferry")[0].text == FERRY
    assert "built again" in caplog.text


def test_another_reader_reads_files_again_and_keeps_transcripts(search, embedder, scanned, monkeypatch):
    read_file = updating.read_file

    def without_figures(*arguments):
        return (replace(page, content=[page.markdown.replace("900 ", "")]) for page in read_file(*arguments))

    monkeypatch.setattr(updating, "read_file", without_figures)
    assert "900" in search("rent")[0].text
    monkeypatch.setattr(updating, "reader_version", lambda: "later")
    assert search("ferry")[0].text == FERRY
    assert embedder.embedded == [NOTES["lease.txt"].replace("900 ", "")]


def test_an_old_transcript_brings_none_of_the_old_readers_text_along():
    page = Page(["Plan", "The area is 10^5 metres.", Figure(9, 9), "Middle", "End", Figure(9, 9)], needs_picture=True)
    old = "Plan\n\nThe area is 105 metres.\n\nA map.\n\nMiddle\n\nHidden words\n\nEnd\n\nA chart.\n\nIt rises."
    expected = "Plan\n\nThe area is 10^5 metres.\n\nA map.\n\nMiddle\n\nEnd\n\nA chart.\n\nIt rises."
    assert _with_transcript(page, [WITH_OWN_TEXT, old]).markdown == expected
    assert "A map." in _with_transcript(Page([Figure(9, 9), "Plan"]), [WITH_OWN_TEXT, "Plan\n\nA map."]).markdown


def test_an_index_of_release_0_2_0_is_upgraded_with_its_transcripts(search, embedder, tmp_path, caplog):
    """The tiny model transcribed each picture as "I do not know." A file with "Zanzibar quokka" was then deleted."""
    share = shutil.copytree(RELEASED / "share", tmp_path / "share")
    path = index_path(share.resolve(), embedder.folder)
    path.parent.mkdir(parents=True)
    shutil.copy(RELEASED / "index.sqlite", path)
    assert b"quokk" in path.read_bytes()
    hits = search("rent", share)
    assert "is upgraded" in caplog.text
    assert "--ocr" not in caplog.text
    assert b"quokk" not in path.read_bytes()
    assert hits[0].headings == ("Lease", "Rent")
    assert "Red kites nest in tall oaks." not in embedder.embedded
    transcribed = execute(
        path, "SELECT name, place FROM passages JOIN files ON files.id = file WHERE text LIKE '%know.'"
    )
    assert [name for name, _ in transcribed] == [b"mail.eml", b"mail.eml", b"report.pdf", b"scan.png"]
    [chart] = [hit for hit in hits if hit.page == 2]
    assert chart.text.count("The chart shows") == 1
    caplog.clear()
    assert search("rent", share) == hits
    assert not caplog.text
