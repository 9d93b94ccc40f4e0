"""The job behind `qwenlet distill`: first on the teacher's answers, and then on the student's own."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from propcache import cached_property

from qwenlet.chat.options import Options
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.report import notice
from qwenlet.hub.names import is_url
from qwenlet.jobs.answering.endpoint import open_answerer
from qwenlet.jobs.answering.local import LocalAnswerer
from qwenlet.jobs.answering.preview import NUM_SHOWN, DryRunReport, preview_tasks, readable
from qwenlet.jobs.labelled import LabelledRow
from qwenlet.jobs.tasks import Answer, AnswerCheck, Answerer, Task
from qwenlet.jobs.typed import TypedFields
from qwenlet.train.conversations import Conversation
from qwenlet.train.examples import Example
from qwenlet.train.finetune import SAMPLE_SIZE
from qwenlet.train.run import ANSWERS, TrainingRun
from qwenlet.train.teacher import EngineTeacher, NamedTeacher

if TYPE_CHECKING:
    from qwenlet.train.loop import Trainer
    from qwenlet.train.student import Student

ON_POLICY_RATE = 0.3  # of the first phase's: the student is close by then, and its own samples are noisy


@dataclass(frozen=True)
class PromptPair:
    """A row's question, as the student and as the teacher get it."""

    conversation: Conversation
    task: Task


@dataclass(frozen=True)
class Distillation:
    """The arguments of `qwenlet distill`. docs/training.md explains them."""

    training: TrainingRun
    teacher: str
    answers_only: bool = False
    on_policy_epochs: float = 1
    think: bool = False
    max_tokens: int | None = None

    def run(self) -> Json:
        """Gets the teacher's answers, trains the student, and returns the run's record."""
        training = self.training
        asked, held_asked = training.read(self._asked, needs_answers=False)
        named = NamedTeacher(self.teacher, training.recipe.source, training.threads)
        num_tokens = named.shared_tokens(training.encoder) if self._wants_logits() else 0
        with training.processes() as accelerator, open_answerer(named.model) as answerer:
            answers = self._answers(accelerator, named, answerer, [*asked, *held_asked])
            examples = self._examples(asked, answers)
            held_out = self._examples(held_asked, answers[len(asked) :])
            if not examples:
                errors = (answer.error for answer in answers if answer.error)
                cause = next(errors, "Raise --max-tokens or --max-length.")
                raise RequestError(f"The teacher finished no answer. {cause}")
            teacher = (
                EngineTeacher(answerer.model, num_tokens)
                if num_tokens and isinstance(answerer, LocalAnswerer)
                else None
            )
            student = training.student(accelerator.device)
            trainer = training.trainer(
                accelerator,
                student,
                examples,
                teacher=named.identity(),
                answers_only=teacher is None,
                on_policy_epochs=self.on_policy_epochs,
            )
            self._train(trainer, student, teacher, examples, held_out)
            return trainer.finish(held_out=len(held_out), loss_kind="KL" if teacher else "cross-entropy")

    def preview(self) -> DryRunReport:
        """Says what the teacher would be asked, and times it if it is local. Nothing is written or sent."""
        training = self.training
        asked, held_asked = training.read(self._asked, needs_answers=False)
        asked += held_asked
        preview = DryRunReport(training.model if is_url(self.teacher) else self.teacher)
        with open_answerer(NamedTeacher(self.teacher, training.recipe.source, training.threads).model) as answerer:
            if isinstance(answerer, LocalAnswerer):
                preview_tasks(answerer, (one.task for one in asked), preview)
                preview.at_least = True  # the training comes on top
                return preview
        prompts = [training.encoder.prompt(one.conversation, self.think).ids for one in asked]
        preview.rows = len(prompts)
        preview.prompt_tokens = sum(map(len, prompts))
        preview.prompts = [readable(training.encoder.prompter.tokenizer, ids) for ids in prompts[:NUM_SHOWN]]
        return preview

    @cached_property
    def _typed(self) -> TypedFields:
        return TypedFields(self.training.format)

    def _wants_logits(self) -> bool:
        if self.answers_only:
            return False
        if is_url(self.teacher):
            notice("An endpoint gives no logits, so the student learns from its answers alone.")
            return False
        if self.training.format.options.constrained:
            notice("Logits know nothing of --schema or --choices, so the student learns from the answers alone.")
            return False
        return True

    def _asked(self, row: LabelledRow) -> PromptPair:
        """Returns a row without its answer, if it has one. Earlier replies are only context."""
        task = self._typed.asked(row.task)
        messages = [message | {"weight": 0} for message in task.messages]
        conversation = Conversation(task.row.place, messages, task.tools)
        encoder = self.training.encoder
        length = len(encoder.prompt(conversation, self.think).ids)
        if length >= encoder.max_length:
            raise RequestError(f"It has {length:,} tokens, and --max-length is {encoder.max_length:,}. Raise that.")
        own: Json = {"temperature": 0, "max_tokens": self.max_tokens or encoder.max_length // 2}
        if self.think or not is_url(self.teacher):
            own["think"] = self.think
        return PromptPair(conversation, replace(task, options=Options.of(own).over(task.options)))

    def _answers(
        self, accelerator: Any, named: NamedTeacher, answerer: Answerer, asked: Sequence[PromptPair]
    ) -> list[Answer]:
        """The first process asks, and passes the answers on to the others."""
        shared: list[list[Answer]] = [[]]
        if self.training.is_first:
            shared[0] = named.answers(answerer, [one.task for one in asked], self.training.output / ANSWERS)
        if accelerator.num_processes > 1:
            from accelerate.utils import broadcast_object_list

            broadcast_object_list(shared)
        return shared[0]

    def _examples(self, asked: Sequence[PromptPair], answers: Sequence[Answer]) -> list[Example]:
        check = AnswerCheck(self._typed.options)
        examples: list[Example] = []
        for one, answer in zip(asked, answers):
            if answer.error or answer.finish_reason == "length" or check.why_not(answer):
                continue
            reply = {"role": "assistant", "content": answer.content, "tool_calls": answer.tool_calls}
            if self.think:
                reply["reasoning_content"] = answer.reasoning
            begun = one.conversation
            with suppress(RequestError):
                examples += self.training.encoder.examples(Conversation("", [*begun.messages, reply], begun.tools))
        if num_lost := len(asked) - len(examples):
            notice("%d of the teacher's answers failed, were empty or were too long, and are left out.", num_lost)
        return examples

    def _train(
        self,
        trainer: "Trainer",
        student: "Student",
        teacher: EngineTeacher | None,
        examples: Sequence[Example],
        held_out: Sequence[Example],
    ) -> None:
        from qwenlet.train.loop import Phase
        from qwenlet.train.losses import Objective

        forward = Objective(teacher)
        checked = held_out or examples[:SAMPLE_SIZE]
        trainer.check("before", checked, forward)
        trainer.train(Phase("off-policy", examples, self.training.recipe.epochs, forward), held_out, forward)
        trainer.check("after off-policy", checked, forward)
        if teacher and self.on_policy_epochs:
            reverse = Objective(teacher, reverse=True)
            resample = partial(self._resampled, student, teacher.num_tokens)
            phase = Phase("on-policy", examples, self.on_policy_epochs, reverse, ON_POLICY_RATE, resample)
            trainer.train(phase, held_out, forward)
            trainer.check("after on-policy", checked, forward)

    def _resampled(self, student: "Student", num_tokens: int, batch: Sequence[Example], seed: int) -> list[Example]:
        """Returns the examples with the student's own answers in place of the teacher's."""
        encoder = self.training.encoder
        starts = [example.continued(int(example.trained.argmax()), ()) for example in batch]
        limits = []
        for example, start in zip(batch, starts):
            # Room for twice the teacher's answer: a student that runs on has shown its fault by then.
            limits.append(min(2 * int(example.trained.sum()) + 8, encoder.max_length - len(start.ids)))
        replies = student.sample(starts, limits, num_tokens, encoder.prompter.tokenizer.end_ids, seed)
        return [start.continued(len(start.ids), reply) for start, reply in zip(starts, replies)]
