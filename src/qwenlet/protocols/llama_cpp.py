"""The routes of llama.cpp's server that editors and other clients use: /infill, /props, /tokenize and /detokenize."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated

from qwenlet.chat.prepared import PreparedRequest
from qwenlet.chat.prompt import Prompt
from qwenlet.chat.reply import Event, Reply, TokenChance
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.validation import Between
from qwenlet.protocols.bodies import Body, ExchangeBody, Many, Unsupported, at_most
from qwenlet.protocols.exchange import Exchange, ServedModel
from qwenlet.protocols.fill import ContextFile, ending_with_the_middle, fill_prompt
from qwenlet.protocols.limits import MAX_PARTS, MAX_PIECES
from qwenlet.protocols.openai.chat import ChatCompletionBody, translate
from qwenlet.protocols.options import SharedOptions, first_given
from qwenlet.protocols.wire import logprob_entries, remarks, server_sent, timings
from qwenlet.runtime.loaded import require_token_ids


class InfillBody(SharedOptions, ExchangeBody):
    NO_EFFECT = SharedOptions.NO_EFFECT | {"cache_prompt", "id_slot", "n_cache_reuse", "n_keep"}
    UNSUPPORTED = {
        **SharedOptions.UNSUPPORTED,
        "n_cmpl": Unsupported("Send a request for each completion.", off=(1,)),
        "post_sampling_probs": Unsupported("n_probs reports the logprobs before sampling."),
    }

    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: Annotated[Many[ContextFile], at_most(MAX_PARTS)] = []
    prompt: str = ""  # the start of the middle
    n_predict: int | None = None  # 0 only fills the cache, and -1 sets no limit
    max_tokens: int | None = None
    n_indent: Annotated[int, Between(0, 10_000)] = 0
    n_probs: int = 0
    json_schema: Json | None = None
    response_fields: Annotated[Many[str], at_most(64)] = []


class IndentLimit:
    """Ends a text before its first line that is indented less than asked. The cursor's own line does not count."""

    def __init__(self, width: int) -> None:
        self.reached = False
        self._width = width
        self._held = ""  # line breaks and indentation, until it is known what follows them

    def feed(self, text: str) -> str:
        """The part of this text that may be shown now."""
        if not self._width:
            return text
        if self.reached:
            return ""
        text = self._held + text
        shallow_line = re.search(rf"\n[ \t]{{0,{self._width - 1}}}\S", text)
        self.reached = shallow_line is not None
        if shallow_line:
            self._held = ""
            return text[: shallow_line.start()]
        open_line = re.search(r"\n[ \t]*\Z", text)
        shown = open_line.start() if open_line else len(text)
        self._held = text[shown:]
        return text[:shown]

    def rest(self) -> str:
        """What was held back when the text ended."""
        return self._held


class InfillExchange(Exchange):
    """POST /infill, which editors call to complete code at the cursor."""

    body_type = InfillBody
    body: InfillBody

    def __init__(self, served: ServedModel, body: Json) -> None:
        super().__init__(served, body)
        self._indent = IndentLimit(self.body.n_indent)

    def prepare(self) -> list[PreparedRequest]:
        body = self.body
        model = self.served.model
        limit = first_given(body.n_predict, body.max_tokens)
        options = self.served.options(
            **body.shared_options(),
            max_tokens=limit if limit and limit > 0 else None,
            logprobs=body.n_probs or None,
            schema=body.json_schema,
        )
        prompt = fill_prompt(model, body.input_prefix, body.input_suffix, body.prompt, body.input_extra)
        prepared = ending_with_the_middle(model, model.prepare_completion(prompt, options))
        if limit == 0:
            return [replace(prepared, max_tokens=0)]
        return [prepared]

    def whole(self, replies: Sequence[Reply]) -> Json:
        reply = replies[0]
        return self._last(reply, self._indent.feed(reply.content), reply.logprobs)

    def chunks(self, index: int, event: Event) -> Iterator[str]:
        if event.reply:
            yield server_sent(self._last(event.reply, "", event.logprobs))
        else:
            yield server_sent(self._piece(self._indent.feed(event.text), event.logprobs) | {"stop": False})

    def _piece(self, text: str, chances: Sequence[TokenChance]) -> Json:
        piece: Json = {"index": 0, "content": text}
        if self.body.n_probs:
            entries = logprob_entries(self.served.model.tokenizer, chances)
            piece["completion_probabilities"] = [
                entry | {"id": chance.token} for entry, chance in zip(entries, chances)
            ]
        return piece

    def _last(self, reply: Reply, text: str, chances: Sequence[TokenChance]) -> Json:
        usage = reply.usage
        stop_type = self._stop_type(reply)
        answer = self._piece(text + self._indent.rest(), chances) | {
            "stop": True,
            "stop_type": stop_type,
            "stopping_word": reply.stop if stop_type == "word" else "",
            "model": self.model_name,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "tokens_predicted": usage.completion_tokens,
            "truncated": usage.prompt_tokens + usage.completion_tokens >= self.served.model.facts.context,
            "timings": timings(usage),
        }
        if self.body.response_fields:
            answer = _selected(answer, self.body.response_fields)
        return answer | remarks(reply) | self._notices_field([reply])

    def _stop_type(self, reply: Reply) -> str:
        if self._indent.reached or reply.finish_reason == "length":
            return "limit"
        if reply.finish_reason == "invalid":
            return "invalid"
        return "word" if reply.stop else "eos"


def _selected(answer: Json, paths: Sequence[str]) -> Json:
    """The fields with these paths, such as `timings/prompt_n`. Those that do not exist are left out."""
    fields = answer | {f"timings/{name}": value for name, value in answer["timings"].items()}
    return {path: fields[path] for path in paths if path in fields}


def props(served: ServedModel) -> Json:
    """GET /props."""
    facts = served.model.facts
    sampling = served.model.prepare_completion(Prompt([0], raw=True), served.defaults).sampling
    params = sampling.model_dump(exclude={"logit_bias", "seed"})
    params["repeat_penalty"] = sampling.repetition_penalty
    params["n_predict"] = served.defaults.max_tokens or -1
    return {
        "default_generation_settings": {"n_ctx": facts.context, "params": params},
        "model_alias": served.name,
        "model_path": served.name,  # clients show it, and the real path is none of their business
        "modalities": {"vision": facts.config.architecture == "qwen35", "audio": False},
        "build_info": "qwenlet",
        "is_sleeping": False,
    }


class TokenizeBody(Body):
    content: str = ""
    prompt: str = ""
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Body):
    tokens: Many[int] = []


def tokenize(served: ServedModel, body: Json) -> Json:
    """The tokens of a text, or of the prompt for a chat completion's body, under llama.cpp's and vLLM's names."""
    model = served.model
    fields = TokenizeBody.read(body)
    if "messages" in body:
        chat = translate(served, ChatCompletionBody.read(body))
        ids = model.prompt(chat.messages, chat.options).ids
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
    require_token_ids(ids, tokenizer.num_tokens)
    text = tokenizer.decode(ids)
    return {"content": text, "prompt": text}
