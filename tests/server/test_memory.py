"""What large requests cost the server, during and after."""

import base64
import json
import platform
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from embedders import MINILM, downloaded
from helpers import serving_here, wait_for

from qwenlet.core.parallel import Cancelled, cancelled_by
from qwenlet.protocols import embeddings
from qwenlet.runtime import embedder
from qwenlet.runtime.embedder import LoadedEmbedder
from qwenlet.server import call, dispatcher


@pytest.fixture(scope="module")
def client():
    with serving_here(downloaded(MINILM)) as client:
        yield client


@pytest.fixture(scope="module")
def minilm(client):
    host = client.host
    with host.models.using(host.library.loader(host.library.named[0])) as model:
        yield model


@pytest.fixture
def no_arithmetic(monkeypatch):
    """Gives every text a vector at once, while the event that this returns is set."""
    go_on = threading.Event()
    go_on.set()

    def run(self, parts, group):
        go_on.wait()
        return np.random.default_rng(0).standard_normal((len(group), self.width), np.float32)

    monkeypatch.setattr(LoadedEmbedder, "_run", run)
    yield go_on
    go_on.set()


@pytest.mark.parametrize("route", ["/v1/embeddings", "/api/embed"])
def test_a_reply_of_vectors_is_never_in_memory_whole(minilm, no_arithmetic, monkeypatch, route):
    monkeypatch.setattr(call, "PIECE_CHARACTERS", 10_000)
    embeddings.EMBEDDING[route](minilm, "m", {"input": "kite"})  # the first request builds its validator
    tracemalloc.start()
    try:
        response = call.json_response(embeddings.EMBEDDING[route](minilm, "m", {"input": ["kite"] * 256}))
        size_bytes = sum(map(len, response.pieces))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < size_bytes / 2


def test_a_reply_that_is_sent_in_pieces_arrives_whole(client, minilm, monkeypatch):
    monkeypatch.setattr(call, "PIECE_CHARACTERS", 100)
    texts = [f"kite {number}" for number in range(20)]
    response = client.post("/api/embed", json={"input": texts})
    assert response.headers["content-type"] == "application/json" and "content-length" not in response.headers
    np.testing.assert_array_equal(response.json()["embeddings"], minilm.embed(texts).vectors)


def test_large_embedding_requests_take_turns_and_let_an_upload_pass(client, minilm, no_arithmetic):
    body = json.dumps({"input": ["kite"] * (embedder.LARGE_CALL_TEXTS + 1), "dimensions": 1, "user": "x" * 300_000})
    no_arithmetic.clear()
    with ThreadPoolExecutor() as pool:
        try:
            # With no Content-Length, each counts as the largest body, and two leave no room for a third.
            replies = [pool.submit(client.post, "/v1/embeddings", content=iter([body.encode()])) for _ in range(2)]
            wait_for(lambda: minilm._large_calls.num_waiting == 1)
            upload = client.post("/web/files", json={"data": base64.b64encode(bytes(300_000)).decode()})
        finally:
            no_arithmetic.set()
    assert [upload.status_code, *(reply.result().status_code for reply in replies)] == [200] * 3


def test_a_rerank_stops_within_a_document_when_its_client_leaves(minilm, monkeypatch):
    left = threading.Event()
    tokenizer = minilm._parts.tokenizer
    encode = tokenizer.encode
    documents = ["kite " * 200] * 50
    tokenized = []

    def watched(texts):
        tokenized.extend(text for text in texts if text in documents)
        if tokenized:
            left.set()
        return encode(texts)

    monkeypatch.setattr(embedder, "GROUP_CHARACTERS", len(documents[0]))
    monkeypatch.setattr(tokenizer, "encode", watched)
    with cancelled_by(left), pytest.raises(Cancelled):
        minilm.rerank("kite", documents)
    assert len(tokenized) == 1


def test_an_idle_server_trims_its_heap(monkeypatch):
    trimmed = threading.Event()
    monkeypatch.setattr(dispatcher, "IDLE_SECONDS", 0)
    monkeypatch.setattr(dispatcher, "trim_heap", trimmed.set)
    with serving_here(on_demand=True) as client:
        client.get("/health")
        wait_for(trimmed.is_set)


LARGE_BLOCKS_ON_THREADS = """
import threading, psutil
from qwenlet.core.system import return_freed_memory

def work():
    for _ in range(2):  # freeing the first is what makes glibc keep the second
        b"x" * 30_000_000
    together.wait()  # so that each thread has a heap of its own

return_freed_memory()
before = psutil.Process().memory_info().rss
together = threading.Barrier(4)
threads = [threading.Thread(target=work) for _ in range(4)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
print(psutil.Process().memory_info().rss - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_large_blocks_go_back_to_the_system():
    assert int(subprocess.check_output([sys.executable, "-c", LARGE_BLOCKS_ON_THREADS])) < 15_000_000
