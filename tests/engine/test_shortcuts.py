"""When the engine takes the faster arithmetic of prefill and the two-pass head, and that a reply is none the worse."""

import shutil

import numpy as np
import pytest
from helpers import CASES, TINY, TINY_GGUF, as_raw, ask
from stepping import FILLER, engine_for, finish, generating, random_tokens

import qwenlet
from qwenlet.engine import speculation


def spans_of(steps):
    return [span for step in steps for span in step]


@pytest.fixture(scope="module")
def wide_llama(tmp_path_factory):
    """Wide enough for K-quants, and with no DeltaNet, whose sums follow the cuts between spans."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=1190, initializer_range=0.1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    shutil.copy(TINY / "tokenizer.json", folder)
    return folder


@pytest.mark.parametrize("quant", ["q4_k_m", "q8_0"])
@pytest.mark.parametrize("length", [30, 97, 200])
def test_a_request_s_logits_do_not_depend_on_its_batch(wide_llama, quant, length):
    engine = engine_for(wide_llama, quant=quant, speculate=False, prefix_cache=False)
    prompt = random_tokens(0, length)
    [alone] = finish(engine, generating(prompt, marks=[length - 3]))
    engine.submit(generating(random_tokens(1, 5), 50))
    engine.step()
    [among_others, _] = finish(engine, generating(prompt, marks=[length - 3]), generating(random_tokens(2, 150)))
    assert np.array_equal(alone.logits, among_others.logits)


@pytest.mark.parametrize(
    "length, marks, num_prefilled", [(63, [], 0), (64, [], 64), (300, [100], 300), (300, [100, 296], 296)]
)
def test_short_prompts_and_tails_take_the_arithmetic_of_decode(steps, length, marks, num_prefilled):
    finish(engine_for(TINY_GGUF, prefix_cache=False), generating(random_tokens(0, length), marks=marks))
    assert sum(len(span.tokens) for span in spans_of(steps) if span.prefill) == num_prefilled


def test_long_prompts_give_the_expected_replies_in_k_quants(steps):
    with qwenlet.load(TINY_GGUF, speculate=False) as model:
        for case in CASES.values():
            assert as_raw(ask(model, case)) == case["raw"]
    assert any(span.prefill for span in spans_of(steps))


@pytest.mark.parametrize("quant", ["q4_k_m", "q8_0"])
@pytest.mark.parametrize("depth", [0, 1])
def test_two_passes_give_the_replies_of_one(steps, quant, depth, monkeypatch):
    monkeypatch.setattr(speculation, "best_depth", lambda *_: (2, depth))  # so that both runs take the same steps
    options = {"temperature": 5, "top_k": 20, "top_p": 1, "presence_penalty": 9, "max_tokens": 80, "ignore_eos": True}

    def replies(**more):
        with qwenlet.load(TINY, quant=quant) as model:
            return [model.chat(FILLER, seed=seed, **options, **more).content for seed in range(3)]

    two_passes = replies()
    assert steps[-1][-1].shortlist
    assert two_passes == replies(logprobs=1)
    assert not steps[-1][-1].shortlist


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 21, "temperature": 1},
        {"top_k": 0, "temperature": 1},
        {"logit_bias": {5: 3}},
        {"presence_penalty": -1},
        {"frequency_penalty": -1},
        {"repetition_penalty": 0.5},
        {"schema": {"type": "integer"}, "logprobs": 0},
    ],
    ids=str,
)
def test_a_request_that_needs_more_than_the_best_logits_gets_them_all(steps, options):
    with qwenlet.load(TINY_GGUF) as model:
        model.chat("Hello", max_tokens=3, **options)
    assert spans_of(steps)
    assert not any(span.shortlist for span in spans_of(steps))
