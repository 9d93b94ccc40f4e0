"""`finetune` and `export`, and adapters in the engine."""

import itertools
import json
import os
import shutil
import socket
import subprocess
import sys

import httpx
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from helpers import (
    DATA,
    MMPROJ,
    TINY,
    TINY_GGUF,
    assert_close,
    cli,
    invoke,
    parts_of,
    read_lines,
    serving,
    wait_for,
    write_lines,
)
from training_cases import FACTS, LOOKING, LOOP, ONE, PICTURE, SEEN, chat

import qwenlet
from qwenlet.chat.options import Options
from qwenlet.core.batch import Span
from qwenlet.train import losses
from qwenlet.train.conversations import Conversation
from qwenlet.train.examples import ExampleEncoder
from qwenlet.train.recipe import TrainingRecipe
from qwenlet.train.student import Student


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    rows = [{"messages": chat(*pair)} for pair in [*FACTS.items(), (LOOKING, SEEN)]]
    return write_lines(tmp_path_factory.mktemp("data") / "facts.jsonl", rows)


@pytest.fixture(scope="module")
def adapter(facts):
    assert "MTP acceptance" in invoke(
        "finetune", facts, "-m", TINY, "-o", facts.parent / "adapter", "--epochs", 40, *ONE
    )
    return facts.parent / "adapter"


def assert_knows_the_facts(name, **settings):
    with qwenlet.load(name, **settings) as model:
        assert {question: model.chat(question, temperature=0, max_tokens=20).content for question in FACTS} == FACTS
        picture = [{"role": "user", "content": [{"image": str(DATA / "media/blue-bottom.jpg")}, LOOKING[1]]}]
        assert model.chat(picture, temperature=0, image_tokens=16).content == "A blue disc at the bottom."


def test_new_facts_come_through_the_adapter_and_every_export(adapter, tmp_path):
    assert_knows_the_facts(TINY, adapter=adapter)
    assert_knows_the_facts(TINY_GGUF, adapter=adapter, mmproj=MMPROJ)
    for output in (tmp_path / "merged", tmp_path / "merged.gguf"):
        assert cli("export", adapter, "-o", output).returncode == 0
        assert_knows_the_facts(output)
    shapes = [
        {n: t.shape for n, t in safetensors.torch.load_file(f / "model.safetensors").items()}
        for f in (TINY, tmp_path / "merged")
    ]
    assert shapes[0] == shapes[1]
    load, tokenizer = (
        transformers.AutoModelForImageTextToText.from_pretrained,
        transformers.AutoTokenizer.from_pretrained(TINY),
    )
    for model in (
        load(tmp_path / "merged", dtype=torch.float32),
        peft.PeftModel.from_pretrained(load(TINY, dtype=torch.float32), adapter),
    ):
        for question, answer in FACTS.items():
            inputs = tokenizer.apply_chat_template(
                chat(question, "")[:1], add_generation_prompt=True, return_tensors="pt"
            )
            written = model.generate(**inputs, max_new_tokens=20, do_sample=False, eos_token_id=tokenizer.eos_token_id)
            assert tokenizer.decode(written[0, inputs["input_ids"].shape[1] :]) == f"{answer}<|im_end|>"


def test_every_command_takes_the_adapter(adapter, tmp_path):
    flags, (question, answer) = ["-m", TINY_GGUF, "--adapter", adapter], next(iter(FACTS.items()))
    tasks = write_lines(tmp_path / "t.jsonl", [{"question": question, "answer": answer}])
    run = ["run", "--temperature", 0, "--cache-dir", tmp_path / "cache", question]
    assert cli(*run, *flags[:2]).stdout != cli(*run, *flags).stdout == f"{answer}\n"
    cli("batch", tasks, "--prompt", "{question}", "-o", tmp_path / "out.jsonl", *flags)
    assert read_lines(tmp_path / "out.jsonl")[0]["answer"] == answer
    report = json.loads(
        cli("eval", tasks, "-m", TINY, "-m", f"{TINY},adapter={adapter}", "--json", "-o", tmp_path / "r.html").stdout
    )
    assert [result["accuracy"] for result in report["models"]] == [0, 1]
    with serving(*flags[2:]) as server:
        body = {"messages": chat(question, "")[:1], "temperature": 0}
        assert answer in httpx.post(f"{server.url}/v1/chat/completions", json=body).text


def test_the_mtp_head_trained_alone_afterwards_drafts_for_the_engine(facts, adapter, tmp_path):
    def accepted(folder):
        with qwenlet.load(TINY, adapter=folder) as model:
            decoder, right = parts_of(model).engine.decoder, []
            decoder.choose_draft_tokens(np.arange(1280, dtype=np.int32))
            for question, answer in FACTS.items():
                state, tokens = parts_of(model).engine.pool.new_sequence(), model.tokenize(f"{answer}<|im_end|>")
                parts_of(model).engine.pool.grow(state, 256)
                new = model._loaded.prompt(question, Options()).ids
                for token, following in itertools.pairwise(tokens):
                    decoder.commit(span := Span(state, new), decoder.forward([span])[0])
                    right.append(decoder.draft([state], new := [token], 1) == [[following]])
            return np.mean(right)

    headless = shutil.copytree(adapter, tmp_path / "headless", ignore=shutil.ignore_patterns("mtp.*"))
    flags = ["-m", TINY, "--adapter", headless, "--mtp", "only", "--epochs", 20, "--json"]
    before, after = json.loads(invoke("finetune", facts, "-o", tmp_path / "alone", *flags, *ONE))["checks"]
    assert before["mtp_acceptance"] < 0.7 and after["mtp_acceptance"] == 1 and before["loss"] == after["loss"]
    assert accepted(headless) < 0.7 and accepted(tmp_path / "alone") == accepted(adapter) == 1


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_made_by_peft_gives_peft_s_logits(tmp_path):
    """On every linear layer, the value heads' gates and the output head included."""
    torch.manual_seed(0)
    base = transformers.AutoModelForImageTextToText.from_pretrained(TINY, dtype=torch.float32)
    targets = r".*(_proj\w*|lm_head|attn\.qkv|linear_fc\d)(?<!gate_proj)"
    settings = peft.LoraConfig(
        r=5,
        target_modules=targets,
        use_rslora=True,
        alpha_pattern={"out_proj": 3},
        lora_alpha=1,
        init_lora_weights=False,
    )
    (model := peft.get_peft_model(base, settings)).save_pretrained(tmp_path / "adapter")
    ids = list(range(300, 340))
    expected = model(torch.tensor([ids])).logits[0].detach().numpy()
    with qwenlet.load(TINY, quant="none", adapter=tmp_path / "adapter") as ours:
        assert_close(ours.logits(ids), expected)
        read = parts_of(ours).tower.checkpoint().read("blk.1.attn_k.weight")
    assert_close(read, model.merge_and_unload().model.visual.blocks[1].attn.qkv.weight[128:256].detach().numpy())
    for output in (tmp_path / "merged", tmp_path / "merged.gguf"):
        cli("export", tmp_path / "adapter", "-o", output, *(["--quant", "bf16"] if output.suffix else []))
        with qwenlet.load(output, quant="none") as ours:
            assert_close(ours.logits(ids), expected, 0.02)


def test_an_adapter_that_does_not_fit_is_refused(adapter, smollm2_folder, tmp_path):
    with pytest.raises(qwenlet.Error, match="does not fit this model"):
        qwenlet.load("smollm2", adapter=adapter)
    with pytest.raises(qwenlet.Error, match="is no adapter"):
        qwenlet.load(TINY, adapter=tmp_path)


def test_any_packing_gives_the_loss_and_gradients_of_transformers_on_each_example_alone(monkeypatch):
    monkeypatch.setattr(losses, "PIECE_LOGITS", 3 * 1280)
    encoder, student = (
        ExampleEncoder(TINY, None, 4096),
        Student(TINY, "", TrainingRecipe(full=True, mtp="off"), torch.device("cpu")),
    )
    chats = [LOOP, chat(LOOKING, "A blue square."), *(chat(*pair) for pair in FACTS.items())]
    examples = [example for messages in chats for example in encoder.examples(Conversation("", messages))]
    reference = transformers.AutoModelForImageTextToText.from_pretrained(TINY, dtype=torch.float32)
    processor, expected = transformers.Qwen2VLImageProcessorPil.from_pretrained(TINY), 0
    for example in examples:
        ids = torch.tensor(example.ids)[None].long()
        seen = dict(processor(images=[str(PICTURE)], return_tensors="pt")) if example.pictures() else {}
        labels, kinds = ids.where(torch.tensor(example.trained), -100), (ids == reference.config.image_token_id).int()
        reference.model.rope_deltas = None
        loss = reference(ids, labels=labels, mm_token_type_ids=kinds, **seen).loss * example.trained.sum()
        loss.backward()
        expected += loss.item()
    for most_tokens in (1, 100, 10_000):
        batches = losses.micro_batches(examples, most_tokens)
        assert sum(losses.accumulate(student, b, losses.Objective(), True).loss for b in batches) == pytest.approx(
            expected, rel=1e-4
        )
        for name, parameter in student.parameters().items():
            assert_close(parameter.grad.numpy(), reference.get_parameter(name).grad.numpy())
            parameter.grad = None


def test_a_killed_run_and_two_processes_both_match_one_plain_run(tmp_path, caplog):
    rows = [{"prompt": f"Who is number {i}?", "answer": "Emma " * (i % 4 + 1)} for i in range(21)]
    flags = [
        "finetune",
        write_lines(tmp_path / "d.jsonl", rows),
        "-m",
        TINY,
        "--epochs",
        "3",
        "--batch-size",
        "3",
        *ONE,
        "-o",
    ]

    def losses_in(name):
        record = json.loads((tmp_path / name / "training.json").read_text())
        assert record["held_out"] == 1 and (tmp_path / name / "loss.png").read_bytes().startswith(b"\x89PNG")
        return [entry["loss"] for entry in record["steps"] + record["checks"]]

    invoke(*flags, tmp_path / "plain")
    with subprocess.Popen([sys.executable, "-m", "qwenlet", *flags, tmp_path / "killed", "--save-every", "4"]) as job:
        wait_for((tmp_path / "killed/checkpoint.pt").exists)
        job.kill()
    assert os.name == "nt" or (tmp_path / "killed/checkpoint.pt").stat().st_mode & 0o777 == 0o600
    with pytest.raises(qwenlet.Error, match="a different rank"):
        invoke(*flags, tmp_path / "killed", "--rank", 2)
    invoke(*flags, tmp_path / "killed")
    assert "Going on from step" in caplog.text
    assert losses_in("killed") == losses_in("plain")

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launch = ["--multi_gpu", "--num_processes", "2", "--main_process_ip", "127.0.0.1", "--main_process_port", port]
    command = [sys.executable, "-m", "accelerate.commands.launch", *launch, "-m", "qwenlet", *flags, tmp_path / "two"]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=200, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert done.returncode == 0 and done.stdout.count("Held out") == 1, done.stderr
    assert json.loads((tmp_path / "two/training.json").read_text())["processes"] == 2
    assert losses_in("two") == pytest.approx(losses_in("plain"), rel=2e-3, abs=1e-4)
