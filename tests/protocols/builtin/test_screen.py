"""Coordinates, the names of keys, the size of a screenshot, and the example that fills a form."""

import subprocess
import sys
from pathlib import Path

import pytest
from api_helpers import CHAT
from helpers import need
from hypothesis import given
from hypothesis import strategies as st
from scripted import act, screenshot_url

from qwenlet.media.sizing import tokens_for_detail
from qwenlet.protocols.builtin.computer import key_names
from qwenlet.protocols.builtin.screen import Screen

EXAMPLE = Path(__file__).parents[3] / "examples/form/fill_form.py"
SIDES = st.integers(1, 8000)
COORDINATES = st.integers(0, 999)


@given(SIDES, SIDES, COORDINATES, COORDINATES)
def test_a_recalled_coordinate_means_the_same_pixel(width, height, x, y):
    screen = Screen((width, height))
    point = screen.to_pixels((x, y))
    assert point == (min(x * width // 999, width - 1), min(y * height // 999, height - 1))
    assert screen.to_pixels(screen.from_pixels(point)) == point
    if min(width, height) >= 1000:
        assert screen.from_pixels(point) == [x, y]


@pytest.mark.parametrize(
    "keys, names",
    [
        (["Control+Shift+T"], ["ctrl", "shift", "T"]),
        (["ctrl++"], ["ctrl", "+"]),
        (["+"], ["+"]),
        (["cmd", " "], ["super", "space"]),
        (["Page_Down", "ARROWUP", "Return"], ["pagedown", "up", "enter"]),
        ([""], []),
    ],
)
def test_each_key_has_one_name(keys, names):
    assert key_names(keys) == names


def tokens_of(prepared):
    return [picture.num_tokens for _, picture in prepared.prompt.pictures]


def test_detail_sets_an_image_s_size(prepare):
    def tokens(detail, **fields):
        image = {"type": "image_url", "image_url": {"url": screenshot_url((2048, 2048)), "detail": detail}}
        return tokens_of(prepare(CHAT, {"messages": [{"role": "user", "content": [image]}], **fields}))[0]

    assert [tokens(detail) for detail in ("auto", "low", "high", "original")] == [16, 16**2, 50**2, 64**2]
    assert (tokens("low", image_tokens=1024), tokens("high", image_tokens=1024)) == (256, 1024)
    assert tokens_for_detail("original", None, context=32768) == 4096


def test_a_screenshot_keeps_its_pixels(prepare):
    url = screenshot_url((1920, 1088))
    output = {"type": "computer_call_output", "output": {"type": "computer_screenshot", "image_url": url}}
    assert tokens_of(prepare("/v1/responses", {"input": [output], "tools": [{"type": "computer"}]})) == [60 * 34]


@pytest.mark.slow
@pytest.mark.parametrize("answer, outcome", [("y", "Submitted."), ("", "Not submitted.")])
def test_the_example_fills_its_form_and_asks(script, answer, outcome):
    need("chromium")
    script.play(
        act("screenshot"),
        act("left_click", coordinate=[200, 230]),
        act("type", text="Orchard"),
        act("key", keys=["tab"]) + "\n" + act("type", text="Budget review"),
        act("key", keys=["enter"]),
    )
    command = [sys.executable, EXAMPLE, "--url", f"{script.url}/v1"]
    done = subprocess.run(command, input=f"{answer}\n", capture_output=True, text=True, timeout=300)
    question = "Submit {'room': 'Orchard', 'purpose': 'Budget review'}? [y/N] "
    assert done.stdout.endswith(f"{question}{outcome}\n"), done.stdout + done.stderr
