"""Asks a model a few questions whose answers are known."""

from dataclasses import dataclass

from PIL import Image, ImageDraw

from qwenlet.chat.messages import Messages
from qwenlet.chat.options import Options
from qwenlet.chat.reply import Reply
from qwenlet.checkpoint.vision import NoVisionTower
from qwenlet.core.errors import DownloadError
from qwenlet.runtime.loaded import LoadedModel

FACT = "What is the capital of France?"
WEATHER = "What is the weather in Rome?"
PICTURE = "What is in the picture?"
WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the weather.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
            "required": ["city"],
        },
    },
}
GREEDY = Options(temperature=0, think=False, max_tokens=128)


@dataclass(frozen=True)
class QuestionResult:
    """A question, and what came of it."""

    question: str
    answer: str
    right: bool | None  # None if it could not be asked; `answer` then says why


def ask_known_questions(model: LoadedModel) -> dict[str, QuestionResult]:
    """A fact for any chat model, and for Qwen3.5 a tool call and an image too."""
    if model.facts.is_base:
        return {}
    answers = {"fact": _ask_fact(model)}
    if model.facts.config.architecture == "qwen35":
        answers["tool call"] = _ask_for_a_call(model)
        answers["picture"] = _ask_about_a_picture(model)
    return answers


def _reply(model: LoadedModel, messages: Messages, options: Options) -> Reply:
    return model.generate([model.prepare_chat(messages, options.over(GREEDY))])[0]


def _ask_fact(model: LoadedModel) -> QuestionResult:
    answer = _reply(model, FACT, Options()).content
    return QuestionResult(FACT, answer, "Paris" in answer)


def _ask_for_a_call(model: LoadedModel) -> QuestionResult:
    reply = _reply(model, WEATHER, Options(tools=[WEATHER_TOOL]))
    if not reply.tool_calls:
        return QuestionResult(WEATHER, reply.content, False)
    call = reply.tool_calls[0]
    right = call.name == "get_weather" and "Rom" in str(call.arguments.get("city"))
    return QuestionResult(WEATHER, f"{call.name}({call.arguments})", right)


def _ask_about_a_picture(model: LoadedModel) -> QuestionResult:
    image = Image.new("RGB", (128, 128), "white")
    ImageDraw.Draw(image).ellipse((10, 44, 50, 84), fill=(220, 30, 30))
    messages = [{"role": "user", "content": [{"type": "image", "image": image}, PICTURE]}]
    try:
        answer = _reply(model, messages, Options(image_tokens=16)).content
    except (NoVisionTower, DownloadError) as error:
        return QuestionResult(PICTURE, str(error), None)
    return QuestionResult(PICTURE, answer, "red" in answer.lower().replace("*", " ").replace(",", " ").split())
