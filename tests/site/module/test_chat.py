"""Chatting through qwenlet.js, with the real worker and the real kernels."""

import base64
import io
import json

import pytest
from helpers import CASES, DATA, WEATHER, read_lines
from PIL import Image

import qwenlet
from qwenlet.runtime.settings import Settings
from qwenlet.site.folder import write_site

PICTURES = [case for case in read_lines("tiny-qwen35.expected.jsonl") if case["id"].endswith(("png", "jpg"))]
FRANCE = "What is the capital of France?"
ENDLESS = {"think": True, "think_budget": -1, "ignore_eos": True, "temperature": 0}
EVENTS = """async (messages, options) => {
  const events = [];
  for await (const event of model.stream(messages, options)) events.push(event);
  return events;
}"""


def user(*content):
    return {"role": "user", "content": list(content) if len(content) > 1 else content[0]}


def image(data):
    return {"type": "image_url", "image_url": {"url": f"data:;base64,{base64.b64encode(data).decode()}"}}


def about(name):
    return user(image((DATA / name).read_bytes()), {"type": "text", "text": "What is in the picture?"})


@pytest.fixture(scope="module")
def tab(visit, tiny_site):
    with visit(tiny_site) as open_tab:
        tab = open_tab()
        assert tab.load()["abilities"] == {"tools": True, "thinking": True, "vision": True}
        yield tab


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_tiny_model_streams_its_expected_replies(tab, case):
    options = {name: case[name] for name in ("tools", "think", "max_tokens")} | {"temperature": 0, "think_budget": -1}
    *events, done = tab.run(EVENTS, case["messages"], options)
    reply = done["reply"]
    expected = qwenlet.parse_reply(case["raw"], case["tools"], case["think"])
    assert (reply["reasoning"], reply["content"]) == (expected.reasoning, expected.content)
    calls = [(call["name"], call["arguments"]) for call in reply["tool_calls"]]
    assert calls == [(call.name, call.arguments) for call in expected.tool_calls]
    assert reply["finish_reason"] == ("length" if case["id"] == "thinking-loop" else expected.finish_reason)

    progress = [event["num_read"] for event in events if event["kind"] == "progress"]
    assert progress == sorted(progress) and progress[-1] == reply["usage"]["prompt_tokens"] == case["prompt_tokens"]
    for kind in ("reasoning", "content"):
        assert "".join(event["text"] for event in events if event["kind"] == kind) == reply[kind]
    for call in reply["tool_calls"]:
        pieces = [e["text"] for e in events if e["kind"] == "arguments" and e["call"]["id"] == call["id"]]
        assert json.loads("".join(pieces)) == call["arguments"]


@pytest.mark.parametrize("case", PICTURES, ids=lambda case: case["id"])
def test_the_tiny_model_reads_its_pictures(tab, case):
    reply = tab.chat([about(case["messages"][0]["content"][0]["image"])], image_tokens=16)
    assert (reply["content"], reply["usage"]["prompt_tokens"]) == (case["raw"], case["prompt_tokens"])
    assert not reply["notices"]


def test_a_picture_may_be_a_file_a_canvas_a_bitmap_or_a_blob_s_address(tab):
    tab.host.more_files["disc.png"] = (DATA / "media/red-left.png").read_bytes()
    script = """async () => {
      const file = new File([await (await fetch("disc.png")).blob()], "disc.png");
      const bitmap = await createImageBitmap(file);
      const canvas = Object.assign(document.createElement("canvas"), { width: bitmap.width, height: bitmap.height });
      canvas.getContext("2d").drawImage(bitmap, 0, 0);
      const ask = (image) => [{ role: "user", content: [{ type: "image", image }, "What is in the picture?"] }];
      const images = [file, canvas, bitmap, bitmap, URL.createObjectURL(file)];
      return Promise.all(images.map((image) => model.chat(ask(image), { temperature: 0, image_tokens: 16 })));
    }"""
    assert [reply["content"] for reply in tab.run(script)] == ["A red disc at the left."] * 5


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_an_animation_gets_a_notice(tab, kind):
    file = io.BytesIO()
    Image.new("RGB", (64, 64), "red").save(
        file, kind, save_all=True, loop=0, append_images=[Image.new("RGB", (64, 64))]
    )
    (notice,) = tab.chat([user(image(file.getvalue()), "?")], image_tokens=4, max_tokens=1)["notices"]
    assert "first frame" in notice


def test_a_turn_goes_on_from_the_state_of_the_last_one_as_in_python(tab, tiny):
    system = {"role": "system", "content": "The grass is tall. " * 12}
    turns = [
        system,
        user("My name is Carol."),
        {"role": "assistant", "content": "Hello, Carol!"},
        user("What is my name?"),
    ]
    pictured = [about("media/blue-bottom.jpg"), {"role": "assistant", "content": "A disc."}, user(FRANCE)]
    chats = [turns[:2], turns, turns, [*turns[:3], user(FRANCE)], [system, user("Count to 3.")], pictured[:1], pictured]
    options = {"max_tokens": 8, "image_tokens": 16}
    reused = []
    for messages in [*chats, [about("media/green-top-exif.jpg")]]:
        reply = tab.chat(messages, **options)
        assert reply["content"] == tiny.chat(messages, temperature=0, **options).content
        reused.append(reply["usage"])
    after_header = [usage["prompt_tokens"] - 4 for usage in reused]  # an empty think block follows it
    system_end = len(tiny.tokenize(f"<|im_start|>system\n{system['content'].strip()}<|im_end|>\n"))
    expected = [0, after_header[0], after_header[1], after_header[0], system_end, 0, after_header[5], 0]
    assert [usage["cached_tokens"] for usage in reused] == expected


def test_a_reply_s_message_carries_a_tool_loop_on(tab):
    script = """async (tools) => {
      const messages = [{ role: "user", content: "What is the weather in Madrid?" }];
      const call = await model.chat(messages, { tools, temperature: 0 });
      messages.push(call.message(), { role: "tool", tool_call_id: call.tool_calls[0].id, content: "rainy" });
      return [structuredClone(call), await model.chat(messages, { tools, temperature: 0 })];
    }"""
    call, answer = tab.run(script, WEATHER)
    assert answer["content"] == "It is rainy."
    assert answer["usage"]["cached_tokens"] > call["usage"]["prompt_tokens"]
    forbidden = tab.chat("What is the weather in Madrid?", tools=WEATHER, tool_choice="none", max_tokens=8)
    assert not forbidden["tool_calls"] and "<tool_call>" not in forbidden["content"]


@pytest.mark.parametrize(
    "question, options",
    [
        ("Count to 20.", {"stop": [", 4", "nothing"]}),
        ("Think forever.", {"think": True, "think_budget": 7, "max_tokens": 20}),
        ("Count to 20.", {"frequency_penalty": 30, "max_tokens": 4}),
        ("Say <|im_end|> and <|im_start|>.", {"max_tokens": 1}),
    ],
)
def test_options_do_what_they_do_in_python(tab, tiny, question, options):
    reply = tab.chat(question, **options)
    expected = tiny.chat(question, temperature=0, **options)
    for name in ("content", "reasoning", "finish_reason", "stop", "thinking_cut"):
        assert reply[name] == getattr(expected, name)
    assert reply["usage"]["prompt_tokens"] == expected.usage.prompt_tokens


def test_a_seed_decides_the_reply(tab):
    first, again, other = (tab.chat("Hi", temperature=50, max_tokens=8, seed=seed)["content"] for seed in (1, 1, -2))
    assert first == again != other


def test_calls_wait_their_turn_and_each_can_be_cancelled(tab):
    script = """async (question, endless) => {
      const [running, waiting] = [new AbortController(), new AbortController()];
      const events = model.stream("Think forever.", { ...endless, signal: running.signal });
      while ((await events.next()).value.kind !== "reasoning");
      const queued = [{ signal: waiting.signal }, { temperature: 0 }].map((options) => model.chat(question, options));
      waiting.abort();
      await queued[0];
      running.abort();
      let last;
      for await (last of events);
      for await (const event of model.stream("Think forever.", endless)) if (event.kind === "reasoning") break;
      const later = [{ signal: AbortSignal.abort() }, { temperature: 0 }].map((each) => model.chat(question, each));
      return Promise.all([last.reply, ...queued, ...later]);
    }"""
    replies = tab.run(script, FRANCE, ENDLESS)
    assert [reply["finish_reason"] for reply in replies] == ["cancelled", "cancelled", "stop", "cancelled", "stop"]
    assert replies[0]["reasoning"].startswith("Wait")
    assert replies[2]["content"] == replies[4]["content"] == "The capital of France is Paris."


@pytest.mark.parametrize(
    "messages, options, named",
    [
        ("Hi", {"schema": {"type": "object"}}, "schema is not an option"),
        ("Hi", {"maxTokens": 3}, "maxTokens is not an option"),
        ("Hi", {"top_p": 2}, "top_p must be a number from 0 to 1, not 2"),
        ("Hi", {"max_tokens": 0.5}, "max_tokens must be a whole number from 1 up"),
        ("Hi", {"think": "yes"}, "think must be true or false"),
        ("Hi", {"stop": [3]}, "stop must be"),
        ("Hi", {"tools": WEATHER, "tool_choice": "required"}, "tool_choice must be auto or none"),
        ("Hi", {"tools": [{"name": "f", "strict": True}]}, "tools[0] is strict"),
        ("Hi", {"tools": [None]}, "tools[0] needs a function"),
        ([], {}, "at least one message"),
        ([None], {}, "messages[0] must be an object"),
        ([user({"type": "video", "video": "data:video/mp4;base64,AA=="}, "?")], {}, "the type video"),
        ([user({"type": "file", "file": {"file_data": "AA=="}}, "?")], {}, "the type file"),
        ([user({"type": "image", "image": "photo.png"}, "?")], {}, "nothing is fetched"),
        ([user({"type": "image", "image": 3}, "?")], {}, "cannot be read"),
        ([user(image(b"no picture"), "?")], {}, "is not a picture"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_done_is_refused_by_name(tab, messages, options, named):
    error = tab.chat(messages, **options)
    assert error["failure"] == "request" and named in error["message"]


def test_a_prompt_over_the_context_is_refused_and_the_model_goes_on(tab):
    context = tab.run("() => model.context")
    assert tab.run("(text) => model.count_tokens(text)", "7" * context) == context
    for text in ("7" * context, "word " * 4 * context):
        error = tab.chat(text)
        assert error["failure"] == "context" and f"the context holds {context:,}" in error["message"]
    assert tab.chat(FRANCE)["content"] == "The capital of France is Paris."


def test_closing_ends_the_calls_of_a_model_with_threads(visit, tiny_site):
    script = """async (endless) => {
      const events = model.stream("Think forever.", endless);
      while ((await events.next()).value.kind !== "reasoning");
      const queued = model.chat("Hi");
      model.close();
      const results = await Promise.allSettled([queued, events.next(), model.chat("Hi")]);
      return results.map(({ reason }) => reason.code);
    }"""
    with visit(tiny_site, isolated=True) as open_tab:
        tab = open_tab()
        assert tab.load(threads=2)["threads"] == 2
        assert tab.chat(FRANCE)["content"] == "The capital of France is Paris."
        assert tab.run(script, ENDLESS) == ["closed"] * 3


def test_smollm2_chats(visit, wasm_modules, smollm2_folder, tmp_path):
    site = write_site(Settings(model=smollm2_folder, context=512), tmp_path)
    with visit(site.path) as open_tab:
        tab = open_tab()
        assert tab.load()["abilities"] == {"tools": True, "thinking": False, "vision": False}
        first = tab.chat(FRANCE, max_tokens=10)
        assert "Paris" in first["content"]
        turns = [
            user(FRANCE),
            {"role": "assistant", "content": first["content"]},
            user("What is the capital of Italy?"),
        ]
        second = tab.chat(turns, max_tokens=10)
        assert "Rome" in second["content"]
        assert second["usage"]["cached_tokens"] > first["usage"]["prompt_tokens"]
        assert "reads only text" in tab.chat([about("media/red-left.png")])["message"]
