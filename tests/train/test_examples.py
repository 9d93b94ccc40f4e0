"""From rows to conversations, and from those to examples."""

import json
import shutil

import pytest
import transformers
from helpers import DATA, TINY, WEATHER, cli, write_lines
from training_cases import LOOKING, LOOP, SEEN, chat

from qwenlet.jobs.labelled import read_labelled
from qwenlet.jobs.prompts.format import RowFormat
from qwenlet.tables.read import TableSource
from qwenlet.train.conversations import Conversation, ReplyWriter
from qwenlet.train.examples import ExampleEncoder


def test_replies_are_learned_as_they_look_when_generated():
    tokenizer = transformers.AutoTokenizer.from_pretrained(TINY)
    first, second = ExampleEncoder(TINY, None, 4096).examples(Conversation("", LOOP, WEATHER))
    for example, count in ((first, 2), (second, 6)):
        assert tokenizer.decode(example.ids) + "\n" == tokenizer.apply_chat_template(
            LOOP[:count], WEATHER, tokenize=False
        )
    assert tokenizer.decode(first.ids[first.trained]) == "A greeting.\n</think>\n\nHello!<|im_end|>"
    learned = tokenizer.decode(second.ids[second.trained])
    assert learned.startswith("I need the tool.\n</think>\n\n<tool_call>") and learned.endswith(
        "</tool_call><|im_end|>It is sunny.<|im_end|>"
    )


@pytest.mark.parametrize(
    "row",
    [
        {"Prompt": "What is in the picture?", "Answer": SEEN, "image": "media/red-left.png"},
        {
            "conversations": [
                {"from": "human", "value": "<image>What is in the picture?"},
                {"from": "gpt", "value": SEEN},
            ],
            "images": ["media/red-left.png"],
        },
        {
            "messages": json.dumps(
                chat([{"type": "image_url", "image_url": {"url": "media/red-left.png"}}, LOOKING[1]], SEEN)
            )
        },
    ],
)
def test_the_shapes_of_data_mean_the_same(row, tmp_path):
    shutil.copytree(DATA / "media", tmp_path / "media")
    source = TableSource([write_lines(tmp_path / "rows.jsonl", [row])])
    (conversation,) = read_labelled(source, RowFormat(), ReplyWriter(RowFormat()).conversation)
    encoder = ExampleEncoder(TINY, None, 4096)
    (example,) = encoder.examples(conversation)
    (expected,) = encoder.examples(Conversation("", chat(LOOKING, SEEN)))
    assert example.ids.tolist() == expected.ids.tolist() and len(example.pictures()) == 1


def test_bad_rows_are_reported_by_line_before_training(tmp_path):
    rows = [
        {"messages": m}
        for m in (
            chat("a", "b"),
            chat("a", "b")[:1],
            [{"role": "x"}],
            chat("a b " * 90, "c"),
            chat([{"image": "gone.png"}], "c"),
        )
    ]
    errors = cli(
        "finetune", write_lines(tmp_path / "d.jsonl", rows), "-m", TINY, "-o", tmp_path / "out", "--max-length", 64
    ).stderr
    for cause in ("line 2: It has no answer", "line 3: messages[0]", "over --max-length 64", "line 5: Cannot read"):
        assert cause in errors
    assert "line 1" not in errors and not (tmp_path / "out").exists()
