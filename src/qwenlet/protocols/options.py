"""The options that have the same names and meanings in every API, and their translation."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import ConfigDict, Field, model_validator

from qwenlet.chat.options import Options
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.engine.sampling import Sampling
from qwenlet.protocols.bodies import AccountedBody, Body, Many, Unsupported, shorthand

EFFORT_BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096, "high": 16384, "xhigh": 32768, "max": 32768}

OTHER_SAMPLER = "Leave it out, and use temperature, top_k, top_p, min_p and the penalties."
OTHER_FORMAT = "Limit the answer with a JSON Schema, a regex or choices."

Value = TypeVar("Value")
Strings = Annotated[Many[str], shorthand(lambda text: [text])]


class SharedOptions(AccountedBody, Sampling):
    """Every field of `Sampling`, and the other options that keep their names in every API."""

    model_config = ConfigDict(extra="ignore")

    # llama.cpp's, vLLM's and Ollama's. The settings of a sampler that is off have no effect.
    NO_EFFECT = frozenset(
        {
            "dry_allowed_length",
            "dry_base",
            "dry_penalty_last_n",
            "dry_sequence_breakers",
            "dynatemp_exponent",
            "mirostat_eta",
            "mirostat_tau",
            "xtc_threshold",
        }
    )
    UNSUPPORTED = {
        "dry_multiplier": Unsupported(OTHER_SAMPLER),
        "dynatemp_range": Unsupported(OTHER_SAMPLER),
        "mirostat": Unsupported(OTHER_SAMPLER),
        "tfs_z": Unsupported(OTHER_SAMPLER, off=(1,)),
        "top_n_sigma": Unsupported(OTHER_SAMPLER, off=(-1,)),
        "typical_p": Unsupported(OTHER_SAMPLER, off=(1,)),
        "use_beam_search": Unsupported(OTHER_SAMPLER),
        "xtc_probability": Unsupported(OTHER_SAMPLER),
        "grammar": Unsupported(OTHER_FORMAT),
        "guided_grammar": Unsupported(OTHER_FORMAT),
        "bad_words": Unsupported("Forbid their tokens with logit_bias."),
        "min_tokens": Unsupported("Use ignore_eos to generate a fixed number of tokens."),
        "stop_token_ids": Unsupported("Give the tokens' text in stop."),
        "lora": Unsupported("Start the server with --adapter."),
    }

    repeat_penalty: float | None = None  # llama.cpp's name for repetition_penalty
    stop: Strings | None = None
    ignore_eos: bool | None = None
    loop_guard: bool | None = None
    image_tokens: int | None = None
    video_tokens: int | None = None
    video_fps: float | None = None
    document_mode: str | None = None
    encoding: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_dialects(cls, data: Any) -> Any:
        """Takes llama.cpp's and vLLM's ways to say that a sampling option is off."""
        if not isinstance(data, dict):
            return data
        plain = dict(data)
        plain["repetition_penalty"] = data.get("repetition_penalty") or data.get("repeat_penalty") or None
        if isinstance(data.get("top_k"), int | float):
            plain["top_k"] = max(data["top_k"], 0)  # -1 keeps all
        if data.get("seed") == -1:  # a random one
            plain["seed"] = None
        if data.get("logit_bias") == []:
            plain["logit_bias"] = None
        return plain

    def shared_options(self) -> Json:
        """These fields as keywords for `ServedModel.options`."""
        names = (SharedOptions.model_fields.keys() & Options.model_fields.keys()) - Sampling.model_fields.keys()
        return self.given_sampling() | {name: getattr(self, name) for name in names}


class WithSchema(Body):
    schema_: Json | None = Field(default=None, alias="schema")


class ResponseFormat(WithSchema):
    """`response_format`, or the flat form that the Responses API and Anthropic's have."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: WithSchema | None = None

    def answer_schema(self) -> Json | None:
        """The schema that the answer must fit, or None for any text."""
        if self.type == "text":
            return None
        schema = (self.json_schema or self).schema_
        return {"type": "object"} if schema is None else schema


def first_given(*values: Value | None) -> Value | None:
    """The first value that is not None, for an option that has several spellings."""
    return next((value for value in values if value is not None), None)


def thinks_at(effort: str | None) -> bool | None:
    """Whether a reasoning effort turns thinking on. None leaves it to the server."""
    return None if effort is None else effort != "none"


def budget_for(effort: str | None) -> int | None:
    """The most tokens of reasoning that an effort stands for."""
    if effort is None or effort == "none":
        return None
    if effort not in EFFORT_BUDGETS:
        raise RequestError(f"The reasoning effort must be none or one of {', '.join(EFFORT_BUDGETS)}.")
    return EFFORT_BUDGETS[effort]
