"""Which exchange answers each route that generates."""

from qwenlet.protocols import anthropic, ollama, openai_chat, openai_completions, openai_responses
from qwenlet.protocols.exchange import Exchange

GENERATING: dict[str, type[Exchange]] = {
    "/v1/chat/completions": openai_chat.ChatCompletion,
    "/v1/completions": openai_completions.Completion,
    "/v1/responses": openai_responses.Responses,
    "/v1/messages": anthropic.Messages,
    "/api/chat": ollama.Chat,
    "/api/generate": ollama.Generate,
}
