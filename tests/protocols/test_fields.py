"""Every field of a body is used, refused by name, reported as unused, or documented as having no effect."""

import json
import re
import tracemalloc
from pathlib import Path

import ollama
import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase as AnthropicParams
from api_helpers import CHAT, FRANCE, SMALLEST_BODIES, body_for, chunks_of, post
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase as CompletionParams
from openai.types.responses.response_create_params import ResponseCreateParamsBase as ResponsesParams

from qwenlet.core.errors import RequestError
from qwenlet.engine.sampling import Sampling
from qwenlet.protocols.anthropic.request import MessagesBody
from qwenlet.protocols.llama_cpp import InfillBody
from qwenlet.protocols.ollama import OllamaChatBody, OllamaGenerateBody, OllamaOptions
from qwenlet.protocols.openai.chat import ChatCompletionBody
from qwenlet.protocols.openai.completions import CompletionBody
from qwenlet.protocols.openai.response_input import ResponsesBody
from qwenlet.protocols.routes import GENERATING

MANUAL = Path(__file__).parents[2] / "docs/api.md"
PUBLISHED = {
    ChatCompletionBody: ChatParams.__annotations__,
    CompletionBody: CompletionParams.__annotations__,
    ResponsesBody: ResponsesParams.__annotations__,
    MessagesBody: AnthropicParams.__annotations__.keys() - {"betas"},  # the client sends it as a header
    OllamaChatBody: ollama._types.ChatRequest.model_fields,
    OllamaGenerateBody: ollama._types.GenerateRequest.model_fields,
    OllamaOptions: ollama.Options.model_fields,
    InfillBody: [],
}


def short(route, **fields):
    """A body whose reply is one token."""
    if route.startswith("/api/"):
        return body_for(route, {"num_predict": 1}) | fields
    return body_for(route, {"max_output_tokens" if route == "/v1/responses" else "max_tokens": 1}, **fields)


@pytest.mark.parametrize("body", PUBLISHED, ids=lambda body: body.__qualname__)
def test_the_manual_names_each_published_field_that_is_not_used(body):
    documented = set(re.findall(r"`(\w+)`", MANUAL.read_text(encoding="utf-8")))
    unused = {*PUBLISHED[body], *body.NO_EFFECT, *body.UNSUPPORTED} - body.model_fields.keys()
    assert unused - documented == set()


@pytest.mark.parametrize("route", SMALLEST_BODIES)
def test_every_sampling_option_reaches_every_api(prepare, route):
    values = {int: 3, float: 0.5, type(None): 3, dict: {5: 1.0}}
    given = {name: values[type(field.default)] for name, field in Sampling.model_fields.items()}
    body = json.loads(json.dumps(body_for(route, given | {"loop_guard": False, "document_mode": "text"})))
    prepared = prepare(route, body)
    assert prepared.sampling == Sampling(**given)
    assert (prepared.options.loop_guard, prepared.options.document_mode) == (False, "text")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", SMALLEST_BODIES)
def test_an_unknown_field_gets_a_notice(url, route, stream):
    response = post(url, route, short(route, temprature=0, nothing=None, stream=stream))
    answers = [
        chunk.get("response", chunk) if route == "/v1/responses" else chunk for chunk in chunks_of(response.text)
    ]
    notices = [answer["notices"] for answer in answers if "notices" in answer]
    assert notices == [["This server does not use these fields: temprature."]]
    assert "notices" not in post(url, route, short(route, stream=stream)).text


@pytest.mark.parametrize(
    "route, fields, named",
    [
        ("/v1/responses", {"tools": [{"type": "web_search"}]}, "web_search"),
        ("/v1/responses", {"text": {"verbosity": "low"}}, "text.verbosity"),
        ("/v1/responses", {"truncation": "auto"}, "truncation"),
        ("/v1/responses", {"input": [*FRANCE, {"type": "file_search_call"}]}, "file_search_call"),
        ("/v1/messages", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
        ("/v1/messages", {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        ("/api/chat", {"options": {"num_predict": 1, "repeat_last_n": 8}}, "options.repeat_last_n"),
        ("/api/generate", {"raw": True, "system": "Be brief."}, "system"),
    ],
)
def test_what_is_left_out_is_named(url, route, fields, named):
    (notice,) = post(url, route, short(route, **fields)).json()["notices"]
    assert named in notice


@pytest.mark.parametrize(
    "route, name, value, harmless",
    [
        (CHAT, "modalities", ["text", "audio"], ["text"]),
        (CHAT, "web_search_options", {}, None),
        (CHAT, "grammar", 'root ::= "a"', ""),
        (CHAT, "typical_p", 0.5, 1.0),
        (CHAT, "tool_choice", {"type": "web_search"}, {"type": "auto"}),
        ("/v1/completions", "best_of", 2, 1),
        ("/v1/responses", "background", True, False),
        ("/v1/responses", "conversation", "conv_1", None),
        ("/v1/responses", "prompt", {"id": "pmpt_1"}, None),
        ("/v1/messages", "mcp_servers", [{"name": "a"}], []),
        ("/api/generate", "width", 512, 0),
        ("/infill", "n_cmpl", 2, 1),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(url, route, name, value, harmless):
    refused = post(url, route, short(route, **{name: value}))
    assert refused.status_code == 400 and name in refused.text
    served = post(url, route, short(route, **{name: harmless}))
    assert served.status_code == 200 and "notices" not in served.json()


def user(content):
    return [{"role": "user", "content": content}]


HEAVY = {
    "ids": ("/v1/completions", lambda: {"prompt": [1] * 200_000 + [None]}, "prompt.0 must be text or a list of token"),
    "nulls": ("/v1/completions", lambda: {"prompt": [[None] * 200_000]}, "prompt.0 must be text or a list of token"),
    "prompts": ("/v1/completions", lambda: {"prompt": ["a"] * 200_000}, "prompt has 200,000 items, and may have 256"),
    "stops": (CHAT, lambda: {"messages": FRANCE, "stop": [1] * 200_000}, "stop.0: Input should be a valid string"),
    "choices": (CHAT, lambda: {"messages": FRANCE, "guided_choice": [1] * 200_000}, "guided_choice.0: Input should"),
    "messages": (CHAT, lambda: {"messages": FRANCE * 20_000}, "messages has 20,000 items, and may have 16,384"),
    "tools": (CHAT, lambda: {"messages": FRANCE, "tools": [1] * 200_000}, "tools has 200,000 items"),
    "parts": (CHAT, lambda: {"messages": user(["a"] * 200_000)}, "content has more than 4,096 items"),
    "blocks": ("/v1/messages", lambda: {"messages": user([1] * 4000) * 100}, "messages.0.content.0: Input should"),
    "items": ("/v1/responses", lambda: {"input": user([1] * 4000) * 5}, "input.0.content.0: Input should"),
    "context": ("/api/generate", lambda: {"context": [None] * 200_000}, "context.0: Input should be a valid integer"),
    "images": ("/api/chat", lambda: {"messages": [{"role": "user", "images": [1] * 200_000}]}, "images has 200,000"),
    "albums": ("/api/chat", lambda: {"messages": [{"role": "user", "images": [""] * 4000}] * 5}, "16,384 images"),
    "name": (CHAT, lambda: {"messages": FRANCE, "model": "m" * 2_000_000}, "model: String should have at most 1024"),
}


@pytest.mark.parametrize("name", HEAVY)
def test_a_heavy_bad_body_is_refused_for_little_more_than_its_own_size(served, name):
    """An error for each bad item would take hundreds of bytes apiece, partly where tracemalloc cannot see."""
    route, make, message = HEAVY[name]
    GENERATING[route](served, body_for(route))  # builds the validators
    body = make()
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match=message):
            GENERATING[route](served, body)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


def test_blocks_are_counted_over_all_the_messages(served):
    with pytest.raises(RequestError, match="more than 50,000 messages, blocks and items"):
        GENERATING["/v1/messages"](served, {"messages": user([{"type": "text"}] * 4000) * 13})


def test_deeply_nested_blocks_with_a_fault_are_validated_once(served):
    content = None
    for _ in range(45):  # a union that retried would take 2 ** 45 steps
        content = [{"type": "search_result", "content": content or [None]}]
    with pytest.raises(RequestError, match="Input should be"):
        GENERATING["/v1/messages"](served, {"messages": user(content)})


def test_a_body_is_never_changed(served):
    body = {"messages": user("Hi"), "functions": [{"name": "f"}], "top_k": -1, "seed": -1, "odd": 1}
    before = json.dumps(body)
    exchange = GENERATING[CHAT](served, body)
    exchange.prepare()
    assert json.dumps(body) == before
    with pytest.raises(ValueError, match="frozen"):
        exchange.body.n = 2


def test_the_model_is_told_which_of_several_users_speaks(prompt_for):
    def prompt(*names):
        return prompt_for(CHAT, {"messages": [{"role": "user", "name": name, "content": "Hi"} for name in names]})

    assert "user\nAnn: Hi<|im_end|>\n<|im_start|>user\nBo: Hi<|im_end|>" in prompt("Ann", "Bo")
    assert "Ann" not in prompt("Ann", "Ann")
