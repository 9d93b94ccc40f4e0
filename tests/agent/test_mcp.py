"""MCP servers, real ones, through the client and through `qwenlet run --mcp`."""

import http.server
import json
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pexpect
import psutil
import pytest
from helpers import TINY, WEATHER, prompt_of, wait_for

import qwenlet
from qwenlet.agent.loop import RunnableTool, run_loop
from qwenlet.agent.mcp_client import McpError, connect
from qwenlet.agent.mcp_config import McpServerConfig, read_servers
from qwenlet.api import result_fitter
from qwenlet.cli.terminal import TerminalChat
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.jobs.typed import TypedFields

SERVER = str(Path(__file__).with_name("weather_server.py"))
QUESTION = "What is the weather in Rome?"
PATIENCE = 240


def stdio(mode="works", **env):
    return {"command": sys.executable, "args": [SERVER, mode], "env": env}


def connected(timeout=PATIENCE, **servers):
    return connect({name: McpServerConfig.of(entry) for name, entry in servers.items()}, timeout)


def run_command(tmp_path, *flags, mode="works"):
    config = tmp_path / "servers.json"
    config.write_text(json.dumps({"mcpServers": {"weather": stdio(mode, CALLS=str(tmp_path / "calls"))}}))
    settings = ["-m", str(TINY), "--threads", "1", "--no-think", "--temperature", "0", "--mcp", str(config)]
    return [sys.executable, "-m", "qwenlet", "run", *settings, *flags]


def run_with_no_terminal(command):
    return subprocess.run(command, input="", capture_output=True, text=True, start_new_session=True, timeout=PATIENCE)


@contextmanager
def http_server(transport, tmp_path):
    log = tmp_path / "log"
    with log.open("w") as output, subprocess.Popen([sys.executable, SERVER, transport], stderr=output) as server:
        try:
            yield server, wait_for(lambda: re.search(r"http://127\.0\.0\.1:\d+", log.read_text()))[0]
        finally:
            server.kill()


@contextmanager
def refusing():
    """Yields the URL of a server that knows no method, and so answers 501."""
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_an_allowed_tool_answers_the_question_and_its_server_ends(tmp_path):
    done = run_with_no_terminal(run_command(tmp_path, "--allow", "get_*", QUESTION))
    assert (done.returncode, done.stdout) == (0, "It is rainy.\n"), done.stderr
    assert 'get_weather({"city": "Rome"})' in done.stderr
    city, pid = (tmp_path / "calls").read_text().split()
    assert city == "Rome" and not psutil.pid_exists(int(pid))


@pytest.mark.skipif(sys.platform == "win32", reason="a process cannot catch its termination")
def test_terminating_the_command_ends_a_busy_server(tmp_path):
    calls = tmp_path / "calls"
    command = run_command(tmp_path, "--allow", "*", QUESTION, mode="hangs")
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as running:
        pid = wait_for(lambda: calls.exists() and calls.read_text().split()[1:])[0]
        running.terminate()
    assert running.returncode == 128 + signal.SIGTERM and not psutil.pid_exists(int(pid))


@pytest.mark.parametrize("kind", ["sse", "http"])
@pytest.mark.parametrize("path", ["/sse?key=${KEY}", "/sse?key=TOP%20SECRET", "/TOP-SECRET/sse"])
def test_an_error_shows_no_key_from_the_url(tmp_path, monkeypatch, kind, path):
    monkeypatch.setenv("KEY", "TOP SECRET")
    with refusing() as url:
        entry = {"type": kind, "url": url.replace("//", "//me:SECRET@") + path}
        (tmp_path / "s.json").write_text(json.dumps({"servers": {"a": entry}}))
        with pytest.raises(qwenlet.Error, match="could not be reached") as raised:
            connect(read_servers(tmp_path / "s.json"), PATIENCE).__enter__()
    assert "SECRET" not in str(raised.value)


def test_a_server_s_last_words_show_no_key(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "TOP SECRET")
    script = "import os, sys; exit(f'refused {sys.argv[1]} and {os.environ[\"A_TOKEN\"]}')"
    entry = {"command": sys.executable, "args": ["-c", script, "${KEY}"], "env": {"A_TOKEN": "sesame"}}
    (tmp_path / "s.json").write_text(json.dumps({"servers": {"a": entry}}))
    with pytest.raises(qwenlet.Error, match=re.escape("refused ${KEY} and ***")):
        connect(read_servers(tmp_path / "s.json"), PATIENCE).__enter__()


def test_a_long_result_is_cut_and_the_run_goes_on(tmp_path):
    flags = ["--allow", "*", "--context", "1000", "--max-tokens", "60", "--max-steps", "2", QUESTION]
    done = run_with_no_terminal(run_command(tmp_path, *flags, mode="wordy"))
    assert "given only the first" in done.stderr and "The prompt has" not in done.stderr


def test_with_nobody_to_ask_nothing_is_run(tmp_path):
    done = run_with_no_terminal(run_command(tmp_path, QUESTION))
    assert done.returncode == 1 and done.stderr.endswith("Add --allow get_weather.\n")
    assert not (tmp_path / "calls").exists()


def test_the_terminal_chat_asks_before_each_call(tmp_path):
    program, *arguments = run_command(tmp_path, "--max-steps", "2")
    with pexpect.spawn(program, arguments, encoding="utf-8", timeout=PATIENCE) as chat:
        for answer, outcome in (("", "Not run"), ("y", "It is rainy")):
            chat.expect(">>>")
            chat.send(f"{QUESTION}\r")
            chat.expect(r"Rome.*Run it\?")
            assert not (tmp_path / "calls").exists()
            chat.sendline(answer)
            chat.expect(outcome)
            chat.expect("per second")
            chat.expect(">>>")
            chat.send("/clear\r")
            chat.expect("is cleared")
    assert (tmp_path / "calls").read_text().startswith("Rome")


def test_the_terminal_chat_remembers_a_call_that_ran_before_a_server_failed(tiny):
    def run(arguments):
        if arguments["city"] == "Lima":
            raise McpError("It is gone.")
        return "rainy"

    options = {"think": True, "temperature": 0}
    chat = TerminalChat(tiny, [], [RunnableTool(WEATHER[0], run)], 3, options, TypedFields(RowFormat()))
    with pytest.raises(McpError):
        chat._turn("What is the weather in Rome and Lima?")
    assert "<tool_response>\nrainy" in tiny.detokenize(prompt_of(tiny, chat._messages).ids)


def test_results_errors_images_and_names_that_clash(tiny):
    with connected(a=stdio(), b=stdio()) as offered:
        first, second = offered.tools
        assert (first.name, second.name) == ("a__get_weather", "b__get_weather")
        assert second.run({"city": "Oslo"}) == "rainy"
        assert re.fullmatch("Error: .*no such city", first.run({"city": "Atlantis"}))
        assert re.match("(?s)Error: .*city", first.run({}))
        result = first.run({"city": "Map"})
        icon = replace(first, description=WEATHER[0], run=lambda _: first.run({"city": "Icon"}))
        options = {"think": False, "temperature": 0, "max_tokens": 60}
        reply = run_loop(tiny.chat, [{"role": "user", "content": QUESTION}], [icon], 2, options, result_fitter(tiny))
    remark, text = reply.messages[1]["content"]
    assert "cannot be read" in remark["text"] and text["text"] == "rainy" and "is left out" in reply.notices[0]
    prompt = prompt_of(tiny, [{"role": "user", "content": "Hi"}, {"role": "tool", "content": result}])
    assert len(prompt.pictures) == 1 and "A map." in tiny.detokenize(prompt.ids)


@pytest.mark.parametrize("transport, kind, route", [("streamable-http", "http", "/mcp"), ("sse", "sse", "/sse")])
def test_a_server_over_http_that_works_and_then_ends(transport, kind, route, tmp_path):
    with http_server(transport, tmp_path) as (server, url):
        with pytest.raises(qwenlet.Error, match="lost could not be reached"):
            connected(lost={"type": kind, "url": f"{url}/nothing"}).__enter__()
        with connected(weather={"type": kind, "url": url + route}) as offered:
            assert offered.tools[0].run({"city": "Oslo"}) == "rainy"
            server.kill()
            server.wait()
            with pytest.raises(qwenlet.Error, match="weather failed while it ran get_weather"):
                offered.tools[0].run({"city": "Oslo"})


def test_a_server_that_dies_in_a_call():
    with connected(weather=stdio("dies")) as offered, pytest.raises(qwenlet.Error, match=r"failed while.*clouds"):
        offered.tools[0].run({"city": "Oslo"})


def test_a_server_that_hangs_in_a_call():
    with connected(weather=stdio("hangs")) as offered:
        (tool,) = offered.tools
        tool.run.func.__self__._timeout_seconds = 1  # only now, since a busy machine may start it slowly
        with pytest.raises(qwenlet.Error, match=r"did not finish get_weather in 1 s.*--mcp-timeout"):
            tool.run({"city": "Oslo"})


@pytest.mark.parametrize(
    "entry, timeout, message",
    [
        ({"command": "no-such-program"}, PATIENCE, "could not start.*no-such-program"),
        ({"command": sys.executable, "args": ["-c", "exit('no key')"]}, PATIENCE, "could not start.*was: no key"),
        ({"command": sys.executable, "args": ["-c", "import time; time.sleep(600)"]}, 1, "did not start in 1 s"),
    ],
)
def test_a_server_that_does_not_start(entry, timeout, message):
    before = psutil.Process().children()
    with pytest.raises(qwenlet.Error, match=f"The MCP server broken {message}"):
        connected(timeout, broken=entry).__enter__()
    assert set(psutil.Process().children()) <= set(before)


def test_the_file_as_other_clients_write_it(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WEATHER_KEY", "k")
    servers = {
        "a": {"command": "x", "args": ["${WEATHER_KEY}", 80], "env": {"B": "${NOT_SET:-b}"}, "autoApprove": ["*"]},
        "off": {"disabled": True},
    }
    (tmp_path / "s.json").write_text(json.dumps({"servers": servers}, indent=1), "utf-16", newline="\r\n")
    ((name, config),) = read_servers(tmp_path / "s.json").items()
    assert (name, list(config.args), config.env) == ("a", ["k", "80"], {"B": "b"})
    assert "not used: autoApprove" in caplog.text


@pytest.mark.parametrize(
    "text, message",
    [
        ("{", "not valid JSON"),
        ("[]", "must list MCP servers"),
        ('{"mcpServers": {}}', "no MCP server"),
        ('{"mcpServers": {"a": {}}}', "either a command or a url"),
        ('{"mcpServers": {"a": {"command": "x", "args": "y"}}}', "args must be a list"),
        ('{"mcpServers": {"a": {"url": "file:///x"}}}', "must begin with http"),
        ('{"mcpServers": {"a": {"command": "${NOT_SET}"}}}', "NOT_SET, which is not set"),
    ],
)
def test_a_bad_file(tmp_path, text, message):
    (tmp_path / "s.json").write_text(text)
    with pytest.raises(qwenlet.Error, match=message):
        read_servers(tmp_path / "s.json")
