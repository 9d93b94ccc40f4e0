"""Embedding models for the tests: real ones from the Hub, and tiny random ones that transformers builds."""

import json
from functools import cache

from qwenlet.hub.locate import locate_embedder

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WORDS = ["a", "red", "kite", "flies", "over", "the", "soup", "is", "hot", "query", ":", "[", "]", "sep"]
MODULES = "sentence_transformers.models"

downloaded = cache(locate_embedder)


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def change_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def random_model(folder, model_type="bert", head="AutoModel", **settings):
    """Saves a tiny model and its tokenizer, and returns both."""
    import torch
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 2}
    if model_type == "distilbert":
        sizes = {"dim": 64, "hidden_dim": 96, "n_heads": 2, "n_layers": 2}
    if model_type == "qwen3":
        sizes |= {"num_key_value_heads": 1, "head_dim": 32}
    common = {"vocab_size": 32, "max_position_embeddings": 700, "pad_token_id": 1}
    config = transformers.AutoConfig.for_model(model_type, **(sizes | common | settings))
    torch.manual_seed(0)
    model = getattr(transformers, head).from_config(config).eval()
    with torch.no_grad():
        for name, values in model.named_parameters():  # a new model's biases are 0, and its norms 1
            values += torch.randn_like(values) * (1 if "relative" in name else 0.1)
    model.save_pretrained(folder)
    tokenizer = word_tokenizer(model_type)
    tokenizer.save(str(folder / "tokenizer.json"))
    return model, tokenizer


def word_tokenizer(model_type):
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

    special = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(special + WORDS)}, "[UNK]"))
    tokenizer.add_special_tokens(special)
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    single = "$A [SEP]" if model_type == "qwen3" else "[CLS] $A [SEP]"
    pair = "[CLS] $A [SEP] $B:1 [SEP]:1" if model_type == "bert" else "[CLS] $A [SEP] [SEP] $B:0 [SEP]"
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, [("[CLS]", 0), ("[SEP]", 2)])
    return tokenizer


def add_modules(folder, pooling, *later):
    """Lists the transformer, a pooling module with these settings, and more modules by their kinds."""
    kinds = ["Transformer", "Pooling", *later]
    listed = [{"path": f"{i}_{kind}" if i else "", "type": f"{MODULES}.{kind}"} for i, kind in enumerate(kinds)]
    write_json(folder / "modules.json", listed)
    write_json(folder / "1_Pooling/config.json", pooling)
