"""Which function or exchange answers each route that posts to a chat model."""

from collections.abc import Callable

from qwenlet.core.json import Json
from qwenlet.protocols.anthropic import MessagesExchange, count_tokens
from qwenlet.protocols.exchange import Exchange, ServedModel
from qwenlet.protocols.llama_cpp import InfillExchange, detokenize, tokenize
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
