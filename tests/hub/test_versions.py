"""A model is one commit of its repo, and an update takes its place in one step or not at all."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import CASES, DATA, MMPROJ, TINY, TINY_FUSED, TINY_GGUF, ask, wait_for
from mock_hub import WEIGHTS, fetched

import qwenlet
from qwenlet.hub import catalog
from qwenlet.hub.copies import quantized_copies
from qwenlet.hub.locate import locate, open_vision
from qwenlet.hub.versions import fetch_mmproj

RELEASE = "Qwen/Qwen3.5-4B"
GGUF = "unsloth/Qwen3.5-4B-MTP-GGUF"
Q4 = "Qwen3.5-4B-Q4_K_M.gguf"
TOWER = "mmproj-F16.gguf"
SOURCES = ["huggingface", "modelscope"]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}


def publish(hub, *names):
    """Changes files of the release, each in a way that leaves it valid."""
    for name in names:
        data = hub.repos[RELEASE][name]
        hub.repos[RELEASE][name] = data + b" " if name.endswith(".json") else data[:-1] + bytes([data[-1] ^ 1])


def weights_of(hub):
    return next(name for name in hub.repos[RELEASE] if name.endswith(".safetensors"))


def as_version_1(folder):
    """Makes a download look as 0.2.0 left it: its listing has the files, and no commit."""
    listing = folder / ".qwenlet-listing-v2.json"
    (folder / ".qwenlet-listing-v1.json").write_text(json.dumps(json.loads(listing.read_text())["files"]))
    listing.unlink()


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("failing", ["tokenizer.json", "weights"])
def test_a_failed_update_changes_nothing_and_the_next_one_everything(hub, empty_home, source, failing):
    old = catalog.pull(RELEASE, source=source)
    before = contents(old)
    publish(hub, "config.json", "tokenizer.json", weights_of(hub))
    hub.before = lambda name: name == failing.replace("weights", weights_of(hub)) and 403
    with pytest.raises(qwenlet.Error, match="403"):
        catalog.pull(RELEASE, source=source)
    hub.log.clear()
    assert contents(locate(RELEASE, source=source)) == before
    assert [model.path for model in catalog.local_models()] == [old]
    assert hub.log == []

    hub.before = lambda name: None
    new = catalog.pull(RELEASE, source=source)
    assert contents(locate(RELEASE, source=source)) == {name: hub.repos[RELEASE][name] for name in before}
    assert set(fetched(hub)) <= {"tokenizer.json", weights_of(hub)}
    assert [path for path in new.parent.iterdir() if path.is_dir()] == [new]


def test_a_commit_during_a_download_is_not_mixed_in(hub):
    published = dict(hub.repos[RELEASE])
    hub.before = lambda name: name == "config.json" and publish(hub, "tokenizer.json", weights_of(hub))
    assert contents(locate(RELEASE)).items() <= published.items()


def test_an_interrupted_first_download_keeps_no_file_of_the_earlier_commit(hub):
    hub.before = lambda name: name == weights_of(hub) and 403
    with pytest.raises(qwenlet.Error):
        locate(RELEASE)
    hub.before = lambda name: None
    publish(hub, "tokenizer.json")
    assert contents(locate(RELEASE)).items() <= hub.repos[RELEASE].items()


def test_a_folder_with_a_damaged_listing_keeps_only_what_is_current(hub):
    folder = locate(RELEASE)
    (folder / ".qwenlet-listing-v2.json").write_text("{")
    publish(hub, "tokenizer.json")
    hub.log.clear()
    assert contents(locate(RELEASE)).items() <= hub.repos[RELEASE].items()
    assert fetched(hub) == ["tokenizer.json"]


@pytest.mark.parametrize("is_old", [False, True])
def test_a_commit_that_leaves_the_model_alone_costs_nothing(hub, is_old):
    qwenlet.load(RELEASE, threads=1).close()
    folder = locate(RELEASE)
    if is_old:
        as_version_1(folder)
    copies = [(copy.path, copy.path.stat().st_mtime_ns) for copy in quantized_copies()]
    hub.repos[RELEASE]["README.md"] = b"New words."
    hub.log.clear()
    assert catalog.pull(RELEASE) == folder
    qwenlet.load(RELEASE, threads=1).close()
    assert fetched(hub) == []
    assert [(copy.path, copy.path.stat().st_mtime_ns) for copy in quantized_copies()] == copies


def test_an_update_takes_the_old_version_s_copies_and_a_loaded_model_goes_on(hub):
    with qwenlet.load(RELEASE, threads=1) as model:
        publish(hub, "tokenizer.json")
        catalog.pull(RELEASE)
        assert quantized_copies() == []
        assert ask(model, CASES["fact"]).content == CASES["fact"]["raw"]
        with pytest.raises(qwenlet.Error, match="updated or deleted after it was loaded"):
            model.chat([{"role": "user", "content": [{"type": "image", "image": DATA / "media/red-left.png"}]}])


def test_each_file_of_a_repo_is_updated_by_itself(hub):
    hub.repos[GGUF]["Qwen3.5-4B-IQ4_XS.gguf"] = TINY_FUSED.read_bytes()
    fetch_mmproj(catalog.pull("4b"))
    catalog.pull("4b:IQ4_XS")
    hub.repos[GGUF] |= {Q4: b"new", "Qwen3.5-4B-IQ4_XS.gguf": b"newer", TOWER: b"tower"}
    catalog.pull("4b")
    hub.log.clear()
    assert [locate(name).read_bytes() for name in ("4b", "4b:IQ4_XS")] == [b"new", TINY_FUSED.read_bytes()]
    assert [fetch_mmproj(locate(name)).read_bytes() for name in ("4b", "4b:IQ4_XS")] == [b"tower", MMPROJ.read_bytes()]
    assert hub.log == []


@pytest.mark.parametrize("case", ["pinned", "squashed", "version 1", "modelscope"])
def test_a_re_uploaded_vision_file_is_fetched_once(hub, case):
    model = locate("4b", source="modelscope" if case == "modelscope" else None)
    if case == "version 1":
        as_version_1(model.parent)
    if case == "squashed":
        hub.commits.clear()
    hub.repos[GGUF][TOWER] += bytes(32)
    assert open_vision(model, None, 256).num_layers
    assert fetch_mmproj(model).read_bytes() == (MMPROJ.read_bytes() if case == "pinned" else hub.repos[GGUF][TOWER])
    hub.log.clear()
    fetch_mmproj(model)
    assert hub.log == []


def test_old_weights_never_get_a_newer_commit_s_vision_file(hub):
    model = locate("4b")
    as_version_1(model.parent)
    hub.repos[GGUF] |= {Q4: b"new", TOWER: b"tower"}
    hub.log.clear()
    with pytest.raises(qwenlet.Error, match="qwenlet pull"):
        fetch_mmproj(model)
    assert fetched(hub) == []
    hub.repos[GGUF][TOWER] = MMPROJ.read_bytes()
    assert fetch_mmproj(model).read_bytes() == MMPROJ.read_bytes()
    assert locate("4b").read_bytes() == WEIGHTS


def test_a_delete_beside_an_update_waits_and_leaves_no_version(hub, empty_home, caplog):
    catalog.pull("4b")
    hub.repos[GGUF][Q4] = b"new"
    arrived, go_on = threading.Event(), threading.Event()
    hub.before = lambda name: arrived.set() or not go_on.wait(60)
    with ThreadPoolExecutor() as pool:
        pulling = pool.submit(catalog.pull, "4b")
        assert arrived.wait(60)
        removing = pool.submit(catalog.remove, "4b")
        wait_for(lambda: "Waiting for another download" in caplog.text)
        go_on.set()
        pulling.result()
        removing.result()
    assert not list(empty_home.rglob("*.gguf"))


@pytest.mark.parametrize("name", ["4b:Q4_K_M", "qwen3.5:4b-q4_k_m", f"{GGUF}:{Q4}", str(TINY_GGUF), "renamed"])
def test_quant_is_never_ignored(hub, tmp_path, name):
    if name == "renamed":
        name = str(shutil.copy(TINY_GGUF, tmp_path / "model.gguf"))
    with pytest.raises(qwenlet.Error, match=r"is not in q8_0.*--quant"):
        locate(name, "q8_0")
    assert fetched(hub) == []
    assert locate(name, "q4_k_m") == locate(name, "none") == locate(name)


@pytest.mark.parametrize("base, message", [("", "does not name its model"), ("/other/machine", "not on this machine")])
def test_an_adapter_is_never_tried_on_a_guessed_model(hub, tmp_path, base, message):
    locate("4b")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
    shutil.copy(next(TINY.glob("*.safetensors")), tmp_path / "adapter_model.safetensors")
    with pytest.raises(qwenlet.Error, match=f"{message}.* -m"):
        qwenlet.load(adapter=tmp_path)
