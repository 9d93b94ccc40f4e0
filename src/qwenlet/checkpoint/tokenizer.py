"""Text to tokens and back. Added tokens are split off here, so that a prompt can tell markup from a user quoting it."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers

from qwenlet.checkpoint.added_tokens import QUOTE, AddedTokens
from qwenlet.checkpoint.added_tokens import valid_text as valid_text
from qwenlet.checkpoint.bpe import PIECE_CHARS, Bpe
from qwenlet.core.errors import ModelError
from qwenlet.core.parallel import raise_if_cancelled
from qwenlet.core.tensors import Bytes

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?%s+|\p{N}%s| ?[^\s\p{L}%s\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPLIT_PATTERNS = {  # by GGUF's tokenizer.ggml.pre
    "qwen35": _WORDS % (r"[\p{L}\p{M}]", "", r"\p{M}"),
    "qwen2": _WORDS % (r"\p{L}", "", ""),
    "llama-bpe": _WORDS % (r"\p{L}", "{1,3}", ""),
    "smollm": r"\p{N}",  # and then GPT-2's pattern
}
END_TOKENS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|end_of_text|>")
# Latin, Greek, Cyrillic, Armenian and Hebrew, Arabic, Indic and Thai, Vietnamese, symbols, kana, Han, Hangul, the rest
SCRIPT_STARTS = (0xC2, 0xCE, 0xD0, 0xD4, 0xD8, 0xE0, 0xE1, 0xE2, 0xE3, 0xE4, 0xEA, 0xEE)
LEAD_BYTE = re.compile("[\xc2-\xf4]")  # of a character in UTF-8

# GGUF's token types
NORMAL = 1
CONTROL = 3
USER_DEFINED = 4
UNUSED = 5

# Byte-level vocabularies spell the unprintable bytes with the code points from 256 up.
_UNPRINTABLE = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
_TO_BYTES = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}

Piece = str | int  # plain text, or the id of an added token


class Tokenizer:
    """A model's vocabulary. Safe from any thread."""

    def __init__(
        self,
        bpe: Bpe,
        spellings: Sequence[str],
        added: Mapping[str, int],
        control: Iterable[str],
        bos: str | None,
        eos: str | None,
        end_ids: Iterable[int],
    ) -> None:
        """`added` has the tokens that are found by name, and `control` names those of them that are never text."""
        self.added = dict(added)
        self.bos = bos or ""
        self.eos = eos or ""
        self.control_ids = frozenset(added[name] for name in control)
        named_ends = [added[name] for name in (*END_TOKENS, self.eos) if name in added]
        self.end_ids = frozenset([*end_ids, *named_ends])
        self.num_tokens: int = max(len(spellings), max(added.values(), default=-1) + 1)  # later ids are padding
        self._bpe = bpe
        self._spellings = spellings
        self._added_text = {token: name for name, token in added.items()}
        self._added_names = AddedTokens(added)
        self._control_names = AddedTokens(control)

    @classmethod
    def from_json(
        cls,
        spec: dict[str, Any],
        more_added: Mapping[int, Any],
        bos: str | None,
        eos: str | None,
        end_ids: Iterable[int],
        qwen35: bool,
    ) -> "Tokenizer":
        """Reads a tokenizer.json. `more_added` has the added tokens of tokenizer_config.json, by id."""
        model = spec["model"]
        if model.get("type", "BPE") != "BPE" or "ByteLevel" not in json.dumps(spec["decoder"]):
            raise _unsupported(model.get("type"))
        splitter = _splitter_from_json(spec)
        if qwen35:  # copies saved through Qwen2Tokenizer carry that class's pattern, which is not this family's
            _set_splitting(splitter, "qwen35")
        spellings = [""] * len(model["vocab"])
        for spelling, token in model["vocab"].items():
            spellings[token] = spelling
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
        bpe = Bpe(splitter, model["vocab"], merges, bool(model.get("ignore_merges")))
        entries = [*spec["added_tokens"], *({"id": token} | entry for token, entry in more_added.items())]
        added = {entry["content"]: int(entry["id"]) for entry in entries}
        control = [entry["content"] for entry in entries if entry["special"]]
        return cls(bpe, spellings, added, control, bos, eos, end_ids)

    @classmethod
    def from_gguf(cls, metadata: Mapping[str, Any]) -> "Tokenizer":
        """Reads the `tokenizer.ggml.` keys of a GGUF file."""
        keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
        splitting = "qwen35" if metadata["general.architecture"].startswith("qwen35") else keys.get("pre")
        if splitting == "smaug-bpe":  # what llama.cpp's converter calls Llama 3's without a first token, as in SmolLM3
            splitting = "llama-bpe"
        if keys["model"] != "gpt2" or splitting not in SPLIT_PATTERNS:
            raise _unsupported(f"{keys['model']}, {splitting}")
        splitter = tokenizers.Tokenizer(tokenizers.models.BPE())
        _set_splitting(splitter, splitting)

        kinds = np.asarray(keys["token_type"])
        num_tokens = int(np.flatnonzero(kinds != UNUSED)[-1]) + 1
        tokens = keys["tokens"]
        bpe = Bpe(splitter, dict(zip(tokens, range(num_tokens))), keys["merges"], whole_words=splitting == "llama-bpe")
        added_ids = np.flatnonzero((kinds == CONTROL) | (kinds == USER_DEFINED)).tolist()
        added = {tokens[token]: token for token in added_ids}
        control = [name for name, token in added.items() if kinds[token] == CONTROL]
        bos = tokens[keys["bos_token_id"]] if "bos_token_id" in keys else None
        eos = tokens[keys["eos_token_id"]]
        end_ids = [int(keys[key]) for key in ("eos_token_id", "eot_token_id") if key in keys]
        return cls(bpe, tokens[:num_tokens], added, control, bos, eos, end_ids)

    def gguf_settings(self, vocab_size: int) -> dict[str, Any]:
        """What a GGUF file holds under `tokenizer.ggml.` for this tokenizer."""
        rules = json.loads(self._bpe.splitter.to_str())
        splitting = _name_of_splitting(json.dumps(rules["pre_tokenizer"]))
        tokens = list(self._spellings[:vocab_size])
        kinds = [NORMAL] * len(tokens)
        for token in range(len(tokens), vocab_size):
            tokens.append(f"[PAD{token}]")
            kinds.append(UNUSED)
        for name, token in self.added.items():
            if token < vocab_size:
                is_control = token in self.control_ids or name.startswith("<|")  # as llama.cpp's converter has it
                tokens[token] = name
                kinds[token] = CONTROL if is_control else USER_DEFINED
        settings: dict[str, Any] = {
            "model": "gpt2",
            "pre": splitting,
            "tokens": tokens,
            "token_type": kinds,
            "merges": list(self._bpe.merges),
            "add_bos_token": splitting == "llama-bpe",
        }
        if rules["normalizer"] == {"type": "NFC"}:
            settings["normalizer.nfc"] = True
        settings["eos_token_id"] = min(self.end_ids, default=0)
        for role, name in {"bos": self.bos, "eos": self.eos, "padding": "<|endoftext|>"}.items():
            if name in self.added:
                settings[f"{role}_token_id"] = self.added[name]
        return settings

    def same_words(self, other: "Tokenizer") -> bool:
        """Whether an id means the same to both. One may list more added tokens."""
        if self._plain_spellings() != other._plain_spellings():
            return False
        return all(other._added_text.get(token, name) == name for token, name in self._added_text.items())

    def build_index(self) -> None:
        """Indexes the whole vocabulary now, and not when a text first makes that worthwhile."""
        self._bpe.whole_encoder()

    def quote(self, text: str, markup: bool = False) -> str:
        """Marks the control tokens in a text, or with `markup` all added tokens, to be encoded as plain text."""
        names = self._added_names if markup else self._control_names
        return names.quote(text)

    def encode(self, text: str, stop_after: int = sys.maxsize) -> list[int]:
        """Tokenizes a text, in which the name of an added token is that token unless it is quoted.

        It works on a little at a time, can be cancelled, and gives up once it has more than `stop_after` tokens.
        """
        encoder = self._bpe.encoder_for(_plain(self._pieces(text)), len(text))
        ids: list[int] = []
        for batch in _batches(self._pieces(text)):
            encoded = iter(encoder(list(_plain(batch))))
            for piece in batch:
                ids += next(encoded) if isinstance(piece, str) else [piece]
            if len(ids) > stop_after:
                break
        return ids

    def encode_exactly(self, text: str) -> list[int]:
        """Tokens that spell just this text, with no control token. Empty if normalizing would change it."""
        ids = self.encode(self.quote(text).replace("think>", f"think{QUOTE}>"))
        return ids if self.decode(ids) == text else []

    def scripts(self) -> Bytes:
        """A small number per token that tells writing systems apart: 0 for ASCII, else by the first UTF-8 lead byte."""
        matches = map(LEAD_BYTE.search, self._spellings)
        lead_bytes = [ord(match[0]) if match else 0 for match in matches]
        return np.searchsorted(SCRIPT_STARTS, lead_bytes, side="right").astype(np.uint8)

    def token_bytes(self, token: int) -> bytes:
        """The bytes that a token stands for, which may be part of a character. Padding has none."""
        if token in self._added_text:
            return self._added_text[token].encode()
        if not 0 <= token < len(self._spellings):
            return b""
        return self._spellings[token].translate(_TO_BYTES).encode("latin-1", "replace")

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of some tokens. A character that is cut short becomes U+FFFD."""
        return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")

    def _plain_spellings(self) -> list[str]:
        return [spelling for token, spelling in enumerate(self._spellings) if token not in self._added_text]

    def _pieces(self, text: str) -> Iterator[Piece]:
        """A text as its added tokens, and short pieces of what lies between them, no longer quoted."""
        done = 0
        for match in self._added_names.find(text):
            yield from self._bpe.pieces(_unquoted(text[done : match.start()]))
            yield self.added[match[0]]
            done = match.end()
        yield from self._bpe.pieces(_unquoted(text[done:]))


def _unquoted(text: str) -> str:
    return valid_text(text.replace(QUOTE, ""))


def _plain(pieces: Iterable[Piece]) -> Iterator[str]:
    return (piece for piece in pieces if isinstance(piece, str))


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Joins short pieces into lists of about PIECE_CHARS, and stops between two lists if the work is cancelled."""
    batch: list[Piece] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece) if isinstance(piece, str) else 1
        if size >= PIECE_CHARS:
            yield batch
            raise_if_cancelled()
            batch = []
            size = 0
    yield batch


def _splitter_from_json(spec: Mapping[str, Any]) -> Any:
    """A Tokenizer with the file's normalizer and pre-tokenizer, and no vocabulary."""
    empty = {
        "normalizer": spec.get("normalizer"),
        "pre_tokenizer": spec.get("pre_tokenizer"),
        "model": {"type": "BPE", "vocab": {}, "merges": []},
    }
    try:
        return tokenizers.Tokenizer.from_str(json.dumps(empty))
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(error) from error


def _set_splitting(splitter: Any, name: str) -> None:
    pre_tokenizers = tokenizers.pre_tokenizers
    split = pre_tokenizers.Split(tokenizers.Regex(SPLIT_PATTERNS[name]), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name == "smollm")
    splitter.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    if name.startswith("qwen"):
        splitter.normalizer = tokenizers.normalizers.NFC()


def _name_of_splitting(pre_tokenizer: str) -> str:
    """GGUF's name for a pre-tokenizer that is given as JSON."""
    for name, pattern in SPLIT_PATTERNS.items():
        if json.dumps(pattern) in pre_tokenizer:
            return name
    if "Digits" in pre_tokenizer:
        return "smollm"
    raise _unsupported(pre_tokenizer)


def _unsupported(kind: object) -> ModelError:
    return ModelError(
        f"The model's tokenizer is of the kind {kind!r:.60}. qwenlet reads Qwen's, SmolLM's and Llama 3's."
    )
