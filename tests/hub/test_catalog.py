"""`pull`, `list`, `rm` and `info`, and the catalog behind them."""

import json
import os

import pytest
from helpers import TINY_FUSED, cli
from mock_hub import WEIGHTS, fetched
from typer.testing import CliRunner

import qwenlet
from qwenlet.cli.commands import create_app
from qwenlet.hub import catalog
from qwenlet.retrieval.catalog import indexes_folder
from qwenlet.runtime.memory import TOKENIZING_BYTES_PER_TOKEN


def run(*arguments):
    return CliRunner().invoke(create_app(arguments[0]), list(map(str, arguments)), catch_exceptions=False).stdout


def listed():
    return {entry["name"]: entry for entry in json.loads(run("list", "--json"))}


def files_in(home):
    return sorted(path.name for path in home.rglob("*") if path.is_file() and path.suffix != ".lock")


def test_pull_list_and_info(hub):
    assert "No models" in cli("list").stdout
    assert cli("pull").stdout.strip().endswith("Qwen3.5-4B-Q4_K_M.gguf")
    hub.repos["unsloth/Qwen3.5-4B-MTP-GGUF"]["Qwen3.5-4B-Q4_K_M.gguf"] = TINY_FUSED.read_bytes()
    cli("pull", "4b")
    (listed,) = json.loads(cli("list", "--json").stdout)
    assert listed["size_bytes"] == TINY_FUSED.stat().st_size
    short, long = (json.loads(cli("info", listed["name"], "--context", n, "--json").stdout) for n in (800, 1312))
    assert "IQ4_XS" in short["type_bytes"]
    # Keys and values of one 16-bit head of 256, and tokenizing, for 512 more tokens, and no further snapshot.
    assert long["memory_bytes"]["1312"] - short["memory_bytes"]["800"] == 512 * (
        2 * 256 * 2 + TOKENIZING_BYTES_PER_TOKEN
    )


def test_info_states_the_ceiling(folder):
    small, large = (json.loads(run("info", folder, "--cache-memory", size, "--json")) for size in ("1GB", "3GB"))
    assert large["ceiling_bytes"] - small["ceiling_bytes"] == 2 * 10**9
    assert 0 < small["ceiling_bytes"] - 10**9 < small["memory_bytes"]["4096"]
    assert "fill --cache-memory (1.00 GB)" in run("info", folder, "--cache-memory", "1GB")


def test_a_pull_reports_its_progress(hub):
    seen = []
    catalog.pull("qwen3.5:4b", seen.append)
    done = [step.done_bytes for step in seen]
    assert len(done) > 2
    assert done == sorted(done)
    assert (seen[-1].name, seen[-1].done_bytes) == ("Qwen3.5-4B-Q4_K_M.gguf", len(WEIGHTS))


def test_every_name_finds_its_own_model_with_no_network(hub):
    paths = [catalog.pull(name) for name in ("2b", "2b:IQ4_XS", "Qwen/Qwen3.5-4B")]
    hub.log.clear()
    models = catalog.local_models()
    assert {model.path for model in models} == set(paths)
    for model in models:
        for name in (model.name, *model.aliases):
            assert catalog.find_local(name.upper()).path == model.path
    assert catalog.find_local("2b:latest").aliases[0] == "qwen3.5:2b"
    assert catalog.find_local("qwen3.5:2b-iq4_xs").path == paths[1]
    for absent in ("qwen3.5:9b", "2b:Q6_K", "gpt-4o", str(paths[0]), "../..", ""):
        assert catalog.find_local(absent) is None
    assert hub.log == []


def test_rm_takes_one_file_and_with_the_last_the_whole_repo(hub, empty_home):
    hub.repos["unsloth/Qwen3.5-4B-MTP-GGUF"]["Qwen3.5-4B-IQ4_XS.gguf"] = TINY_FUSED.read_bytes()
    run("pull", "4b", "--vision")
    other = run("pull", "qwen3.5:4b-iq4_xs").strip()
    assert run("rm", "qwen3.5:4b") == "Deleted unsloth/Qwen3.5-4B-MTP-GGUF:Qwen3.5-4B-Q4_K_M.gguf (3 MB)\n"
    assert files_in(empty_home) == [".qwenlet-listing-v2.json", "Qwen3.5-4B-IQ4_XS.gguf", "mmproj-F16.gguf"]
    run("rm", other)
    assert files_in(empty_home) == []


def test_rm_takes_a_model_s_copies_and_no_other_s(hub, folder, empty_home):
    for arguments in (["Qwen/Qwen3.5-4B"], ["Qwen/Qwen3.5-4B", "--quant", "bf16"], [folder]):
        run("pull", *arguments)
    run("rm", "my-modèl")
    qwenlet.load(folder, threads=1).close()
    run("rm", "(quantized copy) Qwen3.5-4B-bf16")
    assert list(listed()) == ["Qwen/Qwen3.5-4B", "(quantized copy) Qwen3.5-4B-q8_0", "(quantized copy) my modèl-q8_0"]
    run("rm", "hf.co/Qwen/Qwen3.5-4B")
    assert list(listed()) == ["(quantized copy) my modèl-q8_0"]
    own_files = files_in(folder)
    run("rm", folder)
    assert files_in(empty_home) == []
    with pytest.raises(qwenlet.Error, match="is your own"):
        run("rm", folder)
    assert files_in(folder) == own_files


def test_rm_takes_an_unfinished_download_and_goes_on_past_an_unknown_name(hub, empty_home):
    hub.cut = 1000
    with pytest.raises(qwenlet.Error):
        run("pull", "4b")
    assert files_in(empty_home) != []
    with pytest.raises(qwenlet.Error, match=r"called 'a/\.\.'.*qwenlet list"):
        run("rm", "a/..", "4b")
    assert files_in(empty_home) == []


def test_an_embedder_is_pulled_listed_and_removed(hub, empty_home):
    files = ["modules.json", "1_Pooling/config.json", "vocab.txt", "tokenizer.json", "model.safetensors"]
    repo = dict.fromkeys([*files, "onnx/model.onnx", "pytorch_model.bin"], b"{}")
    hub.repos["sentence-transformers/all-MiniLM-L6-v2"] = repo | {"config.json": b'{"model_type": "bert"}'}
    with pytest.raises(qwenlet.Error, match="embeds text and cannot generate"):
        qwenlet.load("all-minilm")
    run("pull", "all-minilm:latest")
    assert set(fetched(hub)) == {"config.json", *files}
    assert [entry["kind"] for entry in listed().values()] == ["embedder"]
    run("rm", "all-minilm")
    assert files_in(empty_home) == []


def test_an_index_is_listed_and_removed(empty_home):
    indexes_folder().mkdir(parents=True)
    (indexes_folder() / "contracts-0123456789.sqlite").write_bytes(b"damaged")
    assert listed()["index:contracts-0123456789"]["kind"] == "index"
    assert run("rm", "index:contracts-0123456789") == "Deleted index:contracts-0123456789 (7 B)\n"
    assert files_in(empty_home) == []


@pytest.mark.skipif(os.name == "nt", reason="its file names cannot hold control characters")
def test_a_folder_s_escape_codes_do_not_reach_the_terminal(folder):
    folder = folder.rename(folder.with_name("a\x1b]0;owned\x07b"))
    for arguments in (["pull", folder, "--quant", "q8_0"], ["list"], ["info", folder], ["rm", folder]):
        assert "a]0;ownedb" in run(*arguments)
