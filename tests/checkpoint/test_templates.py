"""Later releases of Qwen get their own chat template, and Qwen3.5 the built-in format."""

import pytest
import transformers
from helpers import RELEASE, TINY, TINY_GGUF, prompt_of, rewrite_gguf

import qwenlet

QWEN35 = (TINY / "chat_template.jinja").read_text()
GATE = "loop.index0 > ns.last_query_index"
# Earlier reasoning is kept on request in Qwen3.6, and by default in Qwen3.8.
LIKE_36 = QWEN35.replace(GATE, f"preserve_thinking is true or {GATE}")
LIKE_38 = QWEN35.replace(GATE, f"preserve_thinking is not false or {GATE}")
CHAT = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello!", "reasoning_content": "A greeting."},
    {"role": "user", "content": "Count to 3."},
]


def rendered(path, **options):
    with qwenlet.load(path, threads=1) as model:
        return model.detokenize(prompt_of(model, CHAT, **options).ids)


@pytest.mark.parametrize(
    "template, variables, keeps",
    [
        (LIKE_36, {}, False),
        (LIKE_36, {"preserve_thinking": True}, True),
        (LIKE_38, {}, True),
        (LIKE_38, {"preserve_thinking": False}, False),
    ],
    ids=["3.6", "3.6-kept", "3.8", "3.8-dropped"],
)
def test_a_later_template_renders_as_in_transformers(folder, tmp_path, template, variables, keeps):
    (folder / "chat_template.jinja").write_text(template)
    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        CHAT, tokenize=False, add_generation_prompt=True, **variables
    )
    assert ("A greeting." in expected) == keeps
    as_gguf = rewrite_gguf(TINY_GGUF, tmp_path / "m.gguf", {"tokenizer.chat_template": template})
    for path in (folder, as_gguf):
        assert rendered(path, chat_template_kwargs=variables) == expected


@pytest.mark.parametrize("name, own", [("Qwen3.6-27B", True), ("Qwen_Qwen3.8 27B", True), ("Qwen3.5-0.8B", False)])
def test_a_later_release_is_also_known_by_its_name(tmp_path, caplog, name, own):
    fields = {"general.name": name, "tokenizer.chat_template": f"Edited. {QWEN35}"}
    assert rendered(rewrite_gguf(TINY_GGUF, tmp_path / "m.gguf", fields)).startswith("Edited.") == own
    assert caplog.messages == []


def test_a_fine_tune_s_own_template_is_not_dropped_in_silence(folder, caplog):
    (folder / "chat_template.jinja").write_text((RELEASE / "9B/chat_template.jinja").read_text())
    rendered(folder)
    assert "--file-template" not in caplog.text
    (folder / "chat_template.jinja").write_text(f"You are a pirate. {QWEN35}")
    assert "pirate" not in rendered(folder)
    assert "--file-template" in caplog.text
