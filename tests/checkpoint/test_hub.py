"""Downloads, against a hub on loopback."""

import hashlib
import json
import re
import threading
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from helpers import CASES, DATA, MMPROJ, TINY, TINY_FUSED, TINY_GGUF, cli, rewrite_gguf

import qwenlet
from qwenlet.checkpoint.locate import locate

WEIGHTS = TINY_GGUF.read_bytes()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.log.append((self.path, self.headers["Range"], self.headers["Authorization"]))
        repo, rest = re.fullmatch(r"(?:/api(?:/v1)?/models)?/([^/]+/[^/]+)/(.*)", url.path).groups()
        if hub.status or repo not in hub.repos:
            return self.send_error(hub.status or 401)
        files = [(name, len(data), hashlib.sha256(data).hexdigest()) for name, data in hub.repos[repo].items()]
        if rest == "tree/main":
            return self.reply(
                json.dumps(
                    [{"type": "file", "path": n, "size": s, "oid": "0", "lfs": {"oid": h}} for n, s, h in files]
                ).encode()
            )
        if rest == "repo/files":
            return self.reply(
                json.dumps(
                    {"Data": {"Files": [{"Type": "blob", "Path": n, "Size": s, "Sha256": h} for n, s, h in files]}}
                ).encode()
            )
        name = parse_qs(url.query)["FilePath"][0] if rest == "repo" else unquote(rest.removeprefix("resolve/main/"))
        start = int(self.headers["Range"][6:-1]) if self.headers["Range"] and hub.ranges else 0
        data = hub.repos[repo][name]
        self.reply(hub.damage(data)[start:], 206 if start else 200, max(0, (hub.cut or len(data)) - start))

    def reply(self, data, status=200, sent=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data[:sent])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(empty_home, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.log, server.status, server.cut, server.ranges, server.damage = [], None, None, True, bytes
        server.repos = {
            "Qwen/Qwen3.5-4B": {path.name: path.read_bytes() for path in TINY.iterdir()} | {"other.onnx": b"x"},
            "unsloth/Qwen3.5-4B-MTP-GGUF": {
                "Qwen3.5-4B-Q4_K_M.gguf": WEIGHTS,
                "Qwen3.5-4B-UD-Q4_K_M.gguf": b"x",
                "mmproj-BF16.gguf": b"x",
                "mmproj-F16.gguf": MMPROJ.read_bytes(),
            },
            "unsloth/Qwen3.5-2B-GGUF": {
                "Qwen3.5-2B-Q8_0.gguf": WEIGHTS,
                "Qwen3.5-2B-IQ4_XS.gguf": TINY_FUSED.read_bytes(),
            },
        }
        for variable in ("HF_ENDPOINT", "MODELSCOPE_DOMAIN"):
            monkeypatch.setenv(variable, f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_TOKEN", "made-up")
        monkeypatch.setattr("time.sleep", lambda _: None)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "name, source, expected",
    [
        ("4B", None, "Qwen3.5-4B-Q4_K_M.gguf"),
        ("2b", None, "Qwen3.5-2B-Q8_0.gguf"),  # only the plain repo has it
        ("unsloth/Qwen3.5-2B-GGUF:iq4_xs", None, "Qwen3.5-2B-IQ4_XS.gguf"),
        ("Qwen/Qwen3.5-4B", None, "Qwen3.5-4B"),
        ("Qwen/Qwen3.5-4B", "modelscope", "Qwen3.5-4B"),
    ],
)
def test_a_name_is_fetched_once_and_then_works_offline(hub, name, source, expected):
    assert locate(name, source=source).name == expected
    assert not [path for path, _, _ in hub.log if "onnx" in path or "mmproj" in path]
    assert {token for _, _, token in hub.log} == {None if source else "Bearer made-up"}
    hub.log.clear()
    with qwenlet.load(name, source=source) as model:
        assert model.chat(CASES["fact"]["messages"], temperature=0).content == CASES["fact"]["raw"]
    assert hub.log == []


def test_the_vision_file_is_fetched_at_the_first_image(hub):
    content = [{"type": "image", "image": DATA / "media/red-left.png"}, "What is in the picture?"]
    with qwenlet.load("4b") as model:
        hub.log.clear()
        assert "red disc" in model.chat([{"role": "user", "content": content}], temperature=0, image_tokens=16).content
    assert [path.rpartition("/")[2] for path, _, _ in hub.log] == ["mmproj-F16.gguf"]


def test_a_split_model_in_a_folder_of_a_repo(hub, tmp_path):
    rewrite_gguf(TINY_GGUF, tmp_path / "m-Q6_K.gguf", split_max_tensors=30)
    hub.repos["a/b"] = {f"Q6_K/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")} | {
        "../x-Q8_0.gguf": b"x"
    }
    assert len(list(locate("a/b:Q6_K").parent.glob("*.gguf"))) == 3
    with pytest.raises(qwenlet.Error, match=r"no Q8_0 file. It has: Q6_K/m-Q6_K-00001-of-00003.gguf\.$"):
        locate("a/b:Q8_0")


@pytest.mark.parametrize("ranges", [True, False])
def test_an_interrupted_download_resumes(hub, empty_home, ranges):
    hub.cut, hub.ranges = 1_000_000, ranges
    with pytest.raises(qwenlet.Error, match="resumes where it stopped"):
        locate("4b")
    assert not list(empty_home.rglob("*.gguf"))
    hub.cut = None
    assert locate("4b").read_bytes() == WEIGHTS
    assert hub.log[-1][1] == "bytes=1000000-"


@pytest.mark.parametrize(
    "setting, message",
    [
        ({"status": 403}, "403.*HF_TOKEN"),
        ({"status": 503}, "503.*later"),
        ({"damage": lambda data: data[::-1]}, "arrived damaged"),
    ],
)
def test_a_failed_download_leaves_nothing(hub, empty_home, setting, message):
    vars(hub).update(setting)
    with pytest.raises(qwenlet.Error, match=message):
        locate("4b")
    assert not [path for path in empty_home.rglob("*") if path.is_file() and path.stat().st_size]


def test_a_full_disk_or_a_foreign_model_is_refused_before_the_weights_are_fetched(hub, monkeypatch):
    hub.repos["a/b"] = {"config.json": b'{"model_type": "whisper"}', "model.safetensors": b"x"}
    with pytest.raises(qwenlet.Error, match="whisper"):
        locate("a/b")
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(qwenlet.Error, match=r"3 MB are needed .* 1 kB are free"):
        locate("4b")
    assert not [path for path, _, _ in hub.log if path.endswith(("safetensors", "gguf"))]


def test_offline_mode_and_unknown_names(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(qwenlet.Error, match="HF_HUB_OFFLINE"):
        locate("4b")
    for name in ("7b", "", "models/absent.gguf", "../..x/y"):
        with pytest.raises(qwenlet.Error, match="There is no model"):
            locate(name)
    assert hub.log == []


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
    assert long["memory_bytes"]["1312"] - short["memory_bytes"]["800"] == 512 * (2 * 256 * 2 + 600)
