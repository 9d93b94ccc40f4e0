"""The command, in a process of its own."""

import json
import os
import re
import subprocess
import sys

import pexpect
import pytest
import typer.main
from helpers import TINY, TINY_GGUF, cli
from typer.testing import CliRunner

from qwenlet.cli.commands import create_app

RUN = ["run", "-m", TINY_GGUF, "--temperature", "0"]


def test_smollm2_answers(smollm2_folder):
    assert (
        "Paris" in cli("run", "-m", "smollm2", "--seed", 0, "--max-tokens", 20, "What is the capital of France?").stdout
    )


def test_the_answer_goes_to_stdout_and_the_reasoning_to_stderr():
    done = cli(*RUN, "--think", "What is the capital of Japan?")
    assert (done.stdout, done.stderr.strip()) == ("The capital of Japan is Tokyo.\n", "The user asks about Japan.")
    assert cli(*RUN, "Say hello in Japanese.", PYTHONIOENCODING="ascii").stdout == "こんにちは 🌏\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_from_a_pipe_or_a_file_as_people_save_it(encoding, tmp_path):
    text = "The café is shut.\nThe password is whale."

    def prompt_tokens(*arguments, **more):
        return json.loads(cli(*RUN, "--json", "--max-tokens", 1, *arguments, **more).stdout)["usage"]["prompt_tokens"]

    (tmp_path / "note.txt").write_text(text, encoding, newline="\r\n")
    piped = prompt_tokens("Why?", stdin=(tmp_path / "note.txt").read_bytes())
    assert piped == prompt_tokens(f"{text}\n\nWhy?")
    assert cli("read", tmp_path / "note.txt").stdout.strip().endswith(f"\n{text}")  # after the file's name


def test_a_schema_from_a_file(tmp_path):
    (tmp_path / "s.json").write_text('{"enum": [{"capital": "Lima"}]}', "utf-8-sig")
    assert json.loads(cli(*RUN, "--schema", tmp_path / "s.json", stdin=b"Give Peru as JSON.").stdout) == {
        "capital": "Lima"
    }


@pytest.mark.parametrize(
    "arguments, message",
    [
        (RUN, "There is no prompt"),
        (["run", "-m", "absent.gguf", "Hi"], "There is no model"),
        (["run", "-m", TINY, "--quant", "q3", "Hi"], "quant must be one of"),
        ([*RUN, "--threads", "0", "Hi"], "threads must be"),
        ([*RUN, "--top-p", "7", "Hi"], "top_p must be"),
        ([*RUN, "--file", TINY_GGUF, "Hi"], "neither text nor a PDF"),
        ([*RUN, "--schema", "{", "Hi"], "not valid JSON"),
        ([*RUN, "--cache-memory", "lots", "Hi"], "such as 500MB"),
        ([*RUN, "--cache-memory", "1MB", "Hi"], "Raise --cache-memory"),
        ([*RUN, "--cache-dir", TINY_GGUF, "Hi"], "Change --cache-dir"),
        ([*RUN, "--context", "8", "Hi"], "the context holds 8"),
    ],
)
def test_mistakes_get_a_clear_error(arguments, message):
    done = cli(*arguments)
    assert done.returncode and not done.stdout and message in done.stderr


def test_a_closed_pipe_ends_the_command_quietly():
    command = [sys.executable, "-m", "qwenlet", *RUN, "Count to 20."]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert child.stderr.read() == b""


def test_help_loads_no_heavy_package():
    imported = cli("run", "--help", PYTHONPROFILEIMPORTTIME="1").stderr
    assert "typer" in imported and not any(name in imported for name in ("numpy", "tokenizers", "starlette", "torch"))


@pytest.mark.parametrize("name", typer.main.get_command(create_app()).commands)
def test_help_has_an_example_whose_flags_exist(name):
    text = CliRunner().invoke(create_app(name), [name, "--help"]).output
    flags, examples = text.split("Examples:\n")
    assert examples.startswith(f"  qwenlet {name}")
    assert all(flag in flags for flag in re.findall(r" (--?[a-z][\w-]*)", examples.split(" -- ")[0]))


def test_help_is_grouped_by_topic():
    assert re.search(
        r"^Model:\n  -m, --model .*^Sampling.*?:\n  --temperature", cli("run", "--help").stdout, re.S | re.M
    )
    assert re.search(r"^Tables:\n  extract ", cli("--help").stdout, re.M)


def test_the_shell_completes_commands_and_flags():
    def completions(line):
        words = str(len(line.split()) - 1)
        return cli(_QWENLET_COMPLETE="complete_bash", COMP_WORDS=line, COMP_CWORD=words).stdout.split()

    assert completions("qwenlet fi") == ["finetune"]
    assert completions("qwenlet run --temp") == ["--temperature"]


@pytest.mark.skipif(os.name == "nt", reason="it needs a POSIX shell")
def test_a_closed_stdout_is_an_error_and_a_closed_stderr_is_none():
    def run(redirection):
        command = ["sh", "-c", f'"$@" </dev/null {redirection}', "sh", sys.executable, "-m", "qwenlet"]
        return subprocess.run([*command, *RUN, "--think", "Count to 3."], capture_output=True, text=True)

    assert run(">&-").stderr.startswith("Error: stdout is closed")
    assert run("2>&-").stdout == "1, 2, 3.\n"


def test_bench():
    result = json.loads(
        cli("bench", "-m", TINY_GGUF, "--read", 32, "--generate", 4, "--depth", 300, "--streams", 2, "--json").stdout
    )
    assert all(result[key] > 0 for key in ("read", "read_limit", "generate", "generate_limit", "peak_memory_bytes"))
    assert "Share of limit" in cli("bench", "-m", TINY_GGUF, "--repeat", 1).stdout


def test_the_terminal_chat():
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    arguments = ["-m", "qwenlet", *map(str, RUN), "--think-budget", "-1"]
    chat = pexpect.spawn(sys.executable, arguments, encoding="utf-8", timeout=60, env=environment)

    def say(keys, expected):
        chat.expect_exact("\x1b[?2004h")  # the prompt is listening
        chat.send(keys + "\r")
        chat.expect(expected)

    say("My name is Carol.", "Hello, Carol!")
    say("What is my name?", "Your name is Carol.")
    say("/clear", "cleared")
    say("/file absent.txt", "Error: There is no file absent.txt")
    say("/help", "Enter sends")
    say("/think", "Thinking is on")
    say("Think forever.", r"\x1b\[2mWait")
    chat.sendintr()
    chat.expect("Stopped")
    say("/think off", "Thinking is off")
    say("Count to 3.\\\r", "1, 2, 3.")
    say("/clear", "cleared")
    say("\x1b[A\x1b[A", "1, 2, 3.")
    chat.expect_exact("\x1b[?2004h")
    chat.sendeof()
    chat.expect(pexpect.EOF)
    assert chat.wait() == 0


def test_markdown_in_the_terminal_loses_nothing_and_sends_no_commands():
    import io

    from rich.console import Console

    from qwenlet.cli.terminal import MarkdownStream

    out = io.StringIO()
    stream = MarkdownStream(Console(file=out, width=60))
    for character in "**Use** a <div>.\x1b]0;x\n\n```c\nint a;\n\nint b;\n```\n\n<p>\nEnd":
        stream.write(character)
    stream.close()
    assert out.getvalue().split() == ["Use", "a", "<div>.]0;x", "int", "a;", "int", "b;", "<p>", "End"]
