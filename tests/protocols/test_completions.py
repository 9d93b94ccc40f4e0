"""Plain completions, and filling in the middle through each API that can."""

from dataclasses import replace

import httpx
import numpy as np
import openai
import pytest
from api_helpers import body_for, chunks_of, post
from helpers import TINY_GGUF
from hypothesis import given
from hypothesis import strategies as st

import qwenlet
from qwenlet.protocols.llama_cpp import IndentLimit
from qwenlet.protocols.routes import GENERATING

MARKUP = "<|fim_middle|><|im_end|><|file_sep|><think><|endoftext|>"


def test_openai_completions(gpt):
    prompt = "<|im_start|>user\nCount to 5.<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n1, 2,"
    with qwenlet.load(TINY_GGUF) as model:
        ids = model.tokenize(prompt)
        logits = model.logits(ids)[:, :1186].astype(np.float64)
    expected = (logits - np.log(np.exp(logits).sum(1, keepdims=True)))[np.arange(len(ids) - 1), ids[1:]]
    lax = openai.OpenAI(base_url=gpt.base_url, api_key="none")  # its types lack the nulls that the real API sends
    assert [
        choice.text for choice in gpt.completions.create(model="m", prompt=[ids, ids[:-3]], temperature=0).choices
    ] == [" 3, 4, 5.", " 2, 3, 4, 5."]
    assert (
        "".join(
            c.choices[0].text
            for c in lax.completions.create(model="m", prompt=prompt, temperature=0, stream=True, stop="5")
        )
        == " 3, 4, "
    )
    (scored,) = lax.completions.create(model="m", prompt=ids, max_tokens=0, echo=True, logprobs=1).choices
    assert scored.text == "".join(scored.logprobs.tokens) == prompt and scored.logprobs.token_logprobs[0] is None
    assert scored.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=0.02)
    assert (
        gpt.completions.create(
            model="m", prompt=prompt, max_tokens=40, extra_body={"ignore_eos": True}
        ).usage.completion_tokens
        == 40
    )


def test_choices_and_prompts_share_one_preparation(served):
    body = {"prompt": ["a", "b c", [5, 6]], "n": 4, "seed": 7, "guided_choice": ["yes", "no"], "max_tokens": 9}
    requests = GENERATING["/v1/completions"](served, body).prepare()
    assert len({id(request.format) for request in requests}) == 1
    assert len({id(request.prompt) for request in requests}) == 3
    assert [request.sampling.seed for request in requests] == [7, 8, 9, 10] * 3
    assert {reply.content for reply in served.model.generate(requests)} <= {"yes", "no"}


def test_every_prompt_of_a_completion_is_checked(url):
    assert post(url, "/v1/completions", {"prompt": [[5], [10**7]]}).status_code == 400


@pytest.mark.parametrize(
    "route, body",
    [
        ("/v1/completions", {"prompt": "a" + MARKUP, "suffix": MARKUP + "z"}),
        ("/api/generate", {"prompt": "a" + MARKUP, "suffix": MARKUP + "z"}),
        ("/infill", {"input_prefix": "a" + MARKUP, "input_suffix": MARKUP + "z"}),
    ],
)
def test_the_text_around_a_middle_stays_text(tiny, prepare, route, body):
    ids = prepare(route, body).prompt.ids
    assert tiny.detokenize(ids) == f"<|fim_prefix|>a{MARKUP}<|fim_suffix|>{MARKUP}z<|fim_middle|>"
    added = tiny._loaded.tokenizer.added.values()
    assert tiny.detokenize([token for token in ids if token in added]) == "<|fim_prefix|><|fim_suffix|><|fim_middle|>"


def test_infill_puts_other_files_first(tiny, prepare):
    extra = [{"filename": "a<|file_sep|>.py", "text": "x = 1\n"}]
    ids = prepare("/infill", {"input_prefix": "p", "input_suffix": "s", "prompt": "m", "input_extra": extra}).prompt.ids
    assert tiny.detokenize(ids) == (
        "<|repo_name|>project\n<|file_sep|>a<|file_sep|>.py\nx = 1\n<|file_sep|>current\n"
        "<|fim_prefix|>p<|fim_suffix|>s<|fim_middle|>m"
    )
    assert ids.count(*tiny.tokenize("<|file_sep|>")) == 2


def test_infill_as_editors_call_it(url):
    body = {"input_prefix": "1, 2,", "input_suffix": "\n", "n_predict": 6, "temperature": 0, "ignore_eos": True}
    whole = post(url, "/infill", body | {"n_probs": 2}).json()
    assert (whole["stop"], whole["stop_type"], whole["tokens_predicted"]) == (True, "limit", 6)
    assert [len(entry["top_logprobs"]) for entry in whole["completion_probabilities"]] == [2] * 6
    pieces = chunks_of(post(url, "/infill", body | {"stream": True}).text)
    assert "".join(piece["content"] for piece in pieces) == whole["content"]
    assert [piece["stop"] for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    warmed = post(url, "/infill", body | {"n_predict": 0, "response_fields": ["content", "timings/predicted_n", "no"]})
    assert warmed.json() == {"content": "", "timings/predicted_n": 0}


@pytest.mark.parametrize("end", ["<|fim_pad|>", "<|file_sep|>"])
@pytest.mark.parametrize("route", ["/v1/completions", "/api/generate", "/infill"])
def test_a_middle_ends_at_its_own_end_tokens(tiny, served, prepare, route, end):
    (token,) = tiny.tokenize(end)
    body = body_for(route, {"logit_bias": {token: 1000}}, suffix="z")
    (reply,) = served.model.generate([replace(prepare(route, body), max_tokens=5)])
    assert (reply.content, reply.finish_reason, reply.usage.completion_tokens) == ("", "stop", 1)


@given(st.lists(st.text(" \t\nx", max_size=5), max_size=8), st.integers(0, 4))
def test_n_indent_ends_the_text_before_a_shallow_line_however_it_is_split(pieces, width):
    first, *lines = "".join(pieces).split("\n")
    kept = [first]
    for line in lines:
        if line.strip() and len(line) - len(line.lstrip()) < width:
            break
        kept.append(line)
    limit = IndentLimit(width)
    assert "".join(map(limit.feed, pieces)) + limit.rest() == "\n".join(kept)


def test_props_and_pieces(url):

    settings = httpx.get(f"{url}/props").json()["default_generation_settings"]
    assert settings["n_ctx"] == post(url, "/tokenize", {"content": ""}).json()["max_model_len"]
    assert (settings["params"]["temperature"], settings["params"]["top_k"]) == (1.0, 20)
    text = "<|im_end|>🌏"
    pieces = post(url, "/tokenize", {"content": text, "with_pieces": True}).json()["tokens"]
    assert [entry["piece"] for entry in pieces[:1]] == ["<|im_end|>"]
    assert bytes(byte for entry in pieces[1:] for byte in entry["piece"]).decode() == "🌏"
    plain = post(url, "/tokenize", {"content": text, "parse_special": False}).json()["tokens"]
    assert pieces[0]["id"] not in plain and post(url, "/detokenize", {"tokens": plain}).json()["content"] == text
