"""Downloading, keeping, updating and deleting a model through qwenlet.js."""

import hashlib
import json
import threading
from itertools import takewhile

import pytest

FRANCE = "What is the capital of France?"
PARIS = "The capital of France is Paris."
BEGIN_LOADING = """() => {
  window.progress = [];
  window.stopper = new AbortController();
  window.loading = qwenlet.load("./", { signal: stopper.signal, on_progress: (each) => progress.push(each) });
}"""
END_LOADING = "async () => window.model = await loading"


@pytest.fixture(scope="module")
def manifest(tiny_site):
    return json.loads((tiny_site / "model.json").read_text())


@pytest.fixture(scope="module")
def weights(manifest):
    """The path of the largest piece."""
    return max(manifest["files"], key=lambda piece: piece["size"])["path"]


@pytest.fixture
def open_tab(visit, tiny_site):
    with visit(tiny_site) as open_tab:
        yield open_tab


@pytest.fixture
def tab(open_tab):
    return open_tab()


def fetched(host):
    """The pieces that were asked for since the last call."""
    paths = [path for path in host.requests if path.startswith("model/")]
    host.requests.clear()
    return paths


def spoil(host, start, **changes):
    """Changes the answers for the paths that start so."""
    host.interfere = lambda answer: answer.path.startswith(start) and vars(answer).update(changes)


def mend(host):
    host.interfere = lambda answer: None


def publish_update(host, manifest, **changes):
    """Puts up a version with another name and one changed piece, and returns that piece."""
    (old,) = manifest["tokenizer"]
    content = (host.folder / old["path"]).read_bytes() + b"new"
    new = {"path": "model/new.bin", "size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    files = [new if piece == old else piece for piece in manifest["files"]]
    updated = manifest | {"version": "new", "name": "new", "tokenizer": [new], "files": files} | changes
    host.more_files |= {"model.json": json.dumps(updated).encode(), new["path"]: content}
    return new


def test_a_model_is_downloaded_once_runs_without_its_host_and_can_be_deleted(tab, manifest):
    total = sum(piece["size"] for piece in manifest["files"])
    before = tab.status()
    assert (before["state"], before["missing_bytes"], before["stored_bytes"]) == ("absent", total, 0)
    assert not fetched(tab.host)

    tab.run("() => { navigator.storage.persist = async () => window.askedToPersist = true }")
    tab.run(BEGIN_LOADING)
    tab.run(END_LOADING)
    assert tab.run("() => askedToPersist")
    done = [each["done_bytes"] for each in tab.run("() => progress") if each["phase"] == "downloading"]
    assert done == sorted(done) and (done[0], done[-1]) == (0, total)
    assert sorted(fetched(tab.host)) == sorted(piece["path"] for piece in manifest["files"])

    for changes in ({"cut_at": 0}, {"status": 404}, {"body": b"<h1>Sign in to this network</h1>"}):
        spoil(tab.host, "model", **changes)
        assert tab.status() == before | {"state": "stored", "missing_bytes": 0, "stored_bytes": total, "online": False}
    tab.page.reload()
    assert tab.load()["notices"] == []
    assert tab.chat(FRANCE)["content"] == PARIS
    assert not fetched(tab.host)

    tab.run("() => qwenlet.remove()")
    assert tab.run("() => caches.keys()") == []
    assert tab.chat(FRANCE)["content"] == PARIS
    assert tab.load()["failure"] == "network"


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_break_in_a_piece_is_mended_at_once(tab, manifest, weights, takes_ranges):
    starts = []
    arrived = threading.Event()

    def break_once(answer):
        if answer.path == weights and not starts:
            answer.cut_at = 2_000_000
            answer.held_until = arrived
        if answer.path == weights:
            starts.append(answer.start)

    tab.host.takes_ranges = takes_ranges
    tab.host.interfere = break_once
    tab.run(BEGIN_LOADING)
    earlier = takewhile(lambda piece: piece["path"] != weights, manifest["files"])
    done = sum(piece["size"] for piece in earlier) + 2_000_000
    tab.page.wait_for_function(f"progress.at(-1)?.done_bytes === {done}", polling=20)
    arrived.set()
    tab.run(END_LOADING)
    assert starts == [0, 2_000_000 if takes_ranges else 0]
    assert tab.chat(FRANCE)["content"] == PARIS


@pytest.mark.parametrize(
    "changes, failure, words",
    [({"cut_at": 0}, "network", "broke off"), ({"status": 404}, "network", "404"), ({}, "damaged", "is damaged")],
)
def test_a_download_that_fails_goes_on_later_from_its_last_good_piece(tab, manifest, weights, changes, failure, words):
    flipped = bytearray((tab.host.folder / weights).read_bytes())
    flipped[1000] ^= 1
    spoil(tab.host, weights, **changes or {"body": flipped})
    error = tab.load()
    assert error["failure"] == failure and words in error["message"]
    assert tab.status()["state"] == "partial"

    mend(tab.host)
    fetched(tab.host)
    assert tab.load()["name"] == manifest["name"]
    paths = [piece["path"] for piece in manifest["files"]]
    assert fetched(tab.host) == paths[paths.index(weights) :]


def test_a_piece_that_is_damaged_in_the_browser_is_fetched_again(tab, manifest, weights):
    tab.load()
    fetched(tab.host)
    digest = next(piece["sha256"] for piece in manifest["files"] if piece["path"] == weights)
    script = """async (digest) => {
      const cache = await caches.open((await caches.keys())[0]);
      const key = (await cache.keys()).find(({ url }) => url.includes(digest));
      await cache.put(key, new Response(new Uint8Array(await (await cache.match(key)).arrayBuffer()).reverse()));
    }"""
    tab.run(script, digest)
    tab.load()
    assert fetched(tab.host) == [weights]
    assert tab.chat(FRANCE)["content"] == PARIS


def test_the_old_version_runs_until_the_new_one_is_whole(tab, manifest):
    tab.load()
    new = publish_update(tab.host, manifest)
    status = tab.status()
    assert (status["state"], status["name"], status["missing_bytes"]) == ("outdated", "new", new["size"])
    fetched(tab.host)
    assert tab.load(update=False)["name"] == manifest["name"]
    assert not fetched(tab.host)

    spoil(tab.host, new["path"], status=404)
    model = tab.load()
    assert model["name"] == manifest["name"] and "The stored version runs" in model["notices"][0]
    assert tab.chat(FRANCE)["content"] == PARIS

    mend(tab.host)
    fetched(tab.host)
    assert tab.load()["name"] == "new"
    assert fetched(tab.host) == [new["path"]]
    spoil(tab.host, "model", status=503)
    status = tab.status()
    assert (status["state"], status["name"], status["stored_bytes"]) == ("stored", "new", status["total_bytes"])


def test_a_version_for_other_scripts_is_not_downloaded(tab, manifest):
    tab.load()
    fetched(tab.host)
    publish_update(tab.host, manifest, format=2)
    assert tab.status()["state"] == "stored"
    model = tab.load()
    assert model["name"] == manifest["name"] and "Reload" in model["notices"][0]
    tab.run("() => qwenlet.remove()")
    assert tab.load()["failure"] == tab.status()["failure"] == "outdated"
    assert not fetched(tab.host)


def test_a_second_tab_waits_for_the_first_and_takes_over_if_that_gives_up(open_tab, manifest, weights):
    first, second = open_tab(), open_tab()
    asked, released = threading.Event(), threading.Event()

    def hold(answer):
        if answer.path == weights:
            asked.set()
            released.wait(60)

    first.host.interfere = hold
    first.run(BEGIN_LOADING)
    assert asked.wait(60)
    second.run(BEGIN_LOADING)
    second.page.wait_for_function("progress[0]?.phase === 'waiting'", polling=20)
    assert first.run("() => { stopper.abort(); return loading }")["failure"] == "aborted"
    released.set()
    assert second.run(END_LOADING)["name"] == first.load()["name"] == manifest["name"]
    assert sorted(fetched(first.host)) == sorted([weights, *(piece["path"] for piece in manifest["files"])])


@pytest.mark.parametrize(
    "shortage",
    [
        "navigator.storage.estimate = async () => ({ quota: 1e6, usage: 0 })",
        "Cache.prototype.put = () => Promise.reject(new DOMException('Full', 'QuotaExceededError'))",
    ],
)
def test_too_little_storage_is_explained(tab, shortage):
    tab.run(f"() => {{ {shortage} }}")
    error = tab.load()
    assert error["failure"] == "storage" and "MB more storage" in error["message"]


def test_a_wrong_address_or_option_is_named(tab):
    assert "elsewhere/model.json is not a model's manifest" in tab.run("() => qwenlet.load('elsewhere')")["message"]
    assert "onProgress is not an option" in tab.load(onProgress=True)["message"]
    assert "threads must be" in tab.load(threads=0)["message"]


def test_a_body_passes_through_one_buffer_and_is_read_whole_where_it_cannot(tab):
    sums = """async () => {
      const { chunksOf } = await import("./store/pieces.js");
      const bytes = new Uint8Array(3_000_000).fill(1);
      const plain = new Response(bytes).body.pipeThrough(new TransformStream());
      return Promise.all([new Response(bytes).body, plain].map(async (body) => {
        const chunks = [];
        let sum = 0;
        for await (const chunk of chunksOf(body)) {
          sum += chunk.reduce((total, byte) => total + byte, 0);
          chunks.push(chunk);
        }
        return [sum, chunks.some((chunk) => chunk.length)];
      }));
    }"""
    assert tab.page.evaluate(sums) == [[3_000_000, False], [3_000_000, True]]
