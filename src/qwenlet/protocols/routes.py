"""Which function or exchange answers each route that needs a model or the stored responses."""

from collections.abc import Callable

from qwenlet.core.json import Json
from qwenlet.protocols.anthropic import MessagesExchange, count_tokens
from qwenlet.protocols.exchange import Exchange, ServedModel
from qwenlet.protocols.history import ResponseStore
from qwenlet.protocols.llama_cpp import InfillExchange, detokenize, props, tokenize
from qwenlet.protocols.ollama import OllamaChatExchange, OllamaGenerateExchange
from qwenlet.protocols.openai.chat import ChatCompletionExchange
from qwenlet.protocols.openai.completions import CompletionExchange
from qwenlet.protocols.openai.responses import ResponsesExchange

# POST, answered by generating. OpenAI's routes also work for a base URL without /v1.
GENERATING: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatCompletionExchange,
    "/v1/completions": CompletionExchange,
    "/v1/responses": ResponsesExchange,
    "/v1/messages": MessagesExchange,
    "/chat/completions": ChatCompletionExchange,
    "/completions": CompletionExchange,
    "/responses": ResponsesExchange,
    "/api/chat": OllamaChatExchange,
    "/api/generate": OllamaGenerateExchange,
    "/infill": InfillExchange,
}

# POST, answered on a worker thread from the model and the body.
POSTS: dict[str, Callable[[ServedModel, Json], Json]] = {
    "/v1/messages/count_tokens": count_tokens,
    "/tokenize": tokenize,
    "/detokenize": detokenize,
}

# GET, answered from the model.
GETS: dict[str, Callable[[ServedModel], Json]] = {"/props": props}

# By method and path, answered from the history and the path's `{id}`. They need no model.
ITEM_ROUTES: dict[tuple[str, str], Callable[[ResponseStore, str], Json]] = {
    ("GET", "/v1/responses/{id}"): ResponseStore.fetch,
    ("DELETE", "/v1/responses/{id}"): ResponseStore.delete,
    ("GET", "/responses/{id}"): ResponseStore.fetch,
    ("DELETE", "/responses/{id}"): ResponseStore.delete,
}
