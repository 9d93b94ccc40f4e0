"""The ways to name a model on a hub: a size, an alias, a repo, its address, or Ollama's spelling."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import unquote

from qwenlet.core.errors import RequestError

DEFAULT_MODEL = "4b"
SIZES = {"0.8b": "Q8_0", "2b": "Q8_0", "4b": "Q4_K_M", "9b": "Q4_K_M"}  # the small ones lose most at 4 bits
ALIASES = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "smollm3": "HuggingFaceTB/SmolLM3-3B"}
OLLAMA_ALIASES = {
    "smollm2:135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2:360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2:1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "smollm3:3b": "HuggingFaceTB/SmolLM3-3B",
    "all-minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "qwen3-embedding:0.6b": "Qwen/Qwen3-Embedding-0.6B",
    "qwen3-embedding:4b": "Qwen/Qwen3-Embedding-4B",
    "qwen3-embedding:8b": "Qwen/Qwen3-Embedding-8B",
}
OLLAMA_FAMILY = "qwen3.5"
OLLAMA_LARGE_SIZES = {"27b": "27B", "35b": "35B-A3B", "35b-a3b": "35B-A3B"}  # as the repos spell them
OLLAMA_NAME = re.compile(r"qwen3\.5(:(?P<size>[\d.]+b(-a\d+b)?)(-(?P<tag>[\w-]+))?)?")
OF_A_KNOWN_FAMILY = re.compile(r"(qwen3\.5|smollm[23]|qwen3-embedding|all-minilm):.*", re.IGNORECASE)
REPO_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# As a browser or Ollama writes it: of a repo, with or without a tag, or of one of its files.
ADDRESS = re.compile(
    r"(https?://)?(www\.)?(?P<host>hf\.co|huggingface\.co|modelscope\.(cn|ai))(/models)?"
    rf"/(?P<repo>{REPO_NAME.pattern})"
    r"(:(?P<tag>.+)|/(blob|resolve)/(main|master)/(?P<file>[^?]+\.gguf)(\?.*)?|(/tree/main|/files|/summary)?/?)",
    re.ASCII | re.IGNORECASE,
)


@dataclass(frozen=True)
class HubName:
    """What a name asks a hub for."""

    repos: tuple[str, ...]  # the first that has the model is taken
    tag: str = ""  # picks a GGUF file: its type, or its whole name
    source: str | None = None  # if the name says which hub
    size: str | None = None  # of Qwen3.5, if that is how it was named


def is_short_name(name: str) -> bool:
    """Whether a name is a size or an alias, which comes before a file or a folder that is called the same."""
    return name.lower().partition(":")[0] in SIZES or name.lower() in ALIASES


def is_url(name: str) -> bool:
    """Whether a name is an endpoint's address, as opposed to a model's name or its page on a hub."""
    return name.lower().startswith(("http://", "https://")) and not ADDRESS.match(name)


def split_spec(spec: str, allowed: Collection[str]) -> tuple[str, dict[str, str]]:
    """Returns the name in a text such as `4b,think=off`, and the settings that follow it."""
    name, *pairs = re.split(r",\s*(?=[\w-]+=)", spec)
    settings = {}
    for pair in pairs:
        key, _, value = pair.partition("=")
        key = key.replace("-", "_").lower()
        if key not in allowed:
            raise RequestError(f"{key}= cannot follow this model's name. These can: {', '.join(allowed)}.")
        settings[key] = value
    return name, settings


def name_key(name: str) -> str:
    """What all spellings of one name share: neither its case nor `:latest` matters."""
    return name.lower().removesuffix(":latest")


def names_a_model(name: str) -> bool:
    """Whether a name means a particular model to qwenlet, as `qwen3.5:9b` does and `gpt-4o` does not."""
    return bool(read_name(name) or OF_A_KNOWN_FAMILY.fullmatch(name))


def read_name(name: str) -> HubName | None:
    """What a name means on a hub, or None if it can only be a path."""
    name = re.sub(r":latest$", "", name, flags=re.IGNORECASE)
    alias = (ALIASES | OLLAMA_ALIASES).get(name.lower())
    if alias:
        return HubName((alias,))
    ollama = OLLAMA_NAME.fullmatch(name.lower())
    if ollama:
        return _of_size(ollama["size"] or DEFAULT_MODEL, (ollama["tag"] or "").upper())
    address = ADDRESS.fullmatch(name)
    if address:
        source = "modelscope" if address["host"].lower().startswith("modelscope") else "huggingface"
        return HubName((address["repo"],), address["tag"] or unquote(address["file"] or ""), source)
    repo, _, tag = name.partition(":")
    if repo.lower() in SIZES:
        return _of_size(repo.lower(), tag)
    if REPO_NAME.fullmatch(repo) and not repo.lower().endswith((".gguf", ".safetensors")):
        return HubName((repo,), tag)
    return None


def gguf_repos(size: str) -> tuple[str, str]:
    """Where a size of Qwen3.5 is published as GGUF: with its MTP head, and without."""
    spelled = OLLAMA_LARGE_SIZES.get(size, size.upper())
    return f"unsloth/Qwen3.5-{spelled}-MTP-GGUF", f"unsloth/Qwen3.5-{spelled}-GGUF"


def release_repo(size: str) -> str:
    """Where a size of Qwen3.5 is published as safetensors."""
    return f"Qwen/Qwen3.5-{OLLAMA_LARGE_SIZES.get(size, size.upper())}"


def _of_size(size: str, tag: str) -> HubName | None:
    if size not in SIZES and size not in OLLAMA_LARGE_SIZES:
        return None
    return HubName(gguf_repos(size), tag, size=size)
