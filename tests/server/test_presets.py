"""Presets in a server, through Ollama's routes and through `-m`."""

import json
import shutil

import anthropic
import ollama
import openai
import pytest
from helpers import CASES, DATA, MMPROJ, TINY, TINY_FUSED, TINY_GGUF, invoke, random_embedder, serving_here, wait_for

import qwenlet
from qwenlet.hub import catalog

FRANCE, PARIS = CASES["fact"]["messages"], CASES["fact"]["raw"]
SYSTEM = [{"role": "system", "content": "You are Mario."}]
TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ciao"}]
BASE = "qwen3.5:4b"


@pytest.fixture
def server(hub):
    catalog.pull(BASE)
    with serving_here(on_demand=True, temperature=0.0) as client:
        client.ollama = ollama.Client(str(client.base_url))
        yield client


def prompt_tokens(server, model, messages):
    return server.ollama.chat(model, messages, options={"num_predict": 1}).prompt_eval_count


def test_a_preset_is_its_model_with_its_system_text_in_every_api(server):
    server.ollama.create("Mario", from_=BASE, system="You are Mario.", messages=TURNS, parameters={"num_predict": 3})
    expected = prompt_tokens(server, BASE, SYSTEM + TURNS + FRANCE)
    base = str(server.base_url)
    reply = openai.Client(base_url=f"{base}/v1", api_key="-").chat.completions.create(model="mario", messages=FRANCE)
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.completion_tokens) == ("mario", expected, 3)
    counted = anthropic.Client(base_url=base, api_key="-").messages.count_tokens(model="mario", messages=FRANCE)
    assert counted.input_tokens == expected
    assert server.ollama.generate("mario:latest", FRANCE[0]["content"]).prompt_eval_count == expected
    own = [{"role": "system", "content": "Be very, very brief."}]
    assert prompt_tokens(server, "mario", own + FRANCE) == prompt_tokens(server, BASE, own + TURNS + FRANCE)
    assert len(server.host.models.residents()) == 1


def test_a_shorter_context_shares_the_weights_and_a_longer_one_does_not(server):
    server.ollama.create("short", from_=BASE, parameters={"num_ctx": 40})
    server.ollama.create("long", from_=BASE, parameters={"num_ctx": 300_000})
    reply = server.ollama.chat("short", FRANCE, options={"num_predict": 500, "stop": []}, think=True)
    assert reply.prompt_eval_count + reply.eval_count <= 40
    story = [{"role": "user", "content": "a b " * 40}]
    with pytest.raises(ollama.ResponseError, match="context holds 40"):
        prompt_tokens(server, "short", story)
    assert prompt_tokens(server, BASE, story) > 40
    assert [entry.model for entry in server.ollama.ps().models] == [BASE]
    prompt_tokens(server, "long", story)
    assert [resident.model.facts.context for resident in server.host.models.residents()] == [262144, 300_000]
    assert [entry.model for entry in server.ollama.ps().models] == [BASE, "long"]
    server.ollama.delete("long")
    wait_for(lambda: len(server.host.models.residents()) == 1)


def test_a_preset_s_adapter_is_applied_to_it_alone(server):
    adapter = DATA / "released/training/adapter"
    files = {path.name: server.ollama.create_blob(path) for path in adapter.glob("adapter_*")}
    server.ollama.create("sent", from_=BASE, adapters=files)
    invoke("create", "tuned", "-m", BASE, "--adapter", adapter)
    expected = {}
    for name, settings in (("tuned", {"adapter": adapter}), (BASE, {})):
        with qwenlet.load(BASE, threads=1, **settings) as model:
            expected[name] = model.chat(FRANCE, max_tokens=1, temperature=0, logprobs=1).logprobs[0].logprob
    assert expected["tuned"] != pytest.approx(expected[BASE], rel=0.01)
    for name, same_as in (("sent", "tuned"), (BASE, BASE), ("tuned", "tuned")):
        reply = server.ollama.chat(name, FRANCE, options={"num_predict": 1}, logprobs=True)
        assert reply.logprobs[0].logprob == pytest.approx(expected[same_as], rel=0.001)


def test_a_copy_outlives_its_source_and_the_server(server):
    server.ollama.create("mario", from_=BASE, system="You are Mario.", parameters={"temperature": 0.5, "stop": ["x"]})
    server.ollama.copy("mario", "team/luigi:v2")
    server.ollama.delete("mario")
    with pytest.raises(ollama.ResponseError, match="team/luigi:v2"):
        server.ollama.delete(BASE)
    with serving_here(on_demand=True) as restarted:
        assert [entry["name"] for entry in restarted.get("/api/tags").json()["models"]] == [BASE, "team/luigi:v2"]
        shown = restarted.post("/api/show", json={"model": "team/luigi:v2"}).json()
    assert shown["system"] == "You are Mario."
    assert shown["parameters"] == 'num_ctx 262144\ntemperature 0.5\nstop "x"'


@pytest.mark.parametrize(
    "asked, named",
    [
        ({"template": "{{ .System }}"}, "TEMPLATE"),
        ({"renderer": "gemma"}, "RENDERER"),
        ({"draft_files": {"a": "b"}}, "DRAFT"),
        ({"parameters": {"mirostat": 2, "repeat_last_n": 9}}, "PARAMETER mirostat, PARAMETER repeat_last_n"),
        ({"parameters": {"adapter": "/tmp"}}, "PARAMETER adapter"),
        ({"parameters": {"temperature": "hot"}}, "temperature"),
        ({"parameters": {"num_ctx": 10**8}}, "context"),
        ({"quantize": "q8_0"}, "q8_0"),
        ({"messages": [{"role": "user", "images": ["/etc/hosts"]}]}, "MESSAGE"),
        ({"model": "../x"}, "name"),
        ({"model": "4b"}, "size"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, asked, named):
    refusal = server.post("/api/create", json={"model": "mario", "from": BASE} | asked)
    assert refusal.status_code == 400
    assert named in refusal.json()["error"]
    assert len(server.ollama.list().models) == 1


def test_a_client_can_neither_name_a_path_nor_learn_one(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private").mkdir()
    own = shutil.copy(TINY_FUSED, tmp_path / "private/model.gguf")
    for path in (str(own), "private/model.gguf", "./private", "private"):
        assert server.post("/api/create", json={"model": "x", "from": path}).status_code == 404
        assert server.post("/api/copy", json={"source": path, "destination": "x"}).status_code == 404
    digest = server.ollama.create_blob(TINY_FUSED)
    for files in ({"../x.gguf": digest}, {"/x.gguf": digest}, {"x.gguf": f"sha256:../../{own}"}):
        assert server.post("/api/create", json={"model": "x", "files": files}).status_code == 400

    invoke("create", "mine", "-m", own, "--mmproj", MMPROJ)
    server.ollama.copy("mine", "yours")
    answers = [server.get(route) for route in ("/api/tags", "/v1/models")]
    for spoil in (lambda: None, lambda: own.write_bytes(b"GGUF"), own.unlink):
        spoil()
        for route in ("/api/show", "/api/chat", "/api/pull", "/api/create"):
            answers.append(server.post(route, json={"model": "yours", "from": "mine", "keep_alive": "1ms"}))
        server.host.models.unload(own)
    assert answers[-4].status_code == 404
    for answer in answers:
        assert str(tmp_path) not in answer.text
        assert str(MMPROJ.parent) not in answer.text


@pytest.mark.parametrize("paths", [[TINY_FUSED, MMPROJ], list(TINY.iterdir())], ids=["gguf", "safetensors"])
def test_uploaded_files_stay_for_as_long_as_a_preset_uses_them(server, empty_home, paths):
    server.ollama.create("sent", files={path.name: server.ollama.create_blob(path) for path in paths})
    server.ollama.copy("sent", "kept")
    server.ollama.delete("sent")
    assert server.ollama.chat("kept", FRANCE).message.content == PARIS
    assert "vision" in server.ollama.show("kept").capabilities
    server.ollama.delete("kept")
    left = [path for folder in empty_home.glob("[pq]*") for path in folder.rglob("*") if path.is_file()]
    assert [path for path in left if path.suffix != ".lock"] == []


def test_a_blob_is_kept_only_under_its_own_digest(server):
    route = f"/api/blobs/sha256:{'0' * 64}"
    assert server.post(route, content=b"x").status_code == 400
    assert server.head(route).status_code == 404
    assert server.head(f"/api/blobs/{server.ollama.create_blob(MMPROJ)}").status_code == 200


def test_making_presets_needs_on_demand(url):
    for make in (lambda client: client.create("x", from_="y"), lambda client: client.copy("y", "x")):
        with pytest.raises(ollama.ResponseError, match="--on-demand"):
            make(ollama.Client(url))


def test_settings_after_a_name_go_before_the_flags_and_those_before_a_preset_s(empty_home):
    invoke("create", "mario", "-m", TINY_GGUF, "--max-tokens", 2, "--think")
    specs = ["mario", "mario,name=a,think=on,max_tokens=3", f"{TINY_GGUF},think=on,name=b"]
    with serving_here(*specs, think=False) as client:
        assert [entry["thinks"] for entry in client.get("/v1/models").json()["data"]] == [False, True, True]
        replies = [client.post("/api/chat", json={"model": name, "messages": FRANCE}) for name in ("mario", "a")]
        assert [json.loads(reply.text.splitlines()[-1])["eval_count"] for reply in replies] == [2, 3]
        assert len(client.host.models.residents()) == 1


def test_a_preset_gives_an_embedder_the_name_that_an_application_insists_on(empty_home, tmp_path):
    folder = random_embedder(tmp_path / "mine")
    with pytest.raises(qwenlet.Error, match="takes no system text"):
        invoke("create", "x", "-m", folder, "--system", "Hi")
    invoke("create", "text-embedding-3-small", "-m", folder)
    with serving_here("text-embedding-3-small") as client:
        reply = client.post("/v1/embeddings", json={"model": "text-embedding-3-small", "input": "a"}).json()
    with qwenlet.load_embedder("text-embedding-3-small") as embedder:
        assert reply["data"][0]["embedding"] == pytest.approx(embedder.embed(["a"])[0].tolist())
    with pytest.raises(qwenlet.Error, match="--quant"), serving_here(folder, settings={"quant": "q4_0"}):
        pass
