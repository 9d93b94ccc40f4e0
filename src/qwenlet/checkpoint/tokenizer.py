"""Text to tokens and back. Added tokens are split off here, so that a prompt can tell markup from a user quoting it."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers

from qwenlet.checkpoint.bpe import Bpe
from qwenlet.core.errors import ModelError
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
NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5  # GGUF's token types

# A lone surrogate, which no valid text has. Inside a token's name it keeps the name from being recognised.
QUOTE = "\ud800"
_SURROGATES = re.compile("[\ud800-\udfff]")

# Byte-level vocabularies spell the unprintable bytes with the code points from 256 up.
_UNPRINTABLE = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
_TO_BYTES = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


def valid_text(text: str) -> str:
    return _SURROGATES.sub("\ufffd", text)


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(filter(None, names), key=len, reverse=True))) or '(?!)'})")


def _set_splitting(splitter: Any, name: str) -> None:
    pre = tokenizers.pre_tokenizers
    split = pre.Split(tokenizers.Regex(SPLIT_PATTERNS[name]), "isolated")
    splitter.pre_tokenizer = pre.Sequence([split, pre.ByteLevel(add_prefix_space=False, use_regex=name == "smollm")])
    if name.startswith("qwen"):
        splitter.normalizer = tokenizers.normalizers.NFC()


def _unsupported(kind: object) -> ModelError:
    return ModelError(
        f"The model's tokenizer is of the kind {kind!r:.60}. qwenlet reads Qwen's, SmolLM's and Llama 3's."
    )


class Tokenizer:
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
        self._bpe, self._spellings = bpe, spellings
        self.added, self.bos, self.eos = dict(added), bos or "", eos or ""
        self._added_text = {token: text for text, token in added.items()}
        self.control_ids = frozenset(added[text] for text in control)
        self.end_ids = frozenset({*end_ids, *(added[text] for text in (*END_TOKENS, self.eos) if text in added)})
        # Ids from here up only pad the embedding.
        self.num_tokens: int = max([len(spellings), *(token + 1 for token in added.values())])
        self._any_added, self._any_control = _any_of(added), _any_of(control)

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
        if spec["model"].get("type", "BPE") != "BPE" or "ByteLevel" not in json.dumps(spec["decoder"]):
            raise _unsupported(spec["model"].get("type"))
        added = [*spec["added_tokens"], *({"id": token_id} | token for token_id, token in more_added.items())]
        model = spec["model"]
        plain = {key: spec.get(key) for key in ("normalizer", "pre_tokenizer")} | {
            "model": {"type": "BPE", "vocab": {}, "merges": []}
        }
        try:
            splitter = tokenizers.Tokenizer.from_str(json.dumps(plain))
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(error) from error
        if qwen35:  # copies saved through Qwen2Tokenizer carry that class's pattern, which is not this family's
            _set_splitting(splitter, "qwen35")
        spellings = [""] * len(model["vocab"])
        for spelling, token_id in model["vocab"].items():
            spellings[token_id] = spelling
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
        bpe = Bpe(splitter, model["vocab"], merges, bool(model.get("ignore_merges")))
        control = [token["content"] for token in added if token["special"]]
        return cls(bpe, spellings, {token["content"]: int(token["id"]) for token in added}, control, bos, eos, end_ids)

    @classmethod
    def from_gguf(cls, metadata: Mapping[str, Any]) -> "Tokenizer":
        keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
        splitting = "qwen35" if metadata["general.architecture"].startswith("qwen35") else keys.get("pre")
        if keys["model"] != "gpt2" or splitting not in SPLIT_PATTERNS:
            raise _unsupported(f"{keys['model']}, {splitting}")
        tokens, kinds = keys["tokens"], np.asarray(keys["token_type"])
        num_tokens = int(np.flatnonzero(kinds != UNUSED)[-1]) + 1
        added = {tokens[i]: i for i in np.flatnonzero((kinds == CONTROL) | (kinds == USER_DEFINED)).tolist()}
        splitter = tokenizers.Tokenizer(tokenizers.models.BPE())
        _set_splitting(splitter, splitting)
        bpe = Bpe(splitter, dict(zip(tokens, range(num_tokens))), keys["merges"], whole_words=splitting == "llama-bpe")
        ends = [int(keys[key]) for key in ("eos_token_id", "eot_token_id") if key in keys]
        bos = tokens[keys["bos_token_id"]] if "bos_token_id" in keys else None
        control = [text for text, token in added.items() if kinds[token] == CONTROL]
        return cls(bpe, tokens[:num_tokens], added, control, bos, tokens[keys["eos_token_id"]], ends)

    def same_words(self, other: "Tokenizer") -> bool:
        """Whether an id means the same to both. One may list more added tokens."""
        words = [[s for i, s in enumerate(one._spellings) if i not in one._added_text] for one in (self, other)]
        return words[0] == words[1] and all(other._added_text.get(i, s) == s for i, s in self._added_text.items())

    def gguf_settings(self, vocab_size: int) -> dict[str, Any]:
        """Under `tokenizer.ggml.`."""
        rules = json.loads(self._bpe.splitter.to_str())
        described = json.dumps(rules["pre_tokenizer"])
        splitting = next((n for n, pattern in SPLIT_PATTERNS.items() if json.dumps(pattern) in described), None)
        if not (splitting := splitting or ("smollm" if "Digits" in described else None)):
            raise _unsupported(described)
        tokens = [*self._spellings[:vocab_size], *(f"[PAD{i}]" for i in range(len(self._spellings), vocab_size))]
        kinds = [NORMAL if i < len(self._spellings) else UNUSED for i in range(vocab_size)]
        for text, token in self.added.items():
            if token < vocab_size:
                control = token in self.control_ids or text.startswith("<|")  # as llama.cpp's converter has it
                tokens[token], kinds[token] = text, CONTROL if control else USER_DEFINED
        roles = {"bos": self.bos, "eos": self.eos, "padding": "<|endoftext|>"}
        settings: dict[str, Any] = {"model": "gpt2", "pre": splitting, "tokens": tokens, "token_type": kinds}
        settings |= {"merges": list(self._bpe.merges), "add_bos_token": splitting == "llama-bpe"}
        settings |= {"normalizer.nfc": True} if rules["normalizer"] == {"type": "NFC"} else {}
        ids = {f"{role}_token_id": self.added[text] for role, text in roles.items() if text in self.added}
        return settings | {"eos_token_id": min(self.end_ids, default=0)} | ids

    def build_index(self) -> None:
        """Indexes the whole vocabulary now, and not when a text first makes that worthwhile."""
        self._bpe.build_index()

    def quote(self, text: str, markup: bool = False) -> str:
        """Marks the control tokens in this text, or with `markup` all added tokens, to be encoded as plain text."""
        names = self._any_added if markup else self._any_control
        return names.sub(lambda match: match[0][0] + QUOTE + match[0][1:], valid_text(text))

    def encode(self, text: str) -> list[int]:
        pieces = self._any_added.split(text)  # text, added token, text, ...
        plain = [valid_text(piece.replace(QUOTE, "")) for piece in pieces[::2]]
        ids: list[int] = []
        for index, encoded in enumerate(self._bpe.encode(plain)):
            ids += [self.added[pieces[2 * index - 1]], *encoded] if index else encoded
        return ids

    def encode_exactly(self, text: str) -> list[int]:
        """Tokens that spell just this text, with no control token. Empty if normalizing would change it."""
        ids = self.encode(self.quote(text).replace("think>", f"think{QUOTE}>"))
        return ids if self.decode(ids) == text else []

    def scripts(self) -> Bytes:
        """A small number per token that tells writing systems apart: 0 for ASCII, else by the first UTF-8 lead byte."""
        lead = re.compile("[\xc2-\xf4]").search
        firsts = [ord(found[0]) if (found := lead(spelling)) else 0 for spelling in self._spellings]
        return np.searchsorted(SCRIPT_STARTS, firsts, side="right").astype(np.uint8)

    def token_bytes(self, token: int) -> bytes:
        if token in self._added_text:
            return self._added_text[token].encode()
        return "".join(self._spellings[token : token + 1]).translate(_TO_BYTES).encode("latin-1", "replace")

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")
