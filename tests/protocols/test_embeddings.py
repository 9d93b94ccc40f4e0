"""Embeddings and reranking, through a real server and the real clients."""

import httpx
import numpy as np
import ollama
import openai
import pytest
from embedders import MINILM, RERANKER, downloaded
from helpers import serving
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

import qwenlet

TEXTS = ["A red kite circles over the hill.", "The soup is hot."]
LONG = "word " * 300


@pytest.fixture(scope="module")
def url():
    with serving("-m", downloaded(MINILM), "-m", downloaded(RERANKER), "--threads", 1) as server:
        yield server.url


@pytest.fixture(scope="module")
def expected():
    with qwenlet.load_embedder(downloaded(MINILM), threads=1) as embedder:
        return embedder.embed(TEXTS)


def post(url, route, **body):
    return httpx.post(url + route, json=body, timeout=240)


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])  # the client asks for base64 by itself
def test_openai(url, expected, encoding):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    reply = client.embeddings.create(model="all-minilm", input=TEXTS, **encoding)
    np.testing.assert_array_equal([item.embedding for item in reply.data], expected)
    assert reply.usage.prompt_tokens == 10 + 7
    [short] = client.embeddings.create(model="all-minilm", input=TEXTS[0], dimensions=8, **encoding).data
    np.testing.assert_allclose(short.embedding, expected[0, :8] / np.linalg.norm(expected[0, :8]), atol=1e-6)


def test_ollama(url, expected):
    client = ollama.Client(url)
    np.testing.assert_array_equal(client.embed("all-minilm", TEXTS).embeddings, expected)
    np.testing.assert_array_equal(client.embeddings("all-minilm", TEXTS[1]).embedding, expected[1])
    assert client.embed("all-minilm").embeddings == []


def test_a_long_input_is_refused_or_cut_with_a_notice(url):
    assert "302 tokens" in post(url, "/v1/embeddings", input=LONG).json()["error"]["message"]
    assert "302 tokens" in post(url, "/api/embed", input=LONG, truncate=False).json()["error"]
    for reply in (post(url, "/api/embed", input=LONG), post(url, "/v1/embeddings", input=LONG, truncate=True)):
        assert "Input 0 was cut" in reply.json()["notices"][0]


def test_an_unknown_field_gets_a_notice(url):
    assert "late_chunking" in post(url, "/v1/embeddings", input="a", late_chunking=True).json()["notices"][0]


def test_rerank(url):
    documents = [TEXTS[1], {"text": TEXTS[0]}, "Tax is due in May."]
    reply = post(url, "/v1/rerank", query="Where is the kite?", documents=documents, top_n=2, return_documents=True)
    best, second = reply.json()["results"]
    assert (best["index"], best["document"]) == (1, {"text": TEXTS[0]})
    assert 1 > best["relevance_score"] > 100 * second["relevance_score"] > 0


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/v1/embeddings", {"input": [[64, 2579]]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": [64, 2579]}, "token ids"),
        ("/v1/embeddings", {"input": []}, "empty list"),
        ("/v1/embeddings", {"input": {"text": "a"}}, "string or a list of strings"),
        ("/v1/embeddings", {"input": ["a"] * 20000}, "16,384"),
        ("/v1/embeddings", {"input": "a", "dimensions": 1536}, "from 1 to 384"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "input_type": "image"}, "input_type must be"),
        ("/api/embeddings", {"input": "a"}, "/api/embed"),
        ("/v1/rerank", {"query": "a"}, "documents"),
        ("/v1/rerank", {"query": "a", "documents": [{"title": "b", "text": "c"}]}, "other fields"),
    ],
)
def test_bad_requests(url, route, body, words):
    reply = post(url, route, **body)
    assert reply.status_code == 400
    assert words in reply.text


def test_a_langchain_retrieval_chain(url):
    """The tiny model knows only its own sentences, so the retrieved text is one of them."""
    connection = {"base_url": f"{url}/v1", "api_key": "none"}
    embeddings = OpenAIEmbeddings(model="all-minilm", check_embedding_ctx_length=False, **connection)
    store = InMemoryVectorStore.from_texts([*TEXTS, "What is the capital of France?"], embeddings)
    chain = (
        store.as_retriever(search_kwargs={"k": 1})
        | (lambda found: {"context": found[0].page_content})
        | ChatPromptTemplate([("user", "{context}")])
        | ChatOpenAI(model="any", temperature=0, reasoning_effort="none", **connection)
        | StrOutputParser()
    )
    assert "Paris" in chain.invoke("Which city governs the French?")
