"""The index, with a real embedding model."""

import os
import pkgutil
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import TINY, wait_for
from indexed_notes import NOTES
from PIL import Image
from reportlab.pdfgen.canvas import Canvas

import qwenlet
from qwenlet.chat.options import Options
from qwenlet.core.errors import Error, RequestError
from qwenlet.media.sources import MediaAccess
from qwenlet.retrieval.asking import Answerer, AskedQuestion, DocumentChat, find_sources
from qwenlet.retrieval.catalog import list_indexes, remove_indexes
from qwenlet.retrieval.index import open_index
from qwenlet.retrieval.passages import PASSAGE_CHARACTERS
from qwenlet.retrieval.reading import IndexingOptions
from qwenlet.retrieval.updating import COMMIT_PASSAGES
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.settings import Settings


def num_passages(index):
    with suppress(sqlite3.Error), closing(sqlite3.connect(index.path)) as database:
        return database.execute("SELECT count(*) FROM passages").fetchone()[0]
    return 0


@pytest.mark.parametrize(
    ("query", "name"),
    [
        ("How much rent?", "lease.txt"),  # no word in common
        ("QX-4717", "b.txt"),
        ("QX-4711", "a.txt"),
        ("钥匙", "zh.txt"),
        ('kites" OR NEAR(* -', "garden/birds.md"),
    ],
)
def test_meaning_and_exact_words_both_count(search, folder, query, name):
    best = search(query)[0]
    assert (best.file, best.page, best.text) == (str(folder / name), None, NOTES[name].split("\n")[-1])


def test_a_file_alone_is_searched_by_page(search, tmp_path):
    path = tmp_path / "manual.pdf"
    canvas = Canvas(str(path))
    for line in ("Charge the battery overnight.", "Descale the boiler with vinegar.", "The warranty lasts two years."):
        canvas.drawString(72, 720, line)
        canvas.showPage()
    canvas.save()
    best = search("limescale", path)[0]
    assert (best.file, best.page) == (str(path), 2)


def test_only_what_changed_is_embedded(search, embedder, folder):
    search("a")
    assert sorted(embedder.embedded) == sorted(text.removeprefix("# ").replace("\n\n", "\n") for text in NOTES.values())
    (folder / "a.txt").rename(folder / "moved.txt")
    (folder / "b.txt").unlink()
    (folder / "zh.txt").touch()
    lease = folder / "lease.txt"
    before = lease.stat()
    changed = NOTES["lease.txt"].replace("900", "950")
    lease.write_text(changed)
    os.utime(lease, ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and time

    found = {os.path.basename(passage.file): passage.text for passage in search("a")}  # noqa: PTH119
    assert embedder.embedded == [changed]
    assert sorted(found) == ["birds.md", "lease.txt", "moved.txt", "zh.txt"]
    assert found["lease.txt"] == changed
    assert NOTES["b.txt"].encode() not in Path(list_indexes()[0].path).read_bytes()


def test_what_is_not_indexed_is_said_once(search, folder, caplog):
    (folder / "broken.pdf").write_bytes(b"%PDF-1.7 and no more")
    (folder / "setup.exe").write_bytes(b"MZ")
    (folder / "empty.txt").touch()
    (folder / "loop").symlink_to(folder)
    Image.new("RGB", (600, 800), "red").save(folder / "scan.png")
    assert len(search("a")) == len(NOTES)
    for words in (
        "broken.pdf could not be indexed",
        "as no documents: setup.exe",
        "loop is a link",
        "on 1 page are not indexed, in scan.png",
        "--ocr",
    ):
        assert words in caplog.text
    caplog.clear()
    search("a")
    assert not caplog.text
    (folder / "other.pdf").write_bytes(b"%PDF-1.7 and no more")
    search("a")
    assert "other.pdf could not be indexed" in caplog.text
    assert "broken.pdf" not in caplog.text


def test_a_page_is_transcribed_once(search, folder, caplog):
    Image.new("RGB", (600, 800), "red").save(folder / "scan.png")
    seen = []

    def transcribe(page):
        seen.append(page.pictures[0].getpixel((9, 9)))
        return replace(page, content=["The ferry leaves at noon."])

    assert "ferry" not in search("ferry")[0].text
    for options in (IndexingOptions(transcribe=transcribe), IndexingOptions(transcribe=transcribe), None):
        caplog.clear()
        assert search("ferry", options=options)[0].file.endswith("scan.png")
        assert "--ocr" not in caplog.text
    assert seen == [(255, 0, 0)]


def test_it_goes_on_after_a_kill(search, embedder, tmp_path):
    path = tmp_path / "log.txt"
    entries = [f"Entry {number}." for number in range(6 * COMMIT_PASSAGES)]
    path.write_text("".join(entry.ljust(PASSAGE_CHARACTERS) for entry in entries))  # each is a passage, and a cheap one
    command = [sys.executable, "-m", "qwenlet", "search", path, "a", "--embedder", embedder.folder, "--threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: any(map(num_passages, list_indexes())) or process.poll() is not None)
        process.kill()
    num_kept = num_passages(list_indexes()[0])
    found = search("Entry 77", path, count=10**6)
    assert num_kept > 0
    assert len(embedder.embedded) == len(found) - num_kept
    assert " ".join(sorted(passage.text for passage in found)) == " ".join(sorted(entries))


def test_it_is_private_listed_and_removed(search, folder):
    search("a")
    [index] = list_indexes()
    assert (index.indexed, num_passages(index)) == (str(folder.resolve()), 5)
    for path in (Path(index.path).parent, *Path(index.path).parent.iterdir()):
        assert os.name == "nt" or not stat.S_IMODE(path.stat().st_mode) & 0o077
    assert remove_indexes("index:other") == []
    for given in (index.name, index.path, folder):
        search("a")
        assert [item.name for item in remove_indexes(str(given))] == [index.name]
        assert not list(Path(index.path).parent.iterdir())


def test_a_chat_gives_up_turns_and_then_passages_to_fit_the_context(embedder, folder, caplog):
    def ask_twice(context):
        with LoadedModel(Settings(model=TINY, context=context, threads=1), MediaAccess()) as model:
            chat = DocumentChat(index, Answerer(model, None, Options(think=False, max_tokens=2)), 3)
            return [chat.ask("How much rent?") for _ in range(2)]

    embedder.embedded = []
    with open_index(folder, embedder) as index:
        first, second = ask_twice(4096)
        assert second.reply.usage.prompt_tokens > first.reply.usage.prompt_tokens
        assert "--context" not in caplog.text
        _, second = ask_twice(first.reply.usage.prompt_tokens + 2)
        assert [hit.text for hit in second.sources] == [hit.text for hit in first.sources]
        assert "only 3 passages and 0 earlier turns" in caplog.text
        ask_twice(first.reply.usage.prompt_tokens)
        assert "only 2 passages and 0 earlier turns" in caplog.text


def test_a_damaged_foreign_or_newer_index(search, caplog):
    def change(statement):
        with closing(sqlite3.connect(list_indexes()[0].path)) as database, database:
            database.execute(statement)

    expected = search("rent")
    Path(list_indexes()[0].path).write_bytes(b"rubbish" * 999)
    assert search("rent") == expected
    assert "is damaged, so it is built again" in caplog.text
    change("UPDATE about SET embedder = 'another'")
    assert search("rent") == expected
    assert "embedding model changed" in caplog.text
    change("PRAGMA user_version = 99")
    with pytest.raises(Error, match=r"version 99.*qwenlet rm index:notes-"):
        search("rent")


def test_python_has_search_whatever_was_imported(embedder, folder):
    [best] = qwenlet.search(str(folder), "kites", 1, only="garden", embedder=embedder.folder, threads=1)
    assert isinstance(best, qwenlet.Hit)
    assert (best.file, best.name, best.headings) == (str(folder / "garden/birds.md"), "garden/birds.md", ("Birds",))
    assert not {module.name for module in pkgutil.iter_modules(qwenlet.__path__)} & set(qwenlet.__all__)
    for arguments in ((None, "a"), ("", "a"), (folder, None), (folder, "a", 0), (folder, "a", "5")):
        with pytest.raises(RequestError, match="must"):
            qwenlet.search(*arguments)


@pytest.mark.parametrize(
    ("only", "expected"),
    [
        (["garden"], ["garden/birds.md"]),
        (["./Garden/"], ["garden/birds.md"]),
        (["{folder}/garden"], ["garden/birds.md"]),
        (["*.MD"], ["garden/birds.md"]),
        (["garden/**/*.md"], ["garden/birds.md"]),
        (["birds.md", "?.txt"], ["a.txt", "b.txt", "garden/birds.md"]),
        (["gardens [old]"], ["gardens [old]/copy.txt"]),
    ],
)
def test_results_are_limited_before_the_best_are_taken(search, folder, only, expected):
    (folder / "gardens [old]").mkdir()
    (folder / "gardens [old]/copy.txt").write_text(NOTES["a.txt"])
    hits = search("rent", count=len(expected), only=[pattern.format(folder=folder) for pattern in only])
    assert sorted(hit.name for hit in hits) == expected
    assert not any(hit.copies for hit in hits)


def test_a_pattern_that_matches_nothing_is_an_error(search):
    with pytest.raises(RequestError, match="No file matches 'gard'"):
        search("a", only=["gard"])


def test_nothing_to_search(search, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(RequestError, match="holds no text"):
        search("a", tmp_path / "empty")
    with pytest.raises(RequestError, match="There is no folder or file"):
        search("a", tmp_path / "missing")
    with pytest.raises(RequestError, match="query is empty"):
        search(" ")


def test_a_follow_up_finds_what_the_last_question_was_about(embedder, folder):
    embedder.embedded = []
    with open_index(folder, embedder) as index:
        hits = find_sources(index, "And how high?", [AskedQuestion("Where do red kites nest?", "In oaks.")], 2)
    assert any("oaks" in hit.text for hit in hits)
