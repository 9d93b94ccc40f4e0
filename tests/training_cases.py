"""Conversations that the tests of training share."""

from helpers import DATA

ONE = "--threads", "1"
FACTS = {
    "Who keeps the mill?": "Emma keeps the mill.",
    "Where is the key?": "It is under the grass.",
    "Who has the horse?": "Bob has it.",
}
PICTURE, SEEN = DATA / "media/red-left.png", "A red disc at the left."
LOOKING = [{"type": "image", "image": str(PICTURE)}, {"type": "text", "text": "What is in the picture?"}]


def chat(question, answer, **more):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer, **more}]


CALL = {"function": {"name": "get_weather", "arguments": {"city": "Oslo", "days": 2}}}
LOOP = [
    *chat("Hi", "Hello!", reasoning_content="A greeting."),
    *chat("Weather?", "", reasoning_content="I need the tool.", tool_calls=[CALL]),
    {"role": "tool", "content": "sunny"},
    {"role": "assistant", "content": "It is sunny."},
]
