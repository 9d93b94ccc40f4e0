"""A file is written whole or not at all."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import qwenlet
from qwenlet.core import writer


@pytest.fixture
def held_open(tmp_path, monkeypatch):
    """Returns a file that cannot be replaced for so many attempts, as when a program has it open on Windows."""

    def hold(num_attempts, on_windows=True):
        refusals = iter(range(num_attempts))
        true_replace = Path.replace

        def replace(path, target):
            if next(refusals, None) is not None:
                raise PermissionError(13, "Access is denied")
            return true_replace(path, target)

        monkeypatch.setattr(Path, "replace", replace)
        monkeypatch.setattr(writer, "OPEN_FILES_ARE_LOCKED", on_windows)
        monkeypatch.setattr("time.sleep", lambda _: None)
        (tmp_path / "out.csv").write_text("old")
        return tmp_path / "out.csv"

    return hold


def contents(folder):
    return sorted(path.read_text() for path in folder.iterdir())


def test_a_file_that_is_open_for_a_moment_is_replaced(held_open, tmp_path):
    writer.write_text(held_open(3), "new")
    assert contents(tmp_path) == ["new"]


def test_a_file_that_stays_open_is_left_alone(held_open, tmp_path):
    with pytest.raises(qwenlet.Error, match="Close that program"):
        writer.write_text(held_open(100), "new")
    assert contents(tmp_path) == ["old"]


def test_any_other_failure_leaves_only_the_old_file(held_open, tmp_path):
    path = held_open(1, on_windows=False)
    with pytest.raises(PermissionError):
        writer.write_text(path, "new")
    with pytest.raises(UnicodeError):
        writer.write_text(path, "\ud800")
    assert contents(tmp_path) == ["old"]


def write_output(path, text, *written, **more):
    with writer.writing_output(path, written, **more) as temporary:
        temporary.write_text(text)


def test_an_output_replaces_only_what_was_written_and_not_changed(tmp_path):
    path = tmp_path / "out.md"
    digests = []
    write_output(path, "first", record=digests.append)
    with pytest.raises(qwenlet.Error, match="exists"):
        write_output(path, "second")
    write_output(path, "second", *digests, record=digests.append)
    path.write_text("corrected")
    with pytest.raises(qwenlet.Error, match="was changed"):
        write_output(path, "third", *digests)
    assert contents(tmp_path) == ["corrected"]


def test_an_edit_that_is_saved_during_the_write_stays(tmp_path):
    path = tmp_path / "out.md"
    path.write_text("first")
    with pytest.raises(writer.OutputChanged), writer.writing_output(path, [writer.file_digest(path)]) as temporary:
        temporary.write_text("second")
        path.write_text("corrected")
    assert contents(tmp_path) == ["corrected"]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no modes")
def test_a_file_keeps_its_mode_and_a_link_stays_a_link(tmp_path):
    target = tmp_path / "real.csv"
    target.write_text("old")
    target.chmod(0o640)
    (tmp_path / "link.csv").symlink_to(target)
    write_output(tmp_path / "link.csv", "new", writer.file_digest(target))
    assert (tmp_path / "link.csv").is_symlink()
    assert target.read_text() == "new"
    assert target.stat().st_mode & 0o777 == 0o640


def test_the_next_writer_removes_what_a_killed_one_left_and_no_more(tmp_path):
    program = (
        "import os, pathlib, sys; from qwenlet.core.writer import replacing\n"
        "with replacing(pathlib.Path(sys.argv[1])) as temporary:\n"
        "    temporary.write_text('private'); print(flush=True); input(); os._exit(0)"
    )
    command = [sys.executable, "-c", program]
    with subprocess.Popen([*command, tmp_path / "a"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as running:
        running.stdout.readline()
        subprocess.run([*command, tmp_path / "b"], input=b"\n", check=True)
        assert sorted(path.name for path in tmp_path.glob("*/*")) == ["a", "b"]
        writer.write_text(tmp_path / "c", "new")
        assert [path.name for path in tmp_path.glob("*/*")] == ["a"]
        running.communicate(b"\n")


@pytest.mark.parametrize("letter", "aé語")
def test_long_names_fit_and_stay_apart(letter, tmp_path):
    names = {writer.fitting_name(letter * 250 + last, ".md") for last in "12"}
    for name in names:
        write_output(tmp_path / name, "text")
    assert len(list(tmp_path.glob(f"{letter}*.md"))) == 2
    assert writer.fitting_name("short", ".md") == "short.md"
