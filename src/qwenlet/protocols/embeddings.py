"""Embeddings in OpenAI's and Ollama's APIs, and reranking in the shape that Cohere, Jina, vLLM and llama.cpp share."""

import base64
import time
import uuid
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, StrictBool

from qwenlet.checkpoint.embedder import TextKind
from qwenlet.core.errors import RequestError
from qwenlet.core.json import Json
from qwenlet.core.report import notice
from qwenlet.core.tensors import Floats
from qwenlet.core.validation import Between, Must
from qwenlet.protocols.bodies import AccountedBody, Unsupported
from qwenlet.protocols.wire import notices_field
from qwenlet.runtime.embedder import Embeddings, LoadedEmbedder

MAX_INPUTS = 16384  # eight times OpenAI's limit

# The words that hosted APIs use for the two sides of a search. Their other tasks are symmetric.
INPUT_TYPES: dict[str, TextKind | None] = {
    "query": "query",
    "search_query": "query",
    "document": "document",
    "search_document": "document",
    "passage": "document",
    "classification": None,
    "clustering": None,
}


def _texts(given: object) -> list[str]:
    items: list[Any] = given if isinstance(given, list) else [given]
    if len(items) > MAX_INPUTS:
        raise RequestError(
            f"There are {len(items):,} texts, and a request may have {MAX_INPUTS:,}. Send fewer at once."
        )
    if isinstance(given, list) and any(isinstance(item, int | list) for item in items):
        raise RequestError(
            "The input is token ids, which mean nothing without the tokenizer that made them. Send text: in "
            "LangChain, use OpenAIEmbeddings(check_embedding_ctx_length=False)."
        )
    if not all(isinstance(item, str) for item in items):
        raise RequestError("The input must be a string or a list of strings.")
    return items


def _documents(given: object) -> list[str]:
    """A document is a string, or an object whose only field is `text`."""
    if not isinstance(given, list):
        raise RequestError("documents must be a list of strings.")
    texts = [item["text"] if isinstance(item, dict) and list(item) == ["text"] else item for item in given]
    if not all(isinstance(text, str) for text in texts):
        raise RequestError('Each document must be a string or {"text": ...}. Join any other fields into its text.')
    return _texts(texts)


def _text_kind(given: object) -> TextKind | None:
    if not isinstance(given, str) or given not in INPUT_TYPES:
        raise RequestError(f"input_type must be one of {', '.join(INPUT_TYPES)}, not {given!r:.40}.")
    return INPUT_TYPES[given]


Texts = Annotated[list[str], BeforeValidator(_texts)]
Switch = Annotated[StrictBool, Must("true or false")]


class EmbeddingBody(AccountedBody):
    NO_EFFECT = frozenset({"model", "user", "keep_alive", "options"})  # the server reads the first and the third
    UNSUPPORTED = {"truncate_prompt_tokens": Unsupported("Set truncate to true, which cuts at the model's length.")}

    dimensions: Annotated[int, Between(1)] | None = None
    input_type: Annotated[TextKind | None, BeforeValidator(_text_kind)] = None
    truncate: Switch = False

    def run(self, embedder: LoadedEmbedder, texts: list[str]) -> tuple[Embeddings, Json]:
        """The embeddings, and the answer's `notices`."""
        embeddings = embedder.embed(texts, self.input_type, self.dimensions, self.truncate)
        if embeddings.notice:
            notice("%s", embeddings.notice)
        return embeddings, notices_field(embeddings.notice, *self.notices())


class OpenAiEmbeddingsBody(EmbeddingBody):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"


class OllamaEmbedBody(EmbeddingBody):
    input: Texts = []
    truncate: Switch = True


class OllamaEmbeddingsBody(EmbeddingBody):
    UNSUPPORTED = {"input": Unsupported("This route takes one prompt; send input to /api/embed.")}

    prompt: str = ""
    truncate: Switch = True


class RerankBody(AccountedBody):
    NO_EFFECT = frozenset({"model", "user", "keep_alive"})
    UNSUPPORTED = {"rank_fields": Unsupported("Join the fields into each document's text.", off=(["text"],))}

    query: str
    documents: Annotated[list[str], BeforeValidator(_documents)]
    top_n: Annotated[int, Between(0)] = 0  # all of them
    top_k: Annotated[int, Between(0)] = 0  # Voyage's name for it
    return_documents: Switch = False


def _encoded(vector: Floats, encoding_format: str) -> object:
    if encoding_format == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return vector  # as a list it takes eight times the memory


def openai_embeddings(embedder: LoadedEmbedder, name: str, body: Json) -> Json:
    """POST /v1/embeddings."""
    fields = OpenAiEmbeddingsBody.read(body)
    if not fields.input:
        raise RequestError("The input is an empty list. Give at least one text.")
    embeddings, notices = fields.run(embedder, fields.input)
    data = [
        {"object": "embedding", "index": index, "embedding": _encoded(vector, fields.encoding_format)}
        for index, vector in enumerate(embeddings.vectors)
    ]
    usage = {"prompt_tokens": embeddings.num_tokens, "total_tokens": embeddings.num_tokens}
    return {"object": "list", "model": name, "data": data, "usage": usage, **notices}


def ollama_embed(embedder: LoadedEmbedder, name: str, body: Json) -> Json:
    """POST /api/embed. With no input, it only loads the model."""
    start = time.perf_counter_ns()
    fields = OllamaEmbedBody.read(body)
    embeddings, notices = fields.run(embedder, fields.input if body.get("input") else [])
    return {
        "model": name,
        "embeddings": list(embeddings.vectors),
        "total_duration": time.perf_counter_ns() - start,
        "load_duration": 0,
        "prompt_eval_count": embeddings.num_tokens,
        **notices,
    }


def ollama_embeddings(embedder: LoadedEmbedder, name: str, body: Json) -> Json:
    """POST /api/embeddings. With no prompt, it only loads the model."""
    fields = OllamaEmbeddingsBody.read(body)
    embeddings, notices = fields.run(embedder, [fields.prompt] if fields.prompt else [])
    return {"embedding": embeddings.vectors.ravel().tolist(), **notices}


def rerank(embedder: LoadedEmbedder, name: str, body: Json) -> Json:
    """POST /v1/rerank. The results are sorted, best first."""
    fields = RerankBody.read(body)
    scores = embedder.rerank(fields.query, fields.documents)
    order = np.argsort(-scores.values, kind="stable").tolist()
    results = []
    for index in order[: fields.top_n or fields.top_k or None]:
        result: Json = {"index": index, "relevance_score": float(scores.values[index])}
        if fields.return_documents:
            result["document"] = {"text": fields.documents[index]}
        results.append(result)
    usage = {"prompt_tokens": scores.num_tokens, "total_tokens": scores.num_tokens}
    reply = {"id": f"rerank-{uuid.uuid4().hex}", "object": "list", "model": name, "results": results, "usage": usage}
    return reply | notices_field(*fields.notices())


EmbedderRoute = Callable[[LoadedEmbedder, str, Json], Json]

# POST, answered on a worker thread from the model, its name and the body.
EMBEDDING: dict[str, EmbedderRoute] = {
    "/v1/embeddings": openai_embeddings,
    "/embeddings": openai_embeddings,
    "/api/embed": ollama_embed,
    "/api/embeddings": ollama_embeddings,
}
RERANKING: dict[str, EmbedderRoute] = {
    "/v1/rerank": rerank,
    "/v2/rerank": rerank,
    "/rerank": rerank,
}
