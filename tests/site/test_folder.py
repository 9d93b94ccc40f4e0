"""What `qwenlet site` writes, replaces and refuses."""

import hashlib
import json
import shutil
import sys
from contextlib import nullcontext

import pytest
from helpers import DATA, RELEASE, TINY, TINY_GGUF, invoke

from qwenlet.backends.native import NativeBackend
from qwenlet.core.errors import Error, RequestError, ResourceError
from qwenlet.core.writer import DIGESTS, OutputChanged
from qwenlet.hub.locate import PendingDownload
from qwenlet.runtime.settings import Settings
from qwenlet.site import compiler, folder, model
from qwenlet.site.folder import write_site
from qwenlet.site.output import SiteFolder

ADAPTER = DATA / "released/training/adapter"

pytestmark = pytest.mark.usefixtures("wasm_modules")


def written(path, **settings):
    write_site(Settings(**{"model": TINY_GGUF, "threads": 1} | settings), path, vision=False)
    return manifest_of(path)


def manifest_of(path):
    return json.loads((path / "model.json").read_bytes())


def contents(path):
    return {file.relative_to(path).as_posix(): file.read_bytes() for file in path.rglob("*") if file.is_file()}


def pieces_in(path):
    return {name for name in contents(path) if name.startswith("model/")}


def test_the_command_writes_hashed_pieces_and_no_path_of_this_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "PIECE_BYTES", 1 << 21)
    said = json.loads(invoke("site", "-m", TINY, "--adapter", ADAPTER, "--context", 600, "-o", tmp_path, "--json"))
    manifest = manifest_of(tmp_path)
    files = contents(tmp_path)
    assert (manifest["name"], manifest["context"]) == (said["name"], said["context"]) == ("tiny-qwen35 + adapter", 600)
    assert manifest["vision"]
    assert {piece["path"] for piece in manifest["files"]} == pieces_in(tmp_path)
    assert said["download_bytes"] == sum(len(files[name]) for name in pieces_in(tmp_path))
    for piece in manifest["files"]:
        assert hashlib.sha256(files[piece["path"]]).hexdigest() == piece["sha256"]
        assert len(files[piece["path"]]) == piece["size"] <= 1 << 21
    assert {"index.html", "qwenlet.js"} <= files.keys()
    assert not any(str(DATA).encode() in content or name.endswith(".d.ts") for name, content in files.items())


def test_writing_again_touches_nothing_and_another_model_leaves_no_old_piece(tmp_path):
    (tmp_path / "CNAME").write_text("mine")
    first = written(tmp_path)
    times = {name: (tmp_path / name).stat().st_mtime_ns for name in contents(tmp_path) if name != DIGESTS}
    assert written(tmp_path) == first
    assert times == {name: (tmp_path / name).stat().st_mtime_ns for name in times}
    second = written(tmp_path, model=TINY, quant="q8_0")
    assert second["version"] != first["version"]
    assert pieces_in(tmp_path) == {piece["path"] for piece in second["files"]}
    assert (tmp_path / "CNAME").read_text() == "mine"


def test_an_adapter_shares_most_pieces_with_its_base(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "PIECE_BYTES", 1 << 18)
    base = written(tmp_path, model=TINY, quant="q8_0")["machine"]["text"]["pieces"]
    adapted = written(tmp_path, model=TINY, quant="q8_0", adapter=ADAPTER)["machine"]["text"]["pieces"]
    assert len(base) > 4
    assert base[:-1] == adapted[: len(base) - 1]


@pytest.mark.parametrize("name", ["index.html", "model.json", "machine/core.js"])
@pytest.mark.parametrize("edited", [False, True])
def test_a_user_s_file_is_never_replaced(tmp_path, name, edited):
    if edited:
        written(tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(OutputChanged, match="was changed after" if edited else "exists"):
        written(tmp_path, context=512)
    assert contents(tmp_path) == before


def test_a_site_that_lost_its_hidden_record_can_be_written_again_as_it_is(tmp_path):
    first = written(tmp_path)
    (tmp_path / DIGESTS).unlink()
    (tmp_path / "model.json").unlink()
    assert written(tmp_path) == first


def test_left_over_files_go_with_their_folders_unless_they_were_changed_or_lie_outside(tmp_path, caplog):
    site = SiteFolder(tmp_path / "site")
    for name in ("old/deep/a.js", "edited.js", "../outside.js"):
        site.write(name, b"ours")
    site.finish()
    (site.path / "edited.js").write_text("mine")
    SiteFolder(site.path).finish()
    assert {path.name for path in tmp_path.rglob("*")} == {"site", DIGESTS, "edited.js", "outside.js"}
    assert "edited.js" in caplog.text


def test_an_interrupted_run_leaves_the_old_model_whole_and_the_next_one_cleans_up(tmp_path, monkeypatch):
    first = written(tmp_path)
    write = SiteFolder.write

    def interrupted(self, name, content):
        if name == "model.json":
            raise KeyboardInterrupt
        write(self, name, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SiteFolder, "write", interrupted)
        written(tmp_path, model=TINY, quant="q8_0")
    assert manifest_of(tmp_path) == first
    assert pieces_in(tmp_path) > {piece["path"] for piece in first["files"]}
    written(tmp_path)
    assert pieces_in(tmp_path) == {piece["path"] for piece in first["files"]}


def test_a_context_that_cannot_fit_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(model, "BROWSER_BYTES", model.WORKING_BYTES + 50 * 10**6)
    assert written(tmp_path / "short")["context"] == model.DEFAULT_CONTEXT
    with pytest.raises(ResourceError, match=r"4 GB at most.*shorter --context"):
        written(tmp_path / "long", context=200_000)
    assert not (tmp_path / "long").exists()


@pytest.mark.parametrize(("size", "fits"), [("0.8B", True), ("2B", True), ("9B", False)])
def test_a_size_is_judged_before_it_is_downloaded(tmp_path, size, fits):
    shutil.copy(RELEASE / size / "config.json", tmp_path / "config.json")
    budget = model.BrowserBudget(Settings(model=size), NativeBackend(1))
    with nullcontext() if fits else pytest.raises(ResourceError, match="4 GB at most"):
        budget.require_for(PendingDownload(tmp_path, 0))


def test_a_file_as_the_output_and_a_missing_compiler_are_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(RequestError, match="is a file"):
        written(tmp_path / "file")
    monkeypatch.setattr("qwenlet.core.errors.find_spec", lambda module: None)
    with pytest.raises(Error, match=r"needs ziglang.*\[web\]"):
        written(tmp_path / "site")


def test_modules_are_kept_for_exactly_their_sources(tmp_path, monkeypatch):
    sources = shutil.copytree(compiler.sources_folder(), tmp_path / "csrc")
    monkeypatch.setattr(compiler, "sources_folder", lambda: sources)
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    assert compiler.compiled_modules(compiler.cache_folder()).keys() == compiler.KERNELS.keys()
    with (sources / "simd/wasm.h").open("a") as header:
        header.write("\n")
    with pytest.raises(Error, match="The compiler failed"):
        compiler.compiled_modules(compiler.cache_folder())
