import pickle
import pickletools
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
import transformers as tf
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import VotingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.pipeline import make_pipeline

from skctx import (
    BertFineTuneClassifier,
    BertFineTuneMultipleChoice,
    BertFineTuneRegressor,
    BertFineTuneTagger,
    ContextualVectorizer,
    DomainAdapter,
)
from skctx._utils.ragged import Ragged
from skctx.datasets import load_sample
from skctx.finetune import groups
from skctx.finetune.network import Network
from skctx.models.checkpoint import resolve_checkpoint
from skctx.pretrain.masking import mask_tokens
from tests import oracle
from tests.tiny import SENTENCES, WORDS, build_checkpoint

TRAINING_OPTIONS = {"learning_rate": 0.01, "epochs": 15, "batch_size": 16, "random_state": 0}
KEYS = WORDS[20:23]
CLASSES = np.arange(48) % 3
TEXTS = [f"{WORDS[30 + i]} {KEYS[c]}" + " the" * (i % 4) for i, c in enumerate(CLASSES)]


@pytest.fixture
def model(request, tiny, elmo):
    return elmo if request.param == "elmo" else tiny(request.param)


def parametrize_model(*families):
    return pytest.mark.parametrize("model", families, indirect=True)


@parametrize_model("bert", "gpt2", "t5", "elmo")
def test_a_classifier_learns_and_pickles_as_plain_data(model):
    y = np.array(["z", "a", "m"])[CLASSES]
    frozen = ContextualVectorizer(model, cache=False)
    before = frozen.transform(TEXTS)
    classifier = BertFineTuneClassifier(model, **TRAINING_OPTIONS).fit(TEXTS, y)
    assert classifier.classes_.tolist() == ["a", "m", "z"]
    assert classifier.score(TEXTS, y) > 0.9
    np.testing.assert_array_equal(frozen.transform(TEXTS), before)

    data = pickle.dumps(classifier.set_params(device="cuda:99"))
    names = {arg.split(".")[0] for _, arg, _ in pickletools.genops(data) if isinstance(arg, str)}
    assert not names & {"torch", "transformers", "pandas"}
    with pytest.warns(UserWarning, match="saved device"):
        restored = pickle.loads(data)
    with ThreadPoolExecutor(8) as threads:
        unbatched = np.vstack(list(threads.map(lambda text: restored.predict_proba([text]), [*TEXTS[:8], ""])))
    np.testing.assert_allclose(restored.predict_proba([*TEXTS[:8], ""]), unbatched, atol=1e-5)
    assert restored.predict_proba([]).shape == (0, 3)


@parametrize_model("bert", "gpt2", "elmo")
def test_tuned_encoder_is_accepted_as_model(model):
    classifier = BertFineTuneClassifier(model, **TRAINING_OPTIONS | {"epochs": 2}).fit(TEXTS, CLASSES)
    vectorizer = ContextualVectorizer(classifier.encoder_, pooling="cls" if "gpt2" in model else "mean")
    assert clone(vectorizer).model is classifier.encoder_
    features = pickle.loads(pickle.dumps(vectorizer.fit())).transform(TEXTS)
    oracle.assert_close(classifier.transform(TEXTS), features)
    assert not np.allclose(features, clone(vectorizer).set_params(model=model).transform(TEXTS), atol=0.01)
    assert (
        BertFineTuneRegressor(classifier.encoder_, **TRAINING_OPTIONS).fit(TEXTS, CLASSES).score(TEXTS, CLASSES) > 0.7
    )


def test_fit_is_deterministic_and_resets_state(bert):
    before = torch.get_rng_state()
    classifier = BertFineTuneClassifier(bert, **TRAINING_OPTIONS | {"epochs": 2})
    first = classifier.fit(TEXTS, CLASSES).encoder_
    assert classifier.fit(TEXTS, CLASSES == 1).fit(TEXTS, CLASSES).encoder_ == first
    assert classifier.set_params(random_state=1).fit(TEXTS, CLASSES).encoder_ != first
    assert torch.equal(torch.get_rng_state(), before)


@parametrize_model("bert", "gpt2", "elmo")
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_regression_in_the_thousands_and_warm_start(model, shape):
    y = (5000 + 1000.0 * CLASSES).reshape(shape)
    regressor = BertFineTuneRegressor(model, **TRAINING_OPTIONS).fit(TEXTS, y)
    predicted = regressor.predict(TEXTS)
    assert predicted.shape == y.shape
    assert regressor.score(TEXTS, y) > 0.7
    regressor.set_params(warm_start=True, learning_rate=0, epochs=1).fit(TEXTS, y)
    np.testing.assert_allclose(regressor.predict(TEXTS), predicted, rtol=1e-4)


def test_multilabel(bert):
    y = np.column_stack([CLASSES > 0, CLASSES < 2])
    classifier = BertFineTuneClassifier(bert, **TRAINING_OPTIONS | {"epochs": 30}).fit(TEXTS, y)
    assert classifier.decision_function(TEXTS).shape == (48, 2)
    assert classifier.score(TEXTS, y) > 0.9


def test_the_ending_of_a_long_text_can_be_learned(tmp_path):
    # No dropout: its noise over 48 windows would exceed the signal of a tiny random model in the last window.
    model = build_checkpoint("gpt2", tmp_path, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    body = " ".join(WORDS[:10] * 300)
    X, y = [f"{body} {key}" for key in KEYS[:2]], [0, 1]
    classifier = BertFineTuneClassifier(model, **TRAINING_OPTIONS | {"epochs": 50, "learning_rate": 0.002}).fit(X, y)
    assert classifier.predict(X).tolist() == y
    assert np.ptp(classifier.set_params(long_text="truncate").decision_function(X)) < 1e-5


@parametrize_model("bert", "roberta", "bart", "elmo")
def test_a_tagger(model):
    words = [text.split() for text in TEXTS]
    y = [["B-KEY" if word in KEYS else "O" for word in row] for row in words]
    tagger = BertFineTuneTagger(model, **TRAINING_OPTIONS).fit([*words, []], [*y, []])
    assert tagger.score(words, y) > 0.9
    edge_cases = [["the"] * 700, ["", " ", "\u200b", "\xad", "😀", "New York"], []]
    assert [len(tags) for tags in tagger.predict(edge_cases)] == [700, 6, 0]
    assert not any((rows == 0.5).any() for rows in tagger.predict_proba(edge_cases))  # every word was encoded
    assert tagger.predict([]).shape == (0,)
    assert tagger.set_params(long_text="truncate", max_length=8).predict([KEYS * 9])[0][-1] == "O"


def test_a_tagger_under_model_selection(bert):
    words = [text.split() for text in TEXTS]
    predicted = cross_val_predict(BertFineTuneTagger(bert, epochs=1), words, words, cv=2)
    assert list(map(len, predicted)) == list(map(len, words))


@parametrize_model("bert", "gpt2")
def test_multiple_choice_is_independent_of_choice_order(model):
    X = [(WORDS[30 + i], *np.roll(KEYS, c)) for i, c in enumerate(CLASSES)]
    estimator = BertFineTuneMultipleChoice(model, **TRAINING_OPTIONS).fit(X, CLASSES)
    assert estimator.score(X, CLASSES) > 0.9
    orders = list(permutations(range(3)))
    probabilities = estimator.predict_proba([("a", *(KEYS[i] for i in order)) for order in orders])
    np.testing.assert_allclose(probabilities, probabilities[0][orders], atol=1e-5)
    assert estimator.predict_proba([X[0], X[0][:3]])[1, 2] == 0


def compute_weight_changes(before, after):
    a, b = (safetensors.numpy.load(c.read("model.safetensors")) for c in (before, after))
    return {name: abs(b[f"bert.{name}"] - a[name]).max() for name in a}


@pytest.mark.parametrize(("freeze", "lowest"), [(1, "layer.0"), (3, "layer.2"), ("all", "pooler")])
def test_frozen_layers_are_unchanged_and_need_no_gradient(bert, freeze, lowest):
    changes = compute_weight_changes(
        resolve_checkpoint(bert), BertFineTuneClassifier(bert, freeze=freeze, epochs=1).fit(TEXTS, CLASSES).encoder_
    )
    assert lowest in min(name for name in changes if changes[name])
    network = Network(resolve_checkpoint(bert), "SequenceClassification", 2, "cpu", "float32", is_frozen=False)
    groups.group_parameters(network, 1, freeze, gradual=False)
    batch = network.encoder.tokenizer.single.fill([Ragged.from_rows([[9]])], np.arange(1))
    states = network.encoder.backend.iter_hidden_states(batch, range(4))
    assert [layer.requires_grad for layer in states].count(False) == (4 if freeze == "all" else freeze)


def test_layer_decay_and_gradual_unfreezing(bert):
    one_step = {"epochs": 1, "batch_size": 48, "warmup": 0, "weight_decay": 0, "learning_rate": 0.01}

    def compute_step_sizes(**options):
        changes = compute_weight_changes(
            resolve_checkpoint(bert), BertFineTuneClassifier(bert, **one_step | options).fit(TEXTS, CLASSES).encoder_
        )
        return [changes[f"encoder.layer.{k}.output.dense.weight"] for k in range(3)]

    np.testing.assert_allclose(
        compute_step_sizes(layer_decay=0.5), [0.0025, 0.005, 0.01], rtol=0.01
    )  # Adam's first step size equals its learning rate
    assert compute_step_sizes(gradual_unfreezing=True) == [0, 0, 0]
    low, middle, high = compute_step_sizes(gradual_unfreezing=True, epochs=8, learning_rate=1e-4)
    assert 0 < low < middle < high


def test_early_stopping_restores_the_best_weights(bert):
    wrong_labels = (CLASSES + 1) % 3
    classifier = BertFineTuneClassifier(bert, **TRAINING_OPTIONS).fit(TEXTS, CLASSES, X_val=TEXTS, y_val=wrong_labels)
    scores = classifier.history_["validation_score"]
    assert classifier.score(TEXTS, wrong_labels) == scores.max() > scores.iloc[-1]
    assert len(scores) < 15


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", ["auto", "bfloat16", "float16"])
def test_mixed_precision(bert, precision, device):
    classifier = BertFineTuneClassifier(bert, precision=precision, device=device, **TRAINING_OPTIONS)
    assert classifier.fit(TEXTS, CLASSES).score(TEXTS, CLASSES) > 0.9


def test_in_scikit_learns_composites(bert):
    classifier = BertFineTuneClassifier(bert, **TRAINING_OPTIONS)
    order = np.argsort(CLASSES)
    X, y = pd.Series(TEXTS)[order], CLASSES[order]
    search = GridSearchCV(classifier, {"learning_rate": [0, 0.01]}, cv=2, n_jobs=2, refit=False).fit(X, y)
    assert search.best_params_ == {"learning_rate": 0.01}
    tfidf = make_pipeline(TfidfVectorizer(), LogisticRegression())
    for composite in (
        VotingClassifier([("bert", classifier), ("tfidf", tfidf)], voting="soft"),
        CalibratedClassifierCV(classifier, cv=2),
    ):
        assert composite.fit(X, y).score(X, y) > 0.8


def test_invalid_input_raises(bert, elmo, tmp_path):
    classifier = BertFineTuneClassifier(bert, epochs=1)
    table = pd.DataFrame({"text": TEXTS, "label": CLASSES.astype(str)})
    with pytest.raises(ValueError, match="Column 1 of X is y itself"):
        classifier.fit(table, table["label"])
    with pytest.raises(ValueError, match="fitted on single texts"):
        classifier.fit(table[["text"]], CLASSES).predict(table)
    with pytest.raises(FloatingPointError, match="Lower learning_rate"):
        classifier.set_params(learning_rate=1e30, epochs=3).fit(TEXTS, CLASSES)
    with pytest.raises(ValueError, match="Pickle the estimator"):
        BertFineTuneClassifier(elmo, epochs=1).fit(TEXTS, CLASSES).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"y\[0\] is 2.*0 to 1"):
        BertFineTuneMultipleChoice(bert).fit([("a", "b", "c")], [2])
    with pytest.raises(ValueError, match="not a masked or causal"):
        DomainAdapter(elmo).fit(TEXTS)


@pytest.mark.parametrize(("family", "next_sentence"), [("bert", False), ("bert", True), ("gpt2", False)])
def test_adapting_lowers_held_out_perplexity(tmp_path, family, next_sentence):
    directory = build_checkpoint(family, tmp_path, auto=tf.AutoModelForPreTraining)
    texts = [f"{a} {b}" for a, b in zip(SENTENCES[:100], SENTENCES[100:200], strict=True)] + ["Alone.", ""]
    adapted = DomainAdapter(directory, next_sentence=next_sentence, **TRAINING_OPTIONS | {"epochs": 3})
    adapted.fit(texts, X_val=SENTENCES[200:260])
    assert adapted.perplexity(SENTENCES[260:]) < 0.7 * DomainAdapter.from_pretrained(directory).perplexity(
        SENTENCES[260:]
    )
    assert adapted.score(SENTENCES[259:199:-1]) == pytest.approx(adapted.history_["validation_score"].max(), rel=1e-4)
    classifier = BertFineTuneClassifier(adapted.encoder_, pooling="mean", epochs=1, learning_rate=0)
    start = classifier.fit(TEXTS, CLASSES).transform(TEXTS)
    after, before = (ContextualVectorizer(checkpoint).transform(TEXTS) for checkpoint in (adapted.encoder_, directory))
    oracle.assert_close(start, after)
    assert np.abs(after - before).max() > 0.1


def test_masking_is_15_percent_and_80_10_10(bert):
    network = Network(resolve_checkpoint(bert), "MaskedLM", 0, "cpu", "float32", is_frozen=True)
    rows = np.random.default_rng(0).integers(5, 300, (4000, 10))
    windows = network.encoder.tokenizer.single.fill([Ragged.from_rows(rows)], np.arange(4000))
    masked, targets = mask_tokens(network.encoder.tokenizer, windows)
    selected_tokens = np.concatenate(
        [tokens[indices] for tokens, indices in zip(masked.tokens, masked.output_indices, strict=True)]
    )
    assert set(masked.output_indices.values) == set(range(1, 11))
    np.testing.assert_allclose(
        [len(selected_tokens) / 40_000, np.mean(selected_tokens == 4), np.mean(selected_tokens == targets.values)],
        [0.15, 0.8, 0.1],
        atol=0.015,
    )


@pytest.mark.hub
def test_defaults_learn_from_100_rows():
    sample = load_sample()
    classifier = BertFineTuneClassifier("sentence-transformers/all-MiniLM-L6-v2", random_state=0)
    assert (
        classifier.fit(sample["text"][:100], sample["label"][:100]).score(sample["text"][100:], sample["label"][100:])
        > 0.75
    )


@pytest.mark.hub
def test_defaults_learn_from_5_rows_for_each_of_77_classes(data):
    train, test = (pd.read_csv(data / "banking77" / f"{name}.csv") for name in ("train", "test"))
    train, test = (rows.groupby("category").sample(5, random_state=0) for rows in (train, test))
    classifier = BertFineTuneClassifier("sentence-transformers/all-MiniLM-L6-v2", random_state=0)
    assert classifier.fit(train["text"], train["category"]).score(test["text"], test["category"]) > 0.5


def test_reordered_columns_raise(bert):
    X, y = pd.DataFrame({"premise": ["a", "b"], "hypothesis": ["c", "d"]}), [0, 1]
    swapped, classifier = X[["hypothesis", "premise"]], BertFineTuneClassifier(bert, epochs=1)
    with pytest.raises(ValueError, match="X_val has the columns"):
        classifier.fit(X, y, X_val=swapped, y_val=y)
    with pytest.raises(ValueError, match=r"but fit saw \['premise', 'hypothesis'\]"):
        classifier.fit(X, y).predict(swapped)
    assert len(classifier.fit(X.to_numpy(), y).predict(swapped)) == 2


def test_label_column_in_x_raises_even_if_y_is_encoded(bert):
    X = pd.DataFrame({"text": [f"text {i}" for i in range(20)], "label": ["ham", "spam"] * 10})
    with pytest.raises(ValueError, match="Column 1 of X is y itself"):
        BertFineTuneClassifier(bert).fit(X, X["label"] == "spam")
    assert len(BertFineTuneClassifier(bert, epochs=1).fit(X, [0, 0, 1, 1] * 5).history_) == 1
