"""A file is written whole or not at all."""

from pathlib import Path

import pytest

import qwenlet
from qwenlet.core import files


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
        monkeypatch.setattr(files, "OPEN_FILES_ARE_LOCKED", on_windows)
        monkeypatch.setattr("time.sleep", lambda _: None)
        (tmp_path / "out.csv").write_text("old")
        return tmp_path / "out.csv"

    return hold


def contents(folder):
    return sorted(path.read_text() for path in folder.iterdir())


def test_a_file_that_is_open_for_a_moment_is_replaced(held_open, tmp_path):
    files.write_text(held_open(3), "new")
    assert contents(tmp_path) == ["new"]


def test_a_file_that_stays_open_keeps_both_contents(held_open, tmp_path):
    with pytest.raises(qwenlet.Error, match=r"Close that program.* out\.csv\.\w+\.tmp"):
        files.write_text(held_open(100), "new")
    assert contents(tmp_path) == ["new", "old"]


def test_any_other_failure_leaves_only_the_old_file(held_open, tmp_path):
    path = held_open(1, on_windows=False)
    with pytest.raises(PermissionError):
        files.write_text(path, "new")
    with pytest.raises(UnicodeError):
        files.write_text(path, "\ud800")
    assert contents(tmp_path) == ["old"]
