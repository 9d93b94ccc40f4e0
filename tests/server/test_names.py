"""No model is passed off as another, and a pull or a delete takes effect beside a load or a reply."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import CASES, TINY_FUSED, TINY_GGUF, random_embedder, serving_here

from qwenlet.checkpoint.embedder import DEFAULT_EMBEDDER
from qwenlet.hub import catalog
from qwenlet.hub.copies import quantized_copies
from qwenlet.quantize import cache

FRANCE = CASES["fact"]["messages"]
GGUF = "unsloth/Qwen3.5-4B-MTP-GGUF"
CHAT_ROUTES = ["/v1/chat/completions", "/v1/messages", "/v1/responses", "/v1/completions", "/api/chat", "/api/generate"]


def chat(client, model, route="/api/chat"):
    body = {"model": model, "messages": FRANCE, "input": "Hi", "prompt": "Hi", "stream": False}
    limits = {"max_tokens": 2, "max_output_tokens": 2, "options": {"num_predict": 2}}
    if route == "/v1/responses":
        body = {"model": model, "input": "Hi"}
    return client.post(route, json=body | limits)


def pull(client, model):
    return client.post("/api/pull", json={"model": model, "stream": False})


def tags(client):
    return [entry["name"] for entry in client.get("/api/tags").json()["models"]]


@pytest.fixture
def embedder_files(tmp_path):
    return {path.name: path.read_bytes() for path in random_embedder(tmp_path / "embedder").iterdir()}


def test_a_lone_model_answers_only_names_that_mean_nothing_and_gives_its_own(empty_home):
    with serving_here(TINY_GGUF) as client:
        for route in CHAT_ROUTES:
            assert chat(client, "gpt-4o", route).json()["model"] == TINY_GGUF.stem
            assert chat(client, "qwen3.5:9b", route).status_code == 404
        for name in ("9b", "smollm2", "qwen3.5:122b", "Qwen/Qwen3.5-4B", "all-minilm"):
            assert TINY_GGUF.stem in chat(client, name).json()["error"]
            assert client.post("/api/show", json={"model": name}).status_code == 404
        assert chat(client, f"{TINY_GGUF.stem}:latest").json()["model"] == f"{TINY_GGUF.stem}:latest"


def test_with_on_demand_no_model_stands_in(hub):
    catalog.pull("qwen3.5:2b")
    hub.log.clear()
    with serving_here(on_demand=True) as client:
        for name in ("qwen3.5:9b", "llama3.2", "gpt-4o", str(TINY_GGUF)):
            assert chat(client, name).status_code == client.post("/api/show", json={"model": name}).status_code == 404
        for name in ("intfloat/e5-small-v2", "nomic-embed-text", "qwen3.5:2b"):
            assert client.post("/api/embed", json={"model": name, "input": "hi"}).status_code == 404
        assert chat(client, "").json()["model"] == "qwen3.5:2b"
    assert hub.log == []


def test_an_embedder_never_stands_in_and_is_listed_last_with_its_true_context(hub, tmp_path):
    with serving_here(random_embedder(tmp_path / "mine"), TINY_GGUF) as client:
        for route in ("/v1/embeddings", "/api/embed", "/v1/rerank"):
            body = {"model": "text-embedding-3-small", "input": "a", "query": "a", "documents": ["a"]}
            assert client.post(route, json=body).status_code == 404
        assert client.post("/v1/embeddings", json={"input": "a"}).json()["model"] == "mine"
        listed = [(entry["id"], entry["max_model_len"]) for entry in client.get("/v1/models").json()["data"]]
        assert listed == [(TINY_GGUF.stem, 262144), ("mine", 16)]
        assert client.post("/v1/embeddings", json={"input": "a " * 14}).status_code == 200
        assert client.post("/v1/embeddings", json={"input": "a " * 15}).status_code == 400
    assert hub.log == []


def test_the_context_that_is_listed_is_what_the_cache_holds(empty_home):
    with serving_here(TINY_GGUF, settings={"cache_memory": 4 * 10**6}) as client:
        refusal = client.post("/v1/completions", json={"prompt": [65] * 20_000}).json()["error"]
        assert client.get("/v1/models").json()["data"][0]["max_model_len"] == refusal["n_ctx"] < 20_000


@pytest.mark.parametrize("name", ["", DEFAULT_EMBEDDER])
def test_the_default_embedder_is_fetched_for_its_own_name_or_none(hub, embedder_files, name):
    hub.repos[DEFAULT_EMBEDDER] = embedder_files
    with serving_here(TINY_GGUF) as client:
        assert client.post("/v1/embeddings", json={"model": name, "input": "a"}).json()["model"] == DEFAULT_EMBEDDER
        assert tags(client) == [TINY_GGUF.stem, DEFAULT_EMBEDDER]


def test_a_model_is_listed_by_the_names_that_it_was_pulled_by(hub):
    with serving_here(on_demand=True) as client:
        pull(client, f"hf.co/{GGUF}:Q4_K_M")
        assert tags(client) == [f"hf.co/{GGUF}:Q4_K_M"]
        pull(client, "qwen3.5:latest")
        assert tags(client) == [f"hf.co/{GGUF}:Q4_K_M", "qwen3.5:latest"]
        assert [chat(client, name).json()["model"] for name in tags(client)] == tags(client)
        assert len(client.get("/api/ps").json()["models"]) == 1


def test_a_pull_reveals_no_path(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private").mkdir()
    (tmp_path / "private/a").touch()
    with serving_here(on_demand=True) as client:
        for there in (str(tmp_path / "private/a"), "private/a", "./private/a"):
            answers = [(pull(client, name), name) for name in (there, f"{there[:-1]}b")]
            assert [answer.status_code for answer, _ in answers] == [404, 404]
            assert len({answer.text.replace(name, "") for answer, name in answers}) == 1
        assert pull(client, "llama3.2").status_code == 404
        assert pull(client, "qwen3.5:4b-q3_k_s").status_code in (400, 404)


@pytest.mark.parametrize("named", [[], ["4b"]], ids=["on demand", "named"])
def test_a_pull_beside_a_reply_takes_effect(hub, named):
    catalog.pull("4b")
    endless = {"model": "4b", "messages": FRANCE, "options": {"ignore_eos": True, "logit_bias": {"65": 100}}}
    with serving_here(*named, on_demand=True) as client, client.stream("POST", "/api/chat", json=endless) as reply:
        lines = reply.iter_lines()
        next(lines)
        (old,) = client.host.models.residents()
        hub.repos[GGUF]["Qwen3.5-4B-Q4_K_M.gguf"] = TINY_FUSED.read_bytes()
        assert pull(client, "4b").status_code == 200
        assert chat(client, "4b").status_code == 200
        (new,) = [resident for resident in client.host.models.residents() if resident is not old]
        assert new.path.read_bytes() == TINY_FUSED.read_bytes()
        assert all(json.loads(next(lines))["done"] is False for _ in range(20))


def test_a_server_follows_an_update_by_another_program(hub):
    with serving_here("4b") as client:
        hub.repos[GGUF]["Qwen3.5-4B-Q4_K_M.gguf"] = TINY_FUSED.read_bytes()
        catalog.pull("4b")
        assert chat(client, "4b").status_code == 200


@pytest.mark.parametrize("action", ["delete", "pull"])
def test_a_delete_or_a_pull_beside_a_load_takes_effect(hub, monkeypatch, action):
    name = "Qwen/Qwen3.5-4B"
    old = catalog.pull(name)
    hub.repos[name]["tokenizer.json"] += b" "
    quantizing, go_on = threading.Event(), threading.Event()
    write = cache._write

    def held_write(*arguments):
        quantizing.set()
        go_on.wait(60)
        write(*arguments)

    monkeypatch.setattr(cache, "_write", held_write)
    with serving_here(on_demand=True) as client, ThreadPoolExecutor() as pool:
        loading = pool.submit(chat, client, name)
        assert quantizing.wait(60)
        done = pull(client, name) if action == "pull" else client.request("DELETE", "/api/delete", json={"model": name})
        go_on.set()
        assert done.status_code == 200
        assert loading.result().status_code == chat(client, name).status_code == (200 if action == "pull" else 404)
    assert quantized_copies(old) == []
