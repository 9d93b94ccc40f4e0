"""Prefixes that are kept between runs."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import TINY_FUSED, TINY_GGUF, cli
from stepping import FILLER, assert_no_leak, engine_for, finish, generating, random_tokens


def cached_tokens(folder, prompt, path=TINY_GGUF, **options):
    engine = engine_for(path, cache_dir=folder, **options)
    (listener,) = finish(engine, generating(prompt, marks=[len(prompt) - 4]))
    assert_no_leak(engine)
    return listener.cached, listener.tokens


def test_saved_prefixes_are_private_bounded_and_tied_to_the_model(tmp_path):
    prompt = random_tokens(0, 300)
    _, expected = cached_tokens(tmp_path, prompt)
    assert cached_tokens(tmp_path, prompt) == (296, expected)
    if os.name == "posix":
        assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o600, 0o700}
    assert cached_tokens(tmp_path, prompt, TINY_FUSED)[0] == 0
    assert cached_tokens(tmp_path, prompt, kv_cache="q8")[0] == 0
    assert cached_tokens(tmp_path, prompt, context=300_000)[0] == 0
    own = next(tmp_path.iterdir()) / "notes.txt"
    own.write_text("not a prefix")
    cached_tokens(tmp_path, random_tokens(1, 300), cache_dir_size=3_000_000)
    assert sum(path.stat().st_size for path in own.parent.iterdir()) <= 3_000_012 and own.exists()


@pytest.mark.parametrize("kind", ["296-*.state", "256-*.page"])
@pytest.mark.parametrize("damage", ["flip", "cut", "swap", "remove", "version"])
def test_a_damaged_entry_is_a_miss_and_is_replaced(tmp_path, kind, damage):
    prompt = random_tokens(0, 300)
    _, expected = cached_tokens(tmp_path / "a", prompt)
    cached_tokens(tmp_path / "b", random_tokens(1, 300))
    (path,) = (tmp_path / "a").rglob(kind)
    (other,) = (tmp_path / "b").rglob(kind)
    data = path.read_bytes()
    changed = {"flip": data[:999] + bytes([data[999] ^ 1]) + data[1000:], "cut": data[:-1], "swap": other.read_bytes()}
    changed["version"] = data[:7] + b"\x09" + data[8:]
    if damage == "remove":
        path.unlink()
    else:
        path.write_bytes(changed[damage])
    earlier = 268 if kind.endswith("state") else 0  # another snapshot, which shares that page
    assert cached_tokens(tmp_path / "a", prompt) == (earlier, expected)
    assert cached_tokens(tmp_path / "a", prompt) == (296, expected)


def test_two_processes_share_a_folder_and_a_later_run_starts_from_it(tmp_path):
    import json

    def run(question):
        done = cli(
            "run",
            "-m",
            TINY_GGUF,
            "--cache-dir",
            tmp_path,
            "--json",
            "--max-tokens",
            3,
            question,
            stdin=(FILLER * 80).encode(),
        )
        return json.loads(done.stdout)["usage"]

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, ["What is the password?"] * 2))
    usage = run("Count to 3.")
    assert usage["prompt_tokens"] - usage["cached_tokens"] <= 64 < usage["cached_tokens"]
    assert not list(tmp_path.rglob("*.tmp"))
