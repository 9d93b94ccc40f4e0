"""Each API's own clients take a reply that fails its schema for a failure."""

import asyncio
import json

import ollama
import openai
import pydantic
import pytest
from api_helpers import CHAT, body_for, chunks_of, post
from helpers import TINY, cli, write_lines

from qwenlet.chat.reply import Reply
from qwenlet.protocols.errors import SchemaFailure
from qwenlet.protocols.routes import GENERATING

PERU = [{"role": "user", "content": "Give Peru as JSON."}]
# No grammar enforces a look-ahead, so the tiny model writes its usual answer.
NOT_PERU = {
    "type": "object",
    "properties": {"country": {"type": "string", "pattern": "^(?!Peru)"}, "capital": {"type": "string"}},
    "required": ["country", "capital"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "place", "schema": NOT_PERU}}
REASON = "'Peru' does not match"


def test_a_chat_completion_is_an_error_that_keeps_the_answer(gpt):
    with pytest.raises(openai.UnprocessableEntityError, match=REASON) as raised:
        gpt.chat.completions.create(model="", messages=PERU, response_format=FORMAT, temperature=0)
    assert raised.value.code == "schema_enforcement_failed"
    (choice,) = raised.value.body["answer"]["choices"]
    assert json.loads(choice["message"]["content"]) == {"country": "Peru", "capital": "Lima"}


def test_a_streamed_chat_completion_ends_in_an_error(gpt):
    stream = gpt.chat.completions.create(model="", messages=PERU, response_format=FORMAT, temperature=0, stream=True)
    with pytest.raises(openai.APIError, match=REASON) as raised:
        for chunk in stream:
            assert chunk.choices[0].finish_reason is None
    assert raised.value.code == "schema_enforcement_failed"


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_has_failed(gpt, stream):
    text = {"format": {"type": "json_schema", "name": "place", "schema": NOT_PERU}}
    answer = gpt.responses.create(model="", input=PERU, text=text, temperature=0, stream=stream)
    response = list(answer)[-1].response if stream else answer
    assert response.status == "failed" and REASON in response.error.message


def test_a_message_has_anthropic_s_own_reason(claude):
    output_config = {"format": {"type": "json_schema", "schema": NOT_PERU}}
    asked = {"model": "", "max_tokens": 50, "messages": PERU, "output_config": output_config}
    asked["extra_body"] = {"temperature": 0}
    assert claude.messages.create(**asked).stop_reason == "schema_enforcement_failed"
    *_, ending, _ = claude.messages.create(**asked, stream=True)
    assert ending.delta.stop_reason == "schema_enforcement_failed"


@pytest.mark.parametrize("stream", [False, True])
def test_ollama_s_client_raises(url, stream):
    client = ollama.Client(url)
    asked = {
        "model": client.list().models[0].model,
        "format": NOT_PERU,
        "options": {"temperature": 0},
        "stream": stream,
    }
    with pytest.raises(ollama.ResponseError, match=REASON):
        list(client.chat(messages=PERU, **asked))
    with pytest.raises(ollama.ResponseError, match=REASON):
        list(client.generate(prompt=PERU[0]["content"], **asked))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["/v1/completions", "/infill"])
def test_a_plain_completion_is_an_error(url, route, stream):
    schema = {"type": "boolean", "not": {"enum": [True, False]}}
    response = post(url, route, body_for(route, stream=stream, json_schema=schema))
    assert response.status_code == (200 if stream else 422)
    assert chunks_of(response.text)[-1]["error"]["code"] == "schema_enforcement_failed"


def test_one_failed_choice_fails_the_request(served):
    exchange = GENERATING[CHAT](served, body_for(CHAT, n=2))
    with pytest.raises(SchemaFailure, match="No"):
        exchange.whole([Reply("a"), Reply("b", finish_reason="invalid", schema_error="No.")])


def test_a_line_of_a_batch_fails_alone(tmp_path):
    bodies = [{"messages": PERU, "response_format": FORMAT, "temperature": 0}, {"messages": PERU, "temperature": 0}]
    lines = [
        {"custom_id": str(index), "method": "POST", "url": CHAT, "body": body} for index, body in enumerate(bodies)
    ]
    cli("batch", write_lines(tmp_path / "in.jsonl", lines), "-m", TINY, "--threads", 1, "-o", tmp_path / "out.jsonl")
    failed, good = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert REASON in failed["error"]["message"] and failed["response"] is None
    assert good["response"]["body"]["choices"][0]["finish_reason"] == "stop"


class Place(pydantic.BaseModel):
    """Only the schema that is sent rules Peru out, so the client's own validation finds nothing wrong."""

    country: str = pydantic.Field(json_schema_extra={"pattern": "^(?!Peru)"})
    capital: str


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["OpenAIChatModel", "OpenAIResponsesModel"])
def test_pydantic_ai_raises(url, api, stream):
    pydantic_ai = pytest.importorskip("pydantic_ai")
    from pydantic_ai.models import openai as models
    from pydantic_ai.providers.openai import OpenAIProvider

    model = getattr(models, api)("tiny", provider=OpenAIProvider(base_url=f"{url}/v1", api_key="none"))
    output_type = pydantic_ai.NativeOutput(Place, strict=False)
    agent = pydantic_ai.Agent(model, output_type=output_type, model_settings={"temperature": 0})

    async def run():
        if not stream:
            return await agent.run(PERU[0]["content"])
        async with agent.run_stream(PERU[0]["content"]) as result:
            return await result.get_output()

    with pytest.raises(pydantic_ai.ModelAPIError, match="does not match"):
        asyncio.run(run())
