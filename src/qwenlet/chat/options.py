"""A request's options, and the defaults for those that it leaves out."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import ConfigDict, Field, SkipValidation, field_validator, model_validator

from qwenlet.chat.messages import Tools
from qwenlet.chat.prompt import SMALLEST_THINKER
from qwenlet.core.config import ModelConfig
from qwenlet.core.errors import RequestError
from qwenlet.core.validation import Between, Must
from qwenlet.engine.sampling import Sampling

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024

Switch = Annotated[bool, Must("true or false")]
DocumentMode = Literal["auto", "text", "pictures", "both"]


class ChatKeywords(TypedDict, total=False):
    """The keyword arguments of `Model.chat`, for editors and type checkers. None means the default."""

    max_tokens: int | None
    think: bool | None
    think_budget: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    seed: int | None
    logit_bias: Mapping[int, float] | None
    ignore_eos: bool | None
    loop_guard: bool | None
    stop: str | Sequence[str] | None
    logprobs: int | None
    schema: Any
    regex: str | None
    choices: Iterable[str] | None
    tool_choice: str | None
    allowed_tools: Iterable[str] | None
    parallel_tool_calls: bool | None
    image_tokens: int | None
    video_tokens: int | None
    video_fps: float | None
    document_mode: DocumentMode | None
    encoding: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_reply: bool | None


class Options(Sampling):
    """Everything about a request but its messages. docs/python.md explains each option.

    A sampling option that is not given takes the model's default: see `sampling`.
    """

    model_config = ConfigDict(strict=True)

    tools: SkipValidation[Tools | None] = None  # `read_tools` checks them
    tool_choice: Annotated[str, Must("auto, none, required or a tool's name")] = "auto"
    allowed_tools: Annotated[Sequence[str], Must("a list of tools' names")] | None = None  # the rest are only shown
    parallel_tool_calls: Switch = True
    think: Switch | None = None  # None leaves it to the model
    think_budget: Annotated[int, Between(-1)] | None = None  # -1 leaves the reasoning alone
    max_tokens: Annotated[int, Between(1)] | None = None
    stop: Annotated[str | Sequence[str], Must("a string or a list of strings")] = ()
    answer_schema: Any = Field(default=None, alias="schema")  # anything that `read_schema` takes
    regex: Annotated[str, Must("a string")] | None = None
    choices: Annotated[Sequence[str], Must("a list of at least one string")] | None = None
    logprobs: Annotated[int, Between(0, 20)] | None = None  # how many alternatives to report for each token
    image_tokens: Annotated[int, Between(4, 16384)] | None = None
    video_tokens: Annotated[int, Between(4, 262144)] | None = None
    video_fps: Annotated[float, Between(0.001, 120)] | None = None
    document_mode: Annotated[DocumentMode, Must("auto, text, pictures or both")] = "auto"
    encoding: Annotated[str, Must("the name of an encoding")] | None = None  # of attached text files
    chat_template_kwargs: Annotated[Mapping[str, Any], Must("a mapping from names to values")] = {}
    ignore_eos: Switch = False
    loop_guard: Switch = True  # ends an answer that keeps repeating itself
    continue_reply: Switch = False  # go on from the last message, if it is the assistant's

    @field_validator("choices", "allowed_tools", mode="before")
    @classmethod
    def _take_any_iterable(cls, given: object) -> object:
        if isinstance(given, Iterable) and not isinstance(given, str | bytes):
            return list(given)
        return given

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if len(self._formats()) > 1:
            raise RequestError("Give only one of a schema, a regex and choices.")
        if self.choices is not None and not self.choices:
            raise RequestError("choices must be a list of at least one string.")
        if len(self.stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in self.stops):
            raise RequestError(f"stop takes at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters.")
        return self

    def _formats(self) -> list[object]:
        return [given for given in (self.answer_schema, self.regex, self.choices) if given is not None]

    @property
    def stops(self) -> list[str]:
        """The stop strings, without empty ones."""
        given = [self.stop] if isinstance(self.stop, str) else self.stop
        return [stop for stop in given if stop]

    @property
    def constrained(self) -> bool:
        """Whether the answer must fit a schema, a regex or choices."""
        return bool(self._formats())

    @property
    def must_call(self) -> bool:
        """Whether the reply must be a tool call."""
        return self.tool_choice not in ("", "auto", "none")

    def sampling(self, defaults: Sampling) -> Sampling:
        """The sampling options that were given, and the model's defaults for the rest."""
        chosen = defaults.model_copy(update=self.given_sampling())
        copies = chosen.temperature == 0 or self.constrained
        if copies and not self.is_given("presence_penalty"):  # the model cards' penalty suits prose, and harms copying
            return chosen.model_copy(update={"presence_penalty": 0.0})
        return chosen


def default_sampling(
    config: ModelConfig, think: bool, published: Mapping[str, float], has_pictures: bool = False
) -> Sampling:
    """The sampling that Qwen3.5's model cards advise, or for another family what its publisher suggests."""
    if config.architecture == "smollm3":  # its model card's, since a GGUF file brings none
        published = {"temperature": 0.6, "top_p": 0.95, **published}
    if config.architecture != "qwen35":
        return Sampling.of({"temperature": 0.3, "top_k": 40, "top_p": 0.9, **published})
    is_small = config.hidden_size < SMALLEST_THINKER
    if think and is_small and has_pictures:
        return Sampling(temperature=0.6, top_k=20, top_p=0.95)
    if think:
        return Sampling(temperature=1.0, top_k=20, top_p=0.95, presence_penalty=1.5)
    if is_small and not has_pictures:
        return Sampling(temperature=1.0, top_k=20, top_p=1.0, presence_penalty=2.0)
    return Sampling(temperature=0.7, top_k=20, top_p=0.8, presence_penalty=1.5)
