"""Answers the questions of `qwenlet ask`, one or a chat of them, and prints each answer's sources."""

import json
from contextlib import closing
from typing import Any

from qwenlet.api import Model
from qwenlet.chat.reply import Reply
from qwenlet.cli.output import dimmed, plain, show, summarize
from qwenlet.cli.search_session import hit_as_json, hit_as_text
from qwenlet.core.errors import ContextError, Error
from qwenlet.core.report import notice
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.search.asking import (
    REMEMBERED_TURNS,
    AskedQuestion,
    find_sources,
    is_no_answer,
    messages_for,
    unknown_citations,
)
from qwenlet.search.index import Hit, Index

HELP = "Ask about the documents. Ctrl-C stops an answer, /clear starts again, and /exit or Ctrl-D leaves.\n"


class Answerer:
    def __init__(
        self, index: Index, model: LoadedModel, options: dict[str, Any], system: str | None, top: int, as_json: bool
    ) -> None:
        self._index = index
        self._model = Model(model)
        self._options = options
        self._system = system
        self._top = top
        self._as_json = as_json
        self._turns: list[AskedQuestion] = []

    def answer(self, question: str) -> None:
        """Streams the answer, and then prints the passages that the model was given."""
        reply, sources = self._generate(question, find_sources(self._index, question, self._turns, self._top))
        answered = not is_no_answer(reply.content)
        if self._as_json:
            result = {"answer": reply.content, "answered": answered, "sources": [hit_as_json(hit) for hit in sources]}
            print(json.dumps(result, ensure_ascii=False, indent=2), flush=True)
        else:
            heading = "Sources:" if answered else "No answer was found. The closest passages:"
            listed = "\n".join(hit_as_text(number, hit) for number, hit in enumerate(sources, 1))
            plain(f"\n\n{heading}\n{listed}")
        for number in unknown_citations(reply.content, len(sources)):
            notice("The answer cites [%d], which is no source. Check it against the passages.", number)
        summarize(reply)
        self._turns = [*self._turns, AskedQuestion(question, reply.content)][-REMEMBERED_TURNS:]

    def _generate(self, question: str, found: list[Hit]) -> tuple[Reply, list[Hit]]:
        """If the prompt is past the context, it gives up the earliest turns and then the weakest passages."""
        earlier = list(self._turns)
        sources = list(found)
        while True:
            try:
                events = self._model.stream(messages_for(question, sources, earlier, self._system), **self._options)
                break
            except ContextError:
                if earlier:
                    earlier.pop(0)
                elif len(sources) > 1:
                    sources.pop()
                else:
                    raise
        if len(sources) < len(found) or len(earlier) < len(self._turns):
            counts = len(sources), len(earlier)
            notice("The context holds only %d passages and %d earlier turns. Raise --context for more.", *counts)
        with closing(events):
            return show(events, len if self._as_json else plain), sources

    def chat(self) -> None:
        """Answers until the user leaves. Nothing that is typed is written to disk."""
        from prompt_toolkit import PromptSession

        from qwenlet.cli.terminal import typed_messages

        dimmed(HELP)
        for text in typed_messages(PromptSession[str](">>> ")):
            self._take(text)

    def _take(self, text: str) -> None:
        if text.lower() == "/clear":
            self._turns.clear()
            dimmed("The conversation is cleared.\n")
        elif text.startswith("/") and text[1:].isalpha():
            dimmed(HELP)
        elif text:
            try:
                self.answer(text)
            except KeyboardInterrupt:
                dimmed("\nStopped.\n")
            except Error as error:
                dimmed(f"Error: {error}\n")
