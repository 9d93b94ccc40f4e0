"""The built-in tools of the Responses API that the client runs: their declarations, calls and results."""

from collections.abc import Sequence

from qwenlet.core.json import Json
from qwenlet.protocols.bodies import Body, Many, Part
from qwenlet.protocols.builtin import functions
from qwenlet.protocols.builtin.computer import COMPUTER_USE
from qwenlet.protocols.builtin.openai_computer import OpenAiComputer
from qwenlet.protocols.builtin.screen import Screen, Side
from qwenlet.protocols.tools import BUILT_IN, ClientTool, Translation

# The function that stands for each type in `tools` and `tool_choice`.
FUNCTION_NAMES = {
    "shell": "shell",
    "local_shell": "local_shell",
    "apply_patch": "apply_patch",
    "computer": COMPUTER_USE,
    "computer_use": COMPUTER_USE,
    "computer_use_preview": COMPUTER_USE,
}


class Skill(Body):
    name: str
    description: str = ""
    path: str


class ShellEnvironment(Body):
    type: str = "local"
    skills: Many[Json] = []


class ShellDeclaration(Body):
    environment: ShellEnvironment = ShellEnvironment()


class PreviewDeclaration(Body):
    display_width: Side
    display_height: Side
    environment: str = ""


class Outcome(Body):
    type: str = "exit"
    exit_code: int = 0


class CommandOutput(Body):
    """What one command of a shell call gave."""

    stdout: str = ""
    stderr: str = ""
    outcome: Outcome = Outcome()


def declared_computer(declarations: Sequence[Json]) -> OpenAiComputer:
    """The computer that these tools declare. Without one, it serves to read the calls of earlier turns."""
    for given in declarations:
        if given.get("type") == "computer_use_preview":
            declared = PreviewDeclaration.read(given)
            return OpenAiComputer(Screen((declared.display_width, declared.display_height)), True, declared.environment)
    return OpenAiComputer(Screen())


def built_in_tool(tool_type: str, given: Json, computer: OpenAiComputer) -> ClientTool | None:
    """The tool for an entry of `tools`, or None unless it is a built-in one that the client runs."""
    if FUNCTION_NAMES.get(tool_type) == COMPUTER_USE:
        return ClientTool(COMPUTER_USE, computer.function(), namespace=BUILT_IN, translate=computer.translate)
    if tool_type == "local_shell":
        function, translate = functions.LOCAL_SHELL, _local_shell_call
    elif tool_type == "apply_patch":
        function, translate = functions.APPLY_PATCH, _apply_patch_call
    elif tool_type == "shell" and (environment := ShellDeclaration.read(given).environment).type == "local":
        skills = [
            f"- {skill.name} ({skill.path}): {skill.description}" for skill in map(Skill.read, environment.skills)
        ]
        function, translate = functions.shell(skills), _shell_call
    else:
        return None
    # The client reads a call's item by its type, so the arguments must fit.
    return ClientTool(tool_type, function | {"strict": True}, namespace=BUILT_IN, translate=translate)


def _shell_call(arguments: Json) -> Translation:
    action = arguments | {name: arguments.get(name) for name in ("timeout_ms", "max_output_length")}
    return Translation([{"type": "shell_call", "action": action, "environment": None}])


def _local_shell_call(arguments: Json) -> Translation:
    action = arguments | {"type": "exec", "env": arguments.get("env", {})}
    return Translation([{"type": "local_shell_call", "action": action}])


def _apply_patch_call(arguments: Json) -> Translation:
    operation = dict(arguments)
    if operation.get("type") == "delete_file":
        operation.pop("diff", None)
    return Translation([{"type": "apply_patch_call", "operation": operation}])


def shell_arguments(action: Json) -> Json:
    """The arguments that the model gave for an earlier call of either shell."""
    return {name: value for name, value in action.items() if value and name != "type"}


def patch_arguments(operation: Json) -> Json:
    """The arguments that the model gave for an earlier patch."""
    return {name: operation.get(name) or "" for name in ("type", "path", "diff")}


def shell_result(outputs: Sequence[Json]) -> list[Part]:
    """What the commands of a shell call gave, as text."""
    return ["\n\n".join(_command_text(CommandOutput.read(output)) for output in outputs)]


def _command_text(output: CommandOutput) -> str:
    ending = "It timed out." if output.outcome.type == "timeout" else f"Exit code: {output.outcome.exit_code}"
    errors = output.stderr and f"stderr:\n{output.stderr}"
    return "\n".join(text.removesuffix("\n") for text in (output.stdout, errors, ending) if text)


def screenshot_result(outputs: Sequence[Json]) -> list[Part]:
    """The output of a computer call, as the parts of a message."""
    parts: list[Part] = []
    for output in outputs:
        if output.get("type") != "computer_screenshot":
            parts.append(output)
        elif output.get("image_url") or output.get("file_id"):
            parts.append(output | {"type": "input_image"})
    return parts or ["There is no screenshot."]
