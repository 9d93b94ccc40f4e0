"""Which function or exchange answers each route that needs a model or the stored responses."""

from collections.abc import Callable

from qwenlet.core.json import Json
from qwenlet.protocols.anthropic.reply import Messages, count_tokens
from qwenlet.protocols.exchange import Exchange, ServedModel
from qwenlet.protocols.history import ResponseStore
from qwenlet.protocols.llama_cpp.infill import Infill
from qwenlet.protocols.llama_cpp.props import props
from qwenlet.protocols.llama_cpp.tokens import detokenize, tokenize
from qwenlet.protocols.ollama.reply import Chat, Generate
from qwenlet.protocols.openai_chat.reply import ChatCompletion
from qwenlet.protocols.openai_completions import Completion
from qwenlet.protocols.openai_responses.reply import Responses
from qwenlet.protocols.openai_responses.stored import delete_response, fetch_response

# POST, answered by generating. OpenAI's routes also work for a base URL without /v1.
GENERATING: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/chat/completions": ChatCompletion,
    "/completions": Completion,
    "/responses": Responses,
    "/api/chat": Chat,
    "/api/generate": Generate,
    "/infill": Infill,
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
    ("GET", "/v1/responses/{id}"): fetch_response,
    ("DELETE", "/v1/responses/{id}"): delete_response,
    ("GET", "/responses/{id}"): fetch_response,
    ("DELETE", "/responses/{id}"): delete_response,
}
