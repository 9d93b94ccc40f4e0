"""Images, video and documents through the real model, and against transformers."""

import base64
import json
import shutil
import subprocess
import sys

import gguf
import httpx
import numpy as np
import pytest
import torch
import transformers
from helpers import (
    DATA,
    MMPROJ,
    TINY,
    TINY_GGUF,
    assembled,
    assert_close,
    cli,
    parts_of,
    read_lines,
    rewrite_gguf,
    serving,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

import qwenlet
from qwenlet.chat.options import Options
from qwenlet.core.vision import Picture
from qwenlet.engine.pictures import PromptPictures
from qwenlet.engine.request import Listener, Request
from qwenlet.media.sizing import fitted

CASES = [case for case in read_lines("tiny-qwen35.expected.jsonl") if isinstance(case["messages"][0]["content"], list)]
LIMITS = ["--image-tokens", 16, "--video-tokens", 16]  # an mmproj file does not carry the tiny model's
RED, BLUE = DATA / "media/red-left.png", DATA / "media/blue-bottom.jpg"
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
each_model = pytest.mark.parametrize("model", [TINY, TINY_GGUF], ids=["safetensors", "gguf"])


def unpack(case):
    media, text = case["messages"][0]["content"]
    return media["type"], DATA / media[media["type"]], text["text"]


def about(*sources, question="What is in the picture?", kind="image"):
    return [{"role": "user", "content": [*({"type": kind, kind: source} for source in sources), question]}]


@each_case
@each_model
def test_expected_replies_through_the_command(model, case):
    kind, path, question = unpack(case)
    flags = LIMITS if model == TINY_GGUF else []
    reply = json.loads(
        cli("run", "-m", model, f"--{kind}", path, *flags, "--temperature", 0, "--json", question).stdout
    )
    assert (reply["content"], reply["usage"]["prompt_tokens"]) == (case["raw"], case["prompt_tokens"])


@each_model
def test_expected_replies_through_each_client(model):
    import anthropic
    import ollama
    import openai

    with serving(*LIMITS, model=model) as server:
        gpt, claude = (
            openai.OpenAI(base_url=f"{server.url}/v1", api_key="-"),
            anthropic.Anthropic(base_url=server.url, api_key="-"),
        )
        for case in CASES:
            kind, path, question = unpack(case)
            data = base64.b64encode(path.read_bytes()).decode()
            url = f"data:{kind}/any;base64,{data}"

            def user(part, text_type="text", question=question):
                return [{"role": "user", "content": [part, {"type": text_type, "text": question}]}]

            answers = [
                gpt.chat.completions.create(
                    model="m", temperature=0, messages=user({"type": f"{kind}_url", f"{kind}_url": {"url": url}})
                )
                .choices[0]
                .message.content,
                gpt.responses.create(
                    model="m", temperature=0, input=user({"type": f"input_{kind}", f"{kind}_url": url}, "input_text")
                ).output_text,
                claude.messages.create(
                    model="m",
                    max_tokens=99,
                    extra_body={"temperature": 0},
                    messages=user({"type": kind, "source": {"type": "base64", "data": data}}),
                )
                .content[0]
                .text,
                ollama.Client(server.url).generate("m", question, images=[path], options={"temperature": 0}).response,
            ]
            assert answers == [case["raw"]] * 4


def test_the_server_reads_only_what_its_operator_allows(url, tmp_path):
    def post(base, source):
        body = {"messages": about(str(source)), "temperature": 0, "image_tokens": 16}
        return httpx.post(f"{base}/v1/chat/completions", json=body, timeout=30).text

    assert "--allow-media-dir" in post(url, RED) and "--allow-media-urls" in post(url, f"{url}/health")
    shutil.copy(RED, tmp_path / "red.png")
    (tmp_path / "link.jpg").symlink_to(BLUE)
    with serving("--allow-media-dir", tmp_path, "--allow-media-urls") as server:
        assert "A red disc at the left." in post(server.url, (tmp_path / "red.png").as_uri())
        assert all(
            "may not be read" in post(server.url, path)
            for path in (RED, tmp_path / "link.jpg", tmp_path / ".." / "absent")
        )
        assert "cannot be read as JPEG" in post(server.url, f"{url}/health") and "404" in post(
            server.url, f"{url}/absent"
        )


def test_ollama_s_single_file_and_a_named_mmproj(tmp_path):
    def with_vision(tensors):
        for name, tensor in load_file(TINY / "model.safetensors").items():
            values = tensor.float().numpy()
            name = (
                name.replace("model.visual", "v")
                .replace("blocks", "blk")
                .replace("attn.proj", "attn_out")
                .replace(".proj", "")
            )
            if "attn.qkv" in name:
                tensors |= {
                    name.replace("attn.qkv", f"attn_{p}"): (x, gguf.GGMLQuantizationType.F32)
                    for p, x in zip("qkv", np.split(values, 3))
                }
            elif name.startswith("v."):
                tensors[name] = (
                    values.reshape(-1, 2, 16, 16) if values.ndim == 5 else values,
                    gguf.GGMLQuantizationType.F32,
                )
        return tensors

    single = rewrite_gguf(TINY_GGUF, tmp_path / "blob", {"qwen35.vision.attention.head_count": 2}, with_vision)
    alone = shutil.copy(TINY_GGUF, tmp_path)
    for path, more in ((single, {}), (alone, {"mmproj": MMPROJ})):
        with qwenlet.load(path, **more) as model:
            assert model.chat(about(RED), temperature=0, image_tokens=16).content == "A red disc at the left."
    with qwenlet.load(alone) as model, pytest.raises(qwenlet.Error, match=r"no vision tower.*--mmproj"):
        model.chat(about(RED))


def test_a_model_without_a_tower_says_so(smollm2):
    with pytest.raises(qwenlet.Error, match="has no vision tower"):
        smollm2.chat(about(RED))


def test_exact_vision_runs_only_the_tower_in_full_precision():
    picture = Picture(np.asarray(Image.open(RED).convert("RGB").resize((128, 96)))[None])

    def embeddings(**settings):
        steps = assembled(TINY, **settings).tower.get().encode(picture)
        with pytest.raises(StopIteration) as finished:
            for _ in range(1000):
                next(steps)
        return finished.value.value

    exact = embeddings(quant="none")
    assert np.array_equal(embeddings(quant="q8_0", exact_vision=True), exact)
    assert 0 < np.linalg.norm(embeddings(quant="q8_0") - exact) < 0.01 * np.linalg.norm(exact)


def test_media_is_neither_encoded_nor_read_twice_and_never_confused(tmp_path):
    other = Image.open(RED).convert("RGB").transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    with qwenlet.load(TINY, cache_dir=tmp_path) as model:
        encoder, first = parts_of(model).engine.encoder, model.chat(about(RED), temperature=0)
        assert model.chat(about(other), temperature=0).content == "A red disc at the right."
        assert model.chat(about(RED.read_bytes(), question="Hi."), max_tokens=1).usage.cached_tokens > 16
        model.chat([{"role": "system", "content": "Another start."}, *about(RED, other)], max_tokens=1)
        assert encoder.num_encoded == 2
    with qwenlet.load(TINY, cache_dir=tmp_path) as model:
        again = model.chat(about(RED), temperature=0)
        assert (
            again.content == first.content
            and again.usage.cached_tokens > 30
            and parts_of(model).engine.encoder.num_encoded == 0
        )


def pictures_in(prompt, parts):
    return PromptPictures(parts.tower.get(), prompt.pictures, len(prompt.ids))


def test_encoding_does_not_stall_a_stream():
    parts = assembled(TINY, speculate=False)
    prompt = parts.preparer.prompt(about(Image.new("RGB", (999, 999))), Options(image_tokens=999))
    stream = Request([1, 2], Scores(), max_tokens=99)
    looking = Request(prompt.ids, Scores(), max_tokens=1, pictures=pictures_in(prompt, parts))
    parts.engine.submit(stream, looking)
    for step in range(1, 20):
        parts.engine.step()
        assert len(stream.listener.generated) == step and not looking.listener.generated


class Scores(Listener):
    def __init__(self):
        self.rows = []
        self.generated = []

    def on_logits(self, logits):
        self.rows.append(logits.copy())

    def on_token(self, token):
        self.generated.append(token)

    def steer(self, logits):
        self.last = logits.copy()
        return super().steer(logits)


def reference_inputs(folder, ids, images, video):
    """transformers' video processor needs torchvision, so frames go through its image processor and are paired here."""
    processor, config = (
        Qwen2VLImageProcessorPil.from_pretrained(folder),
        transformers.AutoConfig.from_pretrained(folder),
    )
    ids = torch.tensor([ids])
    inputs = {
        "input_ids": ids,
        "mm_token_type_ids": (ids == config.image_token_id) + 2 * (ids == config.video_token_id),
    }
    if images:
        inputs |= processor(images, return_tensors="pt")
    if video:
        frames = processor(
            [Image.fromarray(frame) for pair in video for frame in pair.pixels], do_resize=False, return_tensors="pt"
        )
        pairs = frames["pixel_values"].reshape(len(video), 2, -1, 3, 2, 256)[:, :, :, :, 0].permute(0, 2, 3, 1, 4)
        inputs |= {
            "pixel_values_videos": pairs.reshape(-1, 1536),
            "video_grid_thw": frames["image_grid_thw"][:1] * torch.tensor([len(video), 1, 1]),
        }
    return inputs


@pytest.mark.slow
@pytest.mark.parametrize("size", ["0.8B", "9B"])
def test_logits_with_the_released_towers(size, tmp_path):
    """The towers keep their widths and heads. The text model is the 0.8B's, and both are cut short."""
    shutil.copytree(DATA / "tools", tmp_path / "tools")
    shutil.copytree(DATA / "qwen35", tmp_path / "qwen35")
    config, tower = (json.loads((DATA / f"qwen35/release/{name}/config.json").read_text()) for name in ("0.8B", size))
    config["vision_config"] = tower["vision_config"] | {"out_hidden_size": 1024, "depth": 3}
    (tmp_path / "qwen35/release/0.8B/config.json").write_text(json.dumps(config))
    subprocess.run(
        [sys.executable, tmp_path / "tools/make_model.py", "0.8B", folder := tmp_path / "model", "--layers", "4"],
        check=True,
    )
    reference = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    service, rng = assembled(folder, quant="none"), np.random.default_rng(0)
    wide, tall = (Image.fromarray(rng.integers(0, 256, (*shape, 3), np.uint8)) for shape in ((390, 570), (300, 100)))
    for images, messages in [
        ([wide], about(wide)),
        ([tall, tall.rotate(90, expand=True)], None),
        ([], about(DATA / "media/red-to-blue.mp4", kind="video")),
    ]:
        prompt = service.preparer.prompt(messages or about(*images), Options(video_tokens=60))
        request = Request(
            prompt.ids, scores := Scores(), max_tokens=3, pictures=pictures_in(prompt, service), score=True
        )
        service.engine.submit(request)
        while service.engine.busy:
            service.engine.step()
        video = [] if images else [picture for _, picture in prompt.pictures]
        with torch.no_grad():
            expected = (
                reference(**reference_inputs(folder, prompt.ids + scores.generated[:2], images, video))
                .logits[0]
                .numpy()
            )
        print(f"off by {np.abs(np.vstack(scores.rows) - expected[:-2]).max() / np.ptp(expected):.1e} of the range")
        assert_close(np.vstack(scores.rows), expected[:-2])
        assert_close(scores.last, expected[-1, : len(scores.last)])
    shutil.rmtree(folder)


@settings(max_examples=2000)
@given(st.integers(1, 9000), st.integers(1, 9000), st.sampled_from([(4096, 16384), (65536, 1 << 20), (65536, 1 << 24)]))
def test_sizes_equal_the_reference_s(width, height, pixels):
    try:
        expected = smart_resize(height, width, 32, *pixels)[::-1]
    except ValueError:
        with pytest.raises(qwenlet.Error, match="200 times"):
            fitted(width, height, pixels)
    else:
        assert fitted(width, height, pixels) == expected
