"""`qwenlet launch`, with a stand-in that reports how it was run, and with the real agents."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import psutil
import pytest
from helpers import CASES, TINY_GGUF, cli, need, serving, serving_here

from qwenlet.agent.coding_agents import AGENTS
from qwenlet.agent.coding_server import server_for_agent
from qwenlet.hub.presets import Preset, save_preset

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the stand-in is a script")

NAME = TINY_GGUF.stem
FOR_CODE = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "presence_penalty": 0}
STAND_IN = f"""#!{sys.executable}
import json, os, pathlib, signal, sys, urllib.request

given = [*sys.argv[1:], *os.environ.values()]
files = [pathlib.Path(value) for value in given if "qwenlet-launch-" in value]
report = dict(arguments=sys.argv[1:], environment=dict(os.environ), files=[[str(f), f.read_text()] for f in files])
if "--ask" in sys.argv:
    if "--interrupt" in sys.argv:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        os.killpg(0, signal.SIGINT)
    body = json.dumps(dict(messages={CASES["fact"]["messages"]!r}, temperature=0)).encode()
    headers = dict(Authorization="Bearer " + os.environ["OPENAI_API_KEY"])
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    report["answer"] = json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
print(json.dumps(report), flush=True)
if "--wait" in sys.argv:
    signal.pause()
sys.exit(7)
"""


@pytest.fixture
def stand_ins(tmp_path):
    """An environment whose only agents are stand-ins."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "user").mkdir()
    for agent in AGENTS.values():
        (tmp_path / "bin" / agent.program).write_text(STAND_IN)
        (tmp_path / "bin" / agent.program).chmod(0o755)
    return {"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path / "user"), "no_proxy": "intranet"}


@pytest.fixture(scope="module")
def keyed(own_home):
    with serving("--api-key", "sesame", "--context", 40_000) as server:
        yield server.url


@pytest.mark.parametrize("agent", AGENTS)
def test_each_agent_gets_the_server_the_model_and_the_context(keyed, stand_ins, agent):
    done = cli("launch", agent, "--url", f"{keyed}/v1/", "--api-key", "sesame", "-p", "--", "-m", "a b", **stand_ins)
    assert done.returncode == 7
    report = json.loads(done.stdout)
    assert [word for word in report["arguments"] if word in ("-p", "-m", "a b")] == ["-p", "-m", "a b"]
    assert all(fact in done.stdout for fact in (keyed, NAME, "40000"))
    sampling = re.findall(r'(temperature|top_p|top_k|presence_penalty)\\*": ([\d.]+)', done.stdout)
    assert {name: float(value) for name, value in sampling} == ({} if agent == "codex" else FOR_CODE)
    assert "sesame" in report["environment"].values() and "sesame" not in json.dumps(report["arguments"])
    assert report["environment"]["no_proxy"] == "intranet,127.0.0.1"
    assert not any(Path(path).exists() for path, _ in report["files"])
    assert not list(Path(stand_ins["HOME"]).iterdir())


def test_a_preset_keeps_its_own_sampling(empty_home):
    save_preset(Preset(name="careful", model=str(TINY_GGUF), options={"temperature": 0.1}))
    with serving_here("careful") as client, server_for_agent(str(client.base_url), None, "careful", []) as served:
        assert {**served.sampling, "temperature": 0.6} == FOR_CODE and "temperature" not in served.sampling


def test_codex_s_settings_are_toml_and_come_before_the_user_s(keyed, stand_ins):
    own = ["exec", "-c", "a=1", "--", "-c"]
    done = cli("launch", "codex", "--url", keyed, "--api-key", "sesame", "--", *own, **stand_ins)
    arguments = json.loads(done.stdout)["arguments"]
    assert arguments[-5:] == own
    settings = tomllib.loads("\n".join(arguments[1:-5:2]))
    assert settings["model_providers"][settings["model_provider"]]["base_url"] == f"{keyed}/v1"
    assert (settings["model"], settings["model_context_window"]) == (NAME, 40_000)


def own_server(environment, *arguments, agent="qwen-code"):
    command = [sys.executable, "-m", "qwenlet", "launch", agent, "-m", TINY_GGUF, "--threads", "1", "--no-think"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, *arguments], env=os.environ | environment, start_new_session=True, **pipes)


def test_a_server_is_started_for_the_agent_and_outlives_its_ctrl_c(stand_ins, empty_home):
    with own_server(stand_ins, "--context", "5000", "--ask", "--interrupt") as launcher:
        stdout, stderr = launcher.communicate(timeout=240)
    assert launcher.returncode == 7, stderr
    report = json.loads(stdout)
    assert report["answer"] == CASES["fact"]["raw"]
    assert "context of 5000 tokens" in stderr and "Raise --context" in stderr and "POST" not in stderr
    with pytest.raises(httpx.ConnectError):
        httpx.get(report["environment"]["OPENAI_BASE_URL"] + "/models")
    assert not list((empty_home / "logs").iterdir())


def test_a_started_server_s_sampling_and_thinking_reach_the_agent(stand_ins, tmp_path):
    (tmp_path / "server.toml").write_text("top-k = 7")
    with own_server(stand_ins | {"QWENLET_CONFIG": str(tmp_path / "server.toml")}, "--wait", agent="pi") as launcher:
        report = json.loads(launcher.stdout.readline())
        flags = [word for child in psutil.Process(launcher.pid).children() for word in child.cmdline()]
        launcher.terminate()
        launcher.communicate(timeout=240)
    assert {"--temperature=0.6", "--top-p=0.95", "--presence-penalty=0", "--cache-openings"} <= set(flags)
    ((_, extension),) = report["files"]
    assert "--top-k=20" not in flags and "top_k" not in extension  # the file's value holds
    assert '"reasoning": false' in extension  # or pi would ask for it, whatever --no-think says


def test_terminating_launch_stops_the_agent_and_the_server(stand_ins):
    with own_server(stand_ins, "--wait") as launcher:
        models = json.loads(launcher.stdout.readline())["environment"]["OPENAI_BASE_URL"] + "/models"
        assert httpx.get(models, timeout=60).status_code == 401
        launcher.terminate()
        launcher.communicate(timeout=240)  # it returns once the agent has closed the pipes too
    assert launcher.returncode == 128 + signal.SIGTERM
    with pytest.raises(httpx.ConnectError):
        httpx.get(models)


def test_mistakes_name_their_fix(keyed, stand_ins, tmp_path):
    def error(*arguments, **environment):
        done = cli("launch", *arguments, **stand_ins | environment)
        assert done.returncode == 1 and not done.stdout
        return done.stderr

    damaged = tmp_path / "damaged.gguf"
    damaged.write_bytes(TINY_GGUF.read_bytes()[:1000])
    assert "one of codex, claude, opencode, qwen-code, pi" in error("vim", "--url", keyed)
    assert "npm install -g @openai/codex" in error("codex", "--url", keyed, PATH="")
    assert "Give it with --api-key" in error("pi", "--url", keyed)
    assert f"serves {NAME}. Name a model" in error("pi", "--url", keyed, "--api-key", "sesame", "-m", damaged)
    assert "--context is for a server that launch starts" in error("pi", "--url", keyed, "--context", 9)
    assert "is not qwenlet" in error("pi", "--url", f"{keyed}/elsewhere", "--api-key", "sesame")
    assert "damaged.gguf" in error("pi", "-m", damaged, "--threads", 1)


# How each agent runs one prompt with its shell tool allowed.
ONE_PROMPT = {
    "codex": ["exec", "--skip-git-repo-check", "-c", "hide_agent_reasoning=true", "Run it."],
    "claude": ["--allowedTools", "Bash", "-p", "Run it."],
    "opencode": ["run", "Run it."],
    "qwen-code": ["--yolo", "Run it."],
    "pi": ["-p", "Run it."],
}
CONFIGURATION = [".codex/config.toml", ".claude/settings.json", ".qwen/settings.json", ".pi/agent/models.json"]


def isolated(command, home, path):
    """Runs a command in a network namespace that has only loopback, with an empty environment and home."""
    variables = [f"HOME={home}", f"PATH={path}", f"PYTHONPATH={Path(__file__).parents[1]}"]
    inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", "env", "-i", *variables, *map(str, command)]
    namespace = ["unshare", "--net"] if os.geteuid() == 0 else ["unshare", "--net", "--map-root-user"]
    done = subprocess.run([*namespace, *inside], cwd=home, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def agents_path(tmp_path_factory):
    """A PATH with the real agents. QWENLET_TEST_AGENTS may give one, to save installing them."""
    need("unshare", "ip")
    if "QWENLET_TEST_AGENTS" in os.environ:
        return os.pathsep.join([os.environ["QWENLET_TEST_AGENTS"], os.defpath])
    need("npm")
    prefix = tmp_path_factory.mktemp("agents")
    packages = [agent.package for agent in AGENTS.values()]
    subprocess.run(["npm", "install", "--ignore-scripts", "--no-audit", "--prefix", prefix, *packages], check=True)
    path = os.pathsep.join([str(prefix / "node_modules/.bin"), str(Path(shutil.which("node")).parent), os.defpath])
    isolated([shutil.which("npm"), "rebuild", "--prefix", prefix], tmp_path_factory.mktemp("home"), path)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("agent", AGENTS)
def test_a_real_agent_finishes_a_forced_tool_turn(agents_path, tmp_path, agent):
    driver = Path(__file__).with_name("agent_turn.py")
    result = json.loads(isolated([sys.executable, driver, agent, *ONE_PROMPT[agent]], tmp_path, agents_path))
    exchanges = result["exchanges"]
    assert result["status"] == 0 and "Finished" in result["stdout"], result["stderr"] + result["stdout"]
    assert {(exchange["status"], exchange["sent"]["model"]) for exchange in exchanges} == {(200, NAME)}
    if agent != "codex":
        assert all(exchange["sent"].items() >= FOR_CODE.items() for exchange in exchanges)
    assert any("tool-42" in json.dumps(exchange["sent"]) for exchange in exchanges)
    cached = re.findall(r'"(?:cached|cache_read_input)_tokens": (\d+)', "".join(each["got"] for each in exchanges))
    assert max(map(int, cached)) > 2000  # the second step finds the agent's instructions in the cache
    written = "".join((tmp_path / name).read_text() for name in CONFIGURATION if (tmp_path / name).exists())
    assert NAME not in written and "127.0.0.1" not in written
