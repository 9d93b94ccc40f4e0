import anthropic
import openai
import pytest

from qwenlet.chat.options import Options
from qwenlet.protocols.exchange import ServedModel
from qwenlet.protocols.history import ResponseStore
from qwenlet.protocols.routes import GENERATING


@pytest.fixture
def gpt(url):
    """OpenAI's client, which checks every field of an answer against its types."""
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, _strict_response_validation=True)


@pytest.fixture
def claude(url):
    return anthropic.Anthropic(base_url=url, api_key="none", max_retries=0, _strict_response_validation=True)


@pytest.fixture
def served(tiny):
    return ServedModel("tiny", tiny._loaded, Options(), ResponseStore())


@pytest.fixture
def prepare(served):
    """Gives the request that a body becomes, without a server."""
    return lambda route, body: GENERATING[route](served, body).prepare()[0]


@pytest.fixture
def prompt_for(prepare, tiny):
    """Gives the text of the prompt that a body becomes."""
    return lambda route, body: tiny.detokenize(prepare(route, body).prompt.ids)
