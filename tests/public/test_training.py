"""Weights, validation, target scaling, trained heads and windows."""

import enum
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as tf
from sklearn.base import clone
from sklearn.metrics import r2_score

import skctx
from skctx import BertFineTuneClassifier, BertFineTuneRegressor, BertFineTuneTagger
from tests.finetune.test_estimators import CLASSES, KEYS, TEXTS, TRAINING_OPTIONS
from tests.tiny import SENTENCES, WORDS, build_checkpoint

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RARE = np.arange(100) < 4
BATCH_SIZES = [1, 4, 32]


@pytest.fixture(scope="module")
def build_model(tmp_path_factory):
    """A tiny model without dropout, so that the optimum of a loss can be computed by hand."""

    def build_without_dropout(family="bert", **options):
        names = {"bert": ["hidden_dropout_prob", "attention_probs_dropout_prob"], "bart": ["dropout"]}
        options |= dict.fromkeys(names.get(family, ["attn_pdrop", "embd_pdrop", "resid_pdrop"]), 0.0)
        return build_checkpoint(family, tmp_path_factory.mktemp(family), **options)

    return build_without_dropout


def get_options(batch_size, learning_rate=0.003):
    """At least 300 updates, at a rate that falls with the batch's size."""
    epochs = max(6, 3 * batch_size)
    return {"batch_size": batch_size, "epochs": epochs, "learning_rate": learning_rate * (batch_size / 32) ** 0.5}


def get_weights(fraction):
    """Weights that give the rare rows this share of the total."""
    return np.where(RARE, fraction / RARE.sum(), (1 - fraction) / (~RARE).sum())


@pytest.mark.parametrize("batch_size", BATCH_SIZES)
@pytest.mark.parametrize("kind", ["fine-tuner", "rnn", "mixer"])
def test_classifiers_estimate_the_weighted_frequency(build_model, kind, batch_size):
    options = get_options(batch_size, 0.003 if kind == "fine-tuner" else 0.03) | {"random_state": 0}
    model, X = {
        "fine-tuner": lambda: (BertFineTuneClassifier(build_model(), freeze="all", **options), ["a"] * 100),
        "rnn": lambda: (skctx.RNNClassifier(hidden_size=4, dropout=0, **options), np.ones((100, 2, 4))),
        "mixer": lambda: (skctx.LayerMixer(**options), np.ones((100, 2, 4))),
    }[kind]()
    balanced = clone(model).set_params(class_weight="balanced").fit(X, RARE, sample_weight=1 + 4 * RARE)
    assert balanced.predict_proba(X[:1])[0, 1] == pytest.approx(0.5, abs=0.06)
    assert model.fit(X, RARE, get_weights(0.75)).predict_proba(X[:1])[0, 1] == pytest.approx(0.75, abs=0.06)


@pytest.mark.parametrize("batch_size", BATCH_SIZES)
@pytest.mark.parametrize("kind", ["regressor", "tagger", "choice", "mixer", "crf"])
def test_other_estimators_estimate_the_weighted_mean(build_model, kind, batch_size):
    options = get_options(batch_size, 0.03 if kind in ("mixer", "crf") else 0.003) | {"random_state": 0}
    weights, tags, stack = get_weights(0.75), RARE[:, None].astype(int).tolist(), np.ones((100, 2, 4))
    if kind == "regressor":
        actual = (
            BertFineTuneRegressor(build_model(), freeze="all", **options).fit(["a"] * 100, RARE, weights).predict(["a"])
        )
    elif kind == "tagger":
        tagger = BertFineTuneTagger(build_model(), freeze="all", **options).fit([["a"]] * 100, tags, weights)
        actual = tagger.predict_proba([["a"]])[0][:, 1]
    elif kind == "choice":
        estimator = skctx.BertFineTuneMultipleChoice(build_model(), **options)
        actual = estimator.fit([("a", "the", "book")] * 100, RARE, weights).predict_proba([("a", "the", "book")])[:, 1]
    elif kind == "mixer":
        actual = skctx.LayerMixer("regression", **options).fit(stack, RARE, weights).predict(stack[:1])
    else:
        tagger = skctx.SequenceTagger(hidden_size=0, dropout=0, **options).fit(stack[:, :1], tags, weights)
        actual = tagger.predict_proba(stack[:1, :1])[0][:, 1]
    assert actual[0] == pytest.approx(0.75, abs=0.06)


@pytest.mark.parametrize("batch_size", [1, 8])
def test_text_models_predict_the_target_with_the_larger_weight(build_model, batch_size):
    options = {"batch_size": batch_size, "epochs": 2 + batch_size, "learning_rate": 0.003, "random_state": 0}
    y, weights = np.where(RARE, "book", "film").tolist(), get_weights(0.8)
    pairs = [("what", "the book and the film")] * 100
    assert skctx.BertFineTuneReader(build_model(), **options).fit(pairs, y, weights).predict(pairs[:1])[0] == "book"
    seq2seq = skctx.Seq2SeqFineTuner(build_model("bart", auto=tf.AutoModelForSeq2SeqLM), **options)
    assert seq2seq.fit(["a"] * 100, y, weights).predict(["a"])[0] == "book"
    adapter = skctx.DomainAdapter(build_model("gpt2", auto=tf.AutoModelForCausalLM), **options)
    adapter.fit([f"the {word}" for word in y], sample_weight=weights)
    assert adapter.score(["the book"]) > adapter.score(["the film"])


def test_balanced_applies_to_each_label_of_multilabel_y(build_model):
    y = np.c_[RARE, np.arange(100) % 10 > 0, np.arange(100) % 5 == 0]
    model = BertFineTuneClassifier(
        build_model(), freeze="all", class_weight="balanced", random_state=0, **get_options(8)
    )
    np.testing.assert_allclose(model.fit(["a"] * 100, y).predict_proba(["a"])[0], 0.5, atol=0.06)


def test_validation_uses_the_sample_weights(build_model):
    """Rows of weight 1e-6 have the wrong label, so only a weighted score is near 1."""
    is_wrong = np.arange(96) >= 48
    y, weights = (np.tile(CLASSES, 2) + is_wrong) % 3, np.where(is_wrong, 1e-6, 1)
    options = TRAINING_OPTIONS | {"early_stopping": True, "validation_fraction": 0.25, "learning_rate": 0.003}
    X = [KEYS[c] for c in CLASSES] * 2
    for model in (BertFineTuneClassifier(build_model(), **options), BertFineTuneRegressor(build_model(), **options)):
        assert model.fit(X, y, weights).history_["validation_score"].max() > 0.9


def test_early_stopping_continues_while_the_loss_decreases(bert):
    y = np.eye(12, dtype=int)[np.arange(48) % 12]
    model = BertFineTuneClassifier(bert, probe=False, epochs=12, learning_rate=3e-4, random_state=0).fit(
        TEXTS, y, X_val=TEXTS, y_val=y
    )
    assert model.history_["validation_score"].tolist() == [0] * 12


@pytest.mark.parametrize("probe", [True, False])
def test_a_multilabel_head_starts_at_the_label_frequencies(bert, probe):
    y = np.c_[RARE, ~RARE]
    model = BertFineTuneClassifier(bert, probe=probe, epochs=1, learning_rate=0, random_state=0).fit(SENTENCES[:100], y)
    np.testing.assert_allclose(model.predict_proba(SENTENCES[:100]).mean(0), [0.04, 0.96], atol=0.02)


@pytest.mark.hub
def test_defaults_learn_20_sparse_labels():
    rng, words = np.random.default_rng(0), np.array([word for word in WORDS if len(word) > 3][:20])
    label_indices = np.array([rng.choice(20, 2, replace=False) for _ in range(1200)])
    X, y = [" ".join(pair) for pair in words[label_indices]], np.eye(20, dtype=int)[label_indices].sum(1)
    assert BertFineTuneClassifier(MINILM, random_state=0).fit(X[:1000], y[:1000]).score(X[1000:], y[1000:]) > 0.75


@pytest.mark.parametrize("family", ["bert", "gpt2"])
@pytest.mark.parametrize(("offset", "precision"), [(1.7e9, "float32"), (2000, "bfloat16"), (2000, "float16")])
def test_large_mean_of_y_does_not_reduce_accuracy(tiny, tmp_path, family, offset, precision):
    y = 10.0 * CLASSES
    centred = BertFineTuneRegressor(tiny(family), **TRAINING_OPTIONS).fit(TEXTS, y).score(TEXTS, y)
    model = (
        BertFineTuneRegressor(tiny(family), **TRAINING_OPTIONS).fit(TEXTS, y + offset).set_params(precision=precision)
    )
    model.save_pretrained(tmp_path)
    assert centred > 0.7
    for fitted in (model, BertFineTuneRegressor.from_pretrained(tmp_path)):
        assert r2_score(y + offset, fitted.predict(TEXTS)) == pytest.approx(centred, abs=0.02)


def test_transformers_predicts_in_the_units_of_y_from_a_head_without_bias(tiny, tmp_path):
    model = BertFineTuneRegressor(tiny("gpt2"), **TRAINING_OPTIONS | {"epochs": 2}).fit(TEXTS, 5000 + 1000.0 * CLASSES)
    model.save_pretrained(tmp_path)
    inputs = tf.AutoTokenizer.from_pretrained(tmp_path)(TEXTS[0], return_tensors="pt")
    actual = tf.AutoModelForSequenceClassification.from_pretrained(tmp_path)(**inputs).logits.item()
    assert actual == pytest.approx(model.predict(TEXTS[:1])[0], rel=1e-4)


WORD_LISTS = [text.split() for text in TEXTS]
TRAINED_CASES = {
    "classifier": (BertFineTuneClassifier, TEXTS, np.array(["z", "a", "m"])[CLASSES], "predict_proba"),
    "multilabel": (BertFineTuneClassifier, TEXTS, np.eye(3, dtype=int)[CLASSES], "predict_proba"),
    "regressor": (BertFineTuneRegressor, TEXTS, 100.0 * CLASSES + 7, "predict"),
    "tagger": (
        BertFineTuneTagger,
        WORD_LISTS,
        [["B-X" if w in KEYS else "O" for w in row] for row in WORD_LISTS],
        "predict_proba",
    ),
    "choice": (skctx.BertFineTuneMultipleChoice, [(text, *KEYS) for text in TEXTS], CLASSES, "predict_proba"),
    "reader": (
        skctx.BertFineTuneReader,
        [("what", text) for text in TEXTS],
        [KEYS[c] for c in CLASSES],
        "predict_spans",
    ),
}


def predict_numbers(model, method, X):
    output = getattr(model, method)(X)
    return (
        output["score"].to_numpy() if method == "predict_spans" else np.concatenate([np.ravel(row) for row in output])
    )


@pytest.mark.parametrize("case", TRAINED_CASES)
def test_fit_starts_from_a_checkpoints_trained_head(bert, tmp_path, case):
    cls, X, y, method = TRAINED_CASES[case]
    model = cls(bert, **TRAINING_OPTIONS).fit(X, y)
    model.save_pretrained(tmp_path)
    for continued in (cls.from_pretrained(tmp_path), cls(model.encoder_)):
        continued.set_params(learning_rate=1e-9, epochs=1).fit(X[:30], y[:30])
        np.testing.assert_allclose(
            predict_numbers(continued, method, X), predict_numbers(model, method, X), atol=1e-3, rtol=1e-3
        )


def test_a_trained_head_is_matched_by_label_name(tmp_path):
    labels = {0: "POS", 1: "NEUTRAL", 2: "NEG"}
    directory = build_checkpoint("bert", tmp_path, auto=tf.AutoModelForSequenceClassification, id2label=labels)
    logits = BertFineTuneClassifier.from_pretrained(directory).decision_function(TEXTS)  # NEG, NEUTRAL, POS
    model = BertFineTuneClassifier(directory, probe=False, learning_rate=0, epochs=1)
    np.testing.assert_allclose(
        model.fit(TEXTS, ["neg", "pos"] * 24).decision_function(TEXTS), logits[:, 2] - logits[:, 0], atol=1e-5
    )
    assert np.abs(model.fit(TEXTS, ["neg", "spam"] * 24).decision_function(TEXTS)).max() < 0.5


def test_a_trained_regression_head_is_converted_to_other_units(bert):
    model = BertFineTuneRegressor(bert, **TRAINING_OPTIONS).fit(TEXTS, CLASSES)
    y = 1e6 - 300.0 * CLASSES
    assert BertFineTuneRegressor(model.encoder_, learning_rate=0, epochs=1).fit(TEXTS, y).score(TEXTS, y) > 0.7


@pytest.mark.parametrize("case", TRAINED_CASES)
def test_from_pretrained_restores_the_parameters_that_affect_prediction(bert, tmp_path, case):
    cls, X, y, method = TRAINED_CASES[case]
    model = cls(bert, epochs=1, long_text="truncate").fit(X, y).set_params(max_length=np.int64(7))
    if case == "reader":
        model.set_params(abstain=True, max_answer_length=1)
    model.save_pretrained(tmp_path)
    restored = cls.from_pretrained(tmp_path)
    assert (restored.max_length, restored.long_text) == (7, "truncate")
    np.testing.assert_allclose(predict_numbers(restored, method, X), predict_numbers(model, method, X), atol=1e-4)


def test_a_directory_of_format_1_keeps_the_mean_of_its_windows(bert, tmp_path):
    BertFineTuneClassifier(bert, epochs=1).fit(TEXTS, CLASSES).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config.pop("skctx_parameters")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert BertFineTuneClassifier.from_pretrained(tmp_path).window_pooling == "mean"


@pytest.mark.parametrize("cls", [BertFineTuneClassifier, BertFineTuneRegressor])
def test_column_of_a_2d_y_in_x_raises(bert, cls):
    y = np.c_[CLASSES == 0, CLASSES == 1, np.arange(48) % 2].astype(int)
    for cells in (y[:, 1].astype(str), np.array(["a", "b"])[y[:, 2]], (np.arange(48) % 6).astype(str)):
        with pytest.raises(ValueError, match="Column 1 of X is y itself"):
            cls(bert, epochs=1).fit(pd.DataFrame({"text": TEXTS, "label": cells}), y)


@pytest.mark.parametrize("pooling", ["mean", "max", "logsumexp"])
def test_window_pooling_merges_the_windows_logits(bert, pooling):
    model = BertFineTuneClassifier(bert, max_length=6, window_pooling=pooling, **TRAINING_OPTIONS | {"epochs": 2})
    parts = [" ".join(WORDS[i : i + 4]) for i in (0, 4, 8)]
    logits = torch.from_numpy(model.fit([f"{text} {text}" for text in TEXTS], CLASSES).decision_function(parts))
    expected = {"mean": logits.mean(0), "max": logits.amax(0), "logsumexp": logits.logsumexp(0) - np.log(3)}[pooling]
    np.testing.assert_allclose(model.decision_function([" ".join(parts), parts[0]]), [expected, logits[0]], atol=1e-5)


@pytest.mark.hub
def test_a_cross_encoder_finds_the_relevant_paragraph_anywhere():
    model = BertFineTuneRegressor.from_pretrained("cross-encoder/ms-marco-MiniLM-L6-v2")
    paragraph = "The Eiffel Tower was completed in 1889 for the World's Fair in Paris. It is 330 metres tall."
    filler = " ".join(SENTENCES).split()[:1200]
    texts = [" ".join([*filler[:i], paragraph, *filler[i:]]) for i in range(0, 1201, 100)]
    scores = model.predict([("When was the Eiffel Tower completed?", text) for text in [*texts, " ".join(filler)]])
    assert scores[:-1].min() > 0 > scores[-1]


@pytest.mark.hub
def test_int8_predicts_a_blank_text_as_well_as_any_other():
    model = BertFineTuneClassifier("google-bert/bert-base-uncased", epochs=1, freeze="all").fit(TEXTS[:4], [0, 1] * 2)
    texts = ["", " \n", "A fine film."]
    expected, quantized = model.transform(texts), model.set_params(precision="int8").transform(texts)
    assert torch.cosine_similarity(torch.from_numpy(expected), torch.from_numpy(quantized)).min() > 0.99
    np.testing.assert_allclose(
        model.predict_proba([""]), model.set_params(precision="auto").predict_proba([""]), atol=1e-4
    )


@pytest.mark.parametrize("family", ["bert", "elmo"])
def test_fit_completes_after_the_base_model_directory_is_removed(bert, elmo, tmp_path, family):
    directory = Path(shutil.copytree(elmo if family == "elmo" else bert, tmp_path / "model"))
    hook = torch.nn.modules.module.register_module_forward_hook(lambda *_: shutil.rmtree(directory, ignore_errors=True))
    with hook:
        model = BertFineTuneClassifier(directory, **TRAINING_OPTIONS).fit(TEXTS, CLASSES)
    assert not directory.exists()
    assert model.score(TEXTS, CLASSES) > 0.9


class Colour(str, enum.Enum):  # noqa: UP042 - unlike StrEnum, its str() is not its value
    RED = "red"
    GREEN = "green"
    BLUE = "blue"


def test_labels_of_a_string_enum(bert, tmp_path):
    y = [list(Colour)[c] for c in CLASSES]
    model = pickle.loads(pickle.dumps(BertFineTuneClassifier(bert, **TRAINING_OPTIONS).fit(TEXTS, y)))
    assert model.classes_.tolist() == [Colour.BLUE, Colour.GREEN, Colour.RED]
    assert np.mean([a is b for a, b in zip(model.predict(TEXTS), y, strict=True)]) > 0.9
    model.save_pretrained(tmp_path)
    assert BertFineTuneClassifier.from_pretrained(tmp_path).classes_.tolist() == ["blue", "green", "red"]
    stack = np.eye(3)[CLASSES][:, None].repeat(2, axis=1)
    assert skctx.LayerMixer(random_state=0).fit(stack, y).predict(stack).tolist() == y


@pytest.mark.parametrize("cls", [BertFineTuneClassifier, BertFineTuneRegressor])
def test_a_column_of_lists_equals_a_matrix(bert, cls):
    y, model = np.c_[CLASSES > 0, CLASSES < 2].astype(int), cls(bert, epochs=1, random_state=0)
    np.testing.assert_array_equal(
        model.fit(TEXTS, pd.Series(y.tolist())).predict(TEXTS), model.fit(TEXTS, y).predict(TEXTS)
    )


def test_an_answer_with_offset_minus_one(bert):
    X = [("what", "the book and the film")] * 2
    y = [{"text": ["film"], "answer_start": [-1]}, [("novel", -1), ("book", 4)]]
    model = skctx.BertFineTuneReader(bert, epochs=1, random_state=0)
    assert model.fit(X, y).encoder_ == clone(model).fit(X, ["film", "book"]).encoder_
    with pytest.raises(ValueError, match=r"y\[0\].*not in its context"):
        model.fit(X, [("novel", -1), "book"])


def test_error_messages_suggest_the_fix(bert):
    with pytest.raises(ValueError, match=r"BertFineTuneTagger\.from_pretrained"):
        BertFineTuneTagger("dslim/bert-base-NER").predict([["a"]])
    model = BertFineTuneClassifier(bert, epochs=1, warm_start=True).fit(TEXTS, CLASSES)
    with pytest.raises(ValueError, match=r"model=old\.encoder_"):
        model.fit(TEXTS, CLASSES + 1)


def test_a_fitted_mixer_keeps_its_task():
    X = np.random.default_rng(0).normal(size=(48, 2, 4))
    model = skctx.LayerMixer(epochs=1).fit(X, CLASSES)
    expected = model.predict_proba(X)
    for task in ("regression", "tagging"):
        np.testing.assert_array_equal(model.set_params(task=task).predict_proba(X), expected)
    assert model.set_params(task="regression").fit(X, CLASSES).predict(X).dtype == np.float64


def test_results_are_independent_of_torch_default_dtype(tmp_path, elmo):
    bert, stack = build_checkpoint("bert", tmp_path, seed=11), np.random.default_rng(0).normal(size=(48, 2, 4))
    words, tags = stack[:, None], CLASSES[:, None].tolist()
    cases = [
        (skctx.LayerMixer(epochs=1), stack, CLASSES),
        (skctx.RNNClassifier(epochs=1), words, CLASSES),
        (skctx.SequenceTagger(epochs=1), words, tags),
        (skctx.LayerSearchCV(skctx.ContextualVectorizer(bert, precision="int8"), layers=[1]), TEXTS, CLASSES),
        (BertFineTuneRegressor(elmo, epochs=1), TEXTS, CLASSES),
        *((cls(bert, epochs=1), X, y) for cls, X, y, _ in TRAINED_CASES.values()),
    ]
    torch.set_default_dtype(torch.float64)
    try:
        scores = [model.fit(X, y).score(X, y) for model, X, y in cases]
    finally:
        torch.set_default_dtype(torch.float32)
    assert scores == pytest.approx([model.score(X, y) for model, X, y in cases], abs=1e-4)
