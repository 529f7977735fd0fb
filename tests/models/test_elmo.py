import json
import os
import pickle
import shutil
from pathlib import Path
from unittest.mock import patch

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from skctx import ContextualVectorizer, SpanVectorizer, TokenVectorizer, split_words
from skctx._utils.randomness import PrivateRandomState
from skctx.engine.backends import onednn
from skctx.models.checkpoint import resolve_checkpoint
from skctx.models.elmo import files as elmo_files
from skctx.models.elmo import network as elmo_network
from skctx.models.elmo.tokenizer import WordTokenizer, to_character_ids
from skctx.models.loading import load_elmo
from tests import oracle
from tests.helpers import serve_http
from tests.tiny import DIM

STACK = {"layers": "all", "combine": "stack", "cache": False}


def test_top_layer_matches_reference(data):
    directory = data / "elmo/tiny"
    inputs = [sentences[0].split() for sentences in json.loads((directory / "sentences.json").read_text())]
    for k, actual in enumerate(TokenVectorizer(directory).transform(inputs)):
        with h5py.File(directory / f"lm_embeddings_{k}.hdf5", locking=False) as file:
            np.testing.assert_allclose(actual, np.hstack(file["0"][...]), atol=1e-5, rtol=0)


def test_word_vectors_match_reference(data):
    directory = data / "elmo/tiny"
    vocabulary = (directory / "vocab_test.txt").read_text(encoding="utf-8").split()
    with h5py.File(directory / "elmo_token_embeddings.hdf5", locking=False) as file:
        expected = file["embedding"][...]
    words = [i for i, word in enumerate(vocabulary) if word not in ("<S>", "</S>")]  # encoded as ordinary words
    (actual,) = TokenVectorizer(directory, layers=0).transform([[vocabulary[i] for i in words]])
    np.testing.assert_allclose(actual, np.tile(expected[words], 2), atol=1e-5, rtol=0)


def test_encoder_is_stateless(elmo, texts, monkeypatch):
    vectorizer = TokenVectorizer(elmo, **STACK)
    expected = np.concatenate([vectorizer.transform([text])[0] for text in texts])
    monkeypatch.setattr(elmo_network, "_GATE_BYTES", 10_000)  # several blocks of steps
    for _ in range(2):
        oracle.assert_close(np.concatenate(vectorizer.transform(texts)), expected)


@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
def test_each_onednn_layout_gives_the_same_layers(elmo, texts, capability, monkeypatch):
    tokens = WordTokenizer(50).encode(texts)
    model = load_elmo(resolve_checkpoint(elmo))[0].requires_grad_(False)
    expected = model.compute_states(tokens, 2)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    onednn.convert_linear_layers(model, is_frozen=True)
    torch.testing.assert_close(model.compute_states(tokens, 2), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("gate_bytes", [2**20, 200], ids=["one block of steps", "several"])
def test_lstm_gradients_match_finite_differences(gate_bytes, monkeypatch):
    monkeypatch.setattr(elmo_network, "_GATE_BYTES", gate_bytes)
    with PrivateRandomState(0):
        lstm = elmo_network.ProjectedLSTM({"dim": 3, "projection_dim": 2, "cell_clip": 0.3, "proj_clip": 0.1}).double()
        x = torch.randn(9, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x, *weights: lstm(x, [3, 3, 2, 1]), (x, *lstm.parameters()))


@given(st.lists(st.text("abé", max_size=14), min_size=1, max_size=9))
def test_word_vectors_equal_a_convolution_over_all_padding(words):
    options = {"filters": [[1, 3], [2, 3], [5, 8]], "embedding": {"dim": 4}, "activation": "tanh", "n_highway": 0}
    with PrivateRandomState(0):
        cnn = elmo_network.CharacterCNN(options, 6)
    characters = to_character_ids(WordTokenizer(14).encode_words(words).values)
    x = cnn.embedding(torch.from_numpy(characters)).mT
    expected = cnn.projection(torch.cat([convolution(x).amax(2) for convolution in cnn.filters], 1).tanh())
    with patch.object(elmo_network, "_BLOCK_WORDS", 2):
        torch.testing.assert_close(cnn(characters), expected)


def test_a_text_is_pooled_over_its_words(elmo, texts):
    words = TokenVectorizer(elmo, **STACK).transform([*texts[:5], [""]])
    expected = np.stack([np.hstack([w.mean(0), w.max(0), w[0], w[-1]]) for w in words])
    actual = ContextualVectorizer(elmo, pooling="mean+max+cls+last", **STACK).transform([*texts[:5], ""])
    oracle.assert_close(actual, expected)


def test_masked_span_uses_adjacent_states(elmo):
    (words,) = TokenVectorizer(elmo, **STACK).transform(["the crane flew off"])
    vectorizer = SpanVectorizer(elmo, mask=True, **STACK)
    expected = np.hstack([words[0, :, : DIM // 2], words[3, :, DIM // 2 :]])
    rows = [("the crane flew off", "crane flew"), (split_words("the big dog ran off"), (1, 4))]
    oracle.assert_close(vectorizer.transform(rows), np.stack([expected, expected]))
    oracle.assert_close(*vectorizer.transform([("one", "one"), ("two", "two")]))


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_lower_precision(elmo, texts, precision):
    actual = ContextualVectorizer(elmo, precision=precision).transform(texts)
    oracle.assert_close(actual, ContextualVectorizer(elmo).transform(texts), 0.05)


def test_release_downloads_once_and_can_be_exported(elmo, tmp_path, monkeypatch):
    monkeypatch.setenv("SKCTX_HOME", str(tmp_path))
    with serve_http(lambda path: (200, {}, (Path(elmo) / path.rpartition("_")[2]).read_bytes())) as (url, requests):
        monkeypatch.setattr(elmo_files, "URL", url)
        vectorizer = ContextualVectorizer("elmo-small", cache=False).fit()
        ContextualVectorizer("elmo-small").fit()
    release = "2x1024_128_2048cnn_1xhighway"
    assert requests == [f"/{release}/elmo_{release}_options.json", f"/{release}/elmo_{release}_weights.hdf5"]
    vectorizer.save_pretrained(tmp_path / "shipped")
    restored = pickle.loads(pickle.dumps(vectorizer)).set_params(model=tmp_path / "shipped")
    oracle.assert_close(restored.transform(["a b"]), ContextualVectorizer(elmo).transform(["a b"]))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda f: os.truncate(f / "weights.hdf5", 9000), "damaged"),
        (lambda f: (f / "options.json").write_text((f / "options.json").read_text().replace("12", "9")), "belong"),
        (lambda f: (f / "options.json").write_text("{}"), "not ELMo's options"),
        (lambda f: shutil.copy(f / "weights.hdf5", f / "more_weights.hdf5"), "one weights file"),
    ],
)
def test_corrupt_directory_raises(elmo, tmp_path, corrupt, message):
    corrupt(Path(shutil.copytree(elmo, tmp_path / "elmo")))
    with pytest.raises((OSError, ValueError), match=message):
        TokenVectorizer(tmp_path / "elmo").transform(["a"])
