"""The chats in a terminal."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown

from qwenlet.agent.loop import RunnableTool, run_loop
from qwenlet.api import Model, result_fitter, sampled_for_documents
from qwenlet.chat.reply import Reply
from qwenlet.cli.inputs import attachment
from qwenlet.cli.output import dimmed, show, show_converted, summarize
from qwenlet.core.errors import ContextError, Error
from qwenlet.core.json import Json
from qwenlet.core.report import printable
from qwenlet.jobs.typed import TypedFields

HELP = """\
Enter sends. Alt+Enter, or a \\ at the end of a line, starts a new line. Up recalls earlier messages.
Ctrl-C stops an answer. /think [on|off] switches thinking, /clear starts again, and /exit or Ctrl-D leaves.
/image, /video and /file attach a path to the next message.
"""
HTML_AS_TEXT = {"html_inline": "text", "html_block": "code_block"}  # rich would drop what looks like HTML


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send_or_break(event: KeyPressEvent) -> None:
        if event.current_buffer.document.text_before_cursor.endswith("\\"):
            event.current_buffer.delete_before_cursor()
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


def converse(
    help_text: str,
    answer: Callable[[str], object],
    clear: Callable[[], object],
    obey: Callable[[str], bool] | None = None,
) -> None:
    """Answers what the user types until they leave. Nothing is written to disk: what is typed here is private.

    `obey` carries out a chat's own commands, and returns whether the text was one.
    """
    dimmed(help_text)
    for text in _typed_messages():
        try:
            if text.lower() == "/clear":
                clear()
                dimmed("The conversation is cleared.\n")
            elif obey and obey(text):
                continue
            elif text.startswith("/") and text[1:].isalpha():
                dimmed(help_text)
            elif text:
                answer(text)
        except KeyboardInterrupt:
            dimmed("\nStopped.\n")
        except Error as error:
            hint = " /clear starts again." if isinstance(error, ContextError) else ""
            dimmed(f"Error: {error}{hint}\n")


def _typed_messages() -> Iterator[str]:
    """Ctrl-C only drops what is being typed."""
    session = PromptSession[str](">>> ", multiline=True, key_bindings=_keys(), prompt_continuation="... ")
    while True:
        try:
            text = session.prompt().strip()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        if text.lower() == "/exit":
            return
        yield text


class MarkdownStream:
    """Draws Markdown as it comes. Finished blocks are printed for good, and only the last one is drawn again."""

    def __init__(self, console: Console) -> None:
        self.text = ""
        self._settled = 0  # characters
        self._live = Live(
            console=console, transient=True, refresh_per_second=8, get_renderable=self._block, redirect_stderr=False
        )

    def write(self, text: str) -> None:
        self._live.start()
        self.text += text
        blank_line = self.text.rfind("\n\n", self._settled)
        if blank_line < 0:
            return
        end = blank_line + 2
        next_block_began = self.text[end : end + 1].strip()
        in_code = self.text.count("```", self._settled, end) % 2
        if next_block_began and not in_code:
            block = self._block(end)
            self._settled = end
            self._live.refresh()
            self._live.console.print(block, "")

    def close(self) -> None:
        self._live.stop()
        if self.text:
            self._live.console.print(self._block())

    def _block(self, end: int | None = None) -> Markdown:
        markdown = Markdown(printable(self.text[self._settled : end]), hyperlinks=False)
        for token in markdown.parsed:
            for part in (token, *(token.children or ())):
                part.type = HTML_AS_TEXT.get(part.type, part.type)
                part.content = printable(part.content)  # an entity such as &#155; is decoded only now
        return markdown


class TerminalChat:
    """The chat of `qwenlet run`, with its attachments and tools."""

    def __init__(
        self,
        model: Model,
        opening: list[Json],
        tools: Sequence[RunnableTool],
        max_steps: int,
        options: dict[str, Any],
        typed: TypedFields,
    ) -> None:
        self._typed = typed
        self._model = model
        self._opening = opening
        self._tools = tools
        self._max_steps = max_steps
        self._options = {"think": model.thinks} | options
        self._messages = list(opening)
        self._attached: list[Json] = []  # for the next message
        self._unfinished = ""  # the text of a reply that was interrupted
        self._console = Console()

    def run(self, attached: list[Json]) -> None:
        """Chats until the user leaves. What is `attached` goes with the first message."""
        self._attached = list(attached)
        converse(HELP, self._turn, self._clear, self._obey)

    def _clear(self) -> None:
        self._messages = list(self._opening)
        self._attached = []

    def _obey(self, text: str) -> bool:
        match text.lower().split():
            case ["/think"] | ["/think", "on" | "off"] as words:
                thinks = words[1] == "on" if words[1:] else not self._options["think"]
                self._options["think"] = thinks
                dimmed(f"Thinking is {'on' if thinks else 'off'}.\n")
            case ["/image" | "/video" | "/file" as command, _, *_]:
                source = text[len(command) :].strip().strip("'\"")
                self._attached.append(attachment(command.removeprefix("/"), source))
                dimmed("It goes with your next message.\n")
            case _:
                return False
        return True

    def _turn(self, text: str) -> None:
        """Answers one message. If nothing comes of it, the conversation stays as it was."""
        messages = [*self._messages, {"role": "user", "content": [*self._attached, text]}]
        self._attached = []
        try:
            fitter = result_fitter(self._model)
            options = sampled_for_documents(self._model, messages, self._options)
            reply = run_loop(self._reply, messages, self._tools, self._max_steps, options, fitter)
        except (KeyboardInterrupt, Error):
            has_run = any(message["role"] == "tool" for message in messages[len(self._messages) :])
            if self._unfinished or has_run:  # the model must know of the calls that were run
                self._messages = [*messages, {"role": "assistant", "content": self._unfinished}]
            raise
        if fault := show_converted(self._typed, messages, reply, quietly=False).schema_error:
            dimmed(f"Error: {fault}\n")
        elif reply.finish_reason == "tool_calls":
            dimmed(f"The model has no answer at the limit of --max-steps {self._max_steps}. Tell it how to go on.\n")
        reply.tool_calls = []  # they were not run
        self._messages = [*messages, reply.message()]

    def _reply(self, messages: list[Json], tools: list[Json], **options: Any) -> Reply:
        answer = MarkdownStream(self._console)
        try:
            with closing(answer), closing(self._model.stream(messages, tools, **options)) as events:
                reply = show(events, len if self._typed.has_any else answer.write)
        finally:
            self._unfinished = answer.text
        self._unfinished = ""
        summarize(reply)
        return reply
