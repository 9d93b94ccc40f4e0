"""Which function or exchange answers each route that posts to a chat model."""

from collections.abc import Callable

from qwenlet.core.json import Json
from qwenlet.protocols.anthropic.messages import MessagesExchange, count_tokens
from qwenlet.protocols.exchange import Exchange, SchemaFailuresAsErrors, ServedModel
from qwenlet.protocols.llama_cpp import InfillExchange, detokenize, tokenize
from qwenlet.protocols.ollama import OllamaChatExchange, OllamaGenerateExchange
from qwenlet.protocols.openai.chat import ChatCompletionExchange
from qwenlet.protocols.openai.completions import CompletionExchange
from qwenlet.protocols.openai.responses import ResponsesExchange, count_input_tokens, refuse_compaction


def _with_schema_errors(exchange: type[Exchange]) -> type[Exchange]:
    """For an API that has no ending for a reply that fails its schema, as Responses and Anthropic's have."""
    return type(exchange.__name__, (SchemaFailuresAsErrors, exchange), {})


# POST, answered by generating. OpenAI's routes also work for a base URL without /v1.
GENERATING: dict[str, type[Exchange]] = {
    "/v1/chat/completions": _with_schema_errors(ChatCompletionExchange),
    "/v1/completions": _with_schema_errors(CompletionExchange),
    "/v1/responses": ResponsesExchange,
    "/v1/messages": MessagesExchange,
    "/chat/completions": _with_schema_errors(ChatCompletionExchange),
    "/completions": _with_schema_errors(CompletionExchange),
    "/responses": ResponsesExchange,
    "/api/chat": _with_schema_errors(OllamaChatExchange),
    "/api/generate": _with_schema_errors(OllamaGenerateExchange),
    "/infill": _with_schema_errors(InfillExchange),
}

# POST, answered on a worker thread from the model and the body.
POSTS: dict[str, Callable[[ServedModel, Json], Json]] = {
    "/v1/messages/count_tokens": count_tokens,
    "/v1/responses/input_tokens": count_input_tokens,
    "/v1/responses/compact": refuse_compaction,
    "/responses/input_tokens": count_input_tokens,
    "/responses/compact": refuse_compaction,
    "/tokenize": tokenize,
    "/detokenize": detokenize,
}
