import pickle

import numpy as np
import pandas as pd
import pytest
import transformers as tf
from scipy.special import expit, softmax
from sklearn import config_context
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV

from skctx import ZeroShotClassifier
from tests.tiny import SENTENCES, build_checkpoint

TEXTS, CLASSES = [text[:40] for text in SENTENCES[:7]], ["room", "good", "a book"]
OPTIONS = {"template": "it is {}"}


def build_nli_checkpoint(family, directory, labels=("contradiction", "neutral", "entailment")):
    config = {"id2label": dict(enumerate(labels)), "label2id": {label: i for i, label in enumerate(labels)}}
    return build_checkpoint(family, directory, auto=tf.AutoModelForSequenceClassification, **config)


def run_pipeline(model, texts, template, multilabel):
    pipeline = tf.pipeline("zero-shot-classification", model, device="cpu")
    results = pipeline(texts, CLASSES, hypothesis_template=template, multi_label=multilabel)
    return [[result["scores"][result["labels"].index(label)] for label in sorted(CLASSES)] for result in results]


@pytest.mark.parametrize("multilabel", [False, True])
@pytest.mark.parametrize(
    ("family", "labels"),
    [
        ("bart", ("contradiction", "neutral", "entailment")),
        ("bert", ("ENTAILMENT", "NEUTRAL", "CONTRADICTION")),
        ("roberta", ("entailment", "not_entailment")),
    ],
)
def test_entailment_matches_the_pipeline(tmp_path, family, labels, multilabel):
    model = build_nli_checkpoint(family, tmp_path, labels)
    classifier = ZeroShotClassifier(model, CLASSES, multilabel=multilabel, **OPTIONS)
    expected = np.array(run_pipeline(model, TEXTS, OPTIONS["template"], multilabel))
    np.testing.assert_allclose(classifier.predict_proba(TEXTS), expected, atol=1e-5)
    predicted = expected > 0.5 if multilabel else np.sort(CLASSES)[expected.argmax(1)]
    np.testing.assert_array_equal(classifier.predict(TEXTS), predicted)
    assert classifier.predict_proba([]).shape == (0, 3)


def test_any_other_model_scores_by_cosine(bert):
    from sentence_transformers import SentenceTransformer

    model, descriptions = SentenceTransformer(bert, device="cpu"), {7: "good", 3: "a {book}"}
    cosines = model.similarity(model.encode(TEXTS), model.encode(["it is a {book}", "it is good", "it is "])).numpy()
    classifier = ZeroShotClassifier(bert, descriptions, **OPTIONS)
    assert classifier.classes_.tolist() == [3, 7]
    with config_context(transform_output="pandas"):
        np.testing.assert_allclose(
            classifier.predict_proba(pd.Series(TEXTS)), softmax(20 * cosines[:, :2], 1), atol=1e-4
        )
    np.testing.assert_allclose(classifier.decision_function(TEXTS), 20 * (cosines[:, 1] - cosines[:, 0]), atol=1e-4)
    expected = expit(20 * (cosines[:, :2] - cosines[:, 2:]))
    np.testing.assert_allclose(classifier.set_params(multilabel=True).predict_proba(TEXTS), expected, atol=1e-4)


def test_the_end_of_a_long_text_is_read(tmp_path):
    classifier = ZeroShotClassifier(build_nli_checkpoint("bert", tmp_path), CLASSES, **OPTIONS)
    first, second = classifier.decision_function(["the " * 200 + ending for ending in ("good", "not the book")])
    assert np.abs(first - second).max() > 1e-4
    with pytest.raises(ValueError, match=r"X\[1\]"):
        classifier.set_params(long_text="error").predict(["short", "the " * 200])


def test_fit_takes_the_labels_of_y_and_pins_the_weights(tmp_path):
    model, y = build_nli_checkpoint("bert", tmp_path), ["a_book", "good"] * 3
    with pytest.raises(NotFittedError):
        ZeroShotClassifier(model).predict(TEXTS)
    search = GridSearchCV(ZeroShotClassifier(model), {"template": ["{}", "it is {}"]}, cv=2).fit(TEXTS[:6], y)
    expected = ZeroShotClassifier(model, ["good", "a book"], **search.best_params_).predict_proba(TEXTS)
    saved = pickle.dumps(search.best_estimator_)
    np.testing.assert_array_equal(pickle.loads(saved).predict_proba(TEXTS), expected)
    build_checkpoint("bert", tmp_path, seed=1)
    with pytest.raises(ValueError, match="other weights"):
        pickle.loads(saved).predict(TEXTS)


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({"classes": "good"}, None, "must be a list"),
        ({"classes": ["good"]}, None, "two labels or more"),
        ({"classes": []}, None, "two labels or more"),
        ({"classes": ["good", "good", "bad"]}, None, "distinct"),
        ({"classes": CLASSES, "template": "it is"}, None, "must contain"),
        ({"classes": CLASSES}, ["good", "bad"], "has the label 'bad'"),
        ({"classes": CLASSES, "multilabel": True}, np.eye(2), "2 columns"),
    ],
)
def test_invalid_options(bert, options, y, message):
    with pytest.raises(ValueError, match=message):
        ZeroShotClassifier(bert, **options).fit(TEXTS[:2], y)


def test_entailment_labels_without_a_head_are_an_error(tmp_path):
    model = build_checkpoint("bert", tmp_path, id2label={0: "entailment", 1: "not_entailment"})
    with pytest.raises(ValueError, match="not the weights of their head"):
        ZeroShotClassifier(model, CLASSES).predict(TEXTS)


@pytest.mark.hub
def test_bart_large_mnli_matches_the_pipeline():
    classifier = ZeroShotClassifier(classes=CLASSES)
    expected = run_pipeline(classifier.model, TEXTS[:2], classifier.template, False)
    np.testing.assert_allclose(classifier.predict_proba(TEXTS[:2]), expected, atol=1e-4)
