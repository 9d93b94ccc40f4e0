"""/tokenize and /detokenize, with both llama.cpp's and vLLM's field names."""

from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.protocols.bodies import Body, Many
from qwenlet.protocols.exchange import ServedModel
from qwenlet.protocols.limits import MAX_PIECES
from qwenlet.protocols.openai_chat.body import ChatBody
from qwenlet.protocols.openai_chat.request import translate


class TokenizeBody(Body):
    content: str = ""
    prompt: str = ""
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Body):
    tokens: Many[int] = []


def tokenize(served: ServedModel, body: Json) -> Json:
    """The tokens of a text, or of the prompt for a chat completion's body."""
    model = served.model
    fields = TokenizeBody.read(body)
    if "messages" in body:
        request = translate(served, ChatBody.read(body))
        ids = model.prompt(request.messages, request.options).ids
    elif fields.parse_special:
        ids = model.encode(fields.content or fields.prompt)
    else:
        ids = model.encode_text(fields.content or fields.prompt)
    tokens = _pieces(served, ids) if fields.with_pieces else ids
    return {"tokens": tokens, "count": len(ids), "max_model_len": model.facts.context}


def _pieces(served: ServedModel, ids: list[int]) -> list[Json]:
    """Each token with its text, or with its bytes if it is a part of a character."""
    if len(ids) > MAX_PIECES:
        raise RequestError(f"with_pieces takes at most {MAX_PIECES:,} tokens. Split the text.")
    pieces: list[Json] = []
    for token in ids:
        spelling = served.model.tokenizer.token_bytes(token)
        try:
            pieces.append({"id": token, "piece": spelling.decode()})
        except UnicodeDecodeError:
            pieces.append({"id": token, "piece": list(spelling)})
    return pieces


def detokenize(served: ServedModel, body: Json) -> Json:
    """The text of token ids."""
    ids = DetokenizeBody.read(body).tokens
    tokenizer = served.model.tokenizer
    if not all(0 <= token < tokenizer.num_tokens for token in ids):
        raise RequestError(f"Token ids must be from 0 to {tokenizer.num_tokens - 1}.")
    text = tokenizer.decode(ids)
    return {"content": text, "prompt": text}
