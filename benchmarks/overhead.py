"""the rate of transform with a constant forward pass of width 8, against the tokenizer alone"""

import json
import tempfile
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
import transformers as tf

from benchmarks.harness import format_ratio, time_implementations
from benchmarks.models import BERT, get_model
from skctx import ContextualVectorizer, TokenVectorizer
from skctx.datasets import load_sst
from skctx.engine import extraction

WIDTH = 8


class ConstantBackend:
    layout = "packed"

    def __init__(self, device):
        self.states = torch.ones(2**16, WIDTH, device=device)

    def iter_hidden_states(self, batch, layers, token_indices=None):
        return (self.states[: len(batch.token_ids if token_indices is None else token_indices)] for _ in layers)


def time_vectorizers(name, texts, directory, options):
    tokenizer = tf.AutoTokenizer.from_pretrained(directory).backend_tokenizer
    settings = {"model": directory, "cache": False, "device": options.device, "verbose": False}
    sentences = [text.split() for text in texts]
    implementations = {
        "texts": lambda: tokenizer.encode_batch_fast(texts),
        "ContextualVectorizer": lambda: ContextualVectorizer(**settings).transform(texts),
        "words": lambda: tokenizer.encode_batch_fast(sentences, is_pretokenized=True),
        "TokenVectorizer": lambda: TokenVectorizer(**settings).transform(sentences),
        "TokenVectorizer on strings": lambda: TokenVectorizer(**settings).transform(texts),
    }
    seconds, _ = time_implementations(implementations, 3 * options.repeats)
    print(f"{len(texts):,} {name}: the tokenizer does {len(texts) / np.median(seconds['texts']):,.0f} a second")
    for vectorizer, baseline in zip(list(seconds)[1:], ["texts", None, "words", "texts"], strict=True):
        if baseline:
            rate, ratio = (
                len(texts) / np.median(seconds[vectorizer]),
                format_ratio(seconds[baseline], seconds[vectorizer]),
            )
            print(f"  {vectorizer}: {rate:,.0f} a second, {ratio} the tokenizer on the same input", flush=True)


def main(options):
    sentences = load_sst(options.data / "sst", "train")["text"].drop_duplicates().tolist()
    records = map(json.loads, (options.data / "scitldr/train.jsonl").read_text(encoding="utf-8").splitlines())
    abstracts = list(dict.fromkeys(" ".join(record["source"]) for record in records))
    backend, load_encoder = ConstantBackend(options.device), extraction.load_encoder
    with (
        tempfile.TemporaryDirectory() as directory,
        patch.object(extraction, "load_encoder", lambda *args: replace(load_encoder(*args), backend=backend)),
    ):
        tf.AutoTokenizer.from_pretrained(get_model(BERT, options)).save_pretrained(directory)
        config = tf.BertConfig(hidden_size=WIDTH, num_hidden_layers=1, num_attention_heads=1, intermediate_size=WIDTH)
        tf.AutoModel.from_config(config).save_pretrained(directory)
        for name, texts in (("sentences", sentences), ("abstracts", abstracts)):
            time_vectorizers(name, texts, directory, options)
