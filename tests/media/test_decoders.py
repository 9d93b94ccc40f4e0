"""The decoding processes: turns, cancellation and limits."""

import io
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import decoder_jobs
import psutil
import pytest
from helpers import wait_for
from media_files import pdf, raw_pdf

import qwenlet
from qwenlet.core.parallel import Cancelled, cancelled_by
from qwenlet.media import decoders
from qwenlet.media.decoders import decoded


def run(job, client_left=None):
    with cancelled_by(client_left or threading.Event()):
        return list(decoded(job, io.BytesIO(b"x"), "a.bin"))


def is_gone(process_id):
    return not psutil.pid_exists(process_id)


def test_more_files_than_processes_take_turns_and_lose_nothing():
    jobs = [decoded(partial(decoder_jobs.count_to, 50), io.BytesIO(b"x"), "a.bin") for _ in range(5)]
    rounds = list(zip(*jobs, strict=True))
    assert [{number for number, _ in items} for items in rounds] == [{number} for number in range(50)]
    assert len({process_id for items in rounds for _, process_id in items}) == decoders.NUM_PROCESSES


def test_endless_files_do_not_hold_up_a_short_one():
    client_left = threading.Event()
    with ThreadPoolExecutor(4) as threads:
        endless = [threads.submit(run, partial(decoder_jobs.count_to, 10**9), client_left) for _ in range(4)]
        assert "short" in qwenlet.read_document(pdf("short")).markdown
        assert not any(future.done() for future in endless)
        client_left.set()
        assert all(isinstance(future.exception(), Cancelled) for future in endless)


def test_a_client_that_leaves_stops_its_decoder_within_a_page(tmp_path):
    client_left = threading.Event()
    started = tmp_path / "started"
    with ThreadPoolExecutor(1) as threads:
        future = threads.submit(run, partial(decoder_jobs.spin, started), client_left)
        process_id = int(wait_for(lambda: started.exists() and started.read_text()))
        client_left.set()
        assert isinstance(future.exception(), Cancelled)
    wait_for(lambda: is_gone(process_id))


def test_a_page_that_inflates_to_gigabytes_is_stopped_at_the_memory_limit():
    packer = zlib.compressobj()
    first = packer.compress(b" " * 10**7) + packer.flush(zlib.Z_FULL_FLUSH)
    further = packer.compress(b" " * 10**7) + packer.flush(zlib.Z_FULL_FLUSH)
    with pytest.raises(qwenlet.Error, match=r"takes too much memory to decode.*Give a page range"):
        qwenlet.read_document(raw_pdf(1, first + further * 200, b"/Filter/FlateDecode"))
    assert "next" in qwenlet.read_document(pdf("next")).markdown


def test_a_page_that_never_ends_is_stopped(monkeypatch, tmp_path):
    monkeypatch.setattr(decoders, "MAX_TURN_SECONDS", 0.1)
    with pytest.raises(qwenlet.Error, match=r"A part of a\.bin takes over"):
        run(partial(decoder_jobs.spin, tmp_path / "started"))


def test_a_crash_is_an_error_for_that_file_alone():
    with pytest.raises(qwenlet.Error, match=r"a\.bin crashed its decoder"):
        run(decoder_jobs.crash)
    assert len(run(partial(decoder_jobs.count_to, 3))) == 3


def test_an_idle_process_exits_and_a_dead_one_is_replaced(monkeypatch):
    job = partial(decoder_jobs.count_to, 1)
    ((_, killed),) = run(job)
    psutil.Process(killed).kill()
    wait_for(lambda: is_gone(killed))
    monkeypatch.setattr(decoders, "IDLE_SECONDS", 0.01)
    ((_, idle),) = run(job)
    wait_for(lambda: is_gone(idle))


def test_many_threads_read_pdfs_at_once():
    files = [pdf(*(f"file {number} page {page}" for page in range(20))) for number in range(8)]
    with ThreadPoolExecutor(8) as threads:
        documents = list(threads.map(qwenlet.read_document, files))
    for number, document in enumerate(documents):
        assert [page.markdown for page in document.pages] == [f"file {number} page {page}" for page in range(20)]
