"""Which function or exchange answers each route that needs a model."""

from collections.abc import Callable

from qwenlet.core.json import Json
from qwenlet.protocols import anthropic, ollama, openai_chat, openai_completions, openai_responses, tokens
from qwenlet.protocols.exchange import Exchange, Served
from qwenlet.protocols.history import History

# POST, answered by generating.
GENERATING: dict[str, type[Exchange]] = {
    "/v1/chat/completions": openai_chat.ChatCompletion,
    "/v1/completions": openai_completions.Completion,
    "/v1/responses": openai_responses.Responses,
    "/v1/messages": anthropic.Messages,
    "/api/chat": ollama.Chat,
    "/api/generate": ollama.Generate,
}

# POST, answered on a worker thread from the model and the body.
POSTS: dict[str, Callable[[Served, Json], Json]] = {
    "/v1/messages/count_tokens": anthropic.count_tokens,
    "/api/show": ollama.show,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}

# GET, answered from the model.
GETS: dict[str, Callable[[Served], Json]] = {}

# By method and path, answered from the history and the path's `{id}`. They need no model.
ITEM_ROUTES: dict[tuple[str, str], Callable[[History, str], Json]] = {}
