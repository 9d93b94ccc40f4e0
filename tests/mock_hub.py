"""A model hub on loopback, which answers as both Hugging Face and ModelScope do."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from helpers import MMPROJ, TINY, TINY_FUSED, TINY_GGUF

WEIGHTS = TINY_GGUF.read_bytes()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        url = urlsplit(self.path)
        hub.log.append((self.path, self.headers["Range"], self.headers["Authorization"]))
        repo, rest = re.fullmatch(r"(?:/api(?:/v1)?/models)?/([^/]+/[^/]+)/(.*)", url.path).groups()
        refusal = hub.refusals.pop(0) if hub.refusals else None
        if refusal:
            return self.reply(b"busy", *refusal)
        if hub.status or repo not in hub.repos:
            return self.send_error(hub.status or 401)
        action, revision, name = (*rest.split("/", 2), "", "")[:3]
        if action == "repo" or revision == "main":
            revision = commit(hub, repo)
        if revision not in hub.commits:
            return self.send_error(404)
        files = hub.commits[revision]
        if action == "revision":
            return self.reply(json.dumps({"sha": revision}).encode())
        if action == "tree" or rest == "repo/files":
            return self.reply(json.dumps(listing(files, modelscope=action == "repo")).encode())
        name = parse_qs(url.query)["FilePath"][0] if action == "repo" else unquote(name)
        if status := hub.before(name):
            return self.send_error(status)
        start = int(self.headers["Range"][6:-1]) if self.headers["Range"] and hub.ranges else 0
        data = files[name]
        self.reply(hub.damage(data)[start:], 206 if start else 200, sent=max(0, (hub.cut or len(data)) - start))

    def reply(self, data, status=200, headers=(), sent=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(data)), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data[:sent])

    def log_message(self, *_):
        pass


def commit(hub, repo):
    """Each state in which a repo has been seen is a commit."""
    sha = hashlib.sha1(repr([repo, [(name, hash(data)) for name, data in hub.repos[repo].items()]]).encode())
    hub.commits[sha.hexdigest()] = dict(hub.repos[repo])
    return sha.hexdigest()


def listing(repo, modelscope):
    files = [(name, len(data), hashlib.sha256(data).hexdigest()) for name, data in repo.items()]
    if modelscope:
        return {"Data": {"Files": [{"Type": "blob", "Path": n, "Size": s, "Sha256": h} for n, s, h in files]}}
    return [{"type": "file", "path": n, "size": s, "oid": "0", "lfs": {"oid": h}} for n, s, h in files]


@contextmanager
def mock_hub(tls=None):
    """Yields the server, which has `url`, `repos` as {repo: {file: bytes}}, and a `log` of (path, range, token).

    To make it misbehave, set `status`, `cut` (the byte at which files break off), `ranges`, `damage`, or `refusals`:
    the (status, headers) of the next requests, with None for one that is served. `before(file)` is called ahead of
    each file, and may return a status. Clearing `commits` squashes the history.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        vars(server).update(log=[], status=None, cut=None, ranges=True, damage=bytes, refusals=[])
        vars(server).update(commits={}, before=lambda name: None)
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
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def fetched(hub):
    """The names of the files that have been asked for."""
    return [path.partition("/resolve/")[2].partition("/")[2] for path, _, _ in hub.log if "/resolve/" in path]
