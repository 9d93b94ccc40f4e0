"""The Responses API's shells, patches and computer, with OpenAI's client and with openai-agents."""

import asyncio
import subprocess
import sys

import openai
import pytest
from api_helpers import CLOCK, post
from scripted import act, call, screenshot_url

COMPUTER = [{"type": "computer"}]
TASK = {"role": "user", "content": "Do it."}
SHELLS = [{"type": "shell", "environment": {"type": "local"}}, {"type": "local_shell"}, {"type": "apply_patch"}]


def respond(gpt, stream=False, **fields):
    """A response. If it is streamed, the items that its events hand over must be its output."""
    if not stream:
        return gpt.responses.create(model="", **fields)
    with gpt.responses.stream(model="", **fields) as events:
        done = [event.item.id for event in events if event.type == "response.output_item.done"]
        response = events.get_final_response()
    assert done == [item.id for item in response.output]
    return response


def shown(call_id, size, shade=0):
    output = {"type": "computer_screenshot", "image_url": screenshot_url(size, shade)}
    return {"type": "computer_call_output", "call_id": call_id, "output": output}


def looked(size):
    asked = {"type": "computer_call", "call_id": "c", "action": {"type": "screenshot"}}
    return [TASK, asked, shown("c", size)]


@pytest.mark.parametrize("stream", [False, True])
def test_shells_and_patches_have_their_own_items(gpt, script, stream):
    calls = [
        call("shell", commands=["ls", "false"], timeout_ms=500),
        call("read_clock"),
        call("local_shell", command=["cat", "a"]),
        call("apply_patch", type="update_file", path="a", diff="@@\n-x\n+y"),
    ]
    script.play("\n".join(calls), "Done.")
    tools = [*SHELLS, {"type": "function", "strict": False, **CLOCK}]
    first = respond(gpt, stream, input=[TASK], tools=tools)
    shell, clock, local, patch = first.output
    assert (shell.type, shell.action.commands, shell.action.timeout_ms) == ("shell_call", ["ls", "false"], 500)
    assert (clock.type, local.type, local.action.command) == ("function_call", "local_shell_call", ["cat", "a"])
    assert patch.operation.to_dict() == {"type": "update_file", "path": "a", "diff": "@@\n-x\n+y"}

    outputs = [
        {"stdout": "a\n", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}},
        {"stdout": "", "stderr": "slow", "outcome": {"type": "timeout"}},
    ]
    results = [
        {"type": "apply_patch_call_output", "call_id": patch.call_id, "status": "failed", "output": "No x."},
        {"type": "local_shell_call_output", "id": local.call_id, "output": "z"},
        {"type": "shell_call_output", "call_id": shell.call_id, "output": outputs},
        {"type": "function_call_output", "call_id": clock.call_id, "output": "noon"},
    ]
    assert respond(gpt, stream, input=results, tools=tools, previous_response_id=first.id).output_text == "Done."
    texts = ["a\nExit code: 0\n\nstderr:\nslow\nIt timed out.", "noon", "z", "Error: the patch failed. No x."]
    assert all(each in script.prompts[1] for each in calls)
    assert "\n".join(f"<tool_response>\n{text}\n</tool_response>" for text in texts) in script.prompts[1]


def test_a_function_may_have_a_built_in_tool_s_name(gpt, script):
    script.play(call("built_in__shell", commands=["ls"]))
    tools = [{"type": "function", "strict": False, **CLOCK, "name": "shell"}, {"type": "shell"}]
    (item,) = respond(gpt, input=[TASK], tools=tools, tool_choice={"type": "shell"}).output
    assert item.type == "shell_call"


def test_a_hosted_shell_is_left_out_and_skills_are_described(prompt_for):
    skill = {"name": "pdf", "description": "Reads PDFs.", "path": "/skills/pdf"}

    def prompt(**environment):
        return prompt_for("/v1/responses", {"input": "Hi", "tools": [{"type": "shell", "environment": environment}]})

    assert "pdf (/skills/pdf): Reads PDFs." in prompt(type="local", skills=[skill])
    assert "shell" not in prompt(type="container_auto")


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_was_cut_is_not_handed_over(gpt, script, stream):
    script.play(call("apply_patch", type="create_file", path="a", diff="+b\n" * 50))
    answer = gpt.responses.create(model="", input=[TASK], tools=SHELLS, max_output_tokens=100, stream=stream)
    response = list(answer)[-1].response if stream else answer
    assert (response.status, response.output) == ("incomplete", [])


@pytest.mark.parametrize(
    "size, pixel", [((1024, 768), (256, 576)), ((1920, 1080), (480, 810)), ((390, 844), (97, 633))]
)
def test_a_click_lands_on_its_pixel_and_is_shown_as_it_was_written(gpt, script, size, pixel):
    click = act("left_click", coordinate=[250, 750])
    script.play(click, act("terminate", status="success"))
    (item,) = respond(gpt, input=looked(size), tools=COMPUTER).output
    assert [action.to_dict() for action in item.actions] == [
        {"type": "click", "button": "left", "x": pixel[0], "y": pixel[1]}
    ]
    last = respond(gpt, True, input=[*looked(size), item, shown(item.call_id, size)], tools=COMPUTER)
    assert [each.type for each in last.output] == ["message"] and last.output_text == "The task is done."
    on_narrow_screen = act("left_click", coordinate=[249, 750])  # 249 and 250 are one pixel there
    assert (click if size[0] > 999 else on_narrow_screen) in script.prompts[1]


def test_a_declared_size_counts_over_the_screenshot_s(gpt, script):
    script.play(act("double_click", coordinate=[999, 1000]))
    preview = {"type": "computer_use_preview", "display_width": 800, "display_height": 600, "environment": "mac"}
    (item,) = respond(gpt, input=looked((1600, 1200)), tools=[preview]).output
    assert item.action.to_dict() == {"type": "double_click", "x": 799, "y": 599}


def test_every_action_is_translated_and_recalled(gpt, script):
    at = {"x": 200, "y": 400}
    steps = [
        (act("mouse_move", coordinate=[100, 200]), {"type": "move", **at}),
        (act("right_click", coordinate=[100, 200]), {"type": "click", "button": "right", **at}),
        (
            act("middle_click", coordinate=[100, 200], keys=["ctrl"]),
            {"type": "click", "button": "wheel", "keys": ["CTRL"], **at},
        ),
        (act("scroll", coordinate=[100, 200], pixels=-300), {"type": "scroll", "scroll_x": 0, "scroll_y": 300, **at}),
        (act("hscroll", coordinate=[100, 200], pixels=50), {"type": "scroll", "scroll_x": 50, "scroll_y": 0, **at}),
        (act("left_click_drag", coordinate=[5, 6]), {"type": "drag", "path": [at, {"x": 10, "y": 12}]}),
        (act("key", keys=["ctrl", "down"]), {"type": "keypress", "keys": ["CTRL", "ARROWDOWN"]}),
        (act("type", text="42"), {"type": "type", "text": "42"}),
        (act("wait"), {"type": "wait"}),
    ]
    written = "\n".join(text for text, _ in steps)
    script.play(written, act("answer", text="Blue."))
    items = respond(gpt, True, input=looked((1998, 1998)), tools=COMPUTER).output
    assert [item.actions[0].to_dict() for item in items] == [action for _, action in steps]
    history = [*looked((1998, 1998)), *items, shown(items[-1].call_id, (64, 64))]
    assert respond(gpt, input=history, tools=COMPUTER).output_text == "Blue."
    assert written in script.prompts[1]


@pytest.mark.parametrize(
    "history, written, reason",
    [
        ([TASK], act("left_click", coordinate=[1, 2]), "before the screen's size is known"),
        (looked((64, 64)), act("left_click", coordinate=[1200, 2]), "off the screen"),
        (looked((64, 64)), act("left_click"), "has no coordinate"),
        (looked((64, 64)), act("left_click_drag", coordinate=[1, 2]), "has no start"),
        (looked((64, 64)), act("key"), "no text or keys"),
    ],
    ids=["blind", "outside", "nowhere", "drag", "key"],
)
def test_an_action_is_never_guessed(gpt, script, history, written, reason):
    script.play(written)
    response = respond(gpt, input=history, tools=COMPUTER)
    assert response.output[0].actions[0].type == "screenshot" and reason in response.notices[0]


def test_old_screenshots_go_in_groups_and_the_cache_still_hits(gpt, script):
    script.play(*[act("left_click", coordinate=[step, 500]) for step in range(12)])
    items = looked((1280, 1024))
    responses = []
    for step in range(12):
        responses.append(respond(gpt, input=items, tools=COMPUTER))
        (item,) = responses[-1].output
        items += [item, shown(item.call_id, (1280, 1024), shade=step + 1)]
    assert [prompt.count("<|vision_start|>") for prompt in script.prompts] == [1, 2, 3, 4, 5, 6, 3, 4, 5, 6, 3, 4]
    assert "notices" not in responses[5].to_dict() and "oldest 8 screenshots" in responses[-1].notices[0]
    lengths = [response.usage.input_tokens for response in responses]
    cached = [response.usage.input_tokens_details.cached_tokens for response in responses]
    assert [step for step in range(1, 12) if cached[step] < lengths[step - 1]] == [6, 10]
    assert min(cached[6], cached[10]) > 0.8 * lengths[0]  # the tools and the task, at least


@pytest.mark.parametrize(
    "tool, item, words",
    [
        ({"type": "computer_use_preview", "display_width": 0, "display_height": 1}, TASK, "display_width"),
        (COMPUTER[0], {"type": "computer_call", "action": {"type": "click", "x": "left"}}, "x"),
        (COMPUTER[0], {"type": "shell_call_output", "output": [{"stdout": 1}]}, "stdout"),
        (
            COMPUTER[0],
            {"type": "computer_call_output", "output": {"type": "computer_screenshot", "file_id": "f"}},
            "Send",
        ),
    ],
)
def test_a_faulty_tool_or_item_is_named(url, tool, item, words):
    response = post(url, "/v1/responses", {"input": [TASK, item], "tools": [tool]})
    assert response.status_code == 400 and words in response.json()["error"]["message"]


def test_input_tokens_are_those_that_the_request_reports(gpt, script):
    script.play("Done.")
    fields = {"input": looked((64, 64)), "tools": COMPUTER, "instructions": "Be brief."}
    assert gpt.responses.input_tokens.count(**fields).input_tokens == respond(gpt, **fields).usage.input_tokens
    assert gpt.responses.input_tokens.count(tools=SHELLS).input_tokens > 500
    with pytest.raises(openai.NotFoundError, match="summary"):
        gpt.responses.compact(model="", input="Hi")


@pytest.fixture
def agents(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)
    return agents


def run_agent(agents, url, tools, stream):
    async def run():
        client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", _strict_response_validation=True)
        name = (await client.models.list()).data[0].id
        agent = agents.Agent(name="worker", tools=tools, model=agents.OpenAIResponsesModel(name, client))
        if not stream:
            return await agents.Runner.run(agent, "Do it.")
        result = agents.Runner.run_streamed(agent, "Do it.")
        async for _ in result.stream_events():
            pass
        return result

    return asyncio.run(run()).final_output


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it runs POSIX commands")
@pytest.mark.parametrize("stream", [False, True])
def test_openai_agents_edits_a_file_and_runs_commands(agents, script, tmp_path, stream):
    def run(command):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    class Editor:
        def create_file(self, operation):
            (tmp_path / operation.path).write_text(agents.apply_diff("", operation.diff, mode="create"))

        def update_file(self, operation):
            path = tmp_path / operation.path
            path.write_text(agents.apply_diff(path.read_text(), operation.diff))

        def delete_file(self, operation):
            (tmp_path / operation.path).unlink()

    tools = [
        agents.ShellTool(executor=lambda request: run(["sh", "-c", "; ".join(request.data.action.commands)])),
        agents.LocalShellTool(executor=lambda request: run(request.data.action.command)),
        agents.ApplyPatchTool(editor=Editor()),
    ]
    script.play(
        call("apply_patch", type="create_file", path="a", diff="+one\n+two"),
        call("apply_patch", type="update_file", path="a", diff="@@\n one\n-two\n+three"),
        call("shell", commands=["cp a b", "tr a-z A-Z < b"]),
        call("apply_patch", type="delete_file", path="a", diff=""),
        call("local_shell", command=["ls"]),
        "Done.",
    )
    assert run_agent(agents, script.url, tools, stream) == "Done."
    assert "ONE\nTHREE" in script.prompts[-1] and "<tool_response>\nb\n</tool_response>" in script.prompts[-1]


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "size, pixel", [((1024, 768), (256, 576)), ((1920, 1080), (480, 810)), ((3840, 2160), (960, 1621))]
)
def test_openai_agents_uses_a_computer(agents, script, size, pixel, stream):
    done = []

    def record(name):
        return lambda self, *arguments: done.append((name, *arguments))

    methods = {name: record(name) for name in agents.Computer.__abstractmethods__}
    methods["screenshot"] = lambda self: screenshot_url(size, len(done)).partition(",")[2]
    computer = type("Recorder", (agents.Computer,), methods)()
    script.play(
        act("screenshot"),
        act("left_click", coordinate=[250, 750]),
        act("type", text="Oslo") + "\n" + act("key", keys=["enter"]),
        act("answer", text="Found."),
    )
    assert run_agent(agents, script.url, [agents.ComputerTool(computer)], stream) == "Found."
    assert done == [("click", *pixel, "left"), ("type", "Oslo"), ("keypress", ["ENTER"])]
