"""The chat in a terminal."""

from contextlib import closing
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown

from qwenlet.api import Model
from qwenlet.cli.inputs import attachment
from qwenlet.cli.output import dimmed, printable, show, summarize
from qwenlet.core.errors import Error

HELP = """\
Enter sends. Alt+Enter, or a \\ at the end of a line, starts a new line. Up recalls earlier messages.
Ctrl-C stops an answer. /think [on|off] switches thinking, /clear starts again, and /exit or Ctrl-D leaves.
/image, /video and /file attach a path to the next message.
"""


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def _(event: KeyPressEvent) -> None:
        if event.current_buffer.document.text_before_cursor.endswith("\\"):
            event.current_buffer.delete_before_cursor()
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    return keys


class MarkdownStream:
    """Finished blocks are printed for good, so that only the last one is drawn again as it grows."""

    def __init__(self, console: Console) -> None:
        self.text, self._settled = "", 0
        self._live = Live(
            console=console, transient=True, refresh_per_second=8, get_renderable=self._block, redirect_stderr=False
        )

    def _block(self, end: int | None = None) -> Markdown:
        markdown = Markdown(printable(self.text[self._settled : end]), hyperlinks=False)
        for token in markdown.parsed:  # rich would drop what looks like HTML
            for part in (token, *(token.children or ())):
                part.type = {"html_inline": "text", "html_block": "code_block"}.get(part.type, part.type)
        return markdown

    def write(self, text: str) -> None:
        self._live.start()
        self.text += text
        end = self.text.rfind("\n\n", self._settled) + 2
        if end > 1 and self.text[end:][:1].strip() and self.text.count("```", self._settled, end) % 2 == 0:
            block, self._settled = self._block(end), end
            self._live.refresh()
            self._live.console.print(block, "")

    def close(self) -> None:
        self._live.stop()
        self._live.console.print(self._block())


def chat(model: Model, opening: list[dict[str, Any]], attached: list[dict[str, Any]], options: dict[str, Any]) -> None:
    """What is `attached` goes with the first message. Nothing is written to disk: what is typed here is private."""
    session = PromptSession[str](">>> ", multiline=True, key_bindings=_keys(), prompt_continuation="... ")
    messages, console = list(opening), Console()
    options = {"think": model.thinks} | options
    dimmed(HELP)
    while True:
        try:
            text = session.prompt().strip()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        match text.lower().split():
            case []:
                pass
            case ["/exit" | "/quit" | "/bye"]:
                return
            case ["/clear"]:
                messages, attached = list(opening), []
                dimmed("The conversation is cleared.\n")
            case ["/think"] | ["/think", "on" | "off"] as words:
                options["think"] = words[1] == "on" if words[1:] else not options["think"]
                dimmed(f"Thinking is {'on' if options['think'] else 'off'}.\n")
            case ["/image" | "/video" | "/file" as command, _, *_]:
                try:
                    attached.append(attachment(command[1:], text[len(command) :].strip().strip("'\"")))
                    dimmed("It goes with your next message.\n")
                except Error as error:
                    dimmed(f"Error: {error}\n")
            case [word] if word.startswith("/") and word[1:].isalpha():
                dimmed(HELP)
            case _:
                content, attached = [*attached, text], []
                messages = _turn(model, [*messages, {"role": "user", "content": content}], options, console)


def _turn(
    model: Model, messages: list[dict[str, Any]], options: dict[str, Any], console: Console
) -> list[dict[str, Any]]:
    answer = MarkdownStream(console)
    try:
        with closing(answer), closing(model.stream(messages, **options)) as events:
            reply = show(events, answer.write)
    except KeyboardInterrupt:
        dimmed("\nStopped.\n")
        return [*messages, {"role": "assistant", "content": answer.text}] if answer.text else messages[:-1]
    except Error as error:
        dimmed(f"Error: {error} /clear starts again.\n")
        return messages[:-1]
    summarize(reply)
    return [*messages, reply.message()]
