"""A model class for lm-evaluation-harness. `python -m qwenlet.harness` is the harness's command line, with it added."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from qwenlet.chat.options import Options
from qwenlet.chat.prompt import Prompt
from qwenlet.core.errors import require_extra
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

__all__ = ["QwenletLM"]

SAMPLING = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "repetition_penalty", "seed")


@register_model("qwenlet")
class QwenletLM(TemplateLM):  # type: ignore[misc]
    """Takes `pretrained`, `think`, `think_budget`, `max_gen_toks` and the settings of `qwenlet.load`."""

    def __init__(
        self,
        pretrained: str = "4b",
        think: bool = False,
        think_budget: int | None = None,
        max_gen_toks: int = 256,
        **settings: Any,
    ) -> None:
        super().__init__()
        for name in ("batch_size", "max_batch_size", "device"):  # the harness passes its own defaults
            settings.pop(name, None)
        if "quant" in settings:  # the harness reads `none` as None
            settings["quant"] = settings["quant"] or "none"
        self._model = LoadedModel(Settings.of({"model": pretrained, **settings}), OWN_MESSAGES)
        self._name = f"{pretrained}-think-{think}"
        self._max_gen_toks = max_gen_toks
        self._thinking = Options.of({"think": think, "think_budget": think_budget})

    @property
    def eot_token_id(self) -> int:
        return self._model.tokenizer.added[self._model.tokenizer.eos]

    @property
    def prefix_token_id(self) -> int:
        tokenizer = self._model.tokenizer
        return tokenizer.added.get(tokenizer.bos, self.eot_token_id)

    @property
    def tokenizer_name(self) -> str:
        return self._name.replace("/", "__")

    def tok_encode(self, string: str, **_: Any) -> list[int]:
        return self._model.encode(string)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        options = Options(think=self._thinking.think, continue_reply=not add_generation_prompt)
        return self._model.tokenizer.decode(self._model.prompt(chat_history, options).ids)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        """Choices of one token each have the same input, which is then read once."""
        longest, groups = self._model.facts.context, defaultdict(list)
        for index, (_key, context, continuation) in enumerate(requests):
            groups[tuple((context + continuation)[-longest - 1 : -1]), len(continuation)].append(index)
        results = [(0.0, True)] * len(requests)

        def read(group: tuple[tuple[int, ...], int]) -> None:
            ids, first = group[0], len(group[0]) - group[1]

            def consume(at: int, logits: Floats) -> None:
                for place, row in enumerate(log_softmax(logits), at - first):
                    for index in groups[group]:
                        token, (total, greedy) = requests[index][2][place], results[index]
                        results[index] = total + float(row[token]), greedy and bool(row.argmax() == token)

            if group[1]:
                self._model.score(Prompt(list(ids)), consume, first)

        with progress("Scoring", len(groups), counted=True) as show:
            for num_done, _result in enumerate(in_parallel(read, groups, 4), 1):
                show(num_done)
        for (key, *_tokens), result in zip(requests, results):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in requests:
            ids, context = self.tok_encode(request.args[0]), self._model.facts.context
            windows = map(
                utils.make_disjoint_window, utils.get_rolling_token_windows(ids, self.prefix_token_id, context, 1)
            )
            totals.append(sum(total for total, _ in self._loglikelihood_tokens([(None, *w) for w in windows])))
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        """The reasoning is left out, and stop strings apply only to the answer."""

        def generate(index: int) -> str:
            text, given = requests[index].args
            given = normalize_gen_kwargs(given, self._max_gen_toks)
            sampling = {"temperature": 0, "presence_penalty": 0, "top_k": 0, "top_p": 1}
            sampling |= {name: given[name] for name in SAMPLING if name in given}
            limits = {"max_tokens": given["max_gen_toks"], "stop": given["until"]}
            options = Options.of(sampling | limits).over(self._thinking)
            thinking = text.endswith("<think>\n")
            prompt = Prompt(self.tok_encode(text), thinking=thinking, raw=not thinking)
            (reply,) = self._model.generate([self._model.prepare_completion(prompt, options)])
            return reply.content

        texts = [""] * len(requests)
        with progress("Generating", len(requests), counted=True) as show:
            for num_done, (index, text) in enumerate(in_parallel(generate, range(len(requests)), 20), 1):
                texts[index] = text
                self.cache_hook.add_partial("generate_until", requests[index].args, text)
                show(num_done)
        return texts


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
