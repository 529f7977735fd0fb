"""Reference implementation of the encoder: transformers, one unbatched text at a time."""

from functools import lru_cache

import numpy as np
import torch
import transformers as tf


@lru_cache(maxsize=2)
def load_model(name):
    model = tf.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    return tf.AutoTokenizer.from_pretrained(name), model.get_encoder() if model.config.is_encoder_decoder else model


def run_model(name, inputs):
    """(layers, tokens, dim) for one unbatched sequence."""
    with torch.no_grad():
        output = load_model(name)[1](
            **{key: torch.tensor([ids]) for key, ids in inputs.items()}, output_hidden_states=True
        )
    return torch.cat(output.hidden_states).numpy()


def compute_hidden_states(name, *texts, **options):
    return run_model(name, load_model(name)[0](*texts, **options))


def compute_pooled(name, rows, **options):
    """(rows, layers, 4 * dim) under mean+max+cls+last."""
    config = load_model(name)[1].config
    is_causal = config.model_type in ("gemma3_text", "gpt2", "llama", "qwen3", "xlnet")
    cls_index = -1 if is_causal and not getattr(config, "use_bidirectional_attention", False) else 0
    row_states = (compute_hidden_states(name, *([row] if isinstance(row, str) else row), **options) for row in rows)
    return np.stack([np.hstack([h.mean(1), h.max(1), h[:, cls_index], h[:, -1]]) for h in row_states])


def assert_close(actual, expected, tolerance=1e-4):
    """Assert that the error, relative to each layer's maximum (axis 1 of a stack), is within `tolerance`."""
    assert actual.shape == expected.shape
    scale = np.abs(expected).max(axis=(0, 2), keepdims=True) if expected.ndim == 3 else np.abs(expected).max()
    assert (np.abs(actual - expected) / scale).max() <= tolerance


def compute_word_states(name, words):
    """For each word, its hidden states of shape (subwords, layers, dim) and its subword tokens."""
    tokenizer = tf.AutoTokenizer.from_pretrained(name, add_prefix_space=True)
    encoding = tokenizer(words, is_split_into_words=True)
    hidden = run_model(name, encoding).transpose(1, 0, 2)
    word_ids, tokens = np.array(encoding.word_ids()), np.array(encoding.tokens())
    return [(hidden[word_ids == i], tokens[word_ids == i].tolist()) for i in range(len(words))]


def compute_word_vectors(name, words, subwords):
    """(words, layers, dim)"""
    rows = []
    for hidden, tokens in compute_word_states(name, words):
        first = 1 if len(tokens) > 1 and tokens[0] in ("\u0120", "\u2581") else 0
        rows.append(
            {"first": hidden[[first]], "last": hidden[-1:], "mean": hidden.mean(0)[None], "keep": hidden}[subwords]
        )
    return np.concatenate(rows)
