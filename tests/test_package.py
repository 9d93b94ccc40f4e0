"""What a user installs, and the examples in the manual."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import DATA, TINY

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_a_wheel_runs_by_itself_outside_the_checkout(tmp_path):
    """With the base dependencies at the versions that pip picks when nothing else holds them back."""

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--config-settings", f"build-dir={tmp_path}/build", ROOT)
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "--no-compile", *tmp_path.glob("*.whl"))
    assert not re.search("torch|transformers|llama", run("env/bin/pip", "list"))
    ask = ["env/bin/qwenlet", "run", "-m", TINY, "--temperature", "0"]
    assert run(*ask, "--image", DATA / "media/red-left.png", "What is in the picture?") == "A red disc at the left.\n"
    assert run(*ask, "--schema", '{"const": 7}', "Count to 3.") == "7\n"
    run(
        "env/bin/python",
        "-c",
        "import qwenlet.server.app, qwenlet.media.video, qwenlet.media.documents.pdf, qwenlet.cli.terminal",
    )
    assert list(tmp_path.glob("env/lib/*/site-packages/qwenlet/server/web/index.html"))


EXAMPLES = [
    code
    for page in (ROOT / "README.md", ROOT / "docs/python.md")
    for code in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)
]


@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_manual_s_examples_run(code, smollm2_folder):
    exec(code, variables := {})
    assert variables["reply"].usage.completion_tokens > 0
