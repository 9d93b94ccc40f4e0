"""A model or an endpoint in an evaluation, with its own settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from propcache import cached_property

from qwenlet.chat.options import Options
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.evals.cost import Price
from qwenlet.hub.locate import locate, open_checkpoint
from qwenlet.hub.names import is_url, split_spec
from qwenlet.jobs.answering import endpoint
from qwenlet.jobs.answering.endpoint import Endpoint
from qwenlet.jobs.journal import Journal, SavedAnswers
from qwenlet.jobs.keys import key_of, model_identity, with_keys
from qwenlet.jobs.migrations import take_over_eval, version_1_eval_run
from qwenlet.jobs.tasks import GREEDY, Task
from qwenlet.runtime.settings import PER_MODEL, PER_REPLY, Settings, reply_options

BAD_PRICE = "A model's settings look like think=off,max_tokens=500,price=0.2/1.25. Check -m."


@dataclass(frozen=True)
class Candidate:
    """What one `-m` names."""

    model: Settings | Endpoint
    options: Options  # its own, which go before the flags'
    own: dict[str, str] = field(default_factory=dict)  # the settings after its name, as they were written
    flagged: frozenset[str] = frozenset()  # the model's settings that flags gave
    price: Price | None = None

    @classmethod
    def of(cls, spec: str, flags: Json) -> "Candidate":
        """Reads a name with its settings, over the flags for loading. An empty name is the default model."""
        particular = (*endpoint.SETTINGS, "price") if is_url(spec) else PER_MODEL
        name, own = split_spec(spec, ["name", *PER_REPLY, *particular])
        options = Options.of(reply_options(own))
        if is_url(spec):
            client = Endpoint(name, **{key: own[key] for key in endpoint.SETTINGS if key in own})
            return cls(client, options, own, price=_price(own["price"]) if "price" in own else None)
        settings = flags | {key: own[key] for key in PER_MODEL if key in own} | {"model": name or None}
        return cls(Settings.of(settings), options, own, frozenset(flags))

    @property
    def label(self) -> str:
        """Its name in the report."""
        if self.own.get("name"):
            return self.own["name"]
        shown = [f"{key}={value}" for key, value in self.own.items() if key in (*PER_REPLY, *PER_MODEL)]
        if isinstance(self.model, Endpoint):
            return ",".join([f"{self.model.model} at {self.model.host}", *shown])
        name = self.model.preset.name if self.model.preset else Path(self.model.model).name
        return ",".join([name or self.model.model, *shown])

    @cached_property
    def identity(self) -> dict[str, str] | list[str]:
        """What decides its answers, apart from the options."""
        if isinstance(self.model, Endpoint):
            return [self.model.label, self.model.model]
        return model_identity(self.model)

    def saved_answers(self, journal: Journal, tasks: Sequence[Task]) -> tuple[SavedAnswers, list[Task]]:
        """Returns what a journal has of its answers, and the tasks with its own options."""
        preset = self.model.preset if isinstance(self.model, Settings) else None
        defaults = Options.of(preset.options).over(GREEDY) if preset else GREEDY
        asked = with_keys(replace(task, options=self.options.over(task.options).over(defaults)) for task in tasks)
        saved = SavedAnswers(journal, key_of(self.identity), asked)
        own = {name: getattr(self.options, name) for name in PER_REPLY if name in self.own}
        run = version_1_eval_run(self.identity, self.flagged, self.own, own)
        take_over_eval(journal, saved, run, zip(tasks, asked), own)
        return saved, asked

    def token_counter(self) -> Callable[[str], int]:
        """Returns a function that counts a text's tokens, without loading the model."""
        if isinstance(self.model, Endpoint):
            return lambda text: len(text.split()) + 1  # common words and a full stop
        tokenizer = open_checkpoint(locate(self.model.model, self.model.quant, self.model.source)).load_tokenizer()
        return lambda text: len(tokenizer.encode(text))


def _price(text: str) -> Price:
    per_input, _, per_output = text.partition("/")
    try:
        return Price.of({"input": per_input, "output": per_output})
    except ValueError:
        raise RequestError(BAD_PRICE) from None
