"""The job behind `qwenlet finetune`."""

import time
from collections.abc import Sequence
from importlib.util import find_spec

from qwenlet.core.json import Json
from qwenlet.extract.checked import form_of, lessons
from qwenlet.hub.locate import has_vision
from qwenlet.jobs.answering.preview import NUM_SHOWN, DryRunReport, readable
from qwenlet.jobs.labelled import LabelledRow
from qwenlet.train.conversations import Conversation, ReplyWriter
from qwenlet.train.examples import Example
from qwenlet.train.run import TrainingRun, explained_shortage

SAMPLE_SIZE = 64  # of the training examples, to check on when none is held out


def finetune(run: TrainingRun) -> Json:
    """Trains on the rows' right answers, and returns the run's record."""
    examples, held_out = map(_together, _read_rows(run))
    from qwenlet.train.loop import Phase  # torch is slow to import, and bad rows should not wait for it
    from qwenlet.train.losses import Objective

    with run.processes() as accelerator:
        trainer = run.trainer(accelerator, run.student(accelerator.device), examples)
        checked = held_out or examples[:SAMPLE_SIZE]
        objective = Objective()
        trainer.check("before", checked, objective)
        trainer.train(Phase("training", examples, run.recipe.epochs, objective), held_out, objective)
        trainer.check("after", checked, objective)
        return trainer.finish(held_out=len(held_out), loss_kind="cross-entropy")


def preview_finetune(run: TrainingRun) -> DryRunReport:
    """Says what `finetune` would learn, and times it on a few examples. Nothing is written."""
    rows = _read_rows(run)[0]
    examples = _together(rows)
    tokenizer = run.encoder.prompter.tokenizer
    num_tokens = sum(len(example.ids) for example in examples)
    num_learned = sum(int(example.trained.sum()) for example in examples)
    report = DryRunReport(run.model, len(rows), prompt_tokens=num_tokens - num_learned)
    report.completion_tokens = num_learned
    for *_, example in rows[:NUM_SHOWN]:  # a row's last example holds all its messages
        last_reply = len(example.ids) - int(example.trained[::-1].argmin())
        report.prompts.append(readable(tokenizer, example.ids[:last_reply].tolist()))
        report.answers.append(readable(tokenizer, example.ids[last_reply:].tolist()))
    if all(map(find_spec, ("torch", "transformers", "peft"))):
        sample = examples[: run.recipe.batch_size]
        report.seconds = _seconds_per_token(run, sample) * num_tokens * run.recipe.epochs
    return report


def _read_rows(run: TrainingRun) -> tuple[list[list[Example]], list[list[Example]]]:
    """Returns the examples of each row to train on, and of each that is held out."""
    form = form_of(run.data, run.format)
    replies = ReplyWriter(run.format)

    def conversations(row: LabelledRow) -> list[Conversation]:
        if not form:
            return [replies.conversation(row)]
        taught = lessons(form, row, has_vision(run.folder, None))
        return [
            Conversation(row.task.row.place, [*task.messages, {"role": "assistant", "content": text}])
            for task, text in taught
        ]

    return run.read(lambda row: _together(list(map(run.encoder.examples, conversations(row)))))


def _together(rows: Sequence[Sequence[Example]]) -> list[Example]:
    return [example for row in rows for example in row]


def _seconds_per_token(run: TrainingRun, sample: Sequence[Example]) -> float:
    """Times the gradients of one micro-batch, after a first pass that warms up."""
    from qwenlet.train.losses import Objective, accumulate, micro_batches

    batch = next(iter(micro_batches(sample, run.recipe.micro_tokens)))
    with explained_shortage():
        student = run.student(run.device())
        accumulate(student, batch[:1], Objective(), True)
        start = time.perf_counter()
        accumulate(student, batch, Objective(), True)
    return (time.perf_counter() - start) / sum(len(example.ids) for example in batch)
