import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from skctx import ContextualVectorizer, LayerMixer, TokenVectorizer
from skctx._utils.ragged import to_object_array

SCALES = np.logspace(-2, 2, 13)[:, None]


def make_stack(n, layer, seed=0):
    """13 layers of noise at different scales, and a signal in one."""
    X = np.random.default_rng(seed).normal(size=(n, 13, 8))
    return (X * SCALES + 5 * SCALES).astype(np.float32), X[:, layer, :2].sum(1)


@pytest.mark.parametrize("layer", [0, 5, 12])
@pytest.mark.parametrize("task", ["classification", "regression", "tagging"])
def test_selects_informative_layer(task, layer):
    X, signal = make_stack(1800, layer)
    tags = np.where(signal > 0, "N", "V")
    y = {"classification": signal > 0, "regression": 1000 * signal + 5000, "tagging": tags}[task]
    if task == "tagging":
        X, y = to_object_array(np.split(X, 600)), np.split(y, 600)
    half = len(X) // 2
    mixer = LayerMixer(task, random_state=0).fit(X[:half], y[:half])
    assert mixer.weights_[layer] > 0.5
    assert mixer.score(X[half:], y[half:]) > 0.85
    assert (is_classifier(mixer), is_regressor(mixer)) == (task == "classification", task == "regression")


def test_transform_matches_formula_for_any_batch():
    X, signal = make_stack(200, 3)
    mixer = LayerMixer(random_state=0, epochs=3).fit(X, signal > 0)
    expected = mixer.gamma_ * sum(mixer.weights_[j] * X[:, j] / mixer.scales_[j] for j in range(13))
    np.testing.assert_allclose(mixer.transform(X), expected, rtol=1e-5)
    np.testing.assert_allclose(mixer.transform(X[:1]), expected[:1], rtol=1e-5)
    np.testing.assert_allclose(mixer.transform([X[:2], X[2:5]])[1], expected[2:5], rtol=1e-5)
    np.testing.assert_allclose(mixer.scales_, SCALES[:, 0], rtol=0.15)


def test_penalty_shrinks_to_uniform():
    X, signal = make_stack(300, 3)
    assert LayerMixer(penalty=10, random_state=0).fit(X, signal > 0).weights_.max() < 1.1 / 13


def test_without_y_the_mix_is_uniform_or_given():
    X = make_stack(20, 0)[0][:, :3]
    np.testing.assert_allclose(LayerMixer(normalize=False).fit_transform(X), X.mean(1), rtol=1e-5)
    mixer = LayerMixer(weights=[0, 1, 3], gamma=4, normalize=False).fit(X)
    np.testing.assert_allclose(mixer.transform(X), X[:, 1] + 3 * X[:, 2], rtol=1e-5)
    with pytest.raises(NotFittedError, match="with targets"):
        mixer.fit(X, X[:, 0, 0] > 0.05).fit(X).predict(X)


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_regression_keeps_the_shape_and_scale_of_y(shape):
    X, signal = make_stack(100, 4)
    y = (1000 * signal + 5000).reshape(shape)
    mixer = LayerMixer("regression", random_state=0).fit(X, y)
    assert mixer.predict(X).shape == y.shape
    assert mixer.score(X, y) > 0.8


def test_constant_layer_output_is_bounded(bert, texts):
    X = ContextualVectorizer(bert, layers="all", combine="stack", pooling="cls").transform(texts)
    assert np.abs(LayerMixer().fit_transform(X)).max() < 100


def test_input_formats_are_equivalent(bert, texts):
    y = np.arange(len(texts)) % 2
    vectorizer = ContextualVectorizer(bert, layers="all", pairs="separate")
    frame = vectorizer.set_output(transform="pandas").transform(list(zip(texts, texts[::-1], strict=True)))
    stack = vectorizer.set_output(transform="default").set_params(combine="stack")
    stack = stack.transform(list(zip(texts, texts[::-1], strict=True)))
    mixer = LayerMixer(random_state=0, epochs=2)
    expected = mixer.fit_transform(stack, y)
    np.testing.assert_allclose(mixer.fit_transform(frame, y), expected, atol=1e-5)
    np.testing.assert_allclose(mixer.transform(frame.to_numpy()), expected, atol=1e-5)
    with pytest.raises(ValueError, match="but fit saw"):
        mixer.transform(frame.iloc[:, ::-1])
    np.testing.assert_allclose(
        mixer.set_params(n_layers=4).fit_transform(stack.reshape(40, -1), y), expected, atol=1e-5
    )


def test_intermediate_pipeline_step(bert, texts):
    y = [len(text) > 50 for text in texts]
    steps = ContextualVectorizer(bert, layers="all"), LayerMixer(random_state=0, epochs=2), LogisticRegression(tol=1)
    pipeline = make_pipeline(*steps).set_output(transform="pandas").fit(pd.Series(texts), y)
    assert pipeline[-1].feature_names_in_[0] == "mix_0"

    with sklearn.config_context(transform_output="pandas"):
        pipeline = make_pipeline(TokenVectorizer(bert, layers="all", combine="stack"), steps[1]).fit(texts, y)
        assert pipeline.transform(["a b", ""])[0].shape == (2, 16)
    assert pipeline.predict_proba(["a b", ""]).shape == (2, 2)


@pytest.mark.parametrize(
    ("options", "X", "y", "message"),
    [
        ({}, np.ones((2, 1, 3)), [0, 1], "single layer"),
        ({}, to_object_array([np.ones((2, 3))] * 2), [0, 1], "single layer"),
        ({}, pd.DataFrame({"layer3_mean_0": [1, 2]}), [0, 1], "single layer"),
        ({}, pd.DataFrame({"layer3_mean_0": [1, 2], "stars": [1, 2]}), [0, 1], "and no others"),
        ({}, np.ones((2, 6)), [0, 1], "set n_layers"),
        ({}, ["a", "b"], [0, 1], "holds text"),
        ({}, np.ones((2, 2, 3)), [["O"], ["O", "O"]], 'task="tagging"'),
        ({}, np.ones((2, 2, 3)), ["a", None], r"y\[1\] is missing"),
        ({}, np.ones((2, 2, 3)), ["a", 1], "mixes strings"),
        ({"task": "tagging"}, np.ones((2, 2, 3)), [["O"], ["X"]], "needs words"),
        ({"weights": [1]}, np.ones((2, 2, 3)), None, "one per layer"),
    ],
)
def test_invalid_input(options, X, y, message):
    with pytest.raises(ValueError, match=message):
        LayerMixer(**options).fit(X, y)


@pytest.mark.parametrize("task", ["classification", "tagging"])
def test_small_data_selects_generalising_layer(task):
    """Layer 0 is high-dimensional noise that separates any labels. Layer 1 is a noisy class signal."""
    rng, y = np.random.default_rng(0), np.arange(600) % 30
    signal = (rng.normal(size=(30, 5))[y] + 0.7 * rng.normal(size=(600, 5))) @ rng.normal(size=(5, 200))
    X = np.stack([rng.normal(size=(600, 200)), signal], axis=1)
    if task == "tagging":
        X, y = list(X.reshape(-1, 3, 2, 200)), y.reshape(-1, 3).tolist()
    mixer = LayerMixer(task, random_state=0).fit(X[: len(X) // 5], y[: len(X) // 5])
    assert mixer.weights_[1] > 0.7
    assert mixer.score(X[len(X) // 5 :], y[len(X) // 5 :]) > 0.2  # chance is 0.03
