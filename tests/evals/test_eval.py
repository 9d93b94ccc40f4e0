"""`qwenlet eval`, `qwenlet cost`, and the harness's model class."""

import json
import re

import pytest
from helpers import CAPITALS, TINY, TINY_GGUF, WEATHER, cli, relay, write_lines

TASKS = [
    *(
        {"question": f"What is the capital of {c}?", "answer": city, "grader": "contains"}
        for c, city in CAPITALS.items()
    ),
    {"question": "Count to 5.", "answer": 5},
    {"question": "Give Peru as JSON.", "answer": {"capital": "Lima"}},
    {
        "question": "What is the weather in Oslo?",
        "tools": WEATHER,
        "answer": {"name": "get_weather", "arguments": {"city": "Oslo"}},
    },
    {"question": "Count to 3.", "answer": "<script>alert(1)</script>"},
    {"question": "qz of the xk", "answer": "nobody knows"},
]


def test_local_models_and_an_endpoint_side_by_side(url, tmp_path):
    def flaky(number, headers, body):
        assert headers["Authorization"] == "Bearer sk-very-secret"
        return {1: (429, {"Retry-After": "0"}, "slow down"), 2: (503, {}, "busy")}.get(number)

    with relay(url, flaky) as remote:
        models = [TINY_GGUF, f"{TINY},think=on,quant=q6_k", f"{remote.url},price=2/10,key=MY_KEY"]
        command = [
            "eval",
            write_lines(tmp_path / "t.jsonl", TASKS),
            *(f"-m{m}" for m in models),
            "-o",
            tmp_path / "r.html",
        ]
        done = cli(*command, MY_KEY="sk-very-secret")
        assert done.returncode == 0 and done.stdout.count("81.8%") == 3, done.stderr + done.stdout
        report = json.loads((tmp_path / "r.json").read_text())
        assert json.loads(cli(*command, "--json", MY_KEY="sk-very-secret").stdout) == report
        assert len(remote.seen) == len(TASKS) + 2  # the second run asked nothing
    plain, thinking, hosted = report["models"]
    for result in report["models"]:
        assert (result["correct"], result["wrong"], result["abstained"], result["errors"]) == (9, 1, 1, 0)
        assert result["cost_per_correct"] == pytest.approx(result["cost_per_task"] * 11 / 9)
    assert thinking["reasoning_tokens_per_task"] > 3 and plain["reasoning_tokens_per_task"] == 0
    dollars = (2 * plain["prompt_tokens_per_task"] + 10 * plain["completion_tokens_per_task"]) / 1e6
    assert hosted["cost_per_task"] == pytest.approx(dollars)
    assert plain["cost_per_task"] == pytest.approx(plain["seconds_per_task"] / 3600 * (0.065 * 0.18 + 800 / 36 / 584))
    page = (tmp_path / "r.html").read_text()
    assert "&lt;script&gt;" in page and page.count("<circle") == 3 and not re.search("<script|src=|href=", page)
    assert not any(b"very-secret" in path.read_bytes() for path in tmp_path.iterdir())


def test_a_refused_key_stops_the_run_and_is_not_shown(url, tmp_path):
    with relay(url, lambda _, headers, body: (401, {}, f"Bad key: {headers['Authorization']}")) as remote:
        tasks = write_lines(tmp_path / "t.jsonl", TASKS)
        done = cli("eval", tasks, "-m", remote.url, "-o", tmp_path / "r.html", QWENLET_ENDPOINT_KEY="sk-very-secret")
    assert done.returncode == 1 and "401: Bad key: Bearer ***" in done.stderr and "very-secret" not in done.stderr


def test_bad_labels_are_listed_before_anything_runs(tmp_path):
    (tasks := tmp_path / "t.csv").write_text("Question;A;B;Answer\nWhich?;x;y;B\nWhich?;x;y;Q\nWhich?;x;y;\n")
    errors = cli("eval", tasks, "-m", "no-such-model", "-o", tmp_path / "r.html").stderr
    assert "line 3: Its answer, 'Q', is not a choice" in errors and "line 4: It has no expected answer" in errors


def test_needles_are_generated(tmp_path):
    (result,) = json.loads(cli("eval", "needle:64,96", "-m", TINY, "--json", "-o", tmp_path / "r.html").stdout)[
        "models"
    ]
    assert (result["tasks"], result["accuracy"]) == (10, 1) and 48 < result["prompt_tokens_per_task"] < 80


def test_cost_against_sums_done_apart(tmp_path):
    (prices := tmp_path / "p.toml").write_text(
        '[models]\n"gpt-5.4-nano" = {output = 2}\nOurs = {input = 1, output = 1}', "utf-16"
    )
    flags = "--read-speed 1000 --generate-speed 100 --watts 100 --electricity 0.2 --hardware 360 --verbosity 3"
    volumes = json.loads(cli("cost", *flags.split(), "--prices", prices, "--json").stdout)["volumes"]
    rag, hosted = volumes["rag"]["local"], {entry["model"]: entry for entry in volumes["rag"]["hosted"]}
    costs = {"Qwen3.5-9B": 14, "gpt-oss-120B": 7.7, "gpt-oss-20B": 13.5, "Mistral Small 4": 27, "GPT-5.4 Nano": 60}
    assert {name: entry["cost"] for name, entry in hosted.items()} == pytest.approx(costs | {"Ours": 120})
    assert (rag["hours"], rag["machines"], rag["cost"]) == pytest.approx((194.444, 1, 13.889), abs=1e-3)
    assert volumes["chat"]["local"]["machines"] == 4
    # At the break-even volume the two cost the same.
    share = hosted["GPT-5.4 Nano"]["break_even_tokens"] / 120e6
    assert share * 60 == pytest.approx(10 + share * 3.8889, abs=1e-3)
    dear = cli("cost", *flags.split(), "--hardware", 3600, "--input-tokens", "100M", "--output-tokens", "20,000,000")
    assert re.search(r"gpt-oss-120B +\$7.70 +never", dear.stdout)


def test_the_harness_gets_the_log_likelihoods_of_its_own_backend(smollm2_folder, tmp_path):
    import lm_eval
    from lm_eval.tasks import TaskManager

    import qwenlet.harness  # noqa: F401

    choices = [*CAPITALS.values(), "Reykjavík or Ouagadougou"]
    docs = [{"country": country, "gold": index, "choices": choices} for index, country in enumerate(CAPITALS)][:3]
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(write_lines(tmp_path / "d.jsonl", docs)), "cache_dir": str(tmp_path)},
        "test_split": "train",
        "doc_to_text": "The capital of {{country}} is",
    }
    kinds = {
        "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "gold"},
        "loglikelihood_rolling": {"doc_to_target": "{{country}} lies far from here."},
        "generate_until": {"doc_to_target": "country", "generation_kwargs": {"until": ["."], "max_gen_toks": 6}},
    }

    def responses(model, arguments):
        tasks = [common | more | {"task": kind, "output_type": kind} for kind, more in kinds.items()]
        arguments = f"pretrained={smollm2_folder},{arguments}"
        manager = TaskManager(include_defaults=False)
        done = lm_eval.simple_evaluate(model, arguments, tasks, device="cpu", bootstrap_iters=0, task_manager=manager)
        return [[r for sample in done["samples"][kind] for r in sample["filtered_resps"]] for kind in kinds]

    (scores, rolling, texts), theirs = responses("qwenlet", "quant=none"), responses("hf", "dtype=float32")
    assert len(scores) == 21 and [greedy for _, greedy in scores] == [greedy for _, greedy in theirs[0]]
    assert [total for total, _ in scores] == pytest.approx([total for total, _ in theirs[0]], abs=1e-3)
    assert rolling == pytest.approx(theirs[1], abs=1e-3) and texts == theirs[2]
