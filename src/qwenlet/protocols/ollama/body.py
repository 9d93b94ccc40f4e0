"""The bodies of Ollama's /api/chat and /api/generate."""

from typing import Annotated, Literal, Self

from pydantic import StrictInt, model_validator

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.validation import Must
from qwenlet.protocols.bodies import Body, Fields, Many, ModelName, Unsupported, at_most
from qwenlet.protocols.limits import MAX_IMAGES, MAX_MESSAGES, MAX_PARTS, MAX_TOOLS
from qwenlet.protocols.options import SharedOptions

PLAIN_TEMPLATE = "{{ .Prompt }}"
TEXT_ONLY = Unsupported("The model writes text, and draws no images.")

Images = Annotated[Many[str], at_most(MAX_PARTS)]


class ModelOptions(SharedOptions):
    # How the model is loaded is for the server's flags to say, and a prompt is never cut.
    NO_EFFECT = SharedOptions.NO_EFFECT | {
        "embedding_only",
        "f16_kv",
        "logits_all",
        "low_vram",
        "main_gpu",
        "num_batch",
        "num_ctx",
        "num_gpu",
        "num_keep",
        "num_thread",
        "numa",
        "use_mlock",
        "use_mmap",
        "vocab_only",
    }

    num_predict: int = -1


class OllamaBody(Fields):
    NO_EFFECT = frozenset({"keep_alive"})  # the server reads it, when it picks the model

    model: ModelName | None = None
    stream: bool = True
    think: Annotated[bool | str, Must("true, false or an effort")] | None = None
    format: Annotated[Literal["", "json"] | Json, Must('"json" or a JSON Schema')] = ""
    options: ModelOptions = ModelOptions()
    logprobs: bool = False
    top_logprobs: int = 0


class Message(Body):
    role: str
    content: object = ""  # `chat.messages` validates it, and the calls
    tool_calls: Annotated[Many[Json], at_most(MAX_PARTS)] = []
    tool_call_id: str | None = None
    thinking: str | None = None
    reasoning_content: str | None = None
    images: Images = []


class ChatBody(OllamaBody):
    messages: Annotated[Many[Message], at_most(MAX_MESSAGES)] = []
    tools: Annotated[Many[Json], at_most(MAX_TOOLS)] | None = None

    @model_validator(mode="after")
    def _limit_images(self) -> Self:
        if sum(len(message.images) for message in self.messages) > MAX_IMAGES:
            raise RequestError(f"The messages have more than {MAX_IMAGES:,} images. Send fewer.")
        return self


class GenerateBody(OllamaBody):
    UNSUPPORTED = {"width": TEXT_ONLY, "height": TEXT_ONLY, "steps": TEXT_ONLY}

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    raw: bool = False
    images: Images = []
    context: Many[StrictInt] = []

    @property
    def is_raw(self) -> bool:
        """Whether the prompt is to be continued as it is, with no chat format around it."""
        return self.raw or self.template.strip() == PLAIN_TEMPLATE
