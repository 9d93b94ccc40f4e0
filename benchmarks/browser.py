"""A site in Chromium: its speed and memory beside wllama on the CPU, and its KL divergence beside the native core's.

    npm install --prefix PEER_DIR @wllama/wllama
    python benchmarks/browser.py speed WORK_DIR PEER_DIR [--model FILE.gguf] [--kernels plain]
    python benchmarks/browser.py quality WORK_DIR [--model smollm2]

`speed` gives both the same prompt in turns, through `qwenlet.js` and wllama's own API, each in a browser of its own.
The model is by default the 0.8B in Q4_K_M, with random weights. Memory is the peak resident size of the tab's process,
from the download on. `quality` scores the second halves of windows of prose and code against transformers in F32.
"""

import argparse
import json
import shutil
import statistics
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
from common import model_file, with_spread
from playwright.sync_api import Page, Playwright, sync_playwright
from quality import divergence, original, sample_text

from qwenlet.chat.options import Options
from qwenlet.core.batch import SequenceState, Span, pages_for
from qwenlet.engine.sampling import log_softmax
from qwenlet.media.sources import MediaAccess
from qwenlet.model.decoder import Decoder
from qwenlet.runtime.loading import assemble
from qwenlet.runtime.settings import Settings
from qwenlet.site.folder import write_site
from qwenlet.site.model import RecordedModel

WINDOW = 512
# Each loads its engine, and defines `rates(question, prompt, count)`: the tokens a second of prefill and of decode.
ENGINES = {
    "qwenlet": """async (threads) => {
      const model = await (await import("/site/qwenlet.js")).load("/site/", { threads });
      if (model.threads !== threads) throw new Error(`It has ${model.threads} threads.`);
      window.rates = async ([question, , max_tokens]) => {
        const options = { max_tokens, temperature: 0, think: false, ignore_eos: true, loop_guard: false };
        const { usage } = await model.chat(question, options);
        const num_read = usage.prompt_tokens - usage.cached_tokens;
        return [num_read / usage.prompt_seconds, (usage.completion_tokens - 1) / usage.completion_seconds];
      };
    }""",
    "wllama": """async (n_threads) => {
      const { Wllama } = await import("/wllama/index.js");
      const peer = new Wllama({ default: "/wllama/wasm/wllama.wasm" }, { skipVersionCheck: true });
      const settings = { n_threads, n_gpu_layers: 0, n_ctx: 1024, n_parallel: 1 };
      await peer.loadModelFromUrl(`${location.origin}/model.gguf`, settings);
      if (peer.getNumThreads() !== n_threads) throw new Error(`It has ${peer.getNumThreads()} threads.`);
      window.rates = async ([, prompt, max_tokens]) => {
        const options = { prompt, max_tokens, temperature: 0, ignore_eos: true, cache_prompt: false };
        const { timings } = await peer.createCompletion(options);
        return [timings.prompt_per_second, timings.predicted_per_second];
      };
    }""",
}
SCORER = """
import { openMachine } from "./site/machine/machine.js";
const read = async ({ path }) => new Uint8Array(await (await fetch(`site/${path}`)).arrayBuffer());
onmessage = async ({ data: [windows, prefill, kernels] }) => {
  const machine = await openMachine(await (await fetch("site/model.json")).json(), read, { kernels });
  const rows = windows.map((tokens) => {
    machine.restore(null);
    return machine.logits(tokens, { prefill }, tokens.length / 2);
  });
  machine.close();
  await fetch("logits", { method: "PUT", body: new Blob(rows) });
  postMessage(machine.kernels);
};"""
SCORE = """(task) => new Promise((resolve) => {
  const worker = new Worker("scorer.js", { type: "module" });
  worker.onmessage = ({ data }) => resolve(data);
  worker.postMessage(task);
})"""


class Handler(SimpleHTTPRequestHandler):
    """Serves files with the headers that allow threads, and takes logits."""

    def end_headers(self) -> None:
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        super().end_headers()

    def do_PUT(self) -> None:
        self.server.logits = np.frombuffer(self.rfile.read(int(self.headers["Content-Length"])), np.float32)
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def hosting(folder: Path) -> Iterator[ThreadingHTTPServer]:
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=str(folder))) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        yield host
        host.shutdown()


def open_tab(playwright: Playwright, profile: Path, host: ThreadingHTTPServer) -> Page:
    """In a browser with a profile on disk, since a private one keeps its storage in memory."""
    program = shutil.which("chromium")
    [tab] = playwright.chromium.launch_persistent_context(
        profile, executable_path=program, args=["--disable-gpu"]
    ).pages
    tab.goto(f"http://127.0.0.1:{host.server_port}/")
    return tab


def peak_bytes(profile: Path) -> int:
    """Of the largest renderer of the browser that has this profile."""
    peaks = []
    for process in psutil.Process().children(recursive=True):
        words = " ".join(process.cmdline()).split()
        if "--type=renderer" in words and f"--user-data-dir={profile}" in words:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peaks.append(1024 * int(status.partition("VmHWM:")[2].split()[0]))
    return max(peaks)


def keep_only_module(site: Path, kernels: str) -> None:
    """Leaves a browser no choice."""
    manifest = json.loads((site / "model.json").read_bytes())
    manifest["machine"]["modules"] = [module for module in manifest["machine"]["modules"] if module["name"] == kernels]
    (site / "model.json").write_text(json.dumps(manifest))


def prompts(settings: Settings, num_tokens: int, count: int) -> list[tuple[str, str]]:
    """Questions that share no beginning, each with the text of its prompt, which has about this many tokens."""
    with RecordedModel(settings, vision=False) as model:
        options = Options.of({"think": False})
        size = num_tokens - len(model.prompt("", options).ids)
        text = model.encode_text(sample_text("prose", tuning=False))
        questions = [model.tokenizer.decode(text[index * size : (index + 1) * size]) for index in range(count)]
        return [(question, model.tokenizer.decode(model.prompt(question, options).ids)) for question in questions]


def speed(args: argparse.Namespace, folder: Path, playwright: Playwright) -> None:
    file = Path(args.model) if args.model else model_file(args.work, "0.8B", "Q4_K_M")
    site = write_site(Settings(model=file), folder / "site", vision=False)
    if args.kernels:
        keep_only_module(site.path, args.kernels)
    (folder / "model.gguf").symlink_to(file.resolve())
    (folder / "wllama").symlink_to(args.peer.resolve() / "node_modules/@wllama/wllama/esm")
    rates = {engine: [] for engine in args.engines}
    with hosting(folder) as host:
        tabs = {engine: open_tab(playwright, folder / f"{engine}-profile", host) for engine in args.engines}
        for engine, tab in tabs.items():
            tab.evaluate(ENGINES[engine], args.threads)
            tab.evaluate("(task) => rates(task)", ["Warm up. " * 20, "Warm up.", 4])
        print("Loaded.", file=sys.stderr, flush=True)
        for question, prompt in prompts(Settings(model=file), args.prompt, args.rounds):
            for engine, tab in tabs.items():
                rates[engine].append(tab.evaluate("(task) => rates(task)", [question, prompt, args.tokens]))
        print(f"Weights: {site.download_bytes / 1e6:.0f} MB\n")
        print("| | Prefill | Decode | Peak MB |\n| --- | --- | --- | --- |")
        for engine, tab in tabs.items():
            prefill, decode = map(statistics.median, zip(*rates[engine]))
            print(f"| {engine} | {prefill:.1f} | {decode:.1f} | {peak_bytes(folder / f'{engine}-profile') / 1e6:.0f} |")
            tab.context.close()
    if len(rates) == len(ENGINES):
        prefill, decode = map(with_spread, np.divide(rates["qwenlet"], rates["wllama"]).T.tolist())
        print(f"| Ratio | {prefill} | {decode} | |")


def native_logits(decoder: Decoder, tokens: list[int], prefill: bool) -> np.ndarray:
    allocate = decoder.backend.allocate
    pages = [allocate(decoder.page_bytes) for _ in range(pages_for(len(tokens)))]
    state = SequenceState(0, pages, allocate(decoder.state_bytes))
    return decoder.forward([Span(state, tokens, num_logits=len(tokens) // 2, prefill=prefill)])[0].logits.copy()


def quality(args: argparse.Namespace, folder: Path, playwright: Playwright) -> None:
    import torch

    name = args.model or "smollm2"
    (folder / "scorer.js").write_text(SCORER)
    reference = None
    print("| Weights | Arithmetic | Native | Browser | Ratio |\n| --- | --- | --- | --- | --- |")
    with hosting(folder) as host:
        tab = open_tab(playwright, folder / "profile", host)
        for quant in args.quants:
            settings = Settings(model=name, quant=quant, threads=args.threads, speculate=False)
            write_site(settings, folder / "site", vision=False)
            native = assemble(settings, MediaAccess())
            texts = [native.preparer.prompter.encode(sample_text(kind, tuning=False)) for kind in ("prose", "code")]
            windows = [text[index * WINDOW : (index + 1) * WINDOW] for text in texts for index in range(args.windows)]
            if reference is None:
                with torch.no_grad():
                    runs = [original(name)(torch.tensor([window])).logits[0, WINDOW // 2 :] for window in windows]
                reference = torch.vstack(runs).log_softmax(1).numpy()
            for prefill in (True, False):
                kernels = tab.evaluate(SCORE, [windows, prefill, args.kernels])
                ours = divergence(reference, log_softmax(host.logits.reshape(reference.shape)))
                logits = np.vstack([native_logits(native.engine.decoder, window, prefill) for window in windows])
                theirs = divergence(reference, log_softmax(logits))
                arithmetic = f"{'prefill' if prefill else 'decode'}, {kernels}"
                print(f"| {quant} | {arithmetic} | {theirs:.5f} | {ours:.5f} | {ours / theirs:.3f} |", flush=True)
        tab.context.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=("speed", "quality"))
    parser.add_argument("work", type=Path)
    parser.add_argument("peer", type=Path, nargs="?", default=Path())
    parser.add_argument("--model")
    parser.add_argument("--kernels", choices=("dotprod", "relaxed", "plain"), help="Default: the browser's choice.")
    parser.add_argument("--engines", nargs="+", choices=list(ENGINES), default=list(ENGINES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompt", type=int, default=128, help="Tokens to prefill.")
    parser.add_argument("--tokens", type=int, default=32, help="Tokens to generate.")
    parser.add_argument("--quants", nargs="+", default=("q8_0", "q4_k_m"))
    parser.add_argument("--windows", type=int, default=4, help="Of each kind of text.")
    args = parser.parse_args()
    args.work.mkdir(exist_ok=True)
    with TemporaryDirectory(dir=args.work) as folder, sync_playwright() as playwright:
        (speed if args.part == "speed" else quality)(args, Path(folder).resolve(), playwright)


if __name__ == "__main__":
    main()
