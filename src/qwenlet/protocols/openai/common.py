"""What OpenAI's APIs share, with the extras that llama.cpp, vLLM and OpenRouter add to them."""

import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar

from pydantic import Field

from qwenlet.chat.reply import Reply
from qwenlet.core.json import Json
from qwenlet.core.validation import Between
from qwenlet.protocols.bodies import AccountedBody, Body, ExchangeBody, Many, Unsupported, at_most
from qwenlet.protocols.exchange import Exchange, ServedModel
from qwenlet.protocols.limits import MAX_CHOICES, MAX_TOOLS
from qwenlet.protocols.openai.tools import OpenAiToolChoice
from qwenlet.protocols.options import OTHER_FORMAT, ResponseFormat, SharedOptions, budget_for, first_given, thinks_at
from qwenlet.protocols.wire import server_sent, timings


class StreamOptions(AccountedBody):
    NO_EFFECT = frozenset({"include_obfuscation"})

    include_usage: bool = False


class StructuredOutputs(AccountedBody):
    UNSUPPORTED = {"grammar": Unsupported(OTHER_FORMAT), "structural_tag": Unsupported(OTHER_FORMAT)}

    json_: Json | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Many[str] | None = None


class OpenAiBody(SharedOptions, ExchangeBody):
    """The fields of all three APIs."""

    NO_EFFECT = SharedOptions.NO_EFFECT | {
        "cache_prompt",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "user",
        "keep_alive",  # the server reads it, when it picks the model
    }
    UNSUPPORTED = {**SharedOptions.UNSUPPORTED, "moderation": Unsupported("Run a moderation model of your own.")}

    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Between(1, MAX_CHOICES)] = 1
    response_format: ResponseFormat = ResponseFormat()
    json_schema: Json | None = None
    guided_json: Json | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()

    def shared_options(self) -> Json:
        structured = self.structured_outputs
        any_object = {"type": "object"} if structured.json_object else None
        schemas = self.response_format.answer_schema(), self.json_schema, self.guided_json, structured.json_, any_object
        return super().shared_options() | {
            "schema": first_given(*schemas),
            "regex": self.guided_regex or structured.regex,
            "choices": self.guided_choice or structured.choice,
        }


class ReasoningConfig(AccountedBody):
    NO_EFFECT = frozenset({"summary", "generate_summary"})  # the whole reasoning is always returned

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = None


class TemplateThinking(Body):
    """The two of `chat_template_kwargs` that are options here."""

    enable_thinking: bool | None = None
    thinking_budget: int | None = None


class ConversationBody(OpenAiBody):
    """The fields for tools and thinking, which chat completions and Responses share."""

    tools: Annotated[Many[Json], at_most(MAX_TOOLS)] = []
    tool_choice: OpenAiToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    reasoning: ReasoningConfig = ReasoningConfig()
    enable_thinking: bool | None = None
    thinking_budget: int | None = None
    thinking_token_budget: int | None = None
    chat_template_kwargs: Json = {}
    template_thinking: TemplateThinking = Field(default=TemplateThinking(), alias="chat_template_kwargs")

    def shared_options(self) -> Json:
        effort = self.reasoning_effort or self.reasoning.effort
        template = self.template_thinking
        switches = template.enable_thinking, self.enable_thinking, self.reasoning.enabled, thinks_at(effort)
        budgets = self.thinking_budget, self.thinking_token_budget, template.thinking_budget, self.reasoning.max_tokens
        for_template = {
            name: value
            for name, value in self.chat_template_kwargs.items()
            if name not in TemplateThinking.model_fields
        }
        return super().shared_options() | {
            "think": first_given(*switches),
            "think_budget": first_given(*budgets, budget_for(effort)),
            "chat_template_kwargs": for_template or None,
            "parallel_tool_calls": self.parallel_tool_calls,
        }


class ChoicesExchange(Exchange):
    """An exchange whose answer is a list of choices."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    body: OpenAiBody

    def __init__(self, served: ServedModel, body: Json) -> None:
        super().__init__(served, body)
        self._header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": self.model_name,
            "object": self.chunk_object if self.stream else self.whole_object,
        }

    def closing(self, replies: Sequence[Reply]) -> Iterator[str]:
        if self.body.stream_options.include_usage:
            yield server_sent(self._envelope([]) | self._totals(replies))
        yield "data: [DONE]\n\n"

    def _envelope(self, choices: list[Json]) -> Json:
        return self._header | {"choices": choices}

    def _answer(self, choices: list[Json], replies: Sequence[Reply]) -> Json:
        """A whole answer."""
        return self._envelope(choices) | self._totals(replies) | self._notices_field(replies)

    def _totals(self, replies: Sequence[Reply]) -> Json:
        """The usage, in which the choices of one prompt count it once, and llama.cpp's timings."""
        usages = [reply.usage for reply in replies]
        first_choices = usages[:: self.body.n]
        prompt_tokens = sum(usage.prompt_tokens for usage in first_choices)
        completion_tokens = sum(usage.completion_tokens for usage in usages)
        totals = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in first_choices)},
            "completion_tokens_details": {"reasoning_tokens": sum(usage.reasoning_tokens for usage in usages)},
        }
        return {"usage": totals, "timings": timings(usages[-1])}
