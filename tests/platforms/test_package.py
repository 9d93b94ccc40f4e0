"""What a user installs, and the examples in the manual."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import DATA, TINY

from qwenlet.backends.native import NativeBackend

ROOT = Path(__file__).parents[2]
IMPORT_THE_BASE = """
import csv, importlib, logging, os, pkgutil, signal, sys, threading
import PIL.Image, qwenlet

def state():
    handlers = signal.getsignal(signal.SIGINT), logging.root.handlers[:], logging.getLogger("qwenlet").handlers[:]
    limits = csv.field_size_limit(), sys.getrecursionlimit(), PIL.Image.MAX_IMAGE_PIXELS
    return dict(os.environ), handlers, limits, threading.active_count(), sys.stdout

before = state()
needs_an_extra = ("qwenlet.train.", "qwenlet.harness", "qwenlet.backends.torch", "qwenlet.backends.mlx")
folders = [(qwenlet.__name__, qwenlet.__path__)]
for package, path in folders:
    for found in pkgutil.iter_modules(path, package + "."):
        if not found.name.startswith(needs_an_extra) and not found.name.endswith("__main__"):
            module = importlib.import_module(found.name)
            assert state() == before, found.name
            folders += [(found.name, module.__path__)] if found.ispkg else []
assert len(folders) > 15 and "torch" not in sys.modules
"""


def run(*command, cwd, **options):
    done = subprocess.run(command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def assert_works(qwenlet, cwd):
    ask = [qwenlet, "run", "-m", TINY, "--temperature", "0"]
    picture = ["--image", DATA / "media/red-left.png", "What is in the picture?"]
    assert run(*ask, *picture, cwd=cwd) == "A red disc at the left.\n"
    assert run(*ask, "--schema", '{"const": 7}', "Count to 3.", cwd=cwd) == "7\n"
    assert json.loads(run(qwenlet, "info", TINY, "--json", cwd=cwd))["kernels"] == NativeBackend(1).instruction_set


@pytest.mark.slow
def test_pip_installs_with_no_compiler_on_the_path(tmp_path, smollm2_folder):
    """With the base dependencies at the versions that pip picks when nothing else holds them back."""
    run("git", "clone", "-q", ROOT, "clone", cwd=tmp_path)
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    tools = tmp_path / "env/bin"
    bare = {name: value for name, value in os.environ.items() if name != "CXX"} | {"PATH": str(tools)}
    run(tools / "pip", "install", "--no-compile", "./clone", cwd=tmp_path, env=bare)
    shutil.rmtree(tmp_path / "clone")
    assert not re.search("torch|transformers|llama|zig", run(tools / "pip", "list", cwd=tmp_path))
    assert_works(tools / "qwenlet", tmp_path)
    question = ["--temperature", "0", "--max-tokens", "20", "What is the capital of France?"]
    assert "Paris" in run(tools / "qwenlet", "run", "-m", "smollm2", *question, cwd=tmp_path, env=bare)
    run(tools / "python", "-c", IMPORT_THE_BASE, cwd=tmp_path)
    assert list(tmp_path.glob("env/lib/*/site-packages/qwenlet/server/web/index.html"))
    assert len(list(tmp_path.glob("env/lib/*/site-packages/qwenlet/*/web/libraries/LICENSES.txt"))) == 2
    run(tools / "pip", "install", "--no-compile", "qwenlet[web]", cwd=tmp_path, env=bare)
    run(tools / "qwenlet", "site", "-m", TINY, "-o", "site", cwd=tmp_path, env=bare)
    manifest = json.loads((tmp_path / "site/model.json").read_bytes())
    assert [module["name"] for module in manifest["machine"]["modules"]] == ["dotprod", "relaxed", "plain"]
    assert (tmp_path / "site/libraries/jinja.js").is_file()


@pytest.mark.slow
def test_uv_installs_the_command_from_a_git_url(tmp_path):
    folders = {"UV_TOOL_DIR": str(tmp_path / "tools"), "UV_TOOL_BIN_DIR": str(tmp_path / "bin")}
    install = [sys.executable, "-m", "uv", "tool", "install", "--python", sys.executable, f"git+{ROOT.as_uri()}"]
    run(*install, cwd=tmp_path, env=os.environ | folders)
    assert_works(tmp_path / "bin/qwenlet", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13", "3.14", "3.15"])
@pytest.mark.parametrize(
    "system", ["x86_64-pc-windows-msvc", "aarch64-apple-darwin", "x86_64-manylinux_2_31", "aarch64-manylinux_2_31"]
)
def test_the_newest_allowed_version_of_every_dependency_has_a_wheel(system, python):
    """pip takes the newest version even if it would have to compile it."""
    resolve = [sys.executable, "-m", "uv", "pip", "compile", "-q", "--no-annotate", "--no-header", "pyproject.toml"]
    resolve += ["--python-platform", system, "--python-version", python]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    newest = run(*resolve, cwd=ROOT, env=environment)
    assert run(*resolve, "--only-binary", ":all:", cwd=ROOT, env=environment) == newest


def test_importing_changes_no_process_wide_state():
    subprocess.run([sys.executable, "-c", IMPORT_THE_BASE], check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})


EXAMPLES = [
    code
    for page in (ROOT / "README.md", ROOT / "docs/python.md", ROOT / "docs/tools.md")
    for code in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)
]


@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_manual_s_examples_run(code, smollm2_folder):
    exec(code, variables := {})
    assert variables["reply"].usage.completion_tokens > 0
