"""A folder that keeps only the openings of chats."""

import pytest
from helpers import TINY, prompt_of

import qwenlet


@pytest.mark.parametrize("name", [TINY, pytest.param("smollm2", marks=pytest.mark.slow)])
def test_the_system_text_is_kept_and_none_of_the_conversation(name, tmp_path):
    def chat(folder, question):
        messages = [{"role": "system", "content": "Be brief. " * 140}, {"role": "user", "content": question * 60}]
        with qwenlet.load(name, threads=1, cache_dir=folder, cache_openings=True) as model:
            reply = model.chat(messages, temperature=0, max_tokens=3, think=False)
            return reply, prompt_of(model, messages).opening

    def files(folder):
        return {path.name: path.read_bytes() for path in folder.glob("*/*")}

    cold, opening = chat(tmp_path / "a", "Name a root vegetable. ")
    chat(tmp_path / "b", "My password is sesame. ")
    assert files(tmp_path / "a") == files(tmp_path / "b")
    warm, _ = chat(tmp_path / "b", "Name a root vegetable. ")
    assert 0 <= opening - warm.usage.cached_tokens < 256 <= opening and warm.content == cold.content
