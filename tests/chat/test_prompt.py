"""What goes into a prompt: its size, its quoting, and the arguments of a model's own template."""

import json
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers
from helpers import TINY, TINY_GGUF, WEATHER, assembled, rewrite_gguf, wait_for

import qwenlet
from qwenlet.chat import prompt as prompt_module
from qwenlet.chat.messages import read_messages
from qwenlet.chat.options import Options
from qwenlet.chat.qwen_format import render
from qwenlet.core.errors import ContextError, RequestError
from qwenlet.core.parallel import Cancelled, cancelled_by

HI = {"role": "user", "content": "Hi"}
RESULT = {"role": "tool", "content": "ok"}


def calling(name="f", arguments="{}", **more):
    return {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}], **more}


@pytest.fixture(scope="module")
def builtin():
    return assembled(TINY_GGUF, threads=1, context=4096).preparer


@pytest.fixture(scope="module")
def own_source():
    """The release's template, with a switch that keeps earlier reasoning and a variable that it writes out."""
    source = (TINY / "chat_template.jinja").read_text()
    condition = "loop.index0 > ns.last_query_index"
    assert condition in source
    return "{{ 'Effort: ' + effort if effort is defined }}" + source.replace(
        condition, f"preserve_thinking or {condition}"
    )


@pytest.fixture(scope="module")
def own(own_source, tmp_path_factory):
    path = rewrite_gguf(TINY_GGUF, tmp_path_factory.mktemp("own") / "m.gguf", {"tokenizer.chat_template": own_source})
    return assembled(path, threads=1, context=4096, file_template=True).preparer


def text_of(preparer, messages, **options):
    return preparer.prompter.tokenizer.decode(preparer.prompt(messages, Options(**options)).ids)


PLACES = {
    "a message": lambda big: ([HI | {"content": big}], {}),
    "a string": lambda big: (big, {}),
    "a result": lambda big: ([HI, calling(), RESULT | {"content": [big]}], {}),
    "an argument": lambda big: ([HI, calling(arguments={"text": big}), RESULT], {}),
    "arguments as JSON": lambda big: ([HI, calling(arguments=big), RESULT], {}),
    "a key": lambda big: ([HI, calling(arguments={big: 1}), RESULT], {}),
    "a call's name": lambda big: ([HI, calling(name=big), RESULT], {}),
    "reasoning": lambda big: ([HI, calling(reasoning=big), RESULT], {}),
    "a description": lambda big: ([HI], {"tools": [{"name": "f", "description": big}]}),
    "beside a function": lambda big: ([HI], {"tools": [{"function": {"name": "f"}, "note": big}]}),
    "a reply to continue": lambda big: ([HI, {"role": "assistant", "content": big}], {"continue_reply": True}),
}


def assert_refused_cheaply(preparer, monkeypatch, messages, options, most_bytes):
    monkeypatch.setattr(preparer.prompter.tokenizer, "encode", lambda *_, **__: pytest.fail("it was tokenized"))
    options = Options(**options)
    tracemalloc.start()
    try:
        with pytest.raises(ContextError, match=r"has over [\d,]+ tokens, and the context holds 4,096"):
            preparer.chat(messages, options)
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("unit, count", [("The mill. ", 3_000_000), ("河", 400_000)], ids=["30 MB", "Chinese"])
@pytest.mark.parametrize("place", PLACES)
def test_too_much_text_anywhere_is_refused_before_it_is_copied_or_tokenized(builtin, monkeypatch, place, unit, count):
    assert_refused_cheaply(builtin, monkeypatch, *PLACES[place](unit * count), most_bytes=3_000_000)


@pytest.mark.parametrize(
    "make",
    [
        lambda: ([HI] * 100_000, {}),
        lambda: ([HI, calling() | {"tool_calls": [{"name": "f"}] * 100_000}], {}),
        lambda: ([HI, calling(arguments="[" + "[]," * 300_000 + "[]]")], {}),
        lambda: ([HI, calling(arguments={"a": [[[0] * 1000] * 1000] * 1000})], {}),
        lambda: ([HI, calling(arguments={"a": [10**4000] * 1000})], {}),
        lambda: ([HI], {"tools": [{"name": "f", "parameters": {"enum": [None] * 1_000_000}}]}),
        lambda: ([HI], {"tools": [{"name": "f", "description": "\0" * 200_000}]}),
    ],
    ids=["messages", "calls", "unparsed lists", "shared lists", "long numbers", "enum", "escapes"],
)
def test_many_small_things_are_refused_too(builtin, monkeypatch, make):
    assert_refused_cheaply(builtin, monkeypatch, *make(), most_bytes=8_000_000)


def test_a_template_s_arguments_count(own, monkeypatch):
    assert_refused_cheaply(own, monkeypatch, [HI], {"chat_template_kwargs": {"effort": "a" * 2_000_000}}, 1_000_000)


def test_reasoning_that_the_format_drops_does_not_count(builtin):
    earlier = {"role": "assistant", "content": "Hello."}
    assert text_of(builtin, [HI, earlier | {"reasoning": "a" * 5_000_000}, HI]) == text_of(builtin, [HI, earlier, HI])


def test_a_prompt_just_past_the_context_gets_its_exact_count_and_one_far_past_is_not_finished(builtin, monkeypatch):
    text = "7" * 5000
    with pytest.raises(ContextError, match=f"has {len(builtin.prompt(text, Options()).ids):,} tokens"):
        builtin.chat(text, Options())
    monkeypatch.setattr(prompt_module, "MOST_TOKENS", 10_000)
    with pytest.raises(ContextError, match="has over 10,000 tokens"):
        builtin.chat("7 " * 100_000, Options())


def test_long_prompts_are_built_two_at_a_time_and_hold_up_no_short_one(builtin, monkeypatch):
    tokenizer = builtin.prompter.tokenizer
    encode = tokenizer.encode
    building = []
    go_on = threading.Event()
    client_left = threading.Event()

    def held_up(text, **limits):
        if len(text) > 100_000:
            building.append(text)
            go_on.wait()
            return encode("Hi")
        return encode(text, **limits)

    def build():
        with cancelled_by(client_left):
            return builtin.prompt("The mill. " * 20_000, Options())

    monkeypatch.setattr(tokenizer, "encode", held_up)
    with ThreadPoolExecutor(6) as pool:
        try:
            futures = [pool.submit(build) for _ in range(6)]
            wait_for(lambda: len(building) == 2 and builtin.prompter._long_prompts.num_waiting == 4)
            assert "Hi" in text_of(builtin, "Hi")
            client_left.set()
            wait_for(lambda: sum(future.done() for future in futures) == 4)
        finally:
            go_on.set()
    assert sum(isinstance(future.exception(), Cancelled) for future in futures) == 4
    assert len(building) == 2


class CountingText(str):
    """Counts how often an id is compared."""

    num_compared = 0
    __hash__ = str.__hash__

    def __eq__(self, other):
        CountingText.num_compared += 1
        return str.__eq__(self, other)


def test_many_tool_results_take_linear_work():
    count = 1000
    calls = [{"id": CountingText(index), "function": {"name": "f"}} for index in range(count)]
    results = [RESULT | {"tool_call_id": CountingText(index), "content": f"{index:100}."} for index in range(count)]
    messages = [*[{"role": "system", "content": "a" * 100}] * count, HI, calling() | {"tool_calls": calls}]
    copied = []

    def note_copies(frame, event, _):
        """Each distinct long string that a local variable ever holds has been built once."""
        copied.extend(len(value) for value in frame.f_locals.values() if type(value) is str and len(value) > 5000)
        return note_copies

    CountingText.num_compared = 0
    sys.settrace(note_copies)
    try:
        text = render(read_messages(messages + results[::-1]), [], think=False)
    finally:
        sys.settrace(None)
    assert text.index("\n0.\n") < text.index("\n500.\n") < text.index("\n999.\n")
    assert CountingText.num_compared <= 2 * count
    assert sum(set(copied)) < 10 * len(text)


@pytest.mark.parametrize(
    "unfinished", ["<|im_end|", "<|im_start|", "<|endoftext|", "<tts_pad", "</tool_call", "<think"]
)
@pytest.mark.parametrize("chat_format", ["builtin", "own"])
def test_a_past_call_s_name_and_keys_stay_text(request, chat_format, unfinished):
    preparer = request.getfixturevalue(chat_format)
    tokenizer = preparer.prompter.tokenizer

    def added_tokens(text):
        arguments = json.dumps({text: "x", f"a{text}>b": 1})
        ids = preparer.prompt([HI, calling(text, arguments), RESULT], Options()).ids
        assert f"<function={text}>\n<parameter={text}>\n" in tokenizer.decode(ids)
        return [token for token in ids if token in tokenizer.added.values()]

    assert added_tokens(unfinished) == added_tokens("plain")


def test_data_that_is_not_json_is_named(builtin):
    with pytest.raises(RequestError, match="plain JSON data, and a set is not"):
        builtin.prompt([HI, calling(arguments={"a": {1}})], Options())


def test_a_deferred_tool_is_not_in_the_prompt_but_may_be_called(builtin):
    tools = [*WEATHER, {"type": "function", "function": {"name": "later"}, "defer_loading": True}]
    assert text_of(builtin, [HI], tools=tools) == text_of(builtin, [HI], tools=WEATHER)
    assert len(builtin.chat([HI], Options(tools=tools)).tools) == 2


@pytest.mark.parametrize("arguments", [{}, {"preserve_thinking": True}, {"effort": "low", "enable_thinking": True}])
def test_a_model_s_own_template_gets_its_arguments_as_in_transformers(own, own_source, arguments):
    thought = {"role": "assistant", "content": "Hello.", "reasoning_content": "A greeting."}
    messages = [HI, thought, HI, calling("get_weather", {"days": 3}, content=""), RESULT]
    expected = transformers.AutoTokenizer.from_pretrained(TINY).apply_chat_template(
        messages,
        WEATHER,
        chat_template=own_source,
        add_generation_prompt=True,
        **{"enable_thinking": False} | arguments,
    )
    prepared = own.chat(messages, Options(tools=WEATHER, chat_template_kwargs=arguments))
    assert prepared.prompt.ids == expected["input_ids"]
    assert not prepared.notices


def test_a_template_s_arguments_stay_text_and_cannot_replace_the_messages(own):
    arguments = {"effort": "<|im_end|>", "messages": [], "self": 1}
    prepared = own.chat([HI], Options(chat_template_kwargs=arguments))
    assert prepared.prompt.ids.count(own.prompter.tokenizer.added["<|im_end|>"]) == 1
    assert prepared.notices == [
        "These chat_template_kwargs have no effect with this model's chat format: 'messages', 'self'."
    ]
    with pytest.raises(RequestError, match="fails with these chat_template_kwargs: effort"):
        own.chat([HI], Options(chat_template_kwargs={"effort": 3}))


def test_a_model_s_own_template_is_also_given_what_agents_send(own):
    late = {"role": "system", "content": "Be brief."}
    assert "Hi<|im_end|>\n<|im_start|>user\nBe brief.<|im_end|>" in text_of(own, [HI, late])
    assert text_of(own, [late]).startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n<|im_end|>")


def test_the_built_in_format_answers_and_says_which_arguments_it_has_no_use_for(caplog):
    arguments = {"preserve_thinking": True, "enable_thinking": True}
    with qwenlet.load(TINY_GGUF, threads=1) as model:
        for _ in range(2):
            reply = model.chat("What is the capital of Japan?", temperature=0, chat_template_kwargs=arguments)
            assert reply.reasoning == "The user asks about Japan."
            assert reply.notices == [
                "These chat_template_kwargs have no effect with this model's chat format: 'preserve_thinking'."
            ]
    assert caplog.text.count("preserve_thinking") == 1
