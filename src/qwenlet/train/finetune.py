"""The job behind `qwenlet finetune`."""

import time
from collections.abc import Sequence
from importlib.util import find_spec

from qwenlet.core.json import Json
from qwenlet.jobs.answering.preview import NUM_SHOWN, DryRunReport, readable
from qwenlet.train.conversations import Replies
from qwenlet.train.examples import Example
from qwenlet.train.session import TrainingRun, explained_shortage

SAMPLE_SIZE = 64  # of the training examples, to check on when none is held out


def finetune(session: TrainingRun) -> Json:
    """Trains on the rows' right answers, and returns the run's record."""
    examples, held_out = map(_together, _read_rows(session))
    from qwenlet.train.loop import Phase  # torch is slow to import, and bad rows should not wait for it
    from qwenlet.train.losses import Objective

    with session.processes() as accelerator:
        trainer = session.trainer(accelerator, session.student(accelerator.device), examples)
        checked = held_out or examples[:SAMPLE_SIZE]
        objective = Objective()

        def check_held_out() -> None:
            if held_out:
                trainer.check(None, held_out, objective)

        trainer.check("before", checked, objective)
        trainer.train(Phase("training", examples, session.recipe.epochs, objective), check_held_out)
        trainer.check("after", checked, objective)
        return trainer.finish(held_out=len(held_out), loss_kind="cross-entropy")


def preview_finetune(session: TrainingRun) -> DryRunReport:
    """Says what `finetune` would learn, and times it on a few examples. Nothing is written."""
    rows = _read_rows(session)[0]
    examples = _together(rows)
    tokenizer = session.encoder.prompter.tokenizer
    num_tokens = sum(len(example.ids) for example in examples)
    num_learned = sum(int(example.trained.sum()) for example in examples)
    preview = DryRunReport(session.model, len(rows), prompt_tokens=num_tokens - num_learned)
    preview.completion_tokens = num_learned
    for *_, example in rows[:NUM_SHOWN]:  # a row's last example holds all its messages
        last_reply = len(example.ids) - int(example.trained[::-1].argmin())
        preview.prompts.append(readable(tokenizer, example.ids[:last_reply].tolist()))
        preview.answers.append(readable(tokenizer, example.ids[last_reply:].tolist()))
    if all(map(find_spec, ("torch", "transformers", "peft"))):
        sample = examples[: session.recipe.batch_size]
        preview.seconds = _seconds_per_token(session, sample) * num_tokens * session.recipe.epochs
    return preview


def _read_rows(session: TrainingRun) -> tuple[list[list[Example]], list[list[Example]]]:
    """Returns the examples of each row to train on, and of each that is held out."""
    replies = Replies(session.format)
    return session.read(lambda row: session.encoder.examples(replies.conversation(row)))


def _together(rows: Sequence[Sequence[Example]]) -> list[Example]:
    return [example for row in rows for example in row]


def _seconds_per_token(session: TrainingRun, sample: Sequence[Example]) -> float:
    """Times the gradients of one micro-batch, after a first pass that warms up."""
    from qwenlet.train.losses import Objective, accumulate, micro_batches

    batch = next(iter(micro_batches(sample, session.recipe.micro_tokens)))
    with explained_shortage():
        student = session.student(session.device())
        accumulate(student, batch[:1], Objective(), True)
        start = time.perf_counter()
        accumulate(student, batch, Objective(), True)
    return (time.perf_counter() - start) / sum(len(example.ids) for example in batch)
