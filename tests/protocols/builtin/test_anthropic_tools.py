"""Anthropic's bash, text editor, memory and computer tools, with its client and its tool runner."""

import json

import anthropic
import pytest
from anthropic.tools.computer import BetaAbstractComputerToolset20260801, BetaScreenshotResult
from anthropic.tools.memory import BetaLocalFilesystemMemoryTool
from scripted import act, call, screenshot_url

TASK = [{"role": "user", "content": "Do it."}]


def run(claude, tools, stream):
    runner = claude.beta.messages.tool_runner(model="", max_tokens=2000, messages=TASK, tools=tools, stream=stream)
    return runner.until_done()


def create(claude, stream=False, **fields):
    if not stream:
        return claude.beta.messages.create(model="", max_tokens=2000, **fields)
    with claude.beta.messages.stream(model="", max_tokens=2000, **fields) as events:
        return events.get_final_message()


def computer(version):
    return {"type": f"computer_{version}", "name": "computer", "display_width_px": 1998, "display_height_px": 1998}


def answered(message):
    results = [{"type": "tool_result", "tool_use_id": block.id, "content": "ok"} for block in message.content]
    return [*TASK, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runner_keeps_a_memory(claude, script, tmp_path, stream):
    @anthropic.beta_tool
    def read_clock() -> str:
        """The time."""
        return "noon"

    script.play(
        call("read_clock"),
        call("memory", command="create", path="/memories/a", file_text="1\n"),
        call("memory", command="insert", path="/memories/a", insert_line=1, insert_text="noon"),
        call("memory", command="rename", old_path="/memories/a", new_path="/memories/b"),
        "Done.",
    )
    last = run(claude, [read_clock, BetaLocalFilesystemMemoryTool(str(tmp_path))], stream)
    assert last.content[0].text == "Done."
    assert (tmp_path / "memories/b").read_text().split() == ["1", "noon"]


@pytest.mark.parametrize(
    "version, name, arguments",
    [
        ("bash_20241022", "bash", {"restart": True}),
        ("bash_20250124", "bash", {"command": "true"}),
        ("text_editor_20241022", "str_replace_editor", {"command": "undo_edit", "path": "a"}),
        ("text_editor_20250124", "str_replace_editor", {"command": "view", "path": "a", "view_range": [1, 2]}),
        ("text_editor_20250429", "str_replace_based_edit_tool", {"command": "insert", "path": "a", "new_str": "1"}),
        ("text_editor_20250728", "str_replace_based_edit_tool", {"command": "insert", "path": "a", "insert_text": "1"}),
    ],
)
def test_each_version_is_a_function(claude, script, version, name, arguments):
    script.play(call(name, **arguments))
    message = create(claude, messages=TASK, tools=[{"type": version, "name": name}], tool_choice={"type": "any"})
    assert [(block.name, block.input) for block in message.content] == [(name, arguments)]


class Recorder(BetaAbstractComputerToolset20260801):
    def __init__(self, size):
        super().__init__(confirm=lambda context: True)
        self.size = size
        self.done = []

    def screenshot(self, context, input):
        return BetaScreenshotResult(data=screenshot_url(self.size).partition(",")[2], media_type="image/png")

    def left_click(self, context, input):
        self.done.append(tuple(input.coordinate))

    def key(self, context, input):
        self.done.append(input.text)


@pytest.mark.parametrize(
    "size, pixel, stream",
    [((1024, 768), (256, 576), False), ((1920, 1080), (480, 810), True), ((2560, 1440), (640, 1081), False)],
)
def test_the_tool_runner_uses_a_computer(claude, script, size, pixel, stream):
    steps = [act("screenshot"), act("left_click", coordinate=[250, 750]), act("key", keys=["ctrl", "pagedown"])]
    script.play(*steps, "It is open.\n\n" + act("terminate", status="failure"))
    recorder = Recorder(size)
    last = run(claude, [recorder], stream)
    assert (last.stop_reason, last.content[0].text) == ("end_turn", "It is open.\n\nI could not finish the task.")
    assert recorder.done == [pixel, "ctrl+Page_Down"]
    turns = script.prompts[-1].partition("Do it.")[2]
    assert all(f"{step}<|im_end|>" in turns for step in steps)
    assert turns.count("<tool_call>") == turns.count("<tool_response>") == turns.count("<|vision_start|>") == 3
    assert "`right_click`" not in script.prompts[0]  # the toolset has no such member


@pytest.mark.parametrize("version, stream", [("20250124", False), ("20251124", True)])
def test_every_action_is_translated_and_recalled(claude, script, version, stream):
    at = {"coordinate": [200, 400]}
    steps = [
        (act("triple_click", coordinate=[100, 200], keys=["shift"]), {"action": "triple_click", "text": "shift", **at}),
        (
            act("left_click_drag", coordinate=[5, 6]),
            {"action": "left_click_drag", "start_coordinate": [200, 400], "coordinate": [10, 12]},
        ),
        (act("scroll", pixels=-300), {"action": "scroll", "scroll_direction": "down", "scroll_amount": 3}),
        (act("hscroll", pixels=-100), {"action": "scroll", "scroll_direction": "left", "scroll_amount": 1}),
        (act("key", keys=["ctrl", "+"]), {"action": "key", "text": "ctrl+plus"}),
        (act("key", keys=["enter"]), {"action": "key", "text": "Return"}),
        (act("type", text="a+b"), {"action": "type", "text": "a+b"}),
        (act("wait", time=2), {"action": "wait", "duration": 2}),
    ]
    written = "\n".join(text for text, _ in steps)
    script.play(written, "Done.")
    choice = {"type": "tool", "name": "computer"}
    message = create(claude, stream, messages=TASK, tools=[computer(version)], tool_choice=choice)
    assert [(block.name, block.input) for block in message.content] == [("computer", given) for _, given in steps]
    create(claude, messages=answered(message), tools=[computer(version)])
    assert written in script.prompts[1]


def test_the_first_version_moves_before_it_clicks(claude, script):
    script.play(act("left_click", coordinate=[100, 200]))
    move, click = create(claude, messages=TASK, tools=[computer("20241022")]).content
    assert (move.input, click.input) == ({"action": "mouse_move", "coordinate": [200, 400]}, {"action": "left_click"})
    assert move.id != click.id and "`scroll`" not in script.prompts[0]


def test_a_zoom_or_a_faulty_call_does_not_change_the_screen(claude, script):
    def turn(name, given, size):
        use = {"type": "tool_use", "id": name, "name": name, "toolset_name": "computer", "input": given}
        source = {"type": "base64", "media_type": "image/png", "data": screenshot_url(size).partition(",")[2]}
        result = {"type": "tool_result", "tool_use_id": name, "content": [{"type": "image", "source": source}]}
        return [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]

    script.play(act("left_click", coordinate=[100, 200]))
    history = [
        *TASK,
        *turn("screenshot", {}, (1998, 999)),
        *turn("zoom", {"region": [0, 0, 9, 9]}, (64, 64)),
        *turn("left_click", {"coordinate": "there"}, (64, 64)),
        *turn("wait", {"duration": "inf"}, (64, 64)),
    ]
    message = create(claude, messages=history, tools=[{"type": "computer_toolset_20260801"}])
    assert json.dumps(message.content[0].input) == '{"coordinate": [200, 200]}'
