"""The fields that OpenAI's APIs share, with the extras that llama.cpp, vLLM and OpenRouter add to them."""

from typing import Annotated

from pydantic import Field

from qwenlet.core.json import Json
from qwenlet.core.validation import Between
from qwenlet.protocols.bodies import Body, Fields, Many, ModelName, Unsupported, at_most
from qwenlet.protocols.limits import MAX_CHOICES, MAX_TOOLS
from qwenlet.protocols.openai_common.tools import ToolChoice
from qwenlet.protocols.options import OTHER_FORMAT, Format, SharedOptions, budget_for, first_given, thinks_at


class StreamOptions(Fields):
    NO_EFFECT = frozenset({"include_obfuscation"})

    include_usage: bool = False


class StructuredOutputs(Fields):
    UNSUPPORTED = {"grammar": Unsupported(OTHER_FORMAT), "structural_tag": Unsupported(OTHER_FORMAT)}

    json_: Json | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Many[str] | None = None


class OpenAiBody(SharedOptions):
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

    model: ModelName | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Between(1, MAX_CHOICES)] = 1
    response_format: Format = Format()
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


class Reasoning(Fields):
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
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    reasoning: Reasoning = Reasoning()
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
