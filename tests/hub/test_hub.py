"""Downloads, against a hub on loopback."""

import email.utils
import hashlib
import os
import shutil
import time
from collections import namedtuple

import pytest
from helpers import CASES, DATA, TINY, TINY_GGUF, rewrite_gguf
from mock_hub import WEIGHTS, fetched, mock_hub

import qwenlet
from qwenlet.hub.locate import locate, locate_original


@pytest.mark.parametrize(
    "name, source, expected",
    [
        ("4B", None, "Qwen3.5-4B-Q4_K_M.gguf"),
        ("2b", None, "Qwen3.5-2B-Q8_0.gguf"),  # only the plain repo has it
        ("unsloth/Qwen3.5-2B-GGUF:iq4_xs", None, "Qwen3.5-2B-IQ4_XS.gguf"),
        ("Qwen/Qwen3.5-4B", None, "Qwen3.5-4B"),
        ("Qwen/Qwen3.5-4B", "modelscope", "Qwen3.5-4B"),
    ],
)
def test_a_name_is_fetched_once_and_then_works_offline(hub, name, source, expected):
    assert locate(name, source=source).name == expected
    assert not [path for path, _, _ in hub.log if "onnx" in path or "mmproj" in path]
    assert {token for _, _, token in hub.log} == {None if source else "Bearer made-up"}
    hub.log.clear()
    with qwenlet.load(name, source=source) as model:
        assert model.chat(CASES["fact"]["messages"], temperature=0).content == CASES["fact"]["raw"]
    assert hub.log == []


def test_the_vision_file_is_fetched_at_the_first_image(hub):
    content = [{"type": "image", "image": DATA / "media/red-left.png"}, "What is in the picture?"]
    with qwenlet.load("4b") as model:
        hub.log.clear()
        assert "red disc" in model.chat([{"role": "user", "content": content}], temperature=0, image_tokens=16).content
    assert [path.rpartition("/")[2] for path, _, _ in hub.log] == ["mmproj-F16.gguf"]


def test_a_split_model_in_a_folder_of_a_repo(hub, tmp_path):
    rewrite_gguf(TINY_GGUF, tmp_path / "m-Q6_K.gguf", split_max_tensors=30)
    hub.repos["a/b"] = {f"Q6_K/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")} | {
        "../x-Q8_0.gguf": b"x"
    }
    assert len(list(locate("a/b:Q6_K").parent.glob("*.gguf"))) == 3
    with pytest.raises(qwenlet.Error, match=r"no Q8_0 file. It has: Q6_K/m-Q6_K-00001-of-00003.gguf\.$"):
        locate("a/b:Q8_0")


@pytest.mark.parametrize("ranges", [True, False])
def test_an_interrupted_download_resumes(hub, empty_home, ranges):
    hub.cut, hub.ranges = 1_000_000, ranges
    with pytest.raises(qwenlet.Error, match="resumes where it stopped"):
        locate("4b")
    assert not list(empty_home.rglob("*.gguf"))
    hub.cut = None
    assert locate("4b").read_bytes() == WEIGHTS
    assert hub.log[-1][1] == "bytes=1000000-"


@pytest.mark.parametrize(
    "setting, message",
    [
        ({"status": 403}, "403.*HF_TOKEN"),
        ({"status": 503}, "503.*later"),
        ({"damage": lambda data: data[::-1]}, "arrived damaged"),
    ],
)
def test_a_failed_download_leaves_nothing(hub, empty_home, setting, message):
    vars(hub).update(setting)
    with pytest.raises(qwenlet.Error, match=message):
        locate("4b")
    assert not [path for path in empty_home.rglob("*") if path.is_file() and path.stat().st_size]


def test_a_full_disk_or_a_foreign_model_is_refused_before_the_weights_are_fetched(hub, monkeypatch):
    hub.repos["a/b"] = {"config.json": b'{"model_type": "whisper"}', "model.safetensors": b"x"}
    with pytest.raises(qwenlet.Error, match="whisper"):
        locate("a/b")
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(qwenlet.Error, match=r"3 MB are needed .* 1 kB are free"):
        locate("4b")
    assert not [path for path, _, _ in hub.log if path.endswith(("safetensors", "gguf"))]


def test_offline_mode_and_unknown_names(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(qwenlet.Error, match="HF_HUB_OFFLINE"):
        locate("4b")
    for name in ("7b", "", "models/absent.gguf", "../..x/y"):
        with pytest.raises(qwenlet.Error, match="There is no model"):
            locate(name)
    assert hub.log == []


def cache_as_huggingface_hub_does(hub, tmp_path, repo):
    """Each blob is a relative link into a store that all repos share. Returns the links by their files' names."""
    store = tmp_path / "hub-cache/blobs"
    blobs = tmp_path / f"hub-cache/models--{repo.replace('/', '--')}/blobs"
    store.mkdir(parents=True)
    blobs.mkdir(parents=True)
    links = {}
    for name, data in hub.repos[repo].items():
        digest = hashlib.sha256(data).hexdigest()
        (store / digest).write_bytes(data)
        links[name] = blobs / digest
        if not links[name].exists():
            links[name].symlink_to(f"../../blobs/{digest}")
    return links


@pytest.mark.parametrize("repo", ["Qwen/Qwen3.5-4B", "unsloth/Qwen3.5-2B-GGUF"])
def test_a_blob_that_is_a_relative_link_is_used_and_outlives_that_cache(hub, tmp_path, repo):
    cache_as_huggingface_hub_does(hub, tmp_path, repo)
    locate(repo)
    shutil.rmtree(tmp_path / "hub-cache")
    with qwenlet.load(repo) as model:
        assert model.chat(CASES["fact"]["messages"], temperature=0).content == CASES["fact"]["raw"]
    assert fetched(hub) == []


@pytest.mark.parametrize("cache_is_there", [True, False])
@pytest.mark.parametrize("target_was_touched", [True, False])
def test_a_broken_link_counts_as_missing(hub, tmp_path, cache_is_there, target_was_touched):
    path = locate("2b")
    link = cache_as_huggingface_hub_does(hub, tmp_path, "unsloth/Qwen3.5-2B-GGUF")[path.name]
    part = path.with_name(f"{path.name}.{hashlib.sha256(link.name.encode()).hexdigest()[:8]}.part")
    path.unlink()
    for broken in (path, part):
        os.link(link, broken, follow_symlinks=False)
    if target_was_touched:
        path.resolve().parent.mkdir()
        path.touch()
    if not cache_is_there:
        shutil.rmtree(tmp_path / "hub-cache")
    assert locate("2b").read_bytes() == WEIGHTS
    assert not path.is_symlink()
    assert not os.path.lexists(part)


@pytest.mark.parametrize("num_served", [0, 1, 2], ids=["commit", "listing", "file"])
@pytest.mark.parametrize(
    "refusals, seconds",
    [
        ([(429, {"Retry-After": "7"})], 7),
        ([(503, {"Retry-After": "2"}), (503, {"Retry-After": "0"})], 2),
        ([(429, {"RateLimit": '"resolvers";r=0;t=55'})], 55),
        ([(502, {}), (503, {"Retry-After": "soon"}), (500, {"Retry-After": "-1"})], 0.5 + 1 + 2),
        ([(503, {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"})], 0),
    ],
)
def test_a_busy_hub_is_asked_again_when_it_says(hub, slept, num_served, refusals, seconds):
    hub.refusals = [None] * num_served + refusals
    assert locate("4b").read_bytes() == WEIGHTS
    assert sum(slept) == pytest.approx(seconds)


def test_retry_after_may_be_a_date(hub, slept):
    hub.refusals = [(503, {"Retry-After": email.utils.formatdate(time.time() + 200, usegmt=True)})]
    locate("4b")
    assert 100 < sum(slept) <= 200


def test_a_wait_of_hours_is_reported_and_not_sat_out(hub, slept):
    hub.refusals = [(429, {"Retry-After": "7200"})]
    with pytest.raises(qwenlet.Error, match=r"429 .* Try again in 7,200 seconds"):
        locate("4b")
    assert slept == []


@pytest.mark.parametrize(
    "name, expected",
    [
        ("hf.co/unsloth/Qwen3.5-2B-GGUF:IQ4_XS", "huggingface/unsloth/Qwen3.5-2B-GGUF/Qwen3.5-2B-IQ4_XS.gguf"),
        ("hf.co/unsloth/Qwen3.5-2B-GGUF:latest", "huggingface/unsloth/Qwen3.5-2B-GGUF/Qwen3.5-2B-Q8_0.gguf"),
        ("https://huggingface.co/Qwen/Qwen3.5-4B/tree/main", "huggingface/Qwen/Qwen3.5-4B"),
        (
            "https://huggingface.co/unsloth/Qwen3.5-2B-GGUF/resolve/main/Qwen3.5-2B-IQ4_XS.gguf?download=true",
            "huggingface/unsloth/Qwen3.5-2B-GGUF/Qwen3.5-2B-IQ4_XS.gguf",
        ),
        ("https://www.modelscope.cn/models/Qwen/Qwen3.5-4B", "modelscope/Qwen/Qwen3.5-4B"),
        ("qwen3.5:2B", "huggingface/unsloth/Qwen3.5-2B-GGUF/Qwen3.5-2B-Q8_0.gguf"),
        ("qwen3.5:2b-iq4_XS", "huggingface/unsloth/Qwen3.5-2B-GGUF/Qwen3.5-2B-IQ4_XS.gguf"),
        ("qwen3.5:latest", "huggingface/unsloth/Qwen3.5-4B-MTP-GGUF/Qwen3.5-4B-Q4_K_M.gguf"),
    ],
)
def test_addresses_and_ollama_s_spelling(hub, empty_home, name, expected):
    assert locate(name) == empty_home / "models" / expected


def test_full_precision_work_takes_ollama_s_spelling_for_the_release(hub):
    assert locate_original("qwen3.5:4b") == locate("qwen3.5:4b", "none") == locate("Qwen/Qwen3.5-4B")


def test_a_folder_comes_before_ollama_s_spelling(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(TINY, "qwen3.5")
    assert locate("qwen3.5").resolve() == locate_original("qwen3.5").resolve() == tmp_path / "qwen3.5"


def test_modelscope_endpoint_comes_before_its_older_variable(hub, monkeypatch):
    with mock_hub() as mirror:
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", f"{mirror.url}/")
        assert locate("4b", source="modelscope").read_bytes() == WEIGHTS
    assert len(mirror.log) == 2
    assert hub.log == []
