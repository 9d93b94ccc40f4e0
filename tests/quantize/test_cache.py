"""A damaged quantized copy is made again, and a sound one is not read twice."""

import os
import shutil

import pytest
from helpers import TINY

from qwenlet.hub.locate import open_checkpoint
from qwenlet.quantize import cache


def copy_of_tiny():
    (path,) = cache.cached(open_checkpoint(TINY), "q8_0", threads=1).paths
    return path


def overwrite(path, start, data):
    """Leaves the time of modification as it was."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(start)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def whole_reads(monkeypatch):
    reads = []
    file_digest = cache.file_digest
    monkeypatch.setattr(cache, "file_digest", lambda path: reads.append(path) or file_digest(path))
    return reads


def test_one_changed_bit_has_the_copy_made_again(empty_home, caplog):
    path = copy_of_tiny()
    sound = path.read_bytes()
    overwrite(path, 1_234_567, bytes([sound[1_234_567] ^ 1]))
    assert copy_of_tiny().read_bytes() == sound
    assert "is damaged" in caplog.text


def test_blocks_lost_behind_the_file_system_s_back_are_found_by_sampling(empty_home, monkeypatch):
    monkeypatch.setattr(cache, "_stamp", lambda path: "never changes")
    path = copy_of_tiny()
    sound = path.read_bytes()
    overwrite(path, len(sound) // 2, bytes(len(sound) // 10))
    assert copy_of_tiny().read_bytes() == sound


def test_a_start_reads_the_whole_copy_only_after_it_was_touched(empty_home, tmp_path, whole_reads, caplog):
    path = copy_of_tiny()
    whole_reads.clear()
    copy_of_tiny()
    assert whole_reads == []
    shutil.copyfile(shutil.move(path, tmp_path / "backup"), path)
    copy_of_tiny()
    copy_of_tiny()
    assert whole_reads == [path]
    assert caplog.text.count("Quantizing") == 1


@pytest.mark.parametrize("seal_text", [None, "{", "[]"])
def test_a_copy_without_a_seal_is_made_again(empty_home, seal_text):
    path = copy_of_tiny()
    sound = path.read_bytes()
    path.with_suffix(".seal").unlink()
    if seal_text:
        path.with_suffix(".seal").write_text(seal_text)
    overwrite(path, 3_000_320, bytes(512))
    assert copy_of_tiny().read_bytes() == sound
