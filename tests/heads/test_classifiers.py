"""Behaviour common to all classification heads."""

import pickle
import pickletools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import sklearn
import torch
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import Pipeline

from skctx import LayerMixer, RNNClassifier, TokenVectorizer


@pytest.fixture(params=[LayerMixer, RNNClassifier])
def make_head(request):
    defaults = {"hidden_size": 16} if request.param is RNNClassifier else {}
    return lambda **options: request.param(**defaults | {"random_state": 0} | options)


def make_stacks(classes, seed=0, dim=8, noise=1.0):
    """Stacks of two layers, sampled around a centroid per class."""
    rng, centres = np.random.default_rng(seed), np.random.default_rng(9).normal(size=(77, dim))
    return [centres[c] + noise * rng.normal(size=(rng.integers(2, 7), 2, dim)) for c in classes]


@pytest.mark.parametrize("names", [["z", "m", "a"], [9, 3, 7], [True, False, False]])
def test_classes_are_sorted_and_keep_their_type(make_head, names):
    classes = np.arange(100) % 3
    y = [names[c] for c in classes]
    model = make_head().fit(make_stacks(classes), y)
    X = make_stacks(classes, seed=1)
    assert model.classes_.tolist() == sorted(set(names))
    assert type(model.predict(X).tolist()[0]) is type(names[0])
    assert np.mean(model.classes_[model.predict_proba(X).argmax(1)] == y) > 0.9
    assert "validation_score" not in model.history_  # too few rows to split


def test_five_rows_for_each_of_77_classes(make_head):
    y = np.arange(385) // 5
    model = make_head(**{"hidden_size": 128} if "hidden_size" in make_head().get_params() else {}).fit(
        make_stacks(y, dim=32), y
    )
    assert model.score(make_stacks(y, seed=1, dim=32), y) > 0.9


def test_folds_are_stratified(make_head):
    y = np.arange(60) // 20
    assert cross_val_score(make_head(epochs=40), make_stacks(y, noise=0.3), y, cv=3).min() > 0.9


def test_predictions_are_batch_invariant_and_thread_safe(make_head):
    y = np.arange(30) % 2
    X = [*make_stacks(y[:-1]), np.empty((0, 2, 8))]
    model = make_head(epochs=3).fit(X, y)
    with ThreadPoolExecutor(8) as threads:
        unbatched = np.vstack(list(threads.map(lambda row: model.predict_proba([row]), X)))
    np.testing.assert_allclose(model.predict_proba(X), unbatched, atol=1e-6)
    assert model.predict_proba([]).shape == (0, 2)


def test_random_state_is_deterministic_and_preserves_global_rng(make_head):
    y = np.arange(40) % 2
    X = make_stacks(y)
    before = torch.get_rng_state().tolist(), np.random.get_state()[1:3]  # noqa: NPY002
    model = make_head(epochs=3).fit(X, y)
    first = model.predict_proba(X)
    with torch.inference_mode():
        np.testing.assert_array_equal(model.fit(X[::-1], y).fit(X, y).predict_proba(X), first)
    assert not np.array_equal(make_head(epochs=3, random_state=None).fit(X, y).predict_proba(X), first)
    np.testing.assert_equal((torch.get_rng_state().tolist(), np.random.get_state()[1:3]), before)  # noqa: NPY002


def test_warm_start_resumes(make_head):
    y = np.arange(40) % 2
    model = make_head(epochs=10, warm_start=True).fit(make_stacks(y), y)
    first = model.history_["loss"]
    assert model.fit(make_stacks(y), y).history_["loss"][10:13].mean() < first[:3].mean() - 0.02
    with pytest.raises(ValueError, match="label 2, which is not among"):
        model.fit(make_stacks(y), y + 1)


@pytest.mark.parametrize("weight_type", ["class", "sample"])
def test_weights(make_head, weight_type):
    y = np.arange(100) % 2
    X = np.ones((100, 1, 2, 8))  # uninformative features
    model = make_head(class_weight={0: 1, 1: 9} if weight_type == "class" else None, learning_rate=0.01, dropout=0)
    model.fit(X, y, sample_weight=1 + 8 * y if weight_type == "sample" else None)
    assert model.predict_proba(X)[:, 1].mean() > 0.7


def test_early_stopping_restores_the_best_epoch(make_head):
    y = np.arange(60) % 2
    X = make_stacks(y)
    model = make_head(epochs=50).fit(X, y, X_val=X, y_val=1 - y)  # validation loss rises each epoch
    assert len(model.history_) == 6
    loss = -np.log(model.predict_proba(X)[range(60), 1 - y]).mean()
    assert loss == pytest.approx(-model.history_["validation_score"][0], rel=1e-4)
    assert len(make_head(epochs=7, early_stopping=False).fit(X, y, X_val=X, y_val=1 - y).history_) == 7
    assert "validation_score" in make_head(epochs=1, early_stopping=True).fit(X, y).history_


def test_validation_data_in_a_pipeline(make_head, bert, texts):
    y = np.arange(40) % 2
    steps = [("vec", TokenVectorizer(bert, layers="all", combine="stack")), ("head", make_head(epochs=2))]
    with pytest.raises(ValueError, match=r"X_val holds text.*transform_input"):
        Pipeline(steps, transform_input=None).fit(texts, y, head__X_val=texts, head__y_val=y)
    assert "validation_score" in Pipeline(steps).fit(texts, y, head__X_val=texts, head__y_val=y)[-1].history_
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = Pipeline(steps).fit(texts, y, X_val=texts[:9], y_val=y[:9])
    assert list(pipeline[-1].history_) == ["epoch", "loss", "validation_score", "seconds"]


def test_pickle_is_plain_data_and_loads_without_device(make_head):
    y = np.arange(20) % 2
    X = make_stacks(y)
    model = make_head(epochs=2).fit(X, y)
    expected = model.predict_proba(X)
    data = pickle.dumps(model.set_params(device="cuda:99"))
    names = {arg.split(".")[0] for _, arg, _ in pickletools.genops(data) if isinstance(arg, str)}
    assert not names & {"torch", "pandas", "sklearn"}
    with pytest.warns(UserWarning, match="saved device"):
        restored = pickle.loads(data)
    np.testing.assert_array_equal(restored.predict_proba(X), expected)
    assert restored.history_.equals(model.history_)


def test_attention_peaks_at_informative_word():
    rng = np.random.default_rng(0)
    X, y, indices = rng.normal(size=(600, 8, 4)) * [0.1, 0.1, 1, 1], np.arange(600) % 2, rng.integers(8, size=600)
    X[range(600), indices, y] = 3
    model = RNNClassifier(hidden_size=8, dropout=0, learning_rate=0.01, random_state=0).fit(X, y)
    attention = np.stack(model.attention_weights(X))
    np.testing.assert_allclose(attention.sum(1), 1, rtol=1e-5)
    assert np.mean(abs(attention.argmax(1) - indices) <= 1) > 0.8


@pytest.mark.gpu
def test_gpu_matches_cpu(make_head):
    y = np.arange(100) % 3
    model = make_head(device="cuda").fit(make_stacks(y), y)
    on_gpu = model.predict_proba(make_stacks(y))
    np.testing.assert_allclose(model.set_params(device="cpu").predict_proba(make_stacks(y)), on_gpu, atol=1e-3)


def test_refit_invalidates_cached_network():
    X, classifier = [np.ones((3, 4)), -np.ones((5, 4))], RNNClassifier(hidden_size=8, random_state=0)
    for y in ["up", "down"], ["down", "up"]:
        assert classifier.fit(X, y).predict(X).tolist() == y
