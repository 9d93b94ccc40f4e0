"""Several models in one server: names, loading, unloading, pulling and deleting."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anthropic
import httpx
import ollama
import openai
import psutil
import pytest
from helpers import CASES, TINY, TINY_FUSED, TINY_GGUF, cli, serving, serving_here, wait_for
from mock_hub import mock_hub

from qwenlet.backends.native import NativeBackend

FIRST, SECOND, THIRD = TINY_GGUF.stem, TINY_FUSED.stem, TINY.name
FRANCE, PARIS = CASES["fact"]["messages"], CASES["fact"]["raw"]


def ask(client, model, **more):
    body = {"model": model, "messages": FRANCE, "stream": False, "options": {"temperature": 0}} | more
    return client.post("/api/chat", json=body).raise_for_status().json()["message"]["content"]


def loaded(client):
    return {entry["name"] for entry in client.get("/api/ps").json()["models"]}


@contextmanager
def endless_reply(client, model):
    """Yields the lines of a reply that is being written."""
    body = {"model": model, "messages": FRANCE, "options": {"ignore_eos": True, "logit_bias": {"65": 100}}}
    with client.stream("POST", "/api/chat", json=body) as response:
        lines = response.iter_lines()
        next(lines)
        yield lines


def still_writes(lines):
    return all(json.loads(next(lines))["done"] is False for _ in range(50))


@pytest.fixture
def room_for(monkeypatch):
    """Makes the machine's memory hold only so many models."""

    def limit(client, count):
        def free_bytes(_):
            return 10**9 if len(client.host.models._slots) < count else 10**6

        monkeypatch.setattr(NativeBackend, "free_bytes", free_bytes)

    return limit


def test_each_model_answers_to_its_names_and_no_other():
    with serving_here(TINY_GGUF, TINY_FUSED, TINY) as client:
        base = str(client.base_url)
        strict = {"api_key": "-", "_strict_response_validation": True}
        for sdk in (openai.Client(base_url=f"{base}/v1", **strict), anthropic.Client(base_url=base, **strict)):
            assert [entry.id for entry in sdk.models.list()] == [FIRST, SECOND, THIRD]
            assert sdk.models.retrieve(SECOND).id == SECOND
        assert sdk.models.retrieve(SECOND).max_input_tokens == 262144
        assert [entry.model for entry in ollama.Client(base).list().models] == [FIRST, SECOND, THIRD]
        assert loaded(client) == set()
        for name in ("gpt-5", "llama3.1:70b", str(TINY.resolve() / "..")):
            refused = client.post("/v1/chat/completions", json={"model": name, "messages": FRANCE})
            assert refused.status_code == 404 and f"{FIRST}, {SECOND}, {THIRD}" in refused.text
        assert client.get("/v1/models/gpt-5").status_code == 404
        assert ask(client, "") == PARIS and loaded(client) == {FIRST}
        assert ask(client, f"{THIRD.upper()}:latest") == PARIS and loaded(client) == {FIRST, THIRD}
        assert ask(client, TINY_FUSED.name) == PARIS and loaded(client) == {FIRST, SECOND, THIRD}
        assert client.get(f"/v1/models/{SECOND}").json()["id"] == SECOND


def test_models_share_one_thread_pool_and_answer_at_once():
    with serving("-m", TINY_FUSED, "--threads", 8) as server, httpx.Client(base_url=server.url, timeout=120) as client:
        ask(client, FIRST)
        before = psutil.Process(server.pid).num_threads()
        ask(client, SECOND)
        assert psutil.Process(server.pid).num_threads() - before < 7
        with ThreadPoolExecutor(6) as pool:
            assert set(pool.map(lambda name: ask(client, name), [FIRST, SECOND] * 6)) == {PARIS}


def test_the_least_recently_used_model_makes_room(room_for):
    with serving_here(TINY_GGUF, TINY_FUSED, TINY) as client:
        room_for(client, 2)
        for name in (FIRST, SECOND, FIRST, THIRD):
            assert ask(client, name) == PARIS
        assert loaded(client) == {FIRST, THIRD}


def test_a_model_that_needs_the_room_waits_for_a_reply_in_progress(room_for):
    with serving_here(TINY_GGUF, TINY_FUSED) as client, ThreadPoolExecutor() as pool:
        room_for(client, 1)
        with endless_reply(client, FIRST) as lines:
            waiting = pool.submit(ask, client, SECOND)
            wait_for(lambda: any(slot.leaving for slot in client.host.models._slots))
            assert still_writes(lines) and not waiting.done()
        assert waiting.result() == PARIS and loaded(client) == {SECOND}


def test_models_share_one_budget_for_their_caches():
    budget = 12 * 10**6
    with serving_here(TINY_GGUF, TINY_FUSED, settings={"cache_memory": budget}) as client:
        for number in range(12):
            story = [{"role": "user", "content": f"{number}. " + "The road turns north. " * 60}]
            ask(client, (FIRST, SECOND)[number // 6], messages=story, options={"num_predict": 1})
        sizes = [residence.model.stats().cache_bytes for residence in client.host.models.residents()]
        assert all(sizes) and budget / 2 < sum(sizes) <= budget


def test_keep_alive_and_stop():
    with serving_here(TINY_GGUF, idle_seconds=3600) as client:
        stop = {"model": FIRST, "keep_alive": 0}
        ask(client, FIRST, keep_alive=-1)
        assert client.get("/api/ps").json()["models"][0]["expires_at"].startswith("2999")
        (residence,) = client.host.models.residents()
        assert client.post("/api/generate", json=stop).json()["done_reason"] == "unload"
        assert loaded(client) == set() and residence.model._open_parts is None
        assert ask(client, FIRST, keep_alive="10ms") == PARIS
        wait_for(lambda: not loaded(client))
        with endless_reply(client, FIRST) as lines:
            assert client.post("/api/chat", json=stop).json()["done_reason"] == "unload"
            assert still_writes(lines) and loaded(client) == {FIRST}
        wait_for(lambda: not loaded(client))
        assert "keep_alive must be" in client.post("/api/chat", json={"keep_alive": "soon"}).json()["error"]


def test_an_idle_model_is_unloaded_and_comes_back():
    with serving("--idle-unload", "50ms") as server, httpx.Client(base_url=server.url, timeout=120) as client:
        wait_for(lambda: not loaded(client))
        assert ask(client, FIRST) == PARIS


def test_what_continue_and_codex_look_for(url):
    shown = httpx.post(f"{url}/api/show", json={"name": FIRST}).json()
    assert ".Suffix" in shown["template"] and "insert" in shown["capabilities"]
    assert shown["parameters"] == "num_ctx 262144"
    assert tuple(map(int, httpx.get(f"{url}/api/version").json()["version"].split("."))) >= (0, 13, 4)


def test_only_a_model_with_a_tower_is_said_to_see(tmp_path):
    with serving_here(TINY, TINY_GGUF, shutil.copy(TINY_FUSED, tmp_path)) as client:
        listed = client.get("/v1/models").json()["data"]
    assert ["vision" in entry["features"] for entry in listed] == [True, True, False]


def test_pull_and_delete_are_refused_by_name_without_on_demand(url):
    assert httpx.post(f"{url}/api/pull", json={"model": FIRST, "stream": False}).json() == {"status": "success"}
    for method, route in (("POST", "/api/pull"), ("DELETE", "/api/delete")):
        response = httpx.request(method, url + route, json={"model": "qwen3.5:4b"})
        assert response.status_code == 403 and f"{route} needs" in response.text and "--on-demand" in response.text


def test_a_mistake_in_any_model_s_name_shows_at_the_start():
    assert "There is no model 'absent.gguf'" in cli("serve", "-m", TINY_GGUF, "-m", "absent.gguf", "--port", 0).stderr
    assert "Two of the models" in cli("serve", "-m", TINY_GGUF, "-m", TINY_GGUF, "--port", 0).stderr


@pytest.fixture
def on_demand(empty_home, monkeypatch, tmp_path):
    """A server with no model yet, and a hub on loopback."""
    with mock_hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        with serving("--on-demand", "--temperature", 0, "--no-think", model=None) as server:
            yield server


def test_ollama_s_library_pulls_runs_and_deletes(on_demand, empty_home):
    client = ollama.Client(on_demand.url)
    assert client.list().models == []
    for missing in (
        lambda: client.chat("gpt-5", FRANCE),
        lambda: client.show("qwen3.5:4b"),
        lambda: client.pull("a/b"),
    ):
        with pytest.raises(ollama.ResponseError) as refusal:
            missing()
        assert refusal.value.status_code == 404
    *_, downloaded, success = client.pull("qwen3.5:4b", stream=True)
    assert downloaded.completed == downloaded.total == TINY_GGUF.stat().st_size and success.status == "success"
    assert client.pull("qwen3.5:2b").status == "success"
    assert [entry.model for entry in client.list().models] == ["qwen3.5:4b", "qwen3.5:2b"]
    for name in ("qwen3.5:4b", "4b"):
        assert client.chat(name, FRANCE).message.content == PARIS
        assert [entry.model for entry in client.ps().models] == ["qwen3.5:4b"]
    with httpx.Client(base_url=on_demand.url) as plain, endless_reply(plain, "qwen3.5:2b") as lines:
        client.delete("qwen3.5:2b")
        assert plain.post("/api/chat", json={"model": "qwen3.5:2b", "messages": FRANCE}).status_code == 404
        assert still_writes(lines)
    assert [entry.model for entry in client.list().models] == ["qwen3.5:4b"]
    assert not list(empty_home.rglob("*2B*.gguf"))


@pytest.mark.skipif(not shutil.which("ollama"), reason="Ollama's command is not installed")
def test_ollama_s_command_lists_pulls_runs_stops_creates_and_removes(on_demand, tmp_path):
    def run(*arguments):
        environment = {"OLLAMA_HOST": on_demand.url, "HOME": str(tmp_path), "PATH": os.environ["PATH"]}
        done = subprocess.run(["ollama", *arguments], env=environment, input="", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("pull", "qwen3.5:2b")
    assert "qwen3.5:2b" in run("list") and "262144" in run("show", "qwen3.5:2b")
    assert PARIS in run("run", "qwen3.5:4b", FRANCE[0]["content"])  # which pulls it first
    assert "qwen3.5:4b" in run("ps")
    run("stop", "qwen3.5:4b")
    assert "qwen3.5:4b" not in run("ps")
    run("rm", "qwen3.5:4b")
    assert "qwen3.5:4b" not in run("list")

    (tmp_path / "Modelfile").write_text('FROM qwen3.5:2b\nSYSTEM """Be brief."""\nPARAMETER num_ctx 2048\n')
    run("create", "brief", "-f", str(tmp_path / "Modelfile"))
    run("cp", "brief", "terse")
    run("rm", "brief")
    assert "terse" in run("list") and "brief" not in run("list")
    assert "Be brief." in run("show", "terse") and "2048" in run("show", "terse")
    (tmp_path / "Modelfile").write_text(f'FROM "{TINY_FUSED}"\n')
    run("create", "sent", "-f", str(tmp_path / "Modelfile"))
    assert PARIS in run("run", "sent", FRANCE[0]["content"])
