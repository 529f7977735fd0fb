"""Speed benchmark models: from the hub, or same-size with random weights when offline."""

import tempfile
from functools import cache
from pathlib import Path

import tokenizers
import transformers as tf

from skctx.datasets import load_sst

BART_MNLI = "facebook/bart-large-mnli"
BERT = "google-bert/bert-base-uncased"
BERT_CASED = "google-bert/bert-base-cased"
DISTILBERT = "distilbert/distilbert-base-uncased"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT2 = "distilbert/distilgpt2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
ROBERTA = "FacebookAI/roberta-base"
QWEN3 = "qwen3"  # of the shape of Qwen3-Embedding-0.6B, always with random weights
SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
T5 = "google-t5/t5-small"

_CONFIGS = {
    BERT: tf.BertConfig(),
    DISTILBERT: tf.DistilBertConfig(),
    MINILM: tf.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536),
    QWEN3: tf.Qwen3Config(
        vocab_size=30_522,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        pad_token_id=0,
    ),
}
_get_root = cache(tempfile.TemporaryDirectory)


def get_model(name, options):
    return _build_random_model(name, options.data) if options.random_weights or name == QWEN3 else name


@cache
def _build_random_model(name, data):
    """The vocabulary is trained on SST, for realistic token counts."""
    directory, config = Path(_get_root().name) / name, _CONFIGS[name]
    wordpiece = tokenizers.BertWordPieceTokenizer()
    wordpiece.train_from_iterator(load_sst(data / "sst", "train")["text"], config.vocab_size, 1, show_progress=False)
    tokenizer = tf.DistilBertTokenizer if name in (DISTILBERT, QWEN3) else tf.BertTokenizer
    tokenizer(vocab=wordpiece.get_vocab(), model_max_length=512).save_pretrained(directory)
    tf.AutoModel.from_config(config).save_pretrained(directory)
    if name == QWEN3:  # it declares its pooling, which skctx and sentence-transformers then both follow
        from sentence_transformers import SentenceTransformer

        SentenceTransformer(str(directory), device="cpu").save(str(directory / "embedding"), create_model_card=False)
        return str(directory / "embedding")
    return str(directory)
