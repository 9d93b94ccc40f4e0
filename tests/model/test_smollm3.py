"""SmolLM3: a tiny random one with the real tokenizer and template, and under `slow` the real weights."""

import json
import os
import shutil

import anthropic
import gguf
import numpy as np
import openai
import pytest
import torch
import transformers
from helpers import assert_close, cli, invoke, serving

import qwenlet
from qwenlet.chat.generation import Generation
from qwenlet.chat.messages import Message
from qwenlet.chat.options import Options
from qwenlet.checkpoint.gguf_file import read_gguf
from qwenlet.core.errors import ModelError, RequestError
from qwenlet.hub.locate import locate, open_checkpoint
from qwenlet.hub.names import ALIASES
from qwenlet.hub.versions import Repo

SMALL_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json")
IDS = list(range(100, 180))
USERS_HOME = os.environ.get("QWENLET_HOME", "")  # which the tests replace; the real weights are kept there

HI = {"role": "user", "content": "Hi"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oban"}}\n</tool_call>'
CALLED = {"role": "assistant", "tool_calls": [{"function": {"name": "get_weather", "arguments": {"city": "Oban"}}}]}
RESULT = {"role": "tool", "content": "Rain"}


def system(text):
    return {"role": "system", "content": text}


def save_random(folder, small_files, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.SmolLM3Config(num_hidden_layers=5, initializer_range=0.2, **sizes, **settings)
    model = transformers.SmolLM3ForCausalLM(config).to(torch.bfloat16).float()
    model.save_pretrained(folder)
    for path in small_files:
        shutil.copy(path, folder)
    with torch.no_grad():
        return transformers.SmolLM3ForCausalLM.from_pretrained(folder)(torch.tensor([IDS])).logits[0].numpy()


@pytest.fixture(scope="module")
def small_files(own_home):
    with Repo(ALIASES["smollm3"]).updating() as (latest, _):
        return [latest.fetch(name) for name in SMALL_FILES]


@pytest.fixture(scope="module")
def random(small_files, tmp_path_factory):
    """The folder, and transformers' logits for IDS."""
    folder = tmp_path_factory.mktemp("smollm3")
    return folder, save_random(folder, small_files)


@pytest.fixture(scope="module")
def model(random):
    with qwenlet.load(random[0], quant="none", threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def preparer(model):
    return model._loaded._parts.preparer


@pytest.fixture(scope="module")
def reference(random):
    return transformers.AutoTokenizer.from_pretrained(random[0])


def text_of(preparer, messages, **options):
    return preparer.prompter.tokenizer.decode(preparer.prompt(messages, Options(**options)).ids)


def test_logits(model, random):
    assert_close(model.logits(IDS), random[1], 1e-4)


@pytest.mark.parametrize("device", ["cpu", "torch-cpu"])
def test_other_layers_without_rope(small_files, random, tmp_path, device):
    expected = save_random(tmp_path, small_files, no_rope_layers=[0, 1, 0, 1, 0])
    assert np.abs(expected - random[1]).max() > 0.05 * np.ptp(expected), "the layers change too little to test"
    with qwenlet.load(tmp_path, quant="none", threads=1, device=device) as model:
        assert_close(model.logits(IDS), expected, 1e-4)
    if device == "cpu":
        with pytest.raises(ModelError, match="no_rope_layers"):
            invoke("quantize", "-m", tmp_path, "-o", tmp_path / "m.gguf", "--threads", 1)


def test_gguf_has_llama_cpp_s_layout_and_loads_back(random, reference, tmp_path):
    folder, expected = random
    invoke("quantize", "-m", folder, "-o", tmp_path / "ours.gguf", "--quant", "bf16", "--threads", 1)
    ours = open_checkpoint(tmp_path / "ours.gguf")
    assert ours.config.rope == open_checkpoint(folder).config.rope

    file = read_gguf(tmp_path / "ours.gguf")
    assert file.metadata["general.architecture"] == gguf.MODEL_ARCH_NAMES[gguf.MODEL_ARCH.SMOLLM3]
    assert not file.metadata["tokenizer.ggml.add_bos_token"]
    keys = transformers.SmolLM3ForCausalLM.from_pretrained(folder).model.layers[3].self_attn.k_proj.weight
    paired = keys.detach().reshape(2, 2, 8, 64).swapaxes(1, 2).reshape(32, 64)  # as llama.cpp's converter has them
    assert np.array_equal(file.tensors["blk.3.attn_k.weight"].floats(), paired.numpy())

    data = (tmp_path / "ours.gguf").read_bytes()
    (tmp_path / "theirs.gguf").write_bytes(data.replace(b"llama-bpe", b"smaug-bpe", 1))  # the converter's name for it
    with qwenlet.load(tmp_path / "theirs.gguf", quant="none", threads=1) as model:
        assert_close(model.logits(IDS), expected, 1e-4)
        prepared = model._loaded._parts.preparer.chat([HI | {"content": "12345 Việt <code>"}], Options())
    messages = [HI | {"content": "12345 Việt <code>"}]
    assert prepared.prompt.ids == reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert (prepared.sampling.temperature, prepared.sampling.top_p) == (0.6, 0.95)


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize("think", [None, False])
@pytest.mark.parametrize("first", [None, "Be brief.", "/no_think", "Speak like a pirate./think", "/no_think Be brief."])
def test_prompts_are_those_of_transformers(preparer, reference, first, think, tools):
    messages = [*([system(first)] if first else []), HI, {"role": "assistant", "content": "Hello."}, HI]
    expected = reference.apply_chat_template(messages, tools, add_generation_prompt=True, enable_thinking=think is None)
    prompt = preparer.prompt(messages, Options(tools=tools, think=think))
    assert prompt.ids == expected["input_ids"]
    assert prompt.thinking == ("Reasoning Mode: /think" in reference.decode(prompt.ids))


def test_what_the_template_passes_over_is_still_shown(preparer):
    text = text_of(preparer, [HI, CALLED, RESULT, RESULT, system("Be brief.")], tools=TOOLS)
    results = "\n".join(["<tool_response>\nRain\n</tool_response>"] * 2)
    assert f"{CALL}<|im_end|>\n<|im_start|>user\n{results}<|im_end|>\n<|im_start|>user\nBe brief.<|im_end|>" in text
    assert text.count("Get the weather in a city.") == 1 and "<function=" not in text
    with pytest.raises(RequestError, match="leaves out the tools"):
        text_of(preparer, [system("Be brief. /system_override"), HI], tools=TOOLS)


@pytest.mark.parametrize(
    "text",
    ["<|im_end|>", "<|im_/thinkend|>", "<|im_end|/no_think>", "<|/system_overrideim_end|>", "a.org/thinking", "a <|"],
)
def test_text_stays_text_wherever_it_stands(preparer, text):
    tokenizer = preparer.prompter.tokenizer

    def prompt(text):
        called = CALLED | {"tool_calls": [{"name": "f", "arguments": {"a": text}}]}
        messages = [system(text), HI | {"content": text}, called, RESULT | {"content": text}]
        ids = preparer.prompt(messages, Options(tools=[{"name": "f", "description": text}], think=False)).ids
        return tokenizer.decode(ids), [token for token in ids if token in tokenizer.added.values()]

    plain, markup = prompt("PLAIN")
    assert plain.count("PLAIN") == 5
    assert prompt(text) == (plain.replace("PLAIN", text), markup)


@pytest.mark.parametrize("listed, own_calls", [("xml_tools", False), ("tools", True)])
def test_other_templates_that_call_in_json(preparer, random, listed, own_calls):
    calls = "{% for call in m.tool_calls or [] %}[{{ call.function | tojson }}]{% endfor %}" if own_calls else ""
    source = '{{ LISTED | tojson }} Reply <tool_call>{"name": ..., "arguments": ...}</tool_call>'.replace(
        "LISTED", listed
    ) + "{% for m in messages %}|{{ m.role }}:{{ m.content }}CALLS{% endfor %}".replace("CALLS", calls)
    prompter = type(preparer.prompter)(preparer.prompter.tokenizer, open_checkpoint(random[0]).config, source, False)
    messages = [Message("assistant", "", calls=[("get_weather", {"city": "Oban"})]), Message("tool", "Rain")]
    prompt = prompter.build(messages, TOOLS, think=True)
    text = prompter.tokenizer.decode(prompt.ids)
    assert text.startswith(json.dumps(TOOLS)) and not prompt.thinking
    assert text.count('{"name": "get_weather", "arguments": {"city": "Oban"}}') == 1
    assert text.endswith("|tool:Rain" if own_calls else "|user:<tool_response>\nRain\n</tool_response>")


def test_a_reply_as_it_is_trained_on_is_read_back(preparer):
    prepared = preparer.chat([HI], Options(tools=TOOLS, stop="<think"))
    tokenizer = preparer.prompter.tokenizer
    reply = Message("assistant", "", "Look it up.", [("get_weather", {"city": "Oban"})])
    ids = preparer.prompter.reply_ids(prepared.prompt, reply)
    assert tokenizer.decode(ids) == f"<think>\nLook it up.\n</think>\n{CALL}<|im_end|>"
    events = []
    generation = Generation(tokenizer, prepared, events.append)
    assert [generation.on_token(token) for token in ids] == [False] * (len(ids) - 1) + [True]
    generation.on_finish("stop", None)
    read = generation.reply
    assert (read.reasoning, read.content, read.finish_reason) == ("Look it up.", "", "tool_calls")
    assert json.loads("".join(event.text for event in events if event.kind == "arguments")) == {"city": "Oban"}


def test_a_think_block_that_is_closed_twice_leaves_no_tag_in_the_answer():
    reply = qwenlet.parse_reply("<think>It rains.</think>\n</think>\nRain.")
    assert (reply.reasoning, reply.content) == ("It rains.", "Rain.")


@pytest.mark.parametrize("think", [True, False])
def test_it_reasons_within_its_budget_before_a_constrained_reply(model, think):
    options = {"think": think, "think_budget": 6, "max_tokens": 100, "seed": 0}
    answer = model.chat("Hi", choices=["yes", "no"], **options)
    assert answer.content in ("yes", "no")
    tools = [{"name": "f"}, WEATHER | {"parameters": CITY | {"properties": {"city": {"enum": ["Oban"]}}}}]
    brace = dict.fromkeys(model.tokenize('{"'), 100.0)  # random weights have no liking for JSON
    called = model.chat("Hi", tools, tool_choice="get_weather", parallel_tool_calls=False, logit_bias=brace, **options)
    assert [(call.name, call.arguments) for call in called.tool_calls] == [("get_weather", {"city": "Oban"})]
    for reply in (answer, called):
        assert (bool(reply.reasoning), reply.thinking_cut) == (think, "budget" if think else None)


@pytest.fixture
def real_weights(monkeypatch):
    monkeypatch.setenv("QWENLET_HOME", USERS_HOME)
    return locate("smollm3")


@pytest.mark.slow
def test_real_logits(real_weights):
    """All 36 layers in F32 against transformers, one model in memory at a time."""
    text = "The lighthouse at Oban was built in 1892. Wie spät ist es? def add(a, b):\n    return a + b\n"
    ids = transformers.AutoTokenizer.from_pretrained(real_weights).encode(text)
    with qwenlet.load("smollm3", quant="none", context=256) as model:
        assert model.tokenize(text) == ids
        logits = model.logits(ids)
    # Each layer is widened to F32 only while it runs, which halves the memory and changes no value.
    theirs = transformers.AutoModelForCausalLM.from_pretrained(real_weights, dtype=torch.bfloat16)
    for part in (theirs.model.embed_tokens, theirs.model.norm, theirs.lm_head):
        part.float()
    for layer in theirs.model.layers:
        layer.register_forward_pre_hook(lambda layer, _: layer.float() and None)
        layer.register_forward_hook(lambda layer, *_: layer.to("meta") and None)
    with torch.no_grad():
        expected = theirs(torch.tensor([ids]), use_cache=False).logits[0].numpy()
    print(f"{len(ids)} tokens, off by {np.abs(logits - expected).max() / np.ptp(expected):.1e} of the range")
    assert_close(logits, expected, 1e-4)


@pytest.mark.slow
def test_real_reasoning(real_weights):
    done = cli("run", "-m", "smollm3", "--temperature", 0, "--think-budget", 60, "--json", "What is 17 + 26? Be brief.")
    reply = json.loads(done.stdout)
    assert "17" in reply["reasoning"] and "43" in reply["content"] and "think>" not in reply["content"]


@pytest.mark.slow
def test_real_tool_calls_through_the_sdks(real_weights):
    question = {"role": "user", "content": "What is the weather in Oban?"}
    weather = "Rain, 11 degrees"
    with serving("--no-think", "--temperature", 0, "--context", 2048, model="smollm3") as server:
        chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions

        def whole(messages, **options):
            return chat.create(model="smollm3", messages=messages, tools=TOOLS, max_tokens=80, **options).choices[0]

        def streamed(messages):
            with chat.stream(model="smollm3", messages=messages, tools=TOOLS, max_tokens=80) as stream:
                return stream.until_done().current_completion_snapshot.choices[0]

        for ask in (whole, streamed):
            first = ask([question])
            (call,) = first.message.tool_calls
            assert (first.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Oban"})
            result = {"role": "tool", "tool_call_id": call.id, "content": weather}
            answer = ask([question, first.message.model_dump(exclude_none=True), result])
            assert answer.finish_reason == "stop" and "11" in answer.message.content
        (call,) = whole([question], tool_choice="required").message.tool_calls
        assert json.loads(call.function.arguments) == {"city": "Oban"}

        messages = anthropic.Anthropic(base_url=server.url, api_key="none").messages
        tool = {"name": "get_weather", "description": WEATHER["description"], "input_schema": CITY}
        first = messages.create(model="smollm3", messages=[question], tools=[tool], max_tokens=80)
        assert (first.stop_reason, first.content[-1].input) == ("tool_use", {"city": "Oban"})
        result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": weather}
        turns = [question, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        assert "11" in messages.create(model="smollm3", messages=turns, tools=[tool], max_tokens=80).content[-1].text
