import json
import re

import pytest

from qwenlet.jobs.answering.local import LocalAnswerer
from qwenlet.jobs.tasks import Answer


@pytest.fixture
def script(monkeypatch):
    """Returns a function that makes the local model answer with `reply(document, prompt)`. It returns the prompts."""

    def use(reply):
        prompts = []

        def answer(_, task):
            content = task.messages[-1]["content"]
            prompts.append(content if isinstance(content, str) else "".join(part.get("text", "") for part in content))
            document = re.search(r"<document>\n(.*)\n</document>", prompts[-1], re.DOTALL)
            value = reply(document[1] if document else prompts[-1], prompts[-1])
            if isinstance(value, Answer):
                return value
            return Answer(json.dumps(_completed(value, task.options.answer_schema)), finish_reason="stop")

        monkeypatch.setattr(LocalAnswerer, "answer", answer)
        return prompts

    return use


def _completed(value, schema):
    """Leaves out what is not asked for, and adds nulls for the rest, as a grammar would."""
    if "properties" in schema:
        return {name: _completed((value or {}).get(name), inner) for name, inner in schema["properties"].items()}
    return [_completed(item, schema["items"]) for item in value or ()] if "items" in schema else value
