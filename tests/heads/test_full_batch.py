"""LayerMixer's NumPy solvers against scikit-learn, SciPy and autograd."""

import numpy as np
import pytest
import torch
from scipy import optimize
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge

from skctx import LayerMixer
from skctx._utils.ragged import split_rows
from skctx.heads import full_batch, scalar_mix
from skctx.heads.lbfgs import LBFGS
from skctx.heads.leave_one_out import compute_ridge_error
from skctx.heads.network import ScalarMix
from skctx.heads.scalar_mix import backpropagate_mix, measure_statistics, mix_layers

DIM = 12


def make_data(row_count, seed=0):
    """Four layers, of which two hold the signal with independent noise, and three classes."""
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=(row_count, DIM))
    X = rng.normal(size=(row_count, 4, DIM)) + np.array([0, 2, 1, 0])[:, None] * signal[:, None] + 3
    return X.astype(np.float32), signal[:, :3].argmax(1), signal[:, :2]


def standardize_mix(X, weights):
    """For fewer than 8,192 tokens, all of which the statistics use."""
    X = X.astype(np.float64)
    scaled = (X - X.mean(0)) / np.quantile(X.std(0), 0.5, axis=1, method="lower")[:, None]
    return weights @ scaled / np.sqrt(scaled.var(0).mean(0))


@pytest.mark.parametrize("row_count", [60, 900])
@pytest.mark.parametrize("task", ["classification", "tagging"])
def test_linear_model_matches_logistic_regression(task, row_count):
    X, y, _ = make_data(row_count)
    weights = np.random.default_rng(1).uniform(0.5, 2, row_count // 3)
    mixer = LayerMixer(task, gamma=2.0)
    if task == "tagging":
        sentences = split_rows(X, [3] * len(weights))
        actual = np.vstack(mixer.fit(sentences, y.reshape(-1, 3).tolist(), weights).predict_proba(sentences))
    else:
        actual = mixer.fit(X, y, weights.repeat(3)).predict_proba(X)
    total_weight = weights.sum() * (1 if task == "tagging" else 3)
    alpha, mixed = 4 * DIM / 3 * min(1, 3 * total_weight / 2000), standardize_mix(X, mixer.weights_)
    reference = LogisticRegression(alpha=alpha, tol=1e-9).fit(mixed, y, weights.repeat(3))
    np.testing.assert_allclose(actual, reference.predict_proba(mixed), atol=0.02)
    assert mixer.gamma_ == 2


def test_linear_model_matches_ridge():
    X, _, y = make_data(1200)
    mixer = LayerMixer("regression", alpha=40).fit(X, y)
    mixed = standardize_mix(X, mixer.weights_)
    expected = Ridge(alpha=40 * DIM / 2).fit(mixed, y).predict(mixed)  # the loss is the mean over 2 outputs
    np.testing.assert_allclose(mixer.predict(X), expected, atol=0.01)


def test_mix_matches_scipy_on_the_ridge_objective():
    X, _, y = make_data(2000)
    y = y[:, 0] / y[:, 0].std()

    def compute_objective(w):
        mixed = standardize_mix(X, softmax(w))
        mixed /= mixed.std()
        ridge = Ridge(alpha=2 * DIM).fit(mixed, y)
        squared_error = np.square(ridge.predict(mixed) - y).sum()
        return (squared_error + ridge.alpha * ridge.coef_ @ ridge.coef_) / len(y) + 0.001 * w @ w

    expected = softmax(optimize.minimize(compute_objective, np.zeros(4), tol=1e-4).x)
    np.testing.assert_allclose(LayerMixer("regression").fit(X, y).weights_, expected, atol=0.03)


@pytest.mark.parametrize("is_ragged", [False, True])
def test_mix_and_its_gradient_match_autograd(is_ragged):
    X, rng = make_data(30)[0], np.random.default_rng(1)
    rows = list(split_rows(X, [7, 0, 23])) if is_ragged else X[:, None]
    w, gradient, statistics = rng.normal(size=4), rng.normal(size=(30, DIM)), measure_statistics(rows)
    np.testing.assert_allclose(mix_layers(rows, w, statistics), standardize_mix(X, softmax(w)), atol=1e-5)
    module = ScalarMix(4, DIM)
    module.set_statistics(statistics)
    module.w.data.copy_(torch.from_numpy(w))
    module(torch.from_numpy(X)).backward(torch.from_numpy(gradient).float())
    actual = backpropagate_mix(rows, w, statistics, gradient.astype(np.float32))
    np.testing.assert_allclose(actual, module.w.grad, atol=1e-4)


def test_statistics_are_exact_for_a_large_offset(monkeypatch):
    monkeypatch.setattr(scalar_mix, "_BLOCK_ELEMENTS", 1)
    X = make_data(100)[0] + np.float32(1000)
    expected = np.quantile(X.astype(np.float64).std(0), 0.5, axis=1, method="lower")
    np.testing.assert_allclose(measure_statistics(X[:, None]).scales, expected, rtol=1e-5)


@pytest.mark.parametrize("row_count", [9, 150])  # inverted directly, and by blocks
def test_leave_one_out_error_matches_refitting(row_count):
    rng = np.random.default_rng(0)
    arrays = rng.normal(size=(row_count, 5)), rng.normal(size=(row_count, 2)), rng.uniform(0.5, 2, (row_count, 1))
    loss, gradient, ridge_gradient = compute_ridge_error(*(array.astype(np.float32) for array in arrays), 0.3)

    mixed, y, scales, ridge = (torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in (*arrays, 0.3))
    z = torch.cat([scales * mixed / (scales * mixed).square().sum(1).mean().sqrt(), scales], dim=1)
    expected = 0
    for i in range(row_count):
        kept = torch.arange(row_count) != i
        coefficients = torch.linalg.solve(z[kept].T @ z[kept] + ridge * torch.eye(6), z[kept].T @ y[kept])
        expected += (z[i] @ coefficients - y[i]).square().sum()
    expected.backward()
    assert (loss, ridge_gradient) == pytest.approx((expected.item(), ridge.grad.item()), rel=2e-3)
    np.testing.assert_allclose(gradient, mixed.grad, atol=2e-3 * mixed.grad.abs().max().item())


def test_lbfgs_minimizes_the_rosenbrock_function():
    x = LBFGS(1.0).minimize(lambda x: (optimize.rosen(x), optimize.rosen_der(x)), np.full(5, 0.0), 1e-14, 300)
    np.testing.assert_allclose(x, 1, atol=1e-5)


def test_warns_without_convergence(monkeypatch):
    monkeypatch.setattr(full_batch, "MAX_EPOCHS", 2)
    with pytest.warns(ConvergenceWarning, match="Raise alpha"):
        LayerMixer().fit(*make_data(60)[:2])


@pytest.mark.parametrize("row_count", [60, 1200])
def test_warm_start_resumes_at_the_solution(row_count):
    X, y, _ = make_data(row_count)
    mixer = LayerMixer(warm_start=True, gamma=3.0).fit(X, y)
    history, expected = mixer.history_, mixer.predict_proba(X)
    assert list(history) == ["epoch", "loss", "seconds"]
    assert mixer.fit(X, y).history_["loss"][len(history)] < 0.8 * history["loss"][0]
    assert np.abs(mixer.predict_proba(X) - expected).mean() < 0.02


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "adamw"},
        {"epochs": 2},
        {"learning_rate": 0.01},
        {"batch_size": 32},
        {"weight_decay": 0.1},
        {"dropout": 0.1},
        {"early_stopping": True},
        {"validation_fraction": 0.2},
    ],
)
def test_minibatch_parameters_select_adamw(options):
    X, y, _ = make_data(1000)
    assert "validation_score" in LayerMixer(**options).fit(X, y).history_


def test_validation_data_selects_adamw():
    X, y, _ = make_data(60)
    assert "validation_score" in LayerMixer().fit(X, y, X_val=X, y_val=y).history_


@pytest.mark.parametrize("row_count", [100, 1000])
def test_constant_features_give_the_weighted_frequency(row_count):
    X, y = np.ones((row_count, 2, 4)), np.arange(row_count) < row_count // 10
    assert LayerMixer().fit(X, y, 1 + 26 * y).predict_proba(X[:1])[0, 1] == pytest.approx(0.75, abs=0.01)
    assert LayerMixer(class_weight="balanced").fit(X, y).predict_proba(X[:1])[0, 1] == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("row_count", [60, 900])
@pytest.mark.parametrize("options", [{"alpha": 0}, {"alpha": 1e6}, {"penalty": 0}, {"gamma": 0}, {"normalize": False}])
def test_extreme_parameters_give_finite_probabilities(options, row_count):
    X, y, _ = make_data(row_count)
    assert np.isfinite(LayerMixer(**options).fit(X, y).predict_proba(X)).all()


def test_stack_and_word_input_give_equal_predictions():
    X, y, _ = make_data(5000)  # more than one batch
    mixer = LayerMixer(epochs=1).fit(X[:100], y[:100])
    np.testing.assert_allclose(mixer.predict_proba(X), mixer.predict_proba(X[:, None]), atol=1e-5)
    assert mixer.predict_proba(X[:0]).shape == (0, 3)


@pytest.mark.parametrize("method", ["transform", "predict", "predict_proba"])
@pytest.mark.parametrize(("value", "message"), [(np.nan, "X contains NaN"), (np.inf, "X contains infinity")])
def test_non_finite_input_is_rejected(method, value, message):
    X, y, _ = make_data(60)
    mixer = LayerMixer().fit(X, y)
    X[7, 3, 5] = value
    with pytest.raises(ValueError, match=message):
        getattr(mixer, method)(X)
