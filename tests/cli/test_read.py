"""`qwenlet read`, and the files that other commands are given."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from helpers import DATA, TINY, cli, prompt_of, wait_for
from media_files import DOCUMENTS, pdf
from PIL import Image
from table_cases import run

import qwenlet
from qwenlet.cli.inputs import text_or_file
from qwenlet.core.writer import DIGESTS
from qwenlet.documents.pages import Page
from qwenlet.documents.reader import read_pages
from qwenlet.jobs.journal import open_journal
from qwenlet.runtime.ocr import INSTRUCTION, transcribed

OCR = ("--ocr", "-m", TINY, "--threads", 1, "--max-tokens", 6)


def test_read_needs_no_model_and_downloads_none(empty_home):
    done = cli("read", f"{DOCUMENTS}/three-pages.pdf#2", DOCUMENTS / "chart.pdf")
    assert done.stdout.startswith(qwenlet.read_document(DOCUMENTS / "three-pages.pdf", "2").markdown + "\n\n[File: ch")
    assert "<picture of 832 x 1216 pixels>" in done.stdout
    assert re.search(r"chart.pdf: 1 page, 1 picture, about 1,0\d\d tokens", done.stderr)
    assert not list(empty_home.glob("models/*"))


def test_the_count_is_what_the_file_adds_to_a_prompt(tiny):
    path = DOCUMENTS / "pasted-table.pdf"
    counted = int(re.search(r"(\d+) tokens\.", cli("read", path, "-m", TINY).stderr)[1])
    with_file = prompt_of(tiny, [{"role": "user", "content": [{"type": "file", "file": path}, "Hello"]}])
    gap = tiny.tokenize("\n\n")
    assert counted == len(with_file.ids) - len(prompt_of(tiny, "Hello").ids) - len(gap)


def test_a_folder_becomes_markdown_files_and_a_bad_file_stops_nothing(tmp_path):
    (tmp_path / "2026").mkdir()
    shutil.copy(DOCUMENTS / "chart.pdf", tmp_path / "2026")
    shutil.copy(DOCUMENTS / "contract.docx", tmp_path)
    (tmp_path / "broken.pdf").write_bytes(b"%PDF-1.7 and nothing")
    (tmp_path / "song.mp3").write_bytes(b"ID3")
    for _ in range(2):  # its own output, beside the files, is not read the second time
        done = cli("read", tmp_path, "-o", tmp_path)
        assert done.returncode == 1 and "1 of 3 files were left out" in done.stderr
        assert "song.mp3" in done.stderr and "broken.pdf cannot be read as a PDF" in done.stderr
    assert "# Supply agreement" in (tmp_path / "contract.docx.md").read_text()
    assert (tmp_path / "2026/chart.pdf.md").read_text().endswith("![](chart.pdf.picture-1.png)\n")
    with Image.open(tmp_path / "2026/chart.pdf.picture-1.png") as picture:
        assert picture.tobytes() == qwenlet.read_document(DOCUMENTS / "chart.pdf").pictures[0].tobytes()
    assert not list(tmp_path.glob("*broken.pdf.*"))


def test_no_input_is_overwritten(tmp_path):
    notes = shutil.copy(DOCUMENTS / "notes.md", tmp_path)
    assert "would overwrite" in cli("read", notes, "-o", notes).stderr


def read(*arguments):
    return run("read", *arguments, model=None)


def test_only_what_read_wrote_and_nobody_changed_is_replaced(tmp_path):
    source = tmp_path / "note.txt"
    source.write_text("First")
    (tmp_path / "mine.md").write_text("Mine")
    with pytest.raises(qwenlet.Error, match=r"mine\.md exists"):
        read(source, "-o", tmp_path / "mine.md")
    with pytest.raises(qwenlet.Error, match="another format's ending"):
        read(source, "-o", tmp_path / "other.docx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.md", "note.txt"]
    out = tmp_path / "out.md"
    read(source, "-o", out)
    source.write_text("Second")
    read(source, "-o", out)
    out.write_text(out.read_text().replace("Second", "Corrected"))
    with pytest.raises(qwenlet.Error, match="was changed"):
        read(source, "-o", out)
    assert out.read_text() == "[File: note.txt]\nCorrected\n"


def test_an_output_with_no_digests_is_taken_up_if_it_is_the_same(tmp_path):
    source = tmp_path / "note.txt"
    source.write_text("First")
    (tmp_path / "out.md").write_text("[File: note.txt]\nFirst\n")
    read(source, "-o", tmp_path / "out.md")
    source.write_text("Second")
    read(source, "-o", tmp_path / "out.md")
    assert "Second" in (tmp_path / "out.md").read_text()


def test_a_corrected_transcription_stays_and_progress_is_private(tmp_path):
    command = ["read", DATA / "media/red-left.png", "--ocr", "-o", tmp_path / "out.md", "--max-tokens"]
    run(*command, 2)
    (tmp_path / "out.md").write_text("Corrected")
    run(*command, 2)
    with pytest.raises(qwenlet.Error, match="was changed"):
        run(*command, 3)
    assert (tmp_path / "out.md").read_text() == "Corrected"
    assert os.name == "nt" or (tmp_path / ".out.md.progress").stat().st_mode & 0o777 == 0o600


def test_pictures_go_with_their_markdown_and_long_names_fit(tmp_path):
    folder = tmp_path / "in"
    folder.mkdir()
    scan = Image.open(DATA / "media/red-left.png")
    long = folder / ("é" * 124 + ".pdf")
    for num_pages in (3, 1):
        long.write_bytes(pdf(*[scan] * num_pages))
        read(folder, "-o", folder / f"out-{num_pages}")
        read(folder, "-o", folder)
        assert len(list(folder.glob("*.png"))) == num_pages
    assert len(list(folder.rglob("*.md"))) == 3
    (picture,) = folder.glob("*.png")
    picture.write_bytes(b"annotated")
    long.write_bytes(pdf(scan.rotate(90), scan))
    with pytest.raises(qwenlet.Error, match="was changed"):
        read(folder, "-o", folder)
    assert [path.read_bytes() for path in folder.glob("*.png")] == [b"annotated"]


def test_a_piped_document_points_to_the_flag():
    assert "Give it with --file" in cli("run", "-m", TINY, "Total?", stdin=pdf("x")).stderr


def test_ocr_puts_the_model_s_reply_in_the_place_of_each_picture(tiny):
    scans = [Image.open(DATA / "media" / name) for name in ("red-left.png", "blue-bottom.jpg")]
    pages = list(read_pages(pdf(scans[0], "Typed words", scans[1]), image_tokens=16))
    expected = []
    for page in pages:
        content = [*({"type": "image", "image": picture} for picture in page.pictures), INSTRUCTION]
        reply = tiny.chat([{"role": "user", "content": content}], temperature=0, think=False, max_tokens=20)
        expected.append(page.markdown or reply.content.strip())
    assert [page.markdown for page in transcribed(tiny._loaded, pages, max_tokens=20)] == expected
    (cut,) = transcribed(tiny._loaded, read_pages(DOCUMENTS / "scan-bad-ocr.pdf"), max_tokens=1)
    assert "7,2OO" not in cut.markdown and "cut short" in cut.notices[0]


def test_ocr_resumes_after_a_kill_and_redoes_only_what_changed(tmp_path):
    folder = tmp_path / "scans"
    folder.mkdir()
    scan = Image.open(DATA / "media/red-left.png")
    (folder / "long.pdf").write_bytes(pdf(*[scan] * 64))
    arguments = ["read", folder, "-o", tmp_path / "out", *OCR]
    record = tmp_path / "out/.long.pdf.md.progress"
    log = record.with_name(f"{record.name}-wal")
    with subprocess.Popen([sys.executable, "-m", "qwenlet", *map(str, arguments)]) as process:
        wait_for(lambda: log.exists() and b'"number": 2' in log.read_bytes())
        process.kill()
    assert not (tmp_path / "out/long.pdf.md").exists()
    with open_journal(record) as journal:
        journal.put("pages", "0", Page(["Saved before the kill"], 1))

    assert "resuming after" in cli(*arguments).stderr
    markdown = (tmp_path / "out/long.pdf.md").read_text()
    assert "[Page 1]\nSaved before the kill" in markdown
    assert re.findall(r"\[Page (\d+)]", markdown) == [str(number) for number in range(1, 65)]
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "long.pdf.md",
        record.name,
        f".long.pdf.md{DIGESTS}",
    }
    assert "done before" in cli(*arguments).stderr

    (folder / "long.pdf").write_bytes(pdf("Typed at last"))
    cli(*arguments)
    assert (tmp_path / "out/long.pdf.md").read_text() == "[File: long.pdf]\n[Page 1]\nTyped at last\n"


def test_a_folder_or_a_long_file_points_to_ask(tmp_path):
    assert f"qwenlet ask {tmp_path} QUESTION" in cli("run", "-m", TINY, "--file", tmp_path, "Total?").stderr
    (tmp_path / "long.pdf").write_bytes(pdf(*["The shop opens early."] * 40))
    error = cli("run", "-m", TINY, "--context", 256, "--file", tmp_path / "long.pdf", "Total?").stderr
    assert "long.pdf#1-20" in error and "qwenlet ask" in error


def test_a_prompt_file_needs_no_ending(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("PROMPT", "my prompt", "prompt.txt"):
        (tmp_path / name).write_text("Classify: {text}\n")
        assert text_or_file(f"@{name}") == "Classify: {text}"
    for text in ("@{user} wrote {text}", "@alice is the name to use", "@", "mail me @ noon"):
        assert text_or_file(text) == text
    with pytest.raises(qwenlet.Error, match="Cannot read PROMT"):
        text_or_file("@PROMT")
