"""The scripts' tokenizer, prompts, parser, steering and pictures give what the Python that they follow gives."""

import base64
import io
import json
import lzma
import random
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from file_host import serve
from helpers import DATA, WEATHER, read_lines
from PIL import ExifTags, Image

import qwenlet
import qwenlet.site
from qwenlet.chat.generation import Generation
from qwenlet.chat.options import Options
from qwenlet.chat.preparer import RequestPreparer
from qwenlet.chat.prompt import PromptBuilder
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.core.vision import VisionCheckpoint
from qwenlet.hub.names import ALIASES
from qwenlet.hub.presets import Preset
from qwenlet.hub.versions import Repo
from qwenlet.media.images import read_image
from qwenlet.media.sizing import PictureLimits, fitted, tokens_for_detail
from qwenlet.site.chat_settings import SAMPLING, chat_settings, chat_tokenizer

CALL = "async ([name, data]) => JSON.stringify(await (await import('./parts.js'))[name](...JSON.parse(data)))"
CONTEXT = 32768
WORDS = [
    *("Hello", " world", "It's", "I'LL", " don't", "12345", "3.14", "٣٤", "²", " ", "   ", "\n", "\n\n", "\t", "\r\n"),
    *(
        "naïve",
        "e\u0301",
        "日本語",
        "नमस्ते",
        "Привет",
        "🌏",
        "👩‍👩‍👧",
        '"',
        "'",
        "\\",
        "{a: [1]}",
        "__proto__",
        "$&",
        "!?",
    ),
    *("<|im_end|>", "<|im_start|>", "<|endoftext|>", "<|image_pad|>", "<", "<|im_", "end|>", "<think>", "</think>"),
    *("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", " /no_think", "a/think"),
]
ODD_WORDS = [
    "\x85",
    "\ufeff",
    "\xa0",
    "\x00",
    "\x1c",
    "\ud800",
    "\ufdd0",
    "\ufdd1",
    "\ufdd2",
    "'ſ",
    "ab" * 300,
    "=" * 200,
]


def text_from(rng, words=WORDS, most=6):
    return "".join(rng.choices(words, k=rng.randint(0, most)))


def variant(tiny, prompter, config, **preset):
    """The tiny model with another tokenizer, chat format or preset, as far as preparing a request goes."""
    preparer = RequestPreparer(config, prompter, tiny._loaded.preparer.attachments, {}, lambda request: None)
    return SimpleNamespace(preparer=preparer, tokenizer=prompter.tokenizer, preset=Preset(name="", model="", **preset))


@pytest.fixture(scope="module")
def models(tiny, smollm2):
    config = replace(tiny._loaded.facts.config, context=CONTEXT)
    with Repo(ALIASES["smollm3"]).updating() as (latest, _):
        spec, template = (latest.fetch(name).read_text("utf-8") for name in ("tokenizer.json", "chat_template.jinja"))
    template = template.replace("%d %B %Y", "1 May")  # lest midnight fall between the two sides
    smollm3 = Tokenizer.from_json(json.loads(spec), {}, None, "<|im_end|>", [], False)
    spec = json.loads(lzma.decompress((DATA / "qwen35/tokenizer.json.xz").read_bytes()))
    qwen = Tokenizer.from_json(spec, {}, None, "<|im_end|>", [], True)
    small = tiny._loaded.tokenizer
    own = (DATA / "tiny-qwen35/chat_template.jinja").read_text("utf-8")
    examples = [{"role": "user", "content": "2"}, {"role": "assistant", "content": "two"}]
    other = replace(config, architecture="smollm3")
    return {
        "qwen": variant(tiny, PromptBuilder(qwen, config, own, False), config),
        "tiny": variant(tiny, PromptBuilder(small, config, own, False), config),
        "preset": variant(tiny, PromptBuilder(small, config, own, False), config, system="Spell.", messages=examples),
        "own-template": variant(tiny, PromptBuilder(small, config, own, True), config),
        "base": variant(tiny, PromptBuilder(small, config, None, False), config),
        "smollm2": smollm2._loaded,
        "smollm3": variant(tiny, PromptBuilder(smollm3, other, template, False), other),
    }


@pytest.fixture(scope="module")
def folder(models, tmp_path_factory):
    folder = shutil.copytree(Path(qwenlet.site.__file__).with_name("web"), tmp_path_factory.mktemp("parts") / "web")
    shutil.copy(Path(__file__).with_name("parts.js"), folder)
    (folder / "index.html").write_text("<!doctype html>")
    vision = {"image_pixels": VisionCheckpoint.image_pixels, "most_tokens": 16384}
    for name, model in models.items():
        manifest = {"context": CONTEXT, "vision": vision, "chat": chat_settings(model)}
        (folder / f"{name}.json").write_text(json.dumps(manifest))
        (folder / f"{name}.bin").write_bytes(chat_tokenizer(model))
    return folder


@pytest.fixture(scope="module")
def call(context, folder):
    """Calls a function of parts.js."""
    with serve(folder) as host, context.new_page() as page:
        page.goto(host.url)
        yield lambda name, *arguments: json.loads(page.evaluate(CALL, [name, json.dumps(arguments)]))


@pytest.mark.parametrize("name", ["qwen", "smollm2", "smollm3"])
def test_token_ids_are_python_s(call, models, name):
    rng = random.Random(1)
    texts = [text_from(rng, WORDS + ODD_WORDS, 12) for _ in range(300)] + [(DATA / "README.md").read_text("utf-8")]
    tokenizer = models[name].tokenizer
    tokenizer.build_index()
    for text, found in zip(texts, call("encode", name, texts), strict=True):
        assert found == [tokenizer.encode(tokenizer.quote(text, markup)) for markup in (False, True)], ascii(text)


def random_message(rng):
    role = rng.choice(["system", "developer", "user", "user", "user", "assistant", "assistant", "tool", "tool"])
    message = {"role": role, "content": text_from(rng), "name": rng.choice(["Ann", "Bo", None, None])}
    if rng.random() < 0.3:
        message["content"] = [{"type": "text", "text": text_from(rng, most=2)} for _ in range(rng.randint(0, 3))]
    if role == "tool":
        message["tool_call_id"] = rng.choice("abc")
    if role == "assistant" and rng.random() < 0.5:
        message["reasoning_content"] = text_from(rng)
    if role == "assistant" and rng.random() < 0.5:
        arguments = {f"k{text_from(rng, most=1)}": rng.choice([text_from(rng), 3, 0.5, [text_from(rng), {"a": None}]])}
        spelled = [arguments, json.dumps(arguments | {"flag": True, "none": None}), '{"cut', None]
        message["tool_calls"] = [{"id": id, "function": {"name": "f", "arguments": rng.choice(spelled)}} for id in "ba"]
    return message


def random_chat(rng):
    described = {"name": "f", "description": text_from(rng), "parameters": {"properties": {"a": {"default": True}}}}
    options = {
        "tools": rng.choice([None, None, WEATHER, [described, *WEATHER]]),
        "think": rng.choice([None, True, False]),
        "continue_reply": rng.random() < 0.3,
        "temperature": rng.choice([None, 0, 0.5]),
        "presence_penalty": rng.choice([None, None, 1]),
    }
    return [
        [*(random_message(rng) for _ in range(rng.randint(0, 6))), {"role": "user", "content": "?"}][
            : rng.randint(1, 7)
        ],
        options,
    ]


@pytest.mark.parametrize("name", ["tiny", "preset", "own-template", "base", "smollm2", "smollm3"])
def test_prompts_and_sampling_are_python_s(call, models, name):
    rng = random.Random(2)
    model = models[name]
    chats = []
    expected = []
    for messages, options in (random_chat(rng) for _ in range(120)):
        prepared = model.preparer.chat(model.preset.conversation(messages), Options.of(options))
        if prepared.prompt.ids:
            chats.append([messages, options])
            expected.append(prepared)
    for chat, prepared, found in zip(chats, expected, call("prepare", name, chats), strict=True):
        assert model.tokenizer.decode(found["ids"]) == model.tokenizer.decode(prepared.prompt.ids), chat
        assert found.pop("sampling") == prepared.sampling.model_dump(include=set(SAMPLING))
        assert found == {key: getattr(prepared.prompt, key) for key in found} | {"marks": list(prepared.prompt.marks)}


def parsed_by_python(raw, tools, thinking, finish):
    reply = qwenlet.parse_reply(raw, tools, thinking, finish)
    calls = [[each.name, each.arguments] for each in reply.tool_calls]
    parts = {"reasoning": reply.reasoning, "content": reply.content, "calls": calls}
    return parts | {"finish_reason": reply.finish_reason, "addsUp": True}


def assert_parsed_alike(call, outputs):
    for (pieces, *settings), found in zip(outputs, call("parse", outputs), strict=True):
        assert json.dumps(found) == json.dumps(parsed_by_python("".join(pieces), *settings)), (pieces, settings)


def tool(**properties):
    return [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": properties}}}]


def test_output_from_real_use_is_read_as_in_python(call):
    cases = read_lines("cases/tool_output.jsonl")
    outputs = [
        [pieces, c["tools"], c["thinking"], c["finish"]] for c in cases for pieces in ([c["raw"]], list(c["raw"]))
    ]
    assert_parsed_alike(call, outputs)


def test_any_output_is_read_as_in_python_however_it_is_split(call):
    fragments = [
        *("<tool_call>", "</tool_call>", "<function=f>", "<function=g>", "</function>", "</parameter>", "<think>"),
        *("<parameter=a>", "<parameter=b>", '<parameter name="b">', "<parameter=__proto__>", "</think>", "\n", "\n"),
        *("\n", " ", "7", "🌏", '{"name": "f", "arguments": {"b": "1"}}', "<tool_", "<", 'é"\\', "{", '{"a": "x\ny"}'),
        "<tool_call>\n<function=f>\n<parameter=a>\n",
    ]
    rng = random.Random(3)
    outputs = []
    for _ in range(2000):
        raw = text_from(rng, fragments, 24)
        size = rng.randint(1, 30)
        pieces = [raw[start : start + size] for start in range(0, len(raw), size)]
        tools = tool(a={"type": "string"}, b={"type": "integer"}) if rng.random() < 0.9 else []
        outputs.append([pieces, tools, rng.random() < 0.5, rng.choice(["stop", "length"])])
    assert_parsed_alike(call, outputs)


def test_arguments_get_the_types_that_python_gives_them(call):
    schemas = [
        *(
            {"type": name}
            for name in ("string", "integer", "number", "boolean", "array", "object", "int", "any", "odd")
        ),
        *({}, True, {"type": ["string", "null"]}, {"type": "integer", "nullable": True}, {"items": {}}, {"const": 3}),
        *({"$ref": "#/properties/other"}, {"enum": ["3", True]}, {"anyOf": [{"type": "boolean"}, {"type": "array"}]}),
        *(
            {"allOf": [{"type": "number"}, {"type": "integer"}]},
            {"oneOf": [{"properties": {"x": {}}}, {"const": None}]},
        ),
    ]
    texts = ["3", " -3.5 ", "true", "False", "None", "none", "null", "", "NaN", "1e999", "007", '"3"', "word", "[" * 99]
    texts += ["[1, 2]", "['a\\'b', None, \"True\",]", "{'x': True}", '{"x": [1.5]}']
    raw = "<tool_call>\n<function=f>\n<parameter=a>\n{}\n</parameter>\n</function>\n</tool_call>"
    tools = [tool(a=schema, other={"type": "integer"}) for schema in schemas] + [tool(), tool(b={})]
    assert_parsed_alike(call, [[[raw.format(text)], each, False, "stop"] for each in tools for text in texts])

    (long,) = call("parse", [[[raw.format("12345678901234567891")], tool(a={"type": "integer"}), False, "stop"]])
    assert long["calls"] == [["f", {"a": "12345678901234567891"}]]  # a number would lose its last digits


def generated_by_python(model, question, options, wanted):
    prepared = model.preparer.chat(question, Options.of(options))
    generation = Generation(model.tokenizer, prepared, lambda event: None)
    wanted = iter(wanted)
    for _ in range(prepared.max_tokens):
        forced = generation.steer(np.zeros(model.tokenizer.num_tokens, np.float32)).forced
        if generation.on_token(next(wanted, min(model.tokenizer.end_ids)) if forced is None else forced):
            generation.on_finish("stop", None)
            return generation.reply
    generation.on_finish("length", None)
    return generation.reply


def without_times_and_ids(reply):
    usage = {name: count for name, count in reply["usage"].items() if name.endswith("tokens")}
    calls = [[each["name"], each["arguments"]] for each in reply["tool_calls"]]
    return {
        name: reply[name] for name in ("content", "reasoning", "finish_reason", "stop", "thinking_cut", "answer_cut")
    } | {"usage": usage, "calls": calls}


@pytest.mark.parametrize("name", ["tiny", "smollm3"])
def test_budgets_stop_strings_and_loops_end_a_reply_as_in_python(call, models, name):
    rng = random.Random(4)
    model = models[name]
    loop = "Let me see, 日本. " * 100
    fragments = ["<think>", "\n</think>\n\n", "One, two. ", "🌏", "\n", "<|im_start|>", "end", loop]
    fragments.append(
        "<tool_call>\n<function=get_weather>\n<parameter=city>\nOne\n</parameter>\n</function>\n</tool_call>"
    )
    scripts = [["Hi", {"think": think}, model.tokenizer.encode("<think>" * think + loop)] for think in (False, True)]
    for _ in range(60):
        options = {
            "think": rng.random() < 0.6,
            "think_budget": rng.choice([None, None, -1, 0, 5]),
            "max_tokens": rng.choice([1, 9, 40, 900, 900]),
            "stop": rng.choice([None, None, "\n", ["two. One", "ne", "", "🌏e"]]),
            "loop_guard": rng.choice([None, None, False]),
            "tools": rng.choice([None, WEATHER]),
        }
        scripts.append([rng.choice(["Hi", "Hi", loop]), options, model.tokenizer.encode(text_from(rng, fragments, 8))])
    replies = call("generate", name, scripts)
    for script, reply in zip(scripts, replies, strict=True):
        assert without_times_and_ids(reply) == without_times_and_ids(asdict(generated_by_python(model, *script))), (
            script[:2]
        )
    assert {reply["thinking_cut"] for reply in replies} == {None, "budget", "repetition"}
    assert any(reply["answer_cut"] for reply in replies) and any(reply["stop"] for reply in replies)


def test_pictures_get_the_sizes_that_python_gives_them(call):
    rng = random.Random(5)
    sides = [30, 48, 80, 112, 333, 1080, 1200, 4032]
    details = [None, None, "low", "high", "original"]
    pictures = [[*rng.choices(sides, k=2), rng.choice([None, 4, 16, 2000]), rng.choice(details)] for _ in range(300)]
    for (width, height, tokens, detail), found in zip(pictures, call("sizes", "tiny", pictures), strict=True):
        most = tokens_for_detail(detail, tokens, CONTEXT) if detail else tokens
        assert tuple(found) == fitted(width, height, PictureLimits.of(VisionCheckpoint, most, None, None).image_pixels)


@pytest.mark.parametrize(
    "size, mode, kind, orientation, tolerance",
    [
        ((1500, 801), "RGB", "png", 1, 0),  # more than one strip
        ((23, 40), "L", "png", 1, 0),
        ((256, 128), "RGBA", "png", 1, 2),  # a browser rounds twice as it blends; scaling would magnify that
        *(((120, 70), "RGB", "jpeg", orientation, 2) for orientation in (2, 3, 6, 7, 8)),
    ],
)
def test_pictures_get_the_pixels_that_python_gives_them(call, folder, size, mode, kind, orientation, tolerance):
    noise = np.random.default_rng(6).integers(0, 256, (*size[::-1], len(mode)), np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    name = f"{mode}-{orientation}.{kind}"
    Image.fromarray(noise.squeeze()).save(folder / name, exif=exif, subsampling=0)
    bounds = (16384, 32768)
    picture = read_image(io.BytesIO((folder / name).read_bytes()), name, PictureLimits(bounds, bounds, 1))
    height, width, data = call("pixels", name, bounds)
    found = np.frombuffer(base64.b64decode(data), np.uint8).reshape(height, width, 4)[..., :3]
    assert found.shape == picture.pixels[0].shape
    assert np.abs(found.astype(int) - picture.pixels[0]).max() <= tolerance
