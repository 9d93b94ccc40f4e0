"""A folder that keeps only the openings of chats."""

import pytest
from helpers import TINY, prompt_of
from stepping import engine_for, finish, generating, random_tokens

import qwenlet
from qwenlet.core.batch import PAGE_TOKENS

SYSTEM = "Be brief. " * 140


def files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*/*")}


@pytest.mark.parametrize("name", [TINY, pytest.param("smollm2", marks=pytest.mark.slow)])
def test_the_system_text_is_kept_and_none_of_the_conversation(name, tmp_path):
    def chat(folder, question):
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question * 60}]
        with qwenlet.load(name, threads=1, cache_dir=folder, cache_openings=True) as model:
            reply = model.chat(messages, temperature=0, max_tokens=3, think=False)
            return reply, prompt_of(model, messages).opening

    # The two have one length, since that places the cuts between spans, which change the rounding.
    cold, opening = chat(tmp_path / "a", "My number is 1234. ")
    chat(tmp_path / "b", "My number is 9876. ")
    assert files(tmp_path / "a") == files(tmp_path / "b")
    warm, _ = chat(tmp_path / "b", "My number is 1234. ")
    assert warm.usage.cached_tokens == opening
    assert opening % PAGE_TOKENS
    assert warm.content == cold.content


def test_an_opening_that_ends_otherwise_starts_from_the_whole_pages(tmp_path):
    for day in ("Monday", "Friday"):
        messages = [{"role": "system", "content": SYSTEM + day}, {"role": "user", "content": "Hi"}]
        with qwenlet.load(TINY, threads=1, cache_dir=tmp_path, cache_openings=True) as model:
            reply = model.chat(messages, max_tokens=1)
            opening = prompt_of(model, messages).opening
    assert reply.usage.cached_tokens == opening - opening % PAGE_TOKENS > 0


def test_a_page_that_another_conversation_has_been_in_is_not_saved(tmp_path):
    def saved_after(folder, secret):
        engine = engine_for(cache_dir=folder, cache_openings=True)
        shared = random_tokens(0, PAGE_TOKENS + 40)
        finish(engine, generating(shared + secret, 1, marks=[len(shared)]))
        [second] = finish(engine, generating([*shared, 1, 2, 3, 4], 1, opening=len(shared) + 2))
        assert second.cached == len(shared)
        engine.cache.clear()
        return files(folder)

    assert saved_after(tmp_path / "a", random_tokens(1, 50)) == saved_after(tmp_path / "b", random_tokens(2, 50))
