"""A damaged quantized copy is made again, and a sound one is not read twice."""

import os
import shutil

import pytest
from helpers import TINY

from qwenlet.hub.locate import open_checkpoint
from qwenlet.quantize import cache, seal
from qwenlet.quantize.recipes import RECIPES


def copy_of_tiny(recipe="q8_0"):
    (path,) = cache.cached(open_checkpoint(TINY), recipe, threads=1).paths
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
    hash_of_whole = seal._hash_of_whole
    monkeypatch.setattr(seal, "_hash_of_whole", lambda path: reads.append(path) or hash_of_whole(path))
    return reads


def test_one_changed_bit_has_the_copy_made_again(empty_home, caplog):
    path = copy_of_tiny()
    sound = path.read_bytes()
    overwrite(path, 1_234_567, bytes([sound[1_234_567] ^ 1]))
    assert copy_of_tiny().read_bytes() == sound
    assert "is damaged" in caplog.text


def test_blocks_lost_behind_the_file_system_s_back_are_found_by_sampling(empty_home, monkeypatch):
    monkeypatch.setattr(seal, "_stamp", lambda path: "never changes")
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


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_copy_from_before_seals_is_checked_once_and_kept(empty_home, caplog, recipe):
    path = copy_of_tiny(recipe)
    path.with_suffix(".seal").unlink()
    written = path.stat().st_mtime_ns
    caplog.clear()
    copy_of_tiny(recipe)
    copy_of_tiny(recipe)
    assert caplog.messages == ["Checking the quantized copy, once ..."]
    assert path.stat().st_mtime_ns == written


@pytest.mark.parametrize("filler", [b"\x00", b"\xff", b"junk"])
@pytest.mark.parametrize("seal_text", [None, "{"])
def test_such_a_copy_with_one_bad_sector_is_made_again(empty_home, filler, seal_text):
    path = copy_of_tiny()
    sound = path.read_bytes()
    path.with_suffix(".seal").unlink()
    if seal_text:
        path.with_suffix(".seal").write_text(seal_text)
    overwrite(path, 3_000_320, (filler * 512)[:512])
    assert copy_of_tiny().read_bytes() == sound
