"""The settings of the model class for lm-evaluation-harness. tests/evals compares its scores with the harness's own."""

from dataclasses import fields

import pytest
from helpers import TINY_GGUF

import qwenlet


def create(model_args, **flags):
    """As the harness's command line does, with its own defaults for the flags that are not given."""
    from lm_eval.config.evaluate_config import EvaluatorConfig

    from qwenlet.harness import QwenletLM

    passed = ("batch_size", "max_batch_size", "device")
    defaults = {field.name: field.default for field in fields(EvaluatorConfig) if field.name in passed}
    return QwenletLM.create_from_arg_string(f"pretrained={TINY_GGUF},threads=1,{model_args}", defaults | flags)


@pytest.mark.parametrize(
    "model_args, flags, device",
    [
        ("", {}, "cpu"),
        ("", {"device": "torch-cpu"}, "torch-cpu"),
        ("device=torch-cpu", {}, "torch-cpu"),
        ("device=cpu", {"device": "torch-cpu"}, "cpu"),
    ],
)
def test_the_device_is_passed_on_unless_it_is_the_harness_s_default(model_args, flags, device):
    with qwenlet.load(TINY_GGUF, threads=1, device=device) as expected, create(model_args, **flags)._model as model:
        assert model.facts.kernels == expected._loaded.facts.kernels


@pytest.mark.parametrize("device, message", [("cuda:1", "CUDA_VISIBLE_DEVICES"), ("tpu", "must be one of")])
def test_a_device_that_cannot_be_used_is_refused(device, message):
    with pytest.raises(qwenlet.Error, match=message):
        create("", device=device)
