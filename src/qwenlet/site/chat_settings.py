"""What the scripts of a site need to know to chat with a model: its tokenizer, its chat format and its defaults.

web/chat/types.d.ts describes the same data from the reader's side.
"""

import math
import re
from typing import TYPE_CHECKING, get_args

import numpy as np

from qwenlet.chat import generation, qwen_format, steering
from qwenlet.chat.options import Options
from qwenlet.checkpoint.tokenizer import SPLIT_PATTERNS, Tokenizer
from qwenlet.core.errors import ModelError, RequestError
from qwenlet.core.json import Json
from qwenlet.core.report import listed
from qwenlet.engine.request import LONGEST_TAIL, SHORTEST_PREFILL
from qwenlet.engine.sampling import Sampling
from qwenlet.media import sizing
from qwenlet.runtime.loaded import LoadedModel

if TYPE_CHECKING:
    from qwenlet.chat.template import TemplateFormat  # Jinja is slow to import

FORMAT = 1  # of these settings and of the tokenizer's tables; web/store/manifest.js has the same number
SAMPLING = [name for name in Sampling.model_fields if name not in ("seed", "logit_bias")]
NUMBERS = [*SAMPLING, "seed", "max_tokens", "think_budget", "image_tokens"]
SWITCHES = ["think", "ignore_eos", "loop_guard", "continue_reply"]
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def chat_settings(loaded: LoadedModel) -> Json:
    """The `chat` of a site's manifest. Raises RequestError for a preset that asks for what a browser cannot do."""
    preparer = loaded.preparer
    prompter = preparer.prompter
    return {
        "format": FORMAT,
        "tokenizer": _tokenizer_rules(loaded.tokenizer),
        "is_base": prompter.is_base,
        "can_think": prompter.can_think,
        "thinks_by_default": prompter.thinks_by_default,
        "call_form": prompter.call_form,
        "tools_text": [qwen_format.TOOLS_START, qwen_format.TOOLS_END],
        "template": _template_settings(prompter.template) if prompter.template else None,
        "preset": _preset(loaded),
        "numbers": {name: _range_of(name) for name in NUMBERS},
        "switches": SWITCHES,
        "sampling": [
            [preparer.default_sampling(think, pictures).model_dump(include=set(SAMPLING)) for pictures in (False, True)]
            for think in (False, True)
        ],
        "limits": {
            "think_budget": steering.DEFAULT_BUDGET,
            "reasoning_loop_tokens": steering.LOOP_TOKENS,
            "answer_loop_tokens": generation.LOOP_TOKENS,
            "shortest_prefill": SHORTEST_PREFILL,
            "longest_tail": LONGEST_TAIL,
            "image_tokens": sizing.DEFAULT_IMAGE_TOKENS,
            "detail_tokens": sizing.DETAIL_TOKENS,
            "max_aspect": sizing.MAX_ASPECT,
        },
    }


def chat_tokenizer(loaded: LoadedModel) -> bytes:
    """The vocabulary and the merges, as tables that a script can search without building anything from them.

    All numbers are little-endian uint32: the counts of tokens and of merges; where each token's bytes start, and where
    the last one's end; each merge's left, right, rank and result, in sorted order. The tokens' bytes follow.
    """
    tokenizer = loaded.tokenizer
    described = tokenizer.gguf_settings(tokenizer.num_tokens)
    ids = {spelling: token for token, spelling in enumerate(described["tokens"])}
    pairs = (merge.partition(" ")[::2] for merge in described["merges"])
    try:
        merges = sorted((ids[left], ids[right], rank, ids[left + right]) for rank, (left, right) in enumerate(pairs))
    except KeyError:
        raise ModelError("The model's merges do not fit its vocabulary. Download it again.") from None
    spelled = [tokenizer.token_bytes(token) for token in range(tokenizer.num_tokens)]
    starts = np.cumsum([0, *map(len, spelled)])
    numbers = np.concatenate(([len(spelled), len(merges)], starts, np.ravel(merges)))
    return numbers.astype("<u4").tobytes() + b"".join(spelled)


def _tokenizer_rules(tokenizer: Tokenizer) -> Json:
    described = tokenizer.gguf_settings(tokenizer.num_tokens)
    patterns = [SPLIT_PATTERNS[described["pre"]]]
    if described["pre"] == "smollm":
        patterns.append(GPT2_WORDS)
    return {
        "nfc": described.get("normalizer.nfc", False),
        "patterns": [_for_javascript(pattern) for pattern in patterns],
        "whole_words": described["pre"] == "llama-bpe",
        "added": tokenizer.added,
        "control_ids": sorted(tokenizer.control_ids),
        "end_ids": sorted(tokenizer.end_ids),
        "bos": tokenizer.bos,
        "eos": tokenizer.eos,
    }


def _for_javascript(pattern: str) -> str:
    """JavaScript has another idea of white space, and not every browser can ignore case in a part of a pattern."""

    def in_either_case(group: re.Match[str]) -> str:
        letters = re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", group[1])
        return f"(?:{letters.replace('[sS]', '[sSſ]')})"

    pattern = re.sub(r"\(\?i:([^)]*)\)", in_either_case, pattern)
    return pattern.replace(r"\s", r"\p{White_Space}").replace(r"\S", r"\P{White_Space}")


def _template_settings(template: "TemplateFormat") -> Json:
    return {
        "source": template.source,
        "tools_variable": template.tools_variable if template.lists_tools else None,
        "writes_calls": template.writes_calls,
        "has_switches": template.has_switches,
        "shows_later_system_text": template.shows_later_system_text,
        "gap_after_thought": template.gap_after_thought,
        "leaves_thought_to_reply": [template.leaves_thought_to_reply(think) for think in (False, True)],
    }


def _preset(loaded: LoadedModel) -> Json:
    preset = loaded.preset
    if others := [name for name in preset.options if name not in (*NUMBERS, *SWITCHES, "stop")]:
        raise RequestError(f"A site cannot apply {listed(others)}, which {preset.name} sets. Make a preset without.")
    return {"system": preset.system, "messages": preset.messages, "options": preset.options}


def _range_of(name: str) -> Json:
    """What a numeric option of `Options` may be. An end that is open is left out."""
    field = Options.model_fields[name]
    if field.metadata:
        kind, between = field.annotation, field.metadata[0]
    else:  # it is `Annotated[...] | None`
        kind, between = get_args(get_args(field.annotation)[0])
    ends = {"low": between.low, "high": between.high}
    return {"whole": kind is int} | {end: value for end, value in ends.items() if math.isfinite(value)}
