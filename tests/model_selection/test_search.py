"""LayerSearchCV against GridSearchCV over the same Pipeline."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, LeaveOneOut, cross_val_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from skctx import ContextualVectorizer, LayerSearchCV, SpanVectorizer, TokenTagger, TokenVectorizer
from skctx.features import base
from skctx.inspection import LayerScoresDisplay
from skctx.metrics import entity_f1_scorer
from skctx.model_selection import cross_validation
from tests.tiny import DEPTH, SENTENCES

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TEXTS = pd.Series(SENTENCES[:150], index=np.arange(150)[::-1] // 2)
LENGTHS = TEXTS.str.len().to_numpy()
BINARY = np.where(TEXTS.str.contains("the "), "yes", "no")
CLASSES = np.array([3, 7, 9, 20])[np.digitize(LENGTHS, np.quantile(LENGTHS, [0.2, 0.5, 0.6]))]
MULTILABEL = np.c_[BINARY == "yes", CLASSES > 7, TEXTS.str.contains(",")].astype(int)
WORDS = TEXTS[:60].str.split()
TAGS = WORDS.map(lambda words: ["B-X" if len(word) > 5 else "B-Y" if len(word) < 3 else "O" for word in words])
ALPHAS, LAYERS, POOLINGS = [0.3, 30], [1, "last2"], ["mean", "cls"]


def build_logistic(class_weight=None):
    return LogisticRegression(solver="newton-cholesky", tol=1e-8, class_weight=class_weight)


def run_grid_search(vectorizer, model, X, y, alpha_name="clf__alpha", **options):
    pipeline = Pipeline([("vec", vectorizer), ("scale", StandardScaler()), ("clf", model)])
    pooling_name = "vec__pooling" if hasattr(vectorizer, "pooling") else "vec__subwords"
    grid = {alpha_name: ALPHAS, "vec__layers": LAYERS, pooling_name: POOLINGS}
    return GridSearchCV(pipeline, grid, error_score="raise", **options).fit(X, y)


def build_search(vectorizer, **options):
    return LayerSearchCV(vectorizer, **{"layers": LAYERS, "poolings": POOLINGS, "alphas": ALPHAS} | options)


def assert_same_results(actual, expected, tolerance):
    assert list(actual.cv_results_) == list(expected.cv_results_)
    assert actual.cv_results_["params"] == expected.cv_results_["params"]
    for name, values in expected.cv_results_.items():
        if name.startswith("mean_test"):
            assert np.ptp(values) > 2 * tolerance
            np.testing.assert_allclose(actual.cv_results_[name], values, rtol=0, atol=tolerance, err_msg=name)
        if name.startswith("param_") and name != "param_vec":
            assert actual.cv_results_[name].tolist() == values.tolist()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("y", [BINARY, CLASSES], ids=["binary", "multiclass"])
def test_classification_equals_grid_search(bert, y, class_weight, device):
    options = {"scoring": ["neg_log_loss", "roc_auc" if y is BINARY else "roc_auc_ovr"], "refit": "neg_log_loss"}
    vectorizer = ContextualVectorizer(bert, device=device)
    search = build_search(vectorizer, class_weight=class_weight, **options).fit(TEXTS, y)
    expected = run_grid_search(vectorizer, build_logistic(class_weight), TEXTS, y, **options)
    assert_same_results(search, expected, 5e-3)
    losses = [estimator.cv_results_["mean_test_neg_log_loss"] for estimator in (search, expected)]
    np.testing.assert_allclose(*losses, rtol=0, atol=1e-3)
    assert search.best_params_ == expected.best_params_
    assert search.best_score_ == pytest.approx(expected.best_score_, abs=1e-3)
    assert search.classes_.tolist() == expected.classes_.tolist()
    np.testing.assert_allclose(search.predict_proba(TEXTS), expected.predict_proba(TEXTS), atol=5e-3)
    assert search.score(TEXTS, y) == pytest.approx(expected.score(TEXTS, y), abs=1e-3)


@pytest.mark.parametrize("scoring", [None, "f1_macro"])
@pytest.mark.parametrize("y", [BINARY, CLASSES], ids=["binary", "multiclass"])
def test_predicted_labels_equal_grid_search(bert, y, scoring):
    search = build_search(ContextualVectorizer(bert), scoring=scoring).fit(TEXTS, y)
    expected = run_grid_search(ContextualVectorizer(bert), build_logistic(), TEXTS, y, scoring=scoring)
    assert_same_results(search, expected, 5e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("scoring", "class_weight"), [(None, None), ("f1_micro", "balanced"), ("roc_auc", {1: 3})])
def test_multilabel_equals_grid_search(bert, scoring, class_weight, device):
    vectorizer, model = ContextualVectorizer(bert, device=device), OneVsRestClassifier(build_logistic(class_weight))
    search = build_search(vectorizer, scoring=scoring, class_weight=class_weight).fit(TEXTS, MULTILABEL)
    expected = run_grid_search(vectorizer, model, TEXTS, MULTILABEL, "clf__estimator__alpha", scoring=scoring)
    assert_same_results(search, expected, 5e-3)
    assert search.predict(TEXTS).shape == MULTILABEL.shape


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("y", [LENGTHS + 1.7e9, np.c_[LENGTHS, 1000 * CLASSES]], ids=["offset", "two_outputs"])
def test_regression_equals_grid_search(bert, y, device):
    vectorizer = ContextualVectorizer(bert, device=device)
    search = build_search(vectorizer, task="regression").fit(TEXTS, y)
    expected = run_grid_search(vectorizer, Ridge(), TEXTS, y - y.mean(0))
    assert_same_results(search, expected, 1e-3)
    np.testing.assert_allclose(search.predict(TEXTS) - y.mean(0), expected.predict(TEXTS), atol=1e-3 * y.std())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scoring", [None, entity_f1_scorer])
def test_tagging_equals_grid_search(bert, scoring, device):
    vectorizer, poolings = TokenVectorizer(bert, device=device), ["first", "last"]
    search = build_search(vectorizer, task="tagging", poolings=poolings, scoring=scoring).fit(WORDS, TAGS)
    tagger = TokenTagger(Pipeline([("scale", StandardScaler()), ("clf", build_logistic())]))
    grid = {"clf__estimator__clf__alpha": ALPHAS, "vec__layers": LAYERS, "vec__subwords": poolings}
    expected = GridSearchCV(Pipeline([("vec", vectorizer), ("clf", tagger)]), grid, scoring=scoring).fit(WORDS, TAGS)
    assert_same_results(search, expected, 5e-3)
    assert search.score(WORDS, TAGS) == pytest.approx(expected.score(WORDS, TAGS), abs=5e-3)
    clone(search.best_estimator_).set_params(**search.best_params_)


@pytest.mark.parametrize(
    ("task", "y", "scoring"),
    [("classification", CLASSES, "neg_log_loss"), ("classification", MULTILABEL, None), ("regression", LENGTHS, None)],
)
@pytest.mark.parametrize("routing", [False, True])
def test_integer_weights_equal_repeated_rows_under_groups(bert, task, y, scoring, routing):
    weights, groups = np.arange(len(y)) % 4, np.arange(len(y)) % 7
    options = {"task": task, "scoring": scoring, "class_weight": None if task == "regression" else "balanced"}
    with sklearn.config_context(enable_metadata_routing=routing):
        search = build_search(ContextualVectorizer(bert), cv=GroupKFold(3), **options).fit(TEXTS, y, groups, weights)
        score = search.score(TEXTS, y, weights)
    rows = np.arange(len(y)).repeat(weights)
    splits = [[np.isin(rows, part) for part in split] for split in GroupKFold(3).split(y, groups=groups)]
    expected = build_search(ContextualVectorizer(bert), cv=splits, **options).fit(TEXTS.iloc[rows], y[rows])
    assert_same_results(search, expected, 1e-3)
    assert score == pytest.approx(expected.score(TEXTS.iloc[rows], y[rows]), abs=1e-3)


def test_weights_apply_per_sentence_in_tagging(bert):
    weights, split = np.arange(60) % 3, [(np.arange(40), np.arange(40, 60))]
    search = build_search(TokenVectorizer(bert), task="tagging", poolings=None, cv=split)
    scores = search.fit(WORDS, TAGS, sample_weight=weights).cv_results_["mean_test_score"]
    rows = np.arange(60).repeat(weights)
    search.set_params(cv=[(rows < 40, rows >= 40)]).fit(WORDS.iloc[rows], TAGS.iloc[rows])
    np.testing.assert_allclose(scores, search.cv_results_["mean_test_score"], atol=5e-3)


@pytest.mark.parametrize("class_count", [3, 4])
def test_a_class_that_is_absent_from_a_fold(bert, class_count):
    y = np.where(np.arange(150) < 10, 0, np.minimum(CLASSES, [7, 9][class_count - 3]))

    def compute_scores(estimator, X, y):
        known = np.isin(y, estimator.classes_)
        loss = log_loss(y[known], estimator.predict_proba(X)[known], labels=estimator.classes_)
        return {"loss": loss, "accuracy": estimator.score(X, y)}

    options = {"cv": KFold(3), "scoring": compute_scores, "refit": False}
    search = build_search(ContextualVectorizer(bert), **options).fit(TEXTS, y)
    assert_same_results(
        search, run_grid_search(ContextualVectorizer(bert), build_logistic(), TEXTS, y, **options), 1e-3
    )
    assert not hasattr(search, "predict")


@pytest.mark.filterwarnings("ignore:Label .* is present in all training examples")
def test_a_label_that_is_constant_in_a_fold(bert):
    y = np.c_[MULTILABEL[:, 0], np.arange(150) < 5, np.arange(150) >= 5]
    search = build_search(ContextualVectorizer(bert), cv=3).fit(TEXTS, y)
    model = OneVsRestClassifier(build_logistic())
    expected = run_grid_search(ContextualVectorizer(bert), model, TEXTS, y, "clf__estimator__alpha", cv=3)
    assert_same_results(search, expected, 5e-3)


def test_a_scorer_can_predict_other_rows_and_read_the_coefficients(bert):
    def compute_scores(estimator, X, y):
        return {"subset": estimator.predict_proba(X[:5])[:, 0].mean(), "norm": np.linalg.norm(estimator[-1].coef_)}

    options = {"cv": 2, "scoring": compute_scores, "refit": lambda results: 3}
    search = build_search(ContextualVectorizer(bert), **options).fit(TEXTS, BINARY)
    expected = run_grid_search(ContextualVectorizer(bert), LogisticRegression(max_iter=1000), TEXTS, BINARY, **options)
    assert_same_results(search, expected, 5e-3)
    assert search.best_params_ == expected.best_params_


def test_a_scorer_without_weights_warns(bert):
    search = build_search(ContextualVectorizer(bert), scoring=lambda estimator, X, y: estimator.score(X, y))
    with pytest.warns(UserWarning, match="takes no sample_weight"):
        assert search.fit(TEXTS, BINARY, sample_weight=LENGTHS).best_score_ > 0.5


def test_several_vectorizers_are_compared(bert, elmo):
    vectorizers = [ContextualVectorizer(bert), ContextualVectorizer(elmo)]
    search = LayerSearchCV(vectorizers, poolings="mean", alphas=ALPHAS).fit(TEXTS, CLASSES)
    pipeline = Pipeline([("vec", None), ("scale", StandardScaler()), ("clf", build_logistic())])
    grids = [
        {"vec": [vectorizer], "vec__layers": range(count), "vec__pooling": ["mean"], "clf__alpha": ALPHAS}
        for vectorizer, count in zip(vectorizers, (DEPTH + 1, 3), strict=True)
    ]
    assert_same_results(search, GridSearchCV(pipeline, grids).fit(TEXTS, CLASSES), 5e-3)
    assert search.best_estimator_["vec"].model == search.best_params_["vec"].model
    assert len(LayerScoresDisplay.from_search(search).lines_) == 2
    assert not hasattr(vectorizers[0], "model_digest_")


@pytest.mark.parametrize("cache", [False, True])
def test_each_text_is_encoded_once(bert, tmp_path, encoded, cache):
    search = LayerSearchCV(ContextualVectorizer(bert, cache=cache and tmp_path)).fit(iter(TEXTS), iter(BINARY))
    assert len(encoded) == len(TEXTS)
    assert len(search.cv_results_["params"]) == (DEPTH + 1) * 3 * 4
    assert sorted(set(search.cv_results_["param_clf__alpha"])) == [0.1, 2, 20, 200]


def test_small_memory_budgets_give_the_same_results(bert, tmp_path, encoded, monkeypatch):
    expected = build_search(ContextualVectorizer(bert), scoring="neg_log_loss").fit(TEXTS, CLASSES)
    for module, name in [
        (base, "_FEATURE_SET_BYTES"),
        *((cross_validation, f"_CPU_{n}_BYTES") for n in ("SOLVER", "BATCH")),
    ]:
        monkeypatch.setattr(module, name, 1)
    encoded.clear()
    search = clone(expected).set_params(vectorizer__cache=tmp_path, vectorizer__device="cpu").fit(TEXTS, CLASSES)
    assert len(encoded) == len(TEXTS)
    assert_same_results(search, expected, 1e-4)
    np.testing.assert_allclose(search.predict_proba(TEXTS), expected.predict_proba(TEXTS), atol=1e-3)


def test_pairs_spans_and_polars(bert):
    pl = pytest.importorskip("polars")  # GPU images often lack it
    pairs = pl.DataFrame({"a": SENTENCES[:150], "b": SENTENCES[150:300]})
    vectorizer, options = ContextualVectorizer(bert, pairs="separate"), {"scoring": "neg_log_loss"}
    search = build_search(vectorizer, **options).fit(pairs, pl.Series(BINARY))
    assert_same_results(search, run_grid_search(vectorizer, build_logistic(), pairs, BINARY, **options), 1e-3)
    with pytest.raises(ValueError, match="has the columns"):
        search.predict(pairs[["b", "a"]])
    spans = [(text.split(), 0) for text in TEXTS]
    assert LayerSearchCV(SpanVectorizer(bert)).fit(spans, BINARY).best_params_["vec__subwords"] == "mean"


def test_search_supports_nested_cv_and_pickling(bert):
    search = build_search(ContextualVectorizer(bert).set_output(transform="pandas"), cv=2)
    order = np.argsort(BINARY)
    assert cross_val_score(search, TEXTS.iloc[order], BINARY[order], cv=2).min() > 0.5
    restored = pickle.loads(pickle.dumps(search.set_params(cv=LeaveOneOut()).fit(TEXTS[:30], BINARY[:30])))
    assert restored.n_splits_ == 30
    np.testing.assert_array_equal(restored.decision_function(TEXTS), search.decision_function(TEXTS))


def test_the_progress_bar_counts_fits(bert, capsys):
    build_search(ContextualVectorizer(bert), verbose=True).fit(TEXTS, BINARY)
    assert "40/40" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": "all"}, "list of candidates"),
        ({"layers": [1, 99]}, "out of range"),
        ({"poolings": ["median"]}, "pooling='median'"),
        ({"alphas": [1, 0]}, "alphas=0"),
        ({"alphas": 1}, "list of positive numbers"),
        ({"task": "tagging"}, "with a TokenVectorizer"),
        ({"task": "regression", "class_weight": "balanced"}, "does not apply"),
        ({"scoring": ["accuracy", "f1"]}, "refit must be one of"),
        ({"scoring": "acuracy"}, "acuracy"),
        ({"cv": [(np.flatnonzero(BINARY == "no"), [0])]}, r"fold 0 have only the classes \['no'\]"),
    ],
)
def test_invalid_parameters_raise_before_encoding(bert, encoded, options, message):
    with pytest.raises(ValueError, match=message):
        build_search(ContextualVectorizer(bert, cache=False), **options).fit(TEXTS, BINARY)
    assert not encoded
