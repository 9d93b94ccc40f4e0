"""Says whether an answer has the form that was asked for, whoever gave it."""

from qwenlet.chat.options import Options
from qwenlet.jobs.answering.tasks import Answer
from qwenlet.schema import read_schema


class AnswerCheck:
    """Checks answers against the schema or the labels in some options."""

    def __init__(self, options: Options) -> None:
        self._schema = None if options.answer_schema is None else read_schema(options.answer_schema)
        self._labels = options.choices

    def why_not(self, answer: Answer) -> str | None:
        """Returns a sentence about what is wrong with an answer's form, or None."""
        if self._labels is not None and answer.content not in self._labels:
            return f"The answer {answer.content!r:.80} is none of the choices."
        if self._schema is None or answer.tool_calls:
            return None
        try:
            self._schema.parse(answer.content)
        except ValueError as error:
            if answer.answer_cut:
                return "The answer kept repeating itself, and was ended. Try a penalty, or a limit in the schema."
            if answer.finish_reason == "length":
                return "The answer stopped at the token limit. Raise --max-tokens."
            return str(error)
        return None
