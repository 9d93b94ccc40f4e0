"""OpenAI's chat completions."""

from qwenlet.protocols.openai_chat.reply import ChatCompletion as ChatCompletion
