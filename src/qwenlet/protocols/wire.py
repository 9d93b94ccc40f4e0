"""What the answers of every API share: framing, the fields that qwenlet adds, and logprobs."""

import json
import math
from collections.abc import Sequence

from qwenlet.chat.reply import Reply, TokenChance, ToolCall, Usage
from qwenlet.checkpoint.tokenizer import Tokenizer
from qwenlet.core.json import Json

IMPOSSIBLE = -9999.0  # OpenAI's logprob for a token that cannot occur, since JSON has no infinity


def json_line(data: Json) -> str:
    """One line of newline-delimited JSON."""
    return json.dumps(data, allow_nan=False) + "\n"


def server_sent(data: Json) -> str:
    """One server-sent event."""
    return f"data: {json_line(data)}\n"


def named_event(data: Json) -> str:
    """One server-sent event, named for its data's type."""
    return f"event: {data['type']}\n{server_sent(data)}"


def arguments_text(call: ToolCall) -> str:
    """A call's arguments as the JSON text that a stream would have spelled."""
    return json.dumps(call.arguments, ensure_ascii=False)


def remarks(reply: Reply) -> Json:
    """The fields that say why a reply was cut or failed its schema, when they apply."""
    fields = {"thinking_cut": reply.thinking_cut, "answer_cut": reply.answer_cut, "schema_error": reply.schema_error}
    return {name: value for name, value in fields.items() if value}


def notices_field(*notices: str | None) -> Json:
    """The `notices` of an answer, if there are any."""
    said = list(dict.fromkeys(filter(None, notices)))
    return {"notices": said} if said else {}


def timings(usage: Usage) -> Json:
    """The counts and speeds of a reply, under llama.cpp's names."""
    num_prefilled = usage.prompt_tokens - usage.cached_tokens
    num_decoded = usage.completion_tokens - 1  # the prefill gives the first token
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": num_prefilled,
        "prompt_ms": 1000 * usage.prompt_seconds,
        "prompt_per_second": num_prefilled / usage.prompt_seconds if usage.prompt_seconds else 0,
        "predicted_n": usage.completion_tokens,
        "predicted_ms": 1000 * usage.completion_seconds,
        "predicted_per_second": num_decoded / usage.completion_seconds if usage.completion_seconds else 0,
    }


def finite(logprob: float) -> float:
    """A logprob that JSON can carry."""
    return logprob if math.isfinite(logprob) else IMPOSSIBLE


def spelled(tokenizer: Tokenizer, chance: TokenChance) -> bytes:
    """A token's bytes, without those that a stop string took."""
    return tokenizer.token_bytes(chance.token)[: chance.kept_bytes]


def logprob_entries(tokenizer: Tokenizer, chances: Sequence[TokenChance]) -> list[Json]:
    """Logprobs in the shape that chat completions, Responses and Ollama share."""

    def entry(spelling: bytes, logprob: float) -> Json:
        return {"token": spelling.decode(errors="replace"), "logprob": finite(logprob), "bytes": list(spelling)}

    entries = []
    for chance in chances:
        alternatives = [entry(tokenizer.token_bytes(token), logprob) for token, logprob in chance.top]
        entries.append(entry(spelled(tokenizer, chance), chance.logprob) | {"top_logprobs": alternatives})
    return entries
