"""The job behind `qwenlet distill`: first on the teacher's answers, and then on the student's own."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace

from qwenlet.answering.endpoint import Endpoint
from qwenlet.answering.journal import open_journal
from qwenlet.answering.local import Local, identity
from qwenlet.answering.specs import is_url, split_spec
from qwenlet.answering.tasks import Answer, Answerer, Task, task_key
from qwenlet.chat.messages import read_messages
from qwenlet.chat.prompt import Prompt
from qwenlet.checkpoint.locate import locate, open_checkpoint
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.parallel import in_parallel
from qwenlet.core.report import notice, progress
from qwenlet.core.tensors import Floats
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.train.conversations import Conversation
from qwenlet.train.examples import Example
from qwenlet.train.finetune import SAMPLE_SIZE
from qwenlet.train.session import Session

ON_POLICY_RATE = 0.3  # of the first phase's: the student is close by then, and its own samples are noisy


class EngineTeacher:
    """Implements Teacher on qwenlet's engine, so the teacher may be quantized, a GGUF file or a mixture of experts."""

    def __init__(self, model: LoadedModel, num_tokens: int) -> None:
        self._model, self.num_tokens = model, num_tokens

    def logits(self, example: Example, consume: Callable[[Floats], None]) -> None:
        wanted, ids = example.trained[1:], example.ids[:-1].tolist()

        def pass_on(first: int, rows: Floats) -> None:
            if len(rows := rows[wanted[first : first + len(rows)], : self.num_tokens]):
                consume(rows)

        self._model.score(Prompt(ids, pictures=example.pictures()), pass_on, int(wanted.argmax()))


@dataclass
class Distillation:
    session: Session
    teacher: str
    answers_only: bool = False
    on_policy_epochs: float = 1
    think: bool = False
    max_tokens: int | None = None

    def run(self) -> Json:
        session, remote = self.session, is_url(self.teacher)
        prompts, held_prompts = session.read(self._prompt)
        name, own = (self.teacher, {}) if remote else split_spec(self.teacher, ("quant", "adapter", "mmproj", "device"))
        settings: Json = {"model": name, "source": session.source, **own}
        num_tokens = 0 if remote or self.answers_only else self._shared_tokens(settings)
        if remote:
            notice("An endpoint gives no logits, so the student learns from its answers alone.")
        from qwenlet.train.loop import Phase
        from qwenlet.train.losses import Objective

        with session.processes() as accelerator, ExitStack() as stack:
            answerer = Endpoint.of(name) if remote else Local(settings | {"threads": session.threads})
            stack.callback(answerer.close)
            who = [answerer.label, answerer.model] if isinstance(answerer, Endpoint) else identity(settings)
            answers = [self._answers(answerer, who, [*prompts, *held_prompts]) if session.is_first else []]
            if accelerator.num_processes > 1:
                from accelerate.utils import broadcast_object_list

                broadcast_object_list(answers)
            examples = self._examples(prompts, answers[0])
            held_out = self._examples(held_prompts, answers[0][len(prompts) :])
            if not examples:
                causes = [answer.error for answer in answers[0] if answer.error] or [
                    "Raise --max-tokens or --max-length."
                ]
                raise RequestError(f"The teacher finished no answer. {causes[0]}")
            teacher = EngineTeacher(answerer.model, num_tokens) if num_tokens and isinstance(answerer, Local) else None
            more = {"teacher": who, "answers_only": not teacher, "on_policy_epochs": self.on_policy_epochs}
            student, trainer = session.trainer(accelerator, examples, **more)
            forward, checked = Objective(teacher), held_out or examples[:SAMPLE_SIZE]

            def check() -> None:
                if held_out:
                    trainer.check(None, held_out, forward)

            def resampled(batch: Sequence[Example], seed: int) -> list[Example]:
                starts = [example.continued(int(example.trained.argmax()), ()) for example in batch]
                # Room for twice the teacher's answer: a student that runs on has shown its fault by then.
                most = [
                    min(2 * int(e.trained.sum()) + 8, session.max_length - len(s.ids)) for e, s in zip(batch, starts)
                ]
                ends = session.encoder.prompter.tokenizer.end_ids
                replies = student.sample(starts, most, num_tokens, ends, seed)
                return [start.continued(len(start.ids), reply) for start, reply in zip(starts, replies)]

            trainer.check("before", checked, forward)
            trainer.train(Phase("off-policy", examples, session.epochs, forward), check)
            trainer.check("after off-policy", checked, forward)
            if teacher and self.on_policy_epochs:
                reverse = Objective(teacher, reverse=True)
                trainer.train(
                    Phase("on-policy", examples, self.on_policy_epochs, reverse, ON_POLICY_RATE, resampled), check
                )
                trainer.check("after on-policy", checked, forward)
            return trainer.finish(held_out=len(held_out), loss_kind="KL" if teacher else "cross-entropy")

    def _prompt(self, conversation: Conversation) -> Conversation:
        """Without the answer, if it has one. Earlier replies are only context."""
        messages = [message | {"weight": 0} for message in conversation.messages]
        while messages and messages[-1].get("role") == "assistant":
            messages.pop()
        asked, encoder = replace(conversation, messages=messages), self.session.encoder
        if (length := len(encoder.prompt(asked, len(read_messages(messages)), self.think).ids)) >= encoder.max_length:
            raise RequestError(f"It has {length:,} tokens, and --max-length is {encoder.max_length:,}. Raise that.")
        return asked

    def _shared_tokens(self, settings: Json) -> int:
        checkpoint = open_checkpoint(locate(settings["model"], settings.get("quant"), settings["source"]))
        theirs, ours = checkpoint.load_tokenizer(), self.session.encoder.prompter.tokenizer
        if not ours.same_words(theirs):
            raise RequestError(
                f"The teacher and the student have different vocabularies ({theirs.num_tokens:,} and "
                f"{ours.num_tokens:,} tokens), so their logits score different things and cannot be compared. "
                "Use a teacher of the same family, or add --answers-only."
            )
        rows = checkpoint.config.vocab_size, self.session.encoder.checkpoint.config.vocab_size
        return min(ours.num_tokens, theirs.num_tokens, *rows)

    def _answers(self, answerer: Answerer, who: object, prompts: Sequence[Conversation]) -> list[Answer]:
        most = self.max_tokens or self.session.max_length // 2
        options: Json = {"temperature": 0, "max_tokens": most, "image_tokens": self.session.image_tokens}
        options |= {"think": self.think} if self.think or isinstance(answerer, Local) else {}
        tasks = [
            Task(
                [{k: v for k, v in m.items() if k != "weight"} for m in p.messages],
                options | {"tools": p.tools or None},
            )
            for p in prompts
        ]
        keys = [task_key(task, who) for task in tasks]
        with open_journal(self.session.output / "answers.progress") as journal:
            answers = [Answer(**journal.get("answers", i, key) or {"error": "?"}) for i, key in enumerate(keys)]
            pending = [index for index, answer in enumerate(answers) if answer.error]
            with progress("Asking the teacher", len(pending), counted=True) as show:
                done = in_parallel(lambda index: answerer.answer(tasks[index]), pending, answerer.width)
                for num_done, (index, answer) in enumerate(done, 1):
                    answers[index] = answer
                    journal.put("answers", index, keys[index], asdict(answer))
                    show(num_done)
        return answers

    def _examples(self, prompts: Sequence[Conversation], answers: Sequence[Answer]) -> list[Example]:
        examples: list[Example] = []
        for prompt, answer in zip(prompts, answers):
            reply = {"role": "assistant", "content": answer.content, "tool_calls": answer.tool_calls}
            reply |= {"reasoning_content": answer.reasoning} if self.think else {}
            if not answer.error and answer.finish_reason != "length":
                with suppress(RequestError):
                    examples += self.session.encoder.examples(replace(prompt, messages=[*prompt.messages, reply]))
        if num_lost := len(prompts) - len(examples):
            notice("%d of the teacher's answers failed, were empty or were too long, and are left out.", num_lost)
        return examples
