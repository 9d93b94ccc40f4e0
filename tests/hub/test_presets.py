"""`qwenlet create`, Modelfiles, and `pull` of models that are already here."""

import hashlib
import json
import shutil

import pytest
from helpers import MMPROJ, TINY, TINY_FUSED, TINY_GGUF, invoke, rewrite_gguf
from hypothesis import given
from hypothesis import strategies as st

import qwenlet
from qwenlet.evals.candidates import Candidate
from qwenlet.hub.locate import locate, locate_original
from qwenlet.hub.modelfile import parse_modelfile, write_modelfile
from qwenlet.hub.presets import Preset, all_presets, find_preset, preset_file
from qwenlet.runtime.settings import Settings

pytestmark = pytest.mark.usefixtures("empty_home")

MODELFILE = '''# Mario
from ./model.gguf
PARAMETER temperature 0.5
parameter\tnum_ctx   2048
PARAMETER stop "<end> "
PARAMETER stop 7
PARAMETER repeat_penalty 1.1
PARAMETER mirostat 0

SYSTEM """You are "Mario".
# Not a comment
"""
MESSAGE user Is it 2 + 2?
MESSAGE assistant "Yes,
it is."
'''


def state_of(folder):
    return {path: (path.stat().st_size, path.stat().st_mtime_ns, path.stat().st_nlink) for path in folder.rglob("*")}


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_a_preset_is_made_used_listed_and_removed(hub):
    invoke("create", "Mario", "-m", "4b", "--system", "You are Mario.", "--context", 999, "--no-think")
    invoke("create", "luigi", "-m", "mario:latest", "--top-k", 3)
    assert invoke("rm", "mario").startswith("Deleted mario")
    settings = Settings.of({"model": "luigi", "context": None})
    assert (settings.model, settings.context, settings.preset.system) == ("4b", 999, "You are Mario.")
    assert settings.preset.options == {"think": False, "top_k": 3}
    assert Settings.of({"model": "luigi", "context": 500}).context == 500
    assert json.loads(invoke("info", "luigi", "--json"))["context"] == 999
    assert Candidate.of("luigi,think=on", {}).label == "luigi,think=on"
    assert invoke("pull", "luigi").strip() == str(locate("4b"))
    assert locate_original("luigi") == locate("Qwen/Qwen3.5-4B")
    (listed,) = [item for item in json.loads(invoke("list", "--json")) if item["kind"] == "preset"]
    assert (listed["name"], listed["base"]) == ("luigi", "4b")
    with pytest.raises(qwenlet.Error, match="presets: luigi"):
        invoke("rm", "4b")
    invoke("rm", listed["path"], "4b")
    assert all_presets() == []


def test_version_1_of_a_preset_opens_and_a_later_one_is_refused(caplog):
    stored = {"version": 1, "name": "a", "model": "2b", "system": "Hi", "messages": [], "license": ""}
    stored |= {"options": {"think": False}, "settings": {"context": 99}}
    assert preset_file("A:latest").name == "a-c833423bae780755.json"
    preset_file("a").parent.mkdir(parents=True)
    preset_file("a").write_text(json.dumps(stored))
    assert find_preset("a").model_dump() == stored
    preset_file("a").write_text(json.dumps(stored | {"version": 2}))
    with pytest.raises(qwenlet.Error, match="later qwenlet"):
        qwenlet.load("a")
    assert all_presets() == []
    assert "damaged" in caplog.text
    assert "Deleted a" in invoke("rm", "a")


@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_modelfile_as_people_save_it(tmp_path, encoding, newline):
    shutil.copy(TINY_GGUF, tmp_path / "model.gguf")
    (tmp_path / "Modelfile").write_text(MODELFILE, encoding, newline=newline)
    invoke("create", "mario", "-f", tmp_path / "Modelfile", "--temperature", 0.25)
    assert find_preset("mario") == Preset(
        name="mario",
        model=str(tmp_path / "model.gguf"),
        system='You are "Mario".\n# Not a comment\n',
        messages=[{"role": "user", "content": "Is it 2 + 2?"}, {"role": "assistant", "content": "Yes,\nit is."}],
        options={"temperature": 0.25, "stop": ["<end> ", "7"], "repetition_penalty": 1.1},
        settings={"context": 2048},
        license="",
    )


@pytest.mark.parametrize(
    "text, message",
    [
        ("FROM 4b\nTEMPLATE {{ .Prompt }}!", "TEMPLATE"),
        ("FROM 4b\nDRAFT ./small", "DRAFT, in line 2"),
        ("FROM 4b\nPARAMETER num_gpu 0", "PARAMETER num_gpu"),
        ("FROM 4b\nPARAMETER top_k many", "top_k must be"),
        ("FROM 4b\nMESSAGE robot Hi", "MESSAGE"),
        ('FROM 4b\nSYSTEM """Hi', "line 2 .* never closed"),
        ("SYSTEM Hi", "no FROM"),
        ("FROM llama3.2", "no model 'llama3.2'"),
    ],
)
def test_a_bad_modelfile_is_refused_before_any_download(hub, tmp_path, text, message):
    (tmp_path / "Modelfile").write_text(text)
    with pytest.raises(qwenlet.Error, match=message):
        invoke("create", "mario", "-f", tmp_path / "Modelfile")
    assert (hub.log, all_presets()) == ([], [])


TEXTS = st.text('a #"\n\t', min_size=1).filter(lambda text: '""' not in text)


@given(TEXTS, st.lists(TEXTS, min_size=1, max_size=2), st.floats(0, 2))
def test_a_modelfile_that_is_shown_gives_the_same_preset(system, stop, temperature):
    options = {"stop": stop, "temperature": temperature}
    preset = Preset(
        name="a", model="4b", system=system, messages=[{"role": "user", "content": system}], options=options
    )
    modelfile, (source,), _ = parse_modelfile(write_modelfile(preset))
    assert modelfile.applied_to(Preset(name="", model=source), "a").model_dump() == preset.model_dump()


def test_a_name_that_is_also_another_model_s_folder_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    invoke("create", "mario", "-m", TINY_GGUF)
    (tmp_path / "mario").mkdir()
    assert Settings.of({"model": "mario"}).model == str(TINY_GGUF)
    shutil.copy(TINY_FUSED, "mario")
    with pytest.raises(qwenlet.Error, match=r"mario:latest or \./mario"):
        Settings.of({"model": "mario"})


def test_pull_names_every_model_under_a_folder_and_changes_nothing(tmp_path, empty_home):
    store = tmp_path / "LM Studio"
    shutil.copytree(TINY, store / "me/tiny one")
    for place in ("a", "b"):
        (store / place).mkdir()
        shutil.copy(TINY_GGUF, store / place / "Model-Q4_K_M.gguf")
    shutil.copy(MMPROJ, store / "a")
    (store / "broken.gguf").write_bytes(b"x")
    before = state_of(store)
    report = invoke("pull", store)
    assert "Left out broken" in report
    assert invoke("pull", store) == report
    assert {preset.name: preset.own_path for preset in all_presets()} == {
        "Model-Q4_K_M": store / "a/Model-Q4_K_M.gguf",
        "b/Model-Q4_K_M": store / "b/Model-Q4_K_M.gguf",
        "tiny-one": store / "me/tiny one",
    }
    assert size_of(empty_home) < 2000
    assert invoke("pull", store / "me/tiny one").strip() == str(store / "me/tiny one")
    invoke("rm", "model-q4_k_m", store / "me/tiny one")
    assert [preset.name for preset in all_presets()] == ["b/Model-Q4_K_M"]
    assert state_of(store) == before
    (store / "b/Model-Q4_K_M.gguf").unlink()
    with pytest.raises(qwenlet.Error, match="which is gone"):
        qwenlet.load("b/Model-Q4_K_M")


def add_to_ollama(store, place, **layers):
    """Writes a manifest and its blobs as Ollama does."""
    listed = []
    for kind, data in layers.items():
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        (store / f"blobs/sha256-{digest}").write_bytes(data)
        listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    manifest = store / "manifests" / place
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))


def test_pull_from_ollama_takes_what_runs_and_says_why_not_the_rest(hub, tmp_path, monkeypatch):
    store = tmp_path / "ollama"
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    library = "registry.ollama.ai/library"
    weights = TINY_GGUF.read_bytes()
    params = b'{"temperature": 0.5, "stop": ["x"], "num_ctx": 2048, "repeat_last_n": 9}'
    foreign = rewrite_gguf(TINY_GGUF, tmp_path / "g.gguf", {"general.architecture": "gemma3"}).read_bytes()
    add_to_ollama(store, f"{library}/mario/latest", model=weights, system=b"You are Mario.", params=params)
    add_to_ollama(store, f"{library}/qwen3.5/4b", model=weights, projector=MMPROJ.read_bytes())
    add_to_ollama(store, "hf.co/me/model/Q4_K_M", model=weights, template=b"{{ .Prompt }}")
    add_to_ollama(store, f"{library}/gemma3/4b", model=foreign)
    add_to_ollama(store, "registry.ollama.ai/me/tuned/latest", model=weights, adapter=b"x")
    add_to_ollama(store, f"{library}/large/cloud")
    (store / f"manifests/{library}/large/broken").write_text("{")
    locate("4b")
    before = state_of(store)
    lines = invoke("pull", "--from-ollama").splitlines()
    assert [line for line in lines if line.startswith("Added")] == [
        "Added hf.co/me/model:Q4_K_M",
        "Added mario:latest  Not used: PARAMETER repeat_last_n.",
        "Added ollama/qwen3.5:4b",
    ]
    reasons = {
        "gemma3:4b": "'gemma3'",
        "me/tuned:latest": "adapter",
        "large:cloud": "no weights",
        "large:broken": "read",
    }
    for name, reason in reasons.items():
        assert any(line.startswith(f"Left out {name} ") and reason in line for line in lines)
    mario = find_preset("mario")
    assert (mario.system, mario.options) == ("You are Mario.", {"temperature": 0.5, "stop": ["x"]})
    with qwenlet.load("mario", threads=1) as model:
        assert model._loaded.facts.context == 2048
    assert Settings.of({"model": "ollama/qwen3.5:4b"}).mmproj.read_bytes() == MMPROJ.read_bytes()
    invoke("rm", "mario", "ollama/qwen3.5:4b")
    assert state_of(store) == before


@pytest.mark.parametrize("words", ["smollm2", "qwen3.5:9b Hi", "9b Hi", "Qwen/Qwen3.5-9B Hi", "gemma3:4b", "mario Hi"])
def test_run_does_not_take_a_model_s_name_for_a_prompt(hub, words):
    invoke("create", "mario", "-m", TINY_GGUF)
    with pytest.raises(qwenlet.Error, match=f"qwenlet run -m {words.split()[0]}"):
        invoke("run", *words.split())
    assert hub.log == []


def test_a_preset_s_system_text_and_options_hold_in_python_and_in_jobs(tmp_path):
    invoke("create", "mario", "-m", TINY_GGUF, "--system", "You are Mario.", "--max-tokens", 3, "--think")
    system = {"role": "system", "content": "You are Mario."}
    with qwenlet.load(TINY_GGUF, threads=1) as plain, qwenlet.load("mario", threads=1) as mario:
        expected = plain.chat([system, {"role": "user", "content": "Hi"}], think=True, max_tokens=3).usage
        assert mario.thinks
        for usage in (mario.chat("Hi").usage, mario.batch(["Hi"], "{text}")[0].usage):
            assert (usage.prompt_tokens, usage.completion_tokens) == (expected.prompt_tokens, 3)
        assert mario.chat("Hi", max_tokens=1).usage.completion_tokens == 1
        assert mario.classify("Hi", ["ab", "c"]) == plain.classify(
            [system, {"role": "user", "content": "Hi"}], ["ab", "c"]
        )
    before = Candidate.of("mario", {}).identity
    invoke("create", "mario", "-m", "mario", "--system", "You are Luigi.")
    assert Candidate.of("mario", {}).identity != before
