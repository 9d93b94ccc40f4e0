"""An adapter is applied as PEFT applies it, or refused by name."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from helpers import DATA, TINY, assert_close, prompt_of

import qwenlet
from qwenlet.checkpoint.adapter import open_adapter
from qwenlet.runtime.settings import Settings

IDS = list(range(300, 312))


@pytest.fixture
def adapter(tmp_path):
    return shutil.copytree(DATA / "released/training/adapter", tmp_path / "adapter")


def set_options(adapter, **options):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))


def trained_by_peft(initialization, untrained_folder):
    torch.manual_seed(0)
    base = transformers.AutoModelForImageTextToText.from_pretrained(TINY, dtype=torch.float32)
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=4, target_modules=["up_proj"], init_lora_weights=initialization)
    )
    model.save_pretrained(untrained_folder)
    set_options(untrained_folder, init_lora_weights=True)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def assert_gives_the_logits_of(model, folder):
    with qwenlet.load(TINY, quant="none", threads=1, adapter=folder) as ours:
        assert_close(ours.logits(IDS), model(torch.tensor([IDS])).logits[0].detach().numpy())


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("initialization", ["pissa", "olora"])
def test_an_adapter_that_changed_its_base_is_refused_and_the_fix_works(tmp_path, initialization):
    model = trained_by_peft(initialization, tmp_path / "untrained")
    model.save_pretrained(tmp_path / "as-is")
    with pytest.raises(qwenlet.Error, match=f"'{initialization}'.*path_initial_model_for_weight_conversion"):
        qwenlet.load(TINY, adapter=tmp_path / "as-is")
    model.save_pretrained(tmp_path / "plain", path_initial_model_for_weight_conversion=str(tmp_path / "untrained"))
    assert_gives_the_logits_of(model, tmp_path / "plain")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("initialization", ["gaussian", "orthogonal", "mica", "nora"])
def test_an_initialization_that_leaves_the_base_alone_is_applied(tmp_path, initialization, caplog):
    model = trained_by_peft(initialization, tmp_path / "untrained")
    model.save_pretrained(tmp_path / "trained")
    assert_gives_the_logits_of(model, tmp_path / "trained")
    assert "unknown option" not in caplog.text


@pytest.mark.parametrize(
    "options, named",
    [
        *[({"init_lora_weights": way}, way) for way in ("pissa_niter_4", "corda", "loftq", "lora_ga", "astra", "new")],
        *[({name: True}, name) for name in ("use_dora", "use_qalora", "use_something_new", "fan_in_fan_out")],
        *[({name: {"k": 1}}, name) for name in ("kasa_config", "arrow_config", "use_bdlora")],
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"alpha_pattern": {"(": 2}}, "no regular expression"),
        ({"lora_alpha": float("nan")}, "not finite"),
    ],
)
def test_an_option_that_cannot_be_applied_is_refused(adapter, options, named):
    set_options(adapter, **options)
    with pytest.raises(qwenlet.Error, match=named):
        open_adapter(adapter)


def test_an_adapter_of_mlx_is_named(adapter):
    (adapter / "adapter_model.safetensors").rename(adapter / "adapters.safetensors")
    with pytest.raises(qwenlet.Error, match="trained with MLX"):
        open_adapter(adapter)


def test_a_template_saved_with_the_adapter_takes_the_model_s_place(adapter, caplog):
    (adapter / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    with qwenlet.load(TINY, threads=1, adapter=adapter, file_template=True) as model:
        assert model.detokenize(prompt_of(model, "Why?").ids) == "Q: Why? A:"
    qwenlet.load(TINY, threads=1, adapter=adapter).close()
    assert "--file-template" in caplog.text


@pytest.mark.parametrize(
    "base, expected",
    [
        (str(TINY), str(TINY)),
        ("Qwen/Qwen3.5-2B", "Qwen/Qwen3.5-2B"),
        ("/home/elsewhere/hub/models--Qwen--Qwen3.5-9B/snapshots/0123", "Qwen/Qwen3.5-9B"),
    ],
)
def test_the_model_is_the_adapter_s_base_unless_one_is_named(adapter, base, expected):
    set_options(adapter, base_model_name_or_path=base)
    assert Settings.of({"adapter": adapter, "model": None}).model == expected
    assert Settings.of({"adapter": adapter, "model": "4b"}).model == "4b"
