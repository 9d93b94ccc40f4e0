"""Requests from real use, and the server's guards and manners."""

import json
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import pytest
from helpers import CASES, TINY_GGUF, cli, first_model, parts_of, serving, serving_here, wait_for

import qwenlet
from qwenlet.core.parallel import raise_if_cancelled

HELLO = {"messages": CASES["fact"]["messages"], "temperature": 0, "max_tokens": 20}
ENDLESS = {"messages": CASES["fact"]["messages"], "ignore_eos": True, "max_tokens": 200_000}
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def watched(own_home):
    """A server in this process, and its model."""
    with serving_here(TINY_GGUF) as client:
        yield client, qwenlet.Model(first_model(client))


def events_of(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


def choice(response):
    return response.json()["choices"][0]


@pytest.mark.parametrize(
    "body, status",
    [
        (b"{", 400),
        (b"[]", 400),
        (b'{"a": NaN}', 400),
        (b'{"a": 1e999}', 400),
        (b'{"a": [' + b"[]," * 300_000 + b"0]}", 413),
        (b"\xff", 400),
        (b"[" * 100_000, 400),
        (b'{"a":' * 200 + b"1" + b"}" * 200, 400),
        (json.dumps(HELLO | {"json_schema": {"enum": ["x" * 5_000_000]}}).encode(), 400),
        (b" " * (33 << 20), 413),
        (b"\xef\xbb\xbf" + json.dumps(HELLO).encode(), 200),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bodies(url, body, status):
    assert httpx.post(url + CHAT, content=body, timeout=30).status_code == status


def test_small_routes(url):
    assert httpx.get(f"{url}/health").json() == {"status": "ok"} and httpx.get(f"{url}/api/version").json()["version"]
    assert [httpx.get(url + route).status_code for route in ("/v1/images", CHAT, "/../app.py")] == [404, 405, 404]
    tokens = httpx.post(f"{url}/tokenize", json={"content": "Hello 🌏"}).json()["tokens"]
    assert httpx.post(f"{url}/detokenize", json={"tokens": tokens}).json()["content"] == "Hello 🌏"
    before = metric(url, 'tokens_total{kind="prompt"}')
    httpx.post(url + CHAT, json=HELLO)
    assert (
        metric(url, 'tokens_total{kind="prompt"}') - before
        == httpx.post(f"{url}/tokenize", json=HELLO).json()["count"]
        == 19
    )


def metric(url, name):
    found = re.search(rf"^qwenlet_{re.escape(name)} (.*)", httpx.get(f"{url}/metrics").text, re.MULTILINE)
    return float(found[1]) if found else 0


def test_hosts_origins_and_keys(url):
    def status(base, **headers):
        return httpx.post(
            base + CHAT, json=HELLO, headers={key.replace("_", "-"): value for key, value in headers.items()}
        )

    assert "--allow-host other.example" in status(url, host="other.example:8080").text
    assert "--allow-origin http://page.example" in status(url, origin="http://page.example").text
    assert [status(url, origin=origin).status_code for origin in (url, "null", "http://127.0.0.1:1")] == [200, 403, 200]
    with serving(
        "--api-key", "sesame", "--allow-host", "box.example", "--allow-origin", "http://page.example"
    ) as server:
        assert [status(server.url, **h).status_code for h in ({}, {"x_api_key": "wrong"}, {"x_api_key": "sesame"})] == [
            401,
            401,
            200,
        ]
        allowed = status(server.url, host="box.example:1", origin="http://page.example", authorization="Bearer sesame")
        assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, "http://page.example")
        assert [httpx.get(server.url + route).status_code for route in ("/", "/health", "/metrics")] == [200, 200, 401]


def send_and_never_read(url, body):
    connection, data = socket.create_connection(("127.0.0.1", urlsplit(url).port)), json.dumps(body).encode()
    connection.sendall(
        f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
    )
    return connection


def test_slow_readers_block_nobody_the_queue_is_bounded_and_a_disconnect_cancels():
    with serving("--max-queue", 2) as server:
        with send_and_never_read(server.url, ENDLESS | {"stream": True, "logprobs": True, "top_logprobs": 20}):
            wait_for(lambda: metric(server.url, "running") == 1)
            assert choice(httpx.post(server.url + CHAT, json=HELLO))["message"]["content"] == CASES["fact"]["raw"]
            with send_and_never_read(server.url, ENDLESS):
                wait_for(lambda: metric(server.url, "running") == 2)
                assert httpx.post(server.url + CHAT, json=HELLO).status_code == 429
        wait_for(lambda: metric(server.url, 'replies_total{finish_reason="cancelled"}') == 2)
        assert metric(server.url, "running") == 0 and "France" not in server.log()


@pytest.mark.parametrize(
    "route, sign",
    [
        (CHAT, ": keep-alive"),
        ("/v1/messages", "event: ping"),
        ("/api/chat", '"content": ""'),
        ("/v1/responses", "event: response.in_progress"),
    ],
)
def test_keep_alives_flow_during_a_long_read(watched, monkeypatch, route, sign):
    monkeypatch.setattr("qwenlet.server.generating.KEEP_ALIVE_SECONDS", 0.01)
    text = route + " The road turns north." * 20_000
    with watched[0].stream(
        "POST", route, json={"messages": [{"role": "user", "content": text}], "input": text, "stream": True}
    ) as response:
        signs = (line for line in response.iter_lines() if sign in line)
        assert all(next(signs) for _ in range(3))


def test_sigterm_lets_a_reply_finish():
    with (
        serving() as server,
        httpx.stream("POST", server.url + CHAT, json=ENDLESS | {"max_tokens": 3000, "stream": True}) as response,
    ):
        server.send_signal(signal.SIGTERM)
        assert b'"finish_reason": "length"' in response.read()
        assert server.wait(30) == 0


@pytest.mark.parametrize("stream", [False, True])
def test_the_end_of_the_drain_time_gives_each_client_an_error_in_its_api_s_shape(stream):
    with serving("--drain-seconds", 0) as server, ThreadPoolExecutor() as pool:
        answer = pool.submit(httpx.post, server.url + CHAT, json=ENDLESS | {"stream": stream}, timeout=60)
        wait_for(lambda: metric(server.url, "running") == 1)
        server.send_signal(signal.SIGTERM)
        assert server.wait(60) == 0
        last = events_of(answer.result())[-1] if stream else answer.result().json()
        assert last["error"]["message"] and "status=503" in server.log()
        assert stream or answer.result().status_code == 503


def test_the_log_has_a_line_for_each_request_and_no_prompt():
    with serving() as server:
        for _ in range(2):
            httpx.post(server.url + CHAT, json=HELLO)
        httpx.post(server.url + CHAT, json=HELLO | {"top_p": "France"})
        httpx.get(f"{server.url}/health")
        httpx.get(f"{server.url}/a%0A%1B[2J")
        wait_for(lambda: "status=404" in server.log())
        _, first, second, refused, unknown = server.log().splitlines()
    assert re.search(f"POST {CHAT} model={TINY_GGUF.stem} status=200 .* prompt_tokens=19 cached_tokens=0 ", first)
    assert re.search(r"cached_tokens=[1-9]\d* completion_tokens=8 prefill=[\d.]+/s decode=[\d.]+/s", second)
    assert "status=400" in refused and "cause=" in refused and "France" not in refused
    assert r"GET /a\n\x1b[2J" in unknown


def test_the_log_never_names_an_attachment():
    name = "Divorce Maria Lopez.txt"
    attached = {"type": "file", "file": "data:;base64,SGk=", "filename": name, "pages": "1"}
    forgotten = {"role": "user", "content": "Hi", "files": [{"digest": "0" * 64, "name": name}]}
    with serving() as server:
        reply = httpx.post(server.url + CHAT, json=HELLO | {"messages": [{"role": "user", "content": [attached]}]})
        httpx.post(f"{server.url}/web{CHAT}", json={"messages": [forgotten]})
        wait_for(lambda: "status=410" in server.log())
        assert name in reply.json()["notices"][0] and "Lopez" not in server.log()


def test_the_server_s_defaults_apply_and_max_tokens_is_a_ceiling(tmp_path):
    config = tmp_path / "serve.toml"
    config.write_text(f"model = ['{TINY_GGUF}']\r\nmax-tokens = 5\r\ntemperature = 0\r\nspeculate = false", "utf-8-sig")
    with serving("--config", config, "--max-tokens", 3, model=None) as server:
        for limit, expected in ((None, "The capital of"), (100, "The capital of"), (2, "The capital")):
            response = httpx.post(server.url + CHAT, json={"messages": HELLO["messages"], "max_tokens": limit})
            assert choice(response)["message"]["content"] == expected


@pytest.mark.parametrize(
    "text, message",
    [
        ("modle = '4b'", "sets 'modle', which is no flag"),
        ("port = ", "not valid TOML"),
        ("port = 'high'", "--port"),
        ("[port]\na = 1", "port must be one value"),
        ("top_p = 7", "top_p must be"),
        ("idle-unload = 'soon'", "a time such as 30m"),
    ],
)
def test_a_mistake_in_the_settings_file(tmp_path, text, message):
    (tmp_path / "serve.toml").write_text(text)
    assert message in cli("serve", "-m", TINY_GGUF, QWENLET_CONFIG=str(tmp_path / "serve.toml")).stderr


def test_work_before_the_engine_stops_when_its_client_leaves(watched, monkeypatch):
    started, stopped = threading.Event(), threading.Event()

    def endless_tokenizing(*_):
        started.set()
        try:
            wait_for(raise_if_cancelled)
        finally:
            stopped.set()

    monkeypatch.setattr(parts_of(watched[1]).preparer, "chat", endless_tokenizing)
    with send_and_never_read(str(watched[0].base_url), HELLO):
        assert started.wait(60)
        assert watched[0].post("/tokenize", json={"content": "a"}).status_code == 200
    assert stopped.wait(60)


def test_a_busy_port(url):
    assert "Choose another --port" in cli("serve", "-m", TINY_GGUF, "--port", urlsplit(url).port).stderr
