"""The job behind `qwenlet eval`: every contender answers every task."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from qwenlet.answering import endpoint
from qwenlet.answering.endpoint import Endpoint
from qwenlet.answering.journal import Journal, key_of
from qwenlet.answering.local import Local, identity
from qwenlet.answering.specs import is_url, split_spec
from qwenlet.answering.tasks import Answer, Answerer, task_key
from qwenlet.chat.options import Options
from qwenlet.checkpoint.locate import locate, open_checkpoint
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.parallel import in_parallel
from qwenlet.core.report import notice, progress
from qwenlet.evals.cost import Machine, Price, Prices
from qwenlet.evals.graders import verdict, wilson_interval
from qwenlet.evals.tasks import Labelled
from qwenlet.runtime.settings import Settings
from qwenlet.tables.prompts import as_text

REPORT_VERSION = 1
SWITCH = {"on": True, "true": True, "yes": True, "off": False, "false": False, "no": False}
PER_REPLY = {"think": SWITCH.__getitem__, "think_budget": int, "max_tokens": int, "temperature": float}
PER_MODEL = ("quant", "adapter", "kv_cache", "mmproj")


@dataclass
class Contender:
    label: str
    options: Json
    settings: Json  # of `load`; empty for an endpoint
    endpoint: Endpoint | None = None
    price: Price | None = None

    @classmethod
    def of(cls, spec: str, settings: Json, prices: Prices) -> "Contender":
        remote = is_url(spec)
        name, own = split_spec(spec, ["name", *PER_REPLY, *((*endpoint.SETTINGS, "price") if remote else PER_MODEL)])
        try:
            options = {key: read(own[key].lower()) for key, read in PER_REPLY.items() if key in own}  # type: ignore[operator]
            price = Price.of(dict(zip(("input", "output"), own["price"].split("/", 1)))) if "price" in own else None
        except (KeyError, ValueError, TypeError):
            raise RequestError(
                "A model's settings look like think=off,max_tokens=500,price=0.2/1.25. Check -m."
            ) from None
        Options.of(options)
        shown = [f"{key}={value}" for key, value in own.items() if key in (*PER_REPLY, *PER_MODEL)]
        if not remote:
            chosen = settings | {key: own[key] for key in PER_MODEL if key in own}
            Settings.of(chosen)
            label = own.get("name") or ",".join([Path(name).name or name, *shown])
            return cls(label, options, chosen | {"model": name})
        client = Endpoint(name, **{key: own[key] for key in endpoint.SETTINGS if key in own})
        label = own.get("name") or ",".join([f"{client.model} at {client.label.split('/')[2]}", *shown])
        if not (price := price or prices.find(client.model)):
            notice("%s has no known price. Add price=IN/OUT, in dollars per million tokens.", label)
        return cls(label, options, {}, client, price)

    def identity(self) -> object:
        return [self.endpoint.label, self.endpoint.model] if self.endpoint else identity(self.settings)

    def token_counter(self) -> Callable[[str], int]:
        if self.endpoint:
            return lambda text: len(text.split()) + 1  # common words and a full stop
        path = locate(self.settings["model"], self.settings.get("quant"), self.settings.get("source"))
        tokenizer = open_checkpoint(path).load_tokenizer()
        return lambda text: len(tokenizer.encode(text))


def _answers(
    contender: Contender, tasks: Sequence[Labelled], journal: Journal, restart: bool
) -> list[tuple[Answer, float]]:
    """Each answer with its share of the clock: tasks run together, so that is the time since the one before it."""
    run = key_of([contender.identity(), contender.options])
    if restart:
        journal.begin(run, {})
    asked = [replace(item.task, options={"temperature": 0} | item.task.options | contender.options) for item in tasks]
    keys = list(map(task_key, asked))
    records = [journal.get(run, position, key) or {} for position, key in enumerate(keys)]
    if pending := [i for i, record in enumerate(records) if not record or record["answer"]["error"]]:
        answerer: Answerer = contender.endpoint or Local(contender.settings)
        with closing(answerer), progress(f"Asking {contender.label}", len(tasks), counted=True) as show:
            last, answers = (
                time.perf_counter(),
                in_parallel(lambda i: answerer.answer(asked[i]), pending, answerer.width),
            )
            for num_done, (position, answer) in enumerate(answers, len(tasks) - len(pending) + 1):
                now = time.perf_counter()
                records[position], last = {"answer": asdict(answer), "seconds": now - last}, now
                journal.put(run, position, keys[position], records[position])
                show(num_done)
    return [(Answer(**record["answer"]), record["seconds"]) for record in records]


def _question(messages: list[Json]) -> str:
    content = messages[-1].get("content")
    parts = content if isinstance(content, list) else [{"text": as_text(content)}]
    text = "".join(p.get("text") or f"[{p.get('type')}]" if isinstance(p, dict) else str(p) for p in parts)
    return text if len(text) <= 1000 else f"{text[:500]} […] {text[-500:]}"


def evaluate(
    contender: Contender, tasks: Sequence[Labelled], journal: Journal, machine: Machine, restart: bool
) -> Json:
    answers, count = _answers(contender, tasks, journal, restart), len(tasks)
    verdicts = [verdict(answer, item.key) for item, (answer, _) in zip(tasks, answers)]
    tally, seconds = Counter(verdicts), sum(share for _, share in answers)
    tokens = {k: sum(getattr(a, f"{k}_tokens") for a, _ in answers) for k in ("prompt", "completion", "reasoning")}
    cost: float | None = machine.cost(seconds)
    if contender.endpoint:  # one that reports no usage has no known cost
        cost = (
            contender.price.cost(tokens["prompt"], tokens["completion"])
            if contender.price and tokens["prompt"]
            else None
        )
    if errors := [answer.error for answer, _ in answers if answer.error]:
        notice("%s failed on %d tasks. The first: %s", contender.label, len(errors), errors[0])
    wordy = [(a, i.key) for i, (a, _), v in zip(tasks, answers, verdicts) if v == "wrong" and i.key.grader == "exact"]
    if num_wordy := sum(verdict(answer, replace(key, grader="contains")) == "correct" for answer, key in wordy):
        notice("%d of %s's wrong answers would pass with --grader contains.", num_wordy, contender.label)
    return {
        "model": contender.label,
        "local": not contender.endpoint,
        "tasks": count,
        "accuracy": tally["correct"] / count,
        "interval": wilson_interval(tally["correct"], count),
        **{name: tally[name] for name in ("correct", "wrong", "abstained")},
        "errors": tally["error"],
        **{f"{kind}_tokens_per_task": total / count for kind, total in tokens.items()},
        "seconds_per_task": seconds / count,
        "cost_per_task": None if cost is None else cost / count,
        "cost_per_correct": cost / tally["correct"] if cost is not None and tally["correct"] else None,
        "failures": [
            {
                "task": item.place,
                "verdict": outcome,
                "question": _question(item.task.messages),
                "expected": as_text(item.key.expected),
                "answer": answer.error or answer.content + (as_text(answer.tool_calls) if answer.tool_calls else ""),
                "finish_reason": answer.finish_reason,
            }
            for item, (answer, _), outcome in zip(tasks, answers, verdicts)
            if outcome != "correct"
        ],
    }
