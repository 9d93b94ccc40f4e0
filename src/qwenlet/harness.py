"""A model class for lm-evaluation-harness. `python -m qwenlet.harness` is the harness's command line, with it added.

Importing this module registers the class with the harness, which is how the harness finds models.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from qwenlet.chat.options import Options
from qwenlet.chat.prompt import Prompt
from qwenlet.core.errors import RequestError, require_extra
from qwenlet.core.parallel import in_parallel
from qwenlet.core.report import progress
from qwenlet.core.tensors import Floats
from qwenlet.engine.sampling import log_softmax
from qwenlet.media.sources import OWN_MESSAGES
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.settings import Settings

require_extra("eval", "The harness's model class", "lm_eval")

from lm_eval import utils  # noqa: E402
from lm_eval.api.model import TemplateLM  # noqa: E402
from lm_eval.api.registry import register_model  # noqa: E402
from lm_eval.models.utils import normalize_gen_kwargs  # noqa: E402

SAMPLING = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "repetition_penalty", "seed")
# A benchmark measures the model, so nothing steers it unless the task says so.
UNSTEERED = {"temperature": 0, "presence_penalty": 0, "top_k": 0, "top_p": 1, "loop_guard": False}
HARNESS_DEFAULT_DEVICE = "cuda:0"  # which it passes on every machine when --device is not given
NUM_SCORED_AT_ONCE = 4
NUM_GENERATED_AT_ONCE = 20


class _Input(NamedTuple):
    """Tokens to prefill, of which the last few predict a continuation."""

    ids: tuple[int, ...]
    num_scored: int


@dataclass
class _Choice:
    """A continuation, and how likely the model finds it."""

    tokens: Sequence[int]
    logprob: float = 0.0
    is_greedy: bool = True


@register_model("qwenlet")
class QwenletLM(TemplateLM):  # type: ignore[misc]
    """Takes `pretrained`, `think`, `think_budget`, `max_gen_toks` and the settings of `qwenlet.load`."""

    def __init__(
        self,
        pretrained: str | None = None,
        think: bool = False,
        think_budget: int | None = None,
        max_gen_toks: int = 256,
        **settings: Any,
    ) -> None:
        super().__init__()
        for name in ("batch_size", "max_batch_size"):  # the engine batches by itself
            settings.pop(name, None)
        settings["device"] = _device(settings.get("device"))
        if "quant" in settings:  # the harness reads `none` as None
            settings["quant"] = settings["quant"] or "none"
        checked = Settings.of({"model": pretrained, **settings})
        self._model = LoadedModel(checked, OWN_MESSAGES)
        self._name = f"{checked.model}-think-{think}"
        self._max_gen_toks = max_gen_toks
        self._thinking = Options.of({"think": think, "think_budget": think_budget})

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: dict[str, Any] | None = None) -> "QwenletLM":
        """Makes the model from the text of `--model_args`."""
        return cls.create_from_arg_obj(utils.simple_parse_args_string(arg_string), additional_config)

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None
    ) -> "QwenletLM":
        """Makes the model. `--model_args` come before the harness's own flags, which always have a value."""
        return cls(**((additional_config or {}) | arg_dict))

    @property
    def eot_token_id(self) -> int:
        tokenizer = self._model.tokenizer
        return tokenizer.added[tokenizer.eos]

    @property
    def prefix_token_id(self) -> int:
        tokenizer = self._model.tokenizer
        return tokenizer.added.get(tokenizer.bos, self.eot_token_id)

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def tok_encode(self, string: str, **_: Any) -> list[int]:
        """Tokenizes text, control tokens included."""
        return self._model.encode(string)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """The text of a conversation's prompt."""
        options = Options(think=self._thinking.think, continue_reply=not add_generation_prompt)
        return self._model.tokenizer.decode(self._model.prompt(chat_history, options).ids)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        """Scores each (key, context, continuation). Choices of one token share their input, which is prefilled once."""
        choices = []
        by_input: defaultdict[_Input, list[_Choice]] = defaultdict(list)
        for _key, context, continuation in requests:
            choice = _Choice(continuation)
            choices.append(choice)
            ids = (context + continuation)[:-1][-self._model.facts.context :]
            by_input[_Input(tuple(ids), len(continuation))].append(choice)

        with progress("Scoring", len(by_input), counted=True) as show:
            finished = in_parallel(lambda given: self._score(given, by_input[given]), by_input, NUM_SCORED_AT_ONCE)
            for num_done, _result in enumerate(finished, 1):
                show(num_done)
        results = [(choice.logprob, choice.is_greedy) for choice in choices]
        for (key, *_tokens), result in zip(requests, results):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    def _score(self, given: _Input, choices: Sequence[_Choice]) -> None:
        first_scored = len(given.ids) - given.num_scored

        def consume(first_row: int, logits: Floats) -> None:
            for place, logprobs in enumerate(log_softmax(logits), first_row - first_scored):
                for choice in choices:
                    token = choice.tokens[place]
                    choice.logprob += float(logprobs[token])
                    choice.is_greedy &= bool(logprobs.argmax() == token)

        if given.num_scored:
            self._model.score(Prompt(list(given.ids)), consume, first_scored)

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        """The log-probability of each whole text, in windows of the context's length."""
        totals = []
        for request in requests:
            ids = self.tok_encode(request.args[0])
            windows = utils.get_rolling_token_windows(ids, self.prefix_token_id, self._model.facts.context, 1)
            results = self._loglikelihood_tokens([(None, *utils.make_disjoint_window(window)) for window in windows])
            totals.append(sum(logprob for logprob, _ in results))
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        """Continues each prompt. The reasoning is left out, and stop strings apply only to the answer."""
        answers = [""] * len(requests)
        indices = range(len(requests))
        with progress("Generating", len(requests), counted=True) as show:
            finished = in_parallel(lambda index: self._generate(*requests[index].args), indices, NUM_GENERATED_AT_ONCE)
            for num_done, (index, answer) in enumerate(finished, 1):
                answers[index] = answer
                self.cache_hook.add_partial("generate_until", requests[index].args, answer)
                show(num_done)
        return answers

    def _generate(self, text: str, keywords: dict[str, Any]) -> str:
        given = normalize_gen_kwargs(keywords, self._max_gen_toks)
        sampling = {name: given[name] for name in SAMPLING if name in given}
        limits = {"max_tokens": given["max_gen_toks"], "stop": given["until"]}
        options = Options.of(UNSTEERED | sampling | limits).over(self._thinking)
        thinking = text.endswith("<think>\n")
        prompt = Prompt(self.tok_encode(text), thinking=thinking, raw=not thinking)
        (reply,) = self._model.generate([self._model.prepare_completion(prompt, options)])
        return reply.content


def _device(given: str | None) -> str | None:
    """The harness's device as qwenlet names it. Its default leaves the choice to qwenlet."""
    if given in (None, HARNESS_DEFAULT_DEVICE):
        return None
    kind, _, number = str(given).partition(":")
    if number not in ("", "0"):
        raise RequestError(f"The device is {given}, and qwenlet takes the first. Choose it with CUDA_VISIBLE_DEVICES.")
    return kind


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
