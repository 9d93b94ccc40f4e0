"""The model that `qwenlet distill` learns from: its answers, and its logits along them."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from qwenlet.chat.prompt import Prompt
from qwenlet.core.errors import RequestError
from qwenlet.core.tensors import Floats
from qwenlet.hub.locate import locate, open_checkpoint
from qwenlet.hub.names import is_url, split_spec
from qwenlet.jobs.answering.endpoint import Endpoint
from qwenlet.jobs.journal import SavedAnswers, open_journal
from qwenlet.jobs.keys import key_of, model_identity, with_keys
from qwenlet.jobs.migrations import take_over_teacher
from qwenlet.jobs.tasks import Answer, Answerer, Task, answer_all
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.settings import Settings
from qwenlet.train.examples import Example, ExampleEncoder

OWN_SETTINGS = ("quant", "adapter", "mmproj", "device")


class EngineTeacher:
    """Implements Teacher on qwenlet's engine, so the teacher may be quantized, a GGUF file or a mixture of experts."""

    def __init__(self, model: LoadedModel, num_tokens: int) -> None:
        self.num_tokens = num_tokens
        self._model = model

    def logits(self, example: Example, consume: Callable[[Floats], None]) -> None:
        """Passes on the rows for the example's trained tokens, in order and a few at a time."""
        wanted = example.trained[1:]

        def pass_on(first: int, rows: Floats) -> None:
            chosen = rows[wanted[first : first + len(rows)], : self.num_tokens]
            if len(chosen):
                consume(chosen)

        prompt = Prompt(example.ids[:-1].tolist(), pictures=example.pictures())
        self._model.score(prompt, pass_on, int(wanted.argmax()))


class NamedTeacher:
    """What `--teacher` names."""

    def __init__(self, spec: str, source: str | None, threads: int) -> None:
        self.model: Settings | Endpoint
        self._own: dict[str, str] = {}
        if is_url(spec):
            self.model = Endpoint.of(spec)
        else:
            name, self._own = split_spec(spec, OWN_SETTINGS)
            self.model = Settings.of({"model": name, "source": source, "threads": threads, **self._own})

    def identity(self) -> dict[str, str] | list[str]:
        """Returns what decides its answers. Checkpoints and progress files hold it in this very form."""
        if isinstance(self.model, Endpoint):
            return [self.model.label, self.model.model]
        found = model_identity(self.model)
        identity = {"model": found["model"], "source": str(self.model.source)}
        identity |= {name: value for name, value in self._own.items() if name != "device"}
        identity |= {name: found[name] for name in ("adapter", "preset") if name in found}
        return identity

    def shared_tokens(self, student: ExampleEncoder) -> int:
        """Returns how many tokens its logits and the student's have in common, or 0 if it gives no logits."""
        if isinstance(self.model, Endpoint):
            return 0
        checkpoint = open_checkpoint(locate(self.model.model, self.model.quant, self.model.source))
        theirs = checkpoint.load_tokenizer()
        ours = student.prompter.tokenizer
        if not ours.same_words(theirs):
            raise RequestError(
                f"The teacher and the student have different vocabularies ({theirs.num_tokens:,} and "
                f"{ours.num_tokens:,} tokens), so their logits score different things and cannot be compared. "
                "Use a teacher of the same family, or add --answers-only."
            )
        vocab_size = min(checkpoint.config.vocab_size, student.checkpoint.config.vocab_size)
        return min(ours.num_tokens, theirs.num_tokens, vocab_size)

    def answers(self, answerer: Answerer, tasks: Sequence[Task], progress_file: Path) -> list[Answer]:
        """Returns its answers, of which it gives only those that the progress file lacks."""
        identity = self.identity()
        with open_journal(progress_file) as journal:
            keyed = with_keys(tasks)
            saved = SavedAnswers(journal, key_of(identity), keyed)
            take_over_teacher(journal, saved, identity)
            saved.complete(partial(answer_all, answerer), "Asking the teacher")
            return list(map(saved.of, keyed))
