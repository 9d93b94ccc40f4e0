import http.server
import io
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import gguf
import httpx
import numpy as np
import pytest

DATA = Path(__file__).parent / "data"
TINY = DATA / "tiny-qwen35"
TINY_GGUF, TINY_FUSED = DATA / "tiny-qwen35-Q4_K_M.gguf", DATA / "tiny-qwen35-fused-IQ4_XS.gguf"
MMPROJ = DATA / "mmproj-tiny-qwen35-F16.gguf"
RELEASE = DATA / "qwen35/release"


def read_lines(name):
    return [json.loads(line) for line in (DATA / name).read_text(encoding="utf-8").splitlines()]


CASES = {
    case["id"]: case
    for case in read_lines("tiny-qwen35.expected.jsonl")
    if isinstance(case["messages"][0]["content"], str)
}
WEATHER = CASES["tool-call"]["tools"]


def ask(model, case, **options):
    settings = {"think": case["think"], "max_tokens": case["max_tokens"], "temperature": 0, "think_budget": -1}
    return model.chat(case["messages"], case["tools"], **settings | options)


def as_raw(reply):
    """The text that the tiny model wrote, put together again without the project's parser or renderer."""
    text = (
        reply.reasoning
        + ("\n</think>\n\n" if reply.reasoning and reply.finish_reason != "length" else "")
        + reply.content
    )
    return text + "\n".join(
        f"<tool_call>\n<function={call.name}>\n"
        + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in call.arguments.items())
        + "</function>\n</tool_call>"
        for call in reply.tool_calls
    )


def assert_close(actual, expected, share=1e-3):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= share * np.ptp(expected)


def assembled(path, **settings):
    """A model whose engine has no thread, for a test to step by hand."""
    from qwenlet.media.sources import OWN_MESSAGES
    from qwenlet.runtime.loading import assemble
    from qwenlet.runtime.settings import Settings

    return assemble(Settings(model=path, **settings), OWN_MESSAGES)


def parts_of(model):
    """What is inside a `qwenlet.Model`."""
    return model._loaded._parts


def prompt_of(model, messages, **options):
    """The prompt that a `qwenlet.Model` builds."""
    from qwenlet.chat.options import Options

    return model._loaded.prompt(messages, Options.of(options))


def cli(*arguments, stdin=b"", **environment):
    command = [sys.executable, "-m", "qwenlet", *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, timeout=300, env=os.environ | environment)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert "Traceback" not in done.stderr, done.stderr
    return done


def rewrite_gguf(source, target, fields=None, change=lambda tensors: tensors, **writer_options):
    """Copies a file with the gguf package. `change` maps {name: (data, type)} to the same."""
    reader = gguf.GGUFReader(source)
    fields = dict(fields or {})
    architecture = fields.pop("general.architecture", reader.fields["general.architecture"].contents())
    writer = gguf.GGUFWriter(target, architecture, **writer_options)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture" and key not in fields:
            writer.add_key_value(
                key, field.contents(), field.types[0], field.types[-1] if len(field.types) > 1 else None
            )
    for key, value in fields.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in change({t.name: (np.array(t.data), t.tensor_type) for t in reader.tensors}).items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


@contextmanager
def serving(*flags, model=TINY_GGUF):
    """A real `qwenlet serve` on a free loopback port. The process has `url`, and `log()` for its stderr."""
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as stderr:
        command = [
            sys.executable,
            "-m",
            "qwenlet",
            "serve",
            "--port",
            "0",
            *(["-m", model] if model else []),
            *map(str, flags),
        ]
        with subprocess.Popen(command, stderr=stderr) as server:
            try:
                server.log = log.read_text
                server.url = wait_for(lambda: re.search(r"^Serving .* (http://\S+)\n", _log_of(server), re.M))[1]
                yield server
                assert not re.search(r'Traceback|^  File "|status=500', server.log(), re.M), server.log()
            finally:
                server.kill()


def _log_of(server):
    assert server.poll() is None, server.log()
    return server.log()


@contextmanager
def serving_here(*names, idle_seconds=math.inf, on_demand=False, settings=None, **defaults):
    """A server in this process, whose insides can be watched. It yields an httpx client, with the server's `host`."""
    from qwenlet.backends.native import NativeBackend
    from qwenlet.chat.options import Options
    from qwenlet.media.sources import MediaAccess
    from qwenlet.runtime.library import ModelLibrary
    from qwenlet.runtime.models import ModelSet
    from qwenlet.runtime.settings import Settings
    from qwenlet.server.guard import AccessPolicy
    from qwenlet.server.host import ModelHost
    from qwenlet.server.sockets import Server, listen, url_of

    backend = NativeBackend(1)
    checked = Settings.of(settings or {})
    library = ModelLibrary(list(map(str, names)), checked, MediaAccess(), backend, on_demand)
    with ModelSet(backend, idle_seconds) as models, listen("127.0.0.1", 0) as listener:
        host = ModelHost(library, models, Options.of(defaults))
        server = Server(host, AccessPolicy(), max_queue=64, drain_seconds=0)
        thread = threading.Thread(target=server.run, args=[[listener]])
        with httpx.Client(base_url=url_of(listener), timeout=120) as client:
            client.host = host
            thread.start()
            try:
                yield client
            finally:
                server.should_exit = True
                thread.join()


def first_model(client):
    """The LoadedModel behind a client from `serving_here`."""
    host = client.host
    with host.models.using(host.library.loader(host.library.named[0])) as model:
        return model


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.02)
    return result


def need(*tools):
    if missing := [tool for tool in tools if not (shutil.which(tool) or Path(tool).exists())]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{missing} not installed; scripts/test installs them")


CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Spain": "Madrid", "Egypt": "Cairo", "Peru": "Lima"}


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@contextmanager
def relay(url, interfere=lambda number, headers, body: None):
    """Passes requests on to a server. `interfere` may give (status, headers, text) instead. It has `url` and `seen`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if data:
                server.seen.append(json.loads(data))
            if not (answer := data and interfere(len(server.seen), self.headers, json.loads(data))):
                response = httpx.request(self.command, url + self.path, content=data, timeout=60)
                answer = response.status_code, {}, response.text
            self.send_response(answer[0])
            for name, value in answer[1].items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer[2].encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.seen = f"http://127.0.0.1:{server.server_port}/v1", []
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def gpus():
    import torch

    found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    found["mlx"] = found["mps"]
    return [device for device, is_there in found.items() if is_there]


def random_experts(folder):
    """A small `qwen3_5_moe` with random weights, saved by transformers, with the tiny model's tokenizer."""
    import torch
    import transformers

    torch.manual_seed(0)
    text = json.loads((TINY / "config.json").read_text())["text_config"]
    text |= {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "initializer_range": 0.08}
    text |= {"shared_expert_intermediate_size": 32, "model_type": "qwen3_5_moe_text", "tie_word_embeddings": False}
    transformers.Qwen3_5MoeForCausalLM(transformers.Qwen3_5MoeTextConfig(**text)).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(TINY / name, folder)
    return folder


def invoke(*arguments):
    """A command in this process, which saves importing torch again. Returns its stdout, and raises its error."""
    from qwenlet.cli.commands import create_app

    with redirect_stdout(io.StringIO()) as out:
        create_app(arguments[0])(list(map(str, arguments)), standalone_mode=False)
    return out.getvalue()


def random_embedder(folder):
    """A small BERT with 512 positions, whose publisher cuts text at 16 tokens. It knows only the word `a`."""
    from safetensors.numpy import save_file

    layer = "encoder.layer.0."
    dense = [f"attention.self.{name}" for name in ("query", "key", "value")]
    dense += ["attention.output.dense", "intermediate.dense", "output.dense"]
    tables = {"word": 5, "position": 512, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (rows, 32) for name, rows in tables.items()}
    for name in dense:
        shapes |= {f"{layer}{name}.weight": (32, 32), f"{layer}{name}.bias": (32,)}
    for name in ("embeddings.", f"{layer}attention.output.", f"{layer}output."):
        shapes |= {f"{name}LayerNorm.weight": (32,), f"{name}LayerNorm.bias": (32,)}
    random = np.random.default_rng(0)
    folder.mkdir()
    save_file({name: random.random(shape, np.float32) for name, shape in shapes.items()}, folder / "model.safetensors")
    sizes = {"vocab_size": 5, "hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 512}
    config = {"model_type": "bert", "num_hidden_layers": 1, "num_attention_heads": 1, "hidden_act": "gelu", **sizes}
    tokenizer = {
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]},
        "model": {
            "type": "WordLevel",
            "unk_token": "[UNK]",
            "vocab": {"[PAD]": 0, "[UNK]": 1, "[CLS]": 2, "[SEP]": 3, "a": 4},
        },
    }
    files = {"config": config, "tokenizer": tokenizer, "sentence_bert_config": {"max_seq_length": 16}}
    for name, data in files.items():
        (folder / f"{name}.json").write_text(json.dumps(data))
    return folder
