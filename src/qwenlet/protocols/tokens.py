"""/tokenize and /detokenize, with both llama.cpp's and vLLM's field names."""

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.protocols.exchange import Body, Served
from qwenlet.protocols.openai_chat import ChatBody


class TokenBody(Body):
    content: str = ""
    prompt: str = ""
    tokens: list[int] = []


def tokenize(served: Served, body: Json) -> Json:
    if "messages" in body:
        chat = ChatBody.model_validate(body)
        ids = served.model.prompt(chat.messages, chat.options(served)).ids
    else:
        fields = TokenBody.model_validate(body)
        ids = served.model.encode(fields.content or fields.prompt)
    return {"tokens": ids, "count": len(ids), "max_model_len": served.model.facts.context}


def detokenize(served: Served, body: Json) -> Json:
    ids, tokenizer = TokenBody.model_validate(body).tokens, served.model.tokenizer
    if not all(0 <= token < tokenizer.num_tokens for token in ids):
        raise RequestError(f"Token ids must be from 0 to {tokenizer.num_tokens - 1}.")
    return dict.fromkeys(("content", "prompt"), tokenizer.decode(ids))
