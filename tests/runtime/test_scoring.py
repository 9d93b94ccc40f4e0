"""Scoring several continuations of one prompt."""

import numpy as np
import pytest
from helpers import TINY

import qwenlet
from qwenlet.chat.options import Options

QUESTION = "The road turns north. " * 20 + "What is the capital of France?"
ANSWERS = ["The capital of France is Paris.", "The capital of France is Rome.", "The", ""]


def test_continuations_score_as_the_logits_of_the_whole_text_say_and_share_one_prefill(monkeypatch):
    with qwenlet.load(TINY, quant="none", threads=1) as model:
        prompt = model._loaded.prompt(QUESTION, Options())
        continuations = [model.tokenize(answer) for answer in ANSWERS]
        expected = []
        for tokens in continuations:
            logits = model.logits(prompt.ids + tokens)[len(prompt.ids) - 1 : -1, :1186].astype(np.float64)
            logprobs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
            expected.append(sum(row[token] for row, token in zip(logprobs, tokens)))

        decoder = model._loaded._parts.engine.decoder
        forward = decoder.forward
        num_computed = []

        def counting(spans):
            num_computed.extend(len(span.tokens) - span.num_drafts for span in spans)
            return forward(spans)

        monkeypatch.setattr(decoder, "forward", counting)
        assert model._loaded.score_continuations(prompt, continuations) == pytest.approx(expected, abs=0.01)
        assert sum(num_computed) < len(prompt.ids) + sum(len(tokens) + 8 for tokens in continuations)
        with pytest.raises(qwenlet.Error, match="Token ids must be from 0 to 1185"):
            model._loaded.score_continuations(prompt, [[1186]])
