"""LSTMLanguageModel against a plain computation from its encoder's features."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.base import clone

import skctx
from skctx import LSTMLanguageModel
from skctx.models.elmo.files import import_h5py
from skctx.models.elmo.tokenizer import WordTokenizer
from skctx.pretrain import lstm, lstm_network
from tests.tiny import SENTENCES, WORDS

OPTIONS = {"hidden_size": 16, "projection_size": 8, "epochs": 2, "random_state": 0, "device": "cpu"}
OBJECTIVES = ["bidirectional", "forward", "context"]
CYCLES = [[WORDS[20 + (start + i) % 6] for i in range(5)] for start in range(6)]


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_the_score_predicts_each_word_from_its_neighbours_alone(objective, monkeypatch):
    """Each state is computed from a copy of the sentence in which the predicted word is another."""
    monkeypatch.setattr(lstm_network, "_CUTOFFS", (4, 9))
    model = LSTMLanguageModel(objective=objective, **OPTIONS).fit(SENTENCES[:20])
    network, tokenizer, words = lstm._load_network(model.encoder_), WordTokenizer(50), ["the", "Qux", "was", "."]
    tokens = tokenizer.single.fill([tokenizer.encode([" ".join(words)])], np.arange(1)).tokens
    vocabulary, terms = network.output.vocabulary.tolist(), []
    for i, token in enumerate(tokens.values.tolist()):
        hidden = type(tokens)(np.where(np.arange(6) == i, tokenizer.unknown_id, tokens.values), tokens.offsets)
        states = network.encoder.compute_states(hidden, 2)[-1]
        sides = [states[i - 1, :8]] * (i > 0) + [states[(i + 1) % 6, 8:]] * (i < 5 and objective != "forward")
        if objective == "context":
            sides = [network.output.context(torch.cat(sides))] if len(sides) == 2 else []
        target = vocabulary.index(token if token in vocabulary else b"")
        terms += [network.output.softmax.log_prob(side[None])[0, target].item() for side in sides]
    assert len(terms) == {"bidirectional": 10, "forward": 5, "context": 4}[objective]
    assert model.score([words, []]) == pytest.approx(np.mean(terms), rel=1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_it_learns_and_serves_other_estimators(objective, device):
    options = OPTIONS | {"epochs": 60, "learning_rate": 0.03, "dropout": 0, "device": device}
    model = pickle.loads(pickle.dumps(LSTMLanguageModel(objective=objective, **options).fit(CYCLES)))
    assert model.perplexity(CYCLES) < 2.2 < model.perplexity([words[::-1] for words in CYCLES])
    width = 8 if objective == "forward" else 16
    assert skctx.TokenVectorizer(model.encoder_, layers="all", combine="stack").transform(["a b"])[0].shape == (
        2,
        3,
        width,
    )
    masked = skctx.SpanVectorizer(model.encoder_, mask=True).transform([("a b c", "b"), ("a d c", "d"), ("a b e", "b")])
    assert np.allclose(masked[0], masked[1], atol=1e-6)
    assert np.allclose(masked[0], masked[2], atol=1e-6) == (objective == "forward")
    assert skctx.BertFineTuneClassifier(model.encoder_, epochs=1).fit(["a", "the"], [0, 1]).score(["the"], [1]) == 1


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("max_length", [3, 7])
def test_windows_predict_each_word_once(objective, max_length):
    model = LSTMLanguageModel(objective=objective, max_length=max_length, **OPTIONS)
    rows = [tuple(WORDS[:20]), (), ("a",)]
    corpus = model._build_corpus(*model._create_network(None, rows), np.ones(3))
    stop = -1 if objective == "context" else None
    expected = lstm._tokenize_rows({"char_cnn": {"max_characters_per_token": 50}}, rows[::2])
    assert [t for window in corpus.windows for t in window[1:stop]] == [t for row in expected for t in row[1:stop]]
    assert corpus.windows.lengths.max() <= max_length


def test_a_new_model_starts_near_the_word_frequencies(monkeypatch):
    monkeypatch.setattr(lstm_network, "_CUTOFFS", (3,))
    texts = [["a"] * 90 + ["b"] * 6 + ["c", "d", "e"]] * 20
    model = LSTMLanguageModel(objective="forward", learning_rate=0, **OPTIONS).fit(texts)
    frequencies = np.array([90, 6, 1, 1, 1, 1]) / 100  # the last is the end of the text
    assert model.score(texts) == pytest.approx(frequencies @ np.log(frequencies), abs=0.1)


def test_saved_files_continue_training(tmp_path):
    model = LSTMLanguageModel(warm_start=True, **OPTIONS).fit(SENTENCES[:20], X_val=SENTENCES[20:25])
    model.save_pretrained(tmp_path)
    score = model.score(SENTENCES[20:25])
    assert LSTMLanguageModel.from_pretrained(tmp_path).score(SENTENCES[20:25]) == pytest.approx(score, rel=1e-5)
    assert model.history_["validation_score"].max() == pytest.approx(score, rel=1e-5)
    unchanged = LSTMLanguageModel(tmp_path, epochs=1, learning_rate=0).fit(["other words"])
    assert unchanged.score(SENTENCES[20:25]) == pytest.approx(score, rel=1e-5)
    assert len(model.fit(SENTENCES[:20]).history_) == 4
    assert model.score(SENTENCES[20:25]) > score


def test_a_released_model_gets_output_layers_and_keeps_its_layout(elmo, bert, tmp_path):
    LSTMLanguageModel(elmo, epochs=1, learning_rate=0).fit(SENTENCES[:4]).save_pretrained(tmp_path)
    names, h5py = [], import_h5py()
    with h5py.File(Path(elmo) / "weights.hdf5") as expected, h5py.File(tmp_path / "weights.hdf5") as actual:
        expected.visititems(lambda name, item: names.extend([name] * isinstance(item, h5py.Dataset)))
        assert len(names) > 20
        for name in names:
            np.testing.assert_allclose(actual[name], expected[name], atol=2e-7)
    with pytest.raises(ValueError, match="no output layers"):
        LSTMLanguageModel.from_pretrained(elmo)
    with pytest.raises(ValueError, match=r"2 direction\(s\)"):
        LSTMLanguageModel(elmo, objective="forward").fit(["a"])
    with pytest.raises(ValueError, match="use DomainAdapter"):
        LSTMLanguageModel(bert).fit(["a"])


def test_a_seed_determines_the_model_and_leaves_the_global_state():
    model, state = LSTMLanguageModel(**OPTIONS), torch.get_rng_state()
    assert clone(model).fit(["one", ""]).encoder_ == model.fit(iter(["one", ""])).encoder_
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(ValueError, match="0 sample"):
        model.fit([""])
    with pytest.raises(ValueError, match="no words"):
        model.score([" "])
