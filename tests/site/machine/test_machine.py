"""The recorded model in a browser, against transformers and against the native engine on the same weights."""

import json
import random

import numpy as np
import pytest
import torch
import transformers
from helpers import DATA, TINY, TINY_GGUF, assembled, assert_close, random_experts
from stepping import FILLER, random_tokens

from qwenlet.core.batch import SequenceState, Span, pages_for
from qwenlet.core.vision import Picture
from qwenlet.engine.pictures import PromptPictures
from qwenlet.engine.sampling import Sampler, Sampling
from qwenlet.runtime.settings import Settings
from qwenlet.site.compiler import KERNELS
from qwenlet.site.folder import write_site

ADAPTER = DATA / "released/training/adapter"
TOKENS = random_tokens(0, 300)  # more than a page, and than a chunk

# The logits after a prompt that is prefilled, and after each of three more tokens.
LAST_LOGITS = """async ({ open }, [tokens, options]) => {
  const machine = await open(options);
  const rows = [machine.logits(tokens.slice(0, -3), { prefill: true })];
  for (const token of tokens.slice(-3)) rows.push(machine.logits([token]));
  machine.close();
  return { threads: machine.threads, kernels: machine.kernels, logits: rows.map((row) => [...row]) };
}"""


def native_logits(parts, tokens, count=4, pictures=None, embeddings=None):
    """With the arithmetic of decode."""
    decoder = parts.engine.decoder
    pages = [decoder.backend.allocate(decoder.page_bytes) for _ in range(pages_for(len(tokens)))]
    span = Span(SequenceState(0, pages, decoder.backend.allocate(decoder.state_bytes)), tokens, num_logits=count)
    if pictures:
        pictures.apply(span, embeddings)
    return decoder.forward([span])[0].logits.copy()


def encoded(tower, picture):
    slices = tower.encode(picture)
    try:
        while True:
            next(slices)
    except StopIteration as finished:
        return finished.value


def rgba(picture):
    _, height, width, _ = picture.pixels.shape
    data = np.pad(picture.pixels[0], ((0, 0), (0, 0), (0, 1)), constant_values=255)
    return {"data": data.reshape(-1).tolist(), "width": width, "height": height}


@pytest.fixture(scope="module")
def exact(own_home):
    return assembled(TINY, quant="none", threads=1)


@pytest.fixture(scope="module")
def quantized_site(wasm_modules, tmp_path_factory):
    return write_site(Settings(model=TINY_GGUF, threads=1), tmp_path_factory.mktemp("quantized")).path


@pytest.mark.parametrize(("isolated", "threads"), [(False, 1), (True, 3)])
def test_logits_are_those_of_transformers_with_threads_and_without(in_worker, tiny_site, isolated, threads):
    model = transformers.AutoModelForImageTextToText.from_pretrained(TINY, dtype=torch.float32)
    expected = model(torch.tensor([TOKENS])).logits[0, -4:].detach().numpy()
    result = in_worker(tiny_site, LAST_LOGITS, [TOKENS, {"threads": 3}], isolated)
    assert result["threads"] == threads
    assert result["kernels"] != "plain"
    assert_close(np.array(result["logits"]), expected, 1e-4)


@pytest.mark.parametrize("kernels", KERNELS)
def test_each_module_runs_a_quantized_model_as_the_native_core_does(in_worker, quantized_site, kernels):
    native = assembled(TINY_GGUF, threads=1)
    tokens = native.preparer.prompter.encode("<|im_start|>user\n" + FILLER * 20)[:300]
    result = in_worker(quantized_site, LAST_LOGITS, [tokens, {"kernels": kernels}])
    assert result["kernels"] == kernels
    assert_close(np.array(result["logits"]), native_logits(native, tokens), 0.02)


def test_a_browser_without_relaxed_simd_takes_the_plain_module_and_one_without_simd_is_told(in_worker, tiny_site):
    function = """async ({ manifest, read, openMachine }) => {
      const outcomes = [];
      for (const known of [["plain"], []]) {
        const unknown = manifest.machine.modules.filter(({ name }) => !known.includes(name)).map(({ piece }) => piece);
        const spoiled = async (piece) => (await read(piece)).subarray(0, unknown.includes(piece) ? -1 : undefined);
        outcomes.push(await openMachine(manifest, spoiled).then((machine) => machine.kernels, (error) => error.code));
      }
      return outcomes;
    }"""
    assert in_worker(tiny_site, function) == ["plain", "browser"]


def test_an_adapter_is_applied(in_worker, wasm_modules, exact, tmp_path):
    write_site(Settings(model=TINY, adapter=ADAPTER, quant="none", threads=1), tmp_path, vision=False)
    logits = np.array(in_worker(tmp_path, LAST_LOGITS, [TOKENS[:20], {}])["logits"])
    assert_close(logits, native_logits(assembled(TINY, adapter=ADAPTER, quant="none", threads=1), TOKENS[:20]), 1e-4)
    assert np.abs(logits - native_logits(exact, TOKENS[:20])).max() > 0.1


def test_experts_and_an_untied_embedding_give_the_logits_of_transformers(in_worker, wasm_modules, tmp_path):
    folder = random_experts(tmp_path / "experts")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    write_site(Settings(model=folder, quant="none", threads=1), tmp_path / "site")
    logits = np.array(in_worker(tmp_path / "site", LAST_LOGITS, [TOKENS[:20], {}])["logits"])
    assert_close(logits, model(torch.tensor([TOKENS[:20]])).logits[0, -4:].detach().numpy(), 1e-4)


def test_pictures_get_the_native_embeddings_and_positions_however_the_prompt_is_cut(in_worker, tiny_site, exact):
    rng = np.random.default_rng(0)
    wide, tall = (Picture(rng.integers(0, 256, (1, *size, 3), np.uint8)) for size in ((192, 384), (96, 32)))
    tower = exact.tower.get()
    embeddings = {picture: encoded(tower, picture) for picture in (wide, tall)}
    function = """async ({ open }, [tokens, placed]) => {
      const machine = await open();
      const pictures = [];
      for (const [start, image] of placed) pictures.push({ start, picture: await machine.encode(image) });
      machine.feed(tokens.slice(0, 30), { pictures });
      const inside = machine.save();
      machine.feed(tokens.slice(30, 90), { pictures });
      machine.restore(inside);
      return [[...pictures[0].picture.embeddings], [...machine.logits(tokens.slice(30), { pictures })]];
    }"""
    placed = [(5, wide), (80, tall)]
    first, logits = in_worker(tiny_site, function, [TOKENS[:95], [(start, rgba(picture)) for start, picture in placed]])
    assert_close(np.array(first).reshape(wide.num_tokens, -1), embeddings[wide], 1e-4)
    expected = native_logits(exact, TOKENS[:95], 1, PromptPictures(tower, placed, 95), embeddings)
    assert_close(np.array([logits]), expected, 1e-4)


def test_the_quantized_tower_is_the_native_one_and_survives_a_cancelled_picture(in_worker, quantized_site):
    picture = Picture(np.random.default_rng(1).integers(0, 256, (1, 64, 96, 3), np.uint8))
    function = """async ({ open }, image) => {
      const machine = await open();
      const first = await machine.encode(image);
      const stopper = new AbortController();
      const cancelled = machine.encode(image, stopper.signal).catch((reason) => reason);
      stopper.abort("enough");
      return [[...first.embeddings], await cancelled, [...(await machine.encode(image)).embeddings]];
    }"""
    first, reason, again = in_worker(quantized_site, function, rgba(picture))
    assert (reason, again) == ("enough", first)
    assert_close(np.array(first).reshape(6, -1), encoded(assembled(TINY_GGUF, threads=1).tower.get(), picture), 0.01)


def test_a_restored_sequence_goes_on_as_if_nothing_had_come_between(in_worker, quantized_site):
    function = """async ({ open }, tokens) => {
      const machine = await open();
      machine.feed(tokens.slice(0, 250));
      const early = machine.save();
      const expected = [...machine.logits(tokens.slice(250, 260))];
      const late = machine.save();
      machine.restore(early);
      machine.feed(tokens.slice(0, 20));
      machine.restore(early);
      const restored = [...machine.logits(tokens.slice(250, 260))];
      const dropped = [early.dropped, late.dropped];
      machine.restore(null);
      machine.feed(tokens.slice(0, 250));
      return [dropped, expected, restored, [...machine.logits(tokens.slice(250, 260))]];
    }"""
    dropped, expected, restored, afresh = in_worker(quantized_site, function, TOKENS)
    assert dropped == [False, True]
    assert expected == restored == afresh


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 4, "top_k": 5, "presence_penalty": 3, "frequency_penalty": 1, "repetition_penalty": 1.3},
        {"temperature": 3, "top_p": 0.9, "min_p": 0.01, "presence_penalty": -2},
    ],
)
def test_tokens_are_drawn_as_the_native_sampler_draws_them(in_worker, quantized_site, options):
    function = """async ({ open }, [token, uniforms, sampling]) => {
      const machine = await open();
      const counts = new Map();
      return uniforms.map((uniform) => {
        const before = machine.save();
        const logits = [...machine.logits([token])];
        machine.restore(before);
        machine.drop(before);
        const banned = [logits.indexOf(Math.max(...logits))];
        token = machine.next([token], { ...sampling, uniform, counts, banned });
        counts.set(token, (counts.get(token) ?? 0) + 1);
        return [logits, token];
      });
    }"""
    sampling = Sampling(seed=7, **options)
    generator = random.Random(sampling.seed)
    steps = in_worker(quantized_site, function, [300, [generator.random() for _ in range(24)], sampling.model_dump()])
    num_tokens = json.loads((quantized_site / "model.json").read_bytes())["machine"]["text"]["num_tokens"]
    sampler = Sampler(sampling)
    for row, token in steps:
        logits = np.array(row, np.float32)
        logits[logits.argmax()] = -np.inf
        assert sampler.choose(logits[:num_tokens]) == token
        sampler.record(token)


def test_too_little_memory_is_named_when_loading_and_when_a_chat_grows(in_worker, tiny_site):
    function = """async ({ open, manifest }) => {
      const fault = ({ code, message }) => [code, message];
      manifest.machine.most_bytes = 5e6;
      const loading = await open().catch(fault);
      manifest.machine.most_bytes = 30e6;
      const machine = await open();
      try {
        for (;;) machine.save();
      } catch (error) {
        return [loading, fault(error), machine.broken];
      }
    }"""
    loading, growing, broken = in_worker(tiny_site, function)
    assert loading == growing
    assert loading[0] == "memory"
    assert "Close other tabs" in loading[1]
    assert broken


def test_addresses_past_2_gb_are_not_taken_for_negative_ones(in_worker, quantized_site):
    function = """async ({ open, manifest: { machine: description } }, tokens) => {
      const reply = async () => {
        const machine = await open({ threads: 2 });
        const image = { data: new Uint8Array(4 * 32 * 32).fill(200), width: 32, height: 32 };
        const pictures = [{ start: 1, picture: await machine.encode(image) }];
        const token = machine.next(tokens, { temperature: 0, top_k: 0, top_p: 1, min_p: 0, uniform: 0 }, { pictures });
        const logits = [...machine.logits([token])];
        machine.close();
        return logits;
      };
      const low = await reply();
      const { text, vision } = description;
      text.buffers.push([text.buffers.length + vision.buffers.length + 1, 2.2e9]);  // never touched
      description.most_bytes += 2.2e9;
      return [low, await reply()];
    }"""
    low, high = in_worker(quantized_site, function, TOKENS[:8], isolated=True)
    assert low == high


def test_freed_memory_is_used_again_whatever_the_order(in_worker, tiny_site):
    function = """async ({ manifest, read, origin }) => {
      const { startModule } = await import(`${origin}/machine/module.js`);
      const { Core } = await import(`${origin}/machine/core.js`);
      const core = new Core(await startModule({ ...manifest.machine, most_bytes: 8e6 }, read, {}), 0);
      core.exports.start(1);
      let seed = 1;
      const random = (below) => (seed = (seed * 48271) % 0x7fffffff) % below;
      const held = Array.from({ length: 32 }, () => core.allocate(0));
      let faults = 0;
      for (let round = 0; round < 2000; round++) {
        const place = random(held.length);
        faults += core.bytes(held[place]).some((byte) => byte !== place + 1);
        core.free(held[place]);
        held[place] = core.allocate(random(3) ? random(300) : random(60000));
        faults += core.bytes(held[place]).some((byte) => byte !== 0);
        core.bytes(held[place]).fill(place + 1);
      }
      return faults;
    }"""
    assert in_worker(tiny_site, function) == 0


def test_a_bad_token_a_short_piece_and_another_interface_are_errors(in_worker, tiny_site):
    function = """async ({ open, manifest, read, openMachine }) => {
      const fault = ({ code, message }) => `${code}: ${message}`;
      const badToken = await open().then((machine) => machine.feed([1e6])).catch(fault);
      const [last] = manifest.machine.text.pieces.slice(-1);
      const short = async (piece) => (await read(piece)).subarray(piece === last ? 1 : 0);
      const shortPiece = await openMachine(manifest, short).catch(fault);
      manifest.machine.interface += 1;
      return [badToken, shortPiece, await open().catch(fault)];
    }"""
    bad_token, short_piece, other = in_worker(tiny_site, function)
    assert bad_token.startswith("internal: The model failed: no such row")
    assert short_piece.startswith("damaged:")
    assert other.startswith("outdated:")
