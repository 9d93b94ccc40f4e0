"""Fill-in-the-middle prompts, in the format of Qwen's coding models."""

from collections.abc import Sequence
from dataclasses import replace

from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.prompt import Prompt
from qwenlet.core.errors import RequestError
from qwenlet.protocols.bodies import Body
from qwenlet.runtime.loaded import LoadedModel

ENDS = ("<|fim_pad|>", "<|file_sep|>", "<|repo_name|>")  # the model writes one of these when the middle is complete


class ContextFile(Body):
    """Other code of the same project."""

    filename: str = "untitled"
    text: str


def fill_prompt(
    model: LoadedModel, prefix: str, suffix: str, middle: str = "", files: Sequence[ContextFile] = ()
) -> Prompt:
    """Asks for the text between a prefix and a suffix, going on from `middle`. None of the texts can spell a token."""
    marks = model.tokenizer.added
    if "<|fim_middle|>" not in marks:
        raise RequestError("This model cannot fill in the middle. Use a Qwen model, or complete without a suffix.")
    pieces = [("<|fim_prefix|>", prefix), ("<|fim_suffix|>", suffix), ("<|fim_middle|>", middle)]
    if files:
        others = [("<|file_sep|>", f"{file.filename}\n{file.text}") for file in files]
        pieces = [("<|repo_name|>", "project\n"), *others, ("<|file_sep|>", "current\n"), *pieces]
    ids: list[int] = []
    for mark, text in pieces:
        if mark in marks:
            ids.append(marks[mark])
        ids += model.encode_text(text)
        if len(ids) > model.facts.context:
            break  # preparing refuses it, so the rest need not be tokenized
    return Prompt(ids, raw=True)


def ending_with_the_middle(model: LoadedModel, prepared: PreparedRequest) -> PreparedRequest:
    """The same request, whose reply also ends at the tokens that end a middle."""
    if prepared.options.ignore_eos:
        return prepared
    marks = model.tokenizer.added
    return replace(prepared, more_end_ids=frozenset(marks[end] for end in ENDS if end in marks))
