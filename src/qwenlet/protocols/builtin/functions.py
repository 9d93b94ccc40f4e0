"""Describes shells, editors and memory as functions. A request only names them, since its vendor's models know them."""

from collections.abc import Sequence

from qwenlet.core.json import Json

PATCH_FORMAT = (
    "For create_file: the whole file, with + before each line. For update_file: hunks that each begin with a line @@, "
    "and whose lines begin with a space (unchanged), - (removed) or + (added). Give about three unchanged lines around "
    "each change, and no line numbers or file headers."
)


def function(name: str, description: str, required: Sequence[str], /, **properties: Json) -> Json:
    """A function as the prompt shows it."""
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"name": name, "description": description, "parameters": parameters}


def parameter(kind: str, description: str) -> Json:
    """A parameter of one of JSON Schema's types."""
    return {"type": kind, "description": description}


def list_of(kind: str, description: str, **bounds: int) -> Json:
    """A parameter that is a list."""
    return {"type": "array", "items": {"type": kind}, **bounds, "description": description}


def one_of(words: Sequence[str], description: str) -> Json:
    """A parameter that is one of some words."""
    return {"type": "string", "enum": list(words), "description": description}


def anthropic_function(tool_type: str, name: str) -> Json | None:
    """The function for a version of Anthropic's bash, text editor or memory tool, and None for any other type."""
    match tool_type:
        case "bash_20241022" | "bash_20250124":
            return _bash(name)
        case "text_editor_20241022" | "text_editor_20250124":
            return _editor(name, inserted="new_str", can_undo=True)
        case "text_editor_20250429":
            return _editor(name, inserted="new_str")
        case "text_editor_20250728":
            return _editor(name, inserted="insert_text")
        case "memory_20250818":
            return _memory(name)
    return None


def _bash(name: str) -> Json:
    return function(
        name,
        "Runs a command in a bash shell, which keeps its state between calls. Avoid commands that wait for input.",
        [],
        command=parameter("string", "The command to run. Required unless restart is true."),
        restart=parameter("boolean", "Starts a new shell in place of running a command."),
    )


def _file_parameters(inserted: str) -> Json:
    """Those of view, create, str_replace and insert. `inserted` names the one that holds the text to insert."""
    parameters = {
        "view_range": list_of("integer", "For view: the first and the last line, counted from 1."),
        "file_text": parameter("string", "For create: the whole file."),
        "old_str": parameter("string", "For str_replace: the exact text to replace, which must occur once."),
        "new_str": parameter("string", "For str_replace: the text to put in its place."),
        "insert_line": parameter("integer", "For insert: the line after which the text goes, or 0 for the start."),
    }
    also = parameters[inserted]["description"] + " " if inserted in parameters else ""
    return parameters | {inserted: parameter("string", f"{also}For insert: the text to insert.")}


def _editor(name: str, inserted: str, can_undo: bool = False) -> Json:
    commands = ["view", "create", "str_replace", "insert"]
    if can_undo:
        commands.append("undo_edit")
    return function(
        name,
        "Views a file or a folder, and creates and edits text files.",
        ["command", "path"],
        command=one_of(commands, "What to do."),
        path=parameter("string", "The path of the file or the folder."),
        **_file_parameters(inserted),
    )


def _memory(name: str) -> Json:
    return function(
        name,
        "Keeps notes between conversations, as files in the folder /memories. View that folder before you start a "
        "task, and write down what you will need later.",
        ["command"],
        command=one_of(["view", "create", "str_replace", "insert", "delete", "rename"], "What to do."),
        path=parameter("string", "A path that begins with /memories. Required by every command but rename."),
        **_file_parameters("insert_text"),
        old_path=parameter("string", "For rename: the present path."),
        new_path=parameter("string", "For rename: the new path."),
    )


def shell(skills: Sequence[str]) -> Json:
    """OpenAI's shell. Each of `skills` is a line about one."""
    description = "Runs shell commands in order, and returns their output. Avoid commands that wait for input."
    if skills:
        description += "\nBefore you use one of these skills, read SKILL.md in its folder:\n" + "\n".join(skills)
    return function(
        "shell",
        description,
        ["commands"],
        commands=list_of("string", "Whole command lines.", minItems=1),
        timeout_ms=parameter("integer", "The most milliseconds that they may take."),
        max_output_length=parameter("integer", "The most characters of output to return."),
    )


LOCAL_SHELL = function(
    "local_shell",
    "Runs a program, and returns its output.",
    ["command"],
    command=list_of("string", 'The program and its arguments, such as ["bash", "-lc", "ls | wc -l"].', minItems=1),
    working_directory=parameter("string", "The folder to run it in."),
    timeout_ms=parameter("integer", "The most milliseconds that it may take."),
    env=parameter("object", "Environment variables to set.") | {"additionalProperties": {"type": "string"}},
)

APPLY_PATCH = function(
    "apply_patch",
    "Creates, changes or deletes one file.",
    ["type", "path", "diff"],
    type=one_of(["create_file", "update_file", "delete_file"], "What to do."),
    path=parameter("string", "The file's path in the workspace."),
    diff=parameter("string", f"{PATCH_FORMAT} For delete_file: empty."),
)
