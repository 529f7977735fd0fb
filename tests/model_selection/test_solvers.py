"""The solvers on ill-conditioned matrices, against tightly converged scikit-learn fits in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler

from skctx.model_selection import logistic
from skctx.model_selection.design import FoldDesign
from skctx.model_selection.ridge import solve_ridge

ALPHAS = [1000, 10, 0.1]
pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def generate_problem(seed, row_count, column_count, class_count):
    """Correlated columns of very different scales. The last third of the rows have weight 0."""
    rng = np.random.default_rng(seed)
    y = np.arange(row_count) % class_count
    X = rng.normal(size=(row_count, 4)) @ rng.normal(size=(4, column_count)) + rng.normal(
        size=(row_count, column_count)
    )
    X += rng.uniform(0, 1.5) * rng.normal(size=(class_count, column_count))[y]
    is_train = np.arange(row_count) < 2 * row_count // 3
    X[:, 0] = 5.1  # constant
    X[is_train, 1] = -2.3  # constant in the training rows only
    X[:, 2] *= 1e-33
    X[:, 3] += 1000
    return X.astype(np.float32), y, is_train * rng.uniform(0.1, 3, row_count)


def run_solver(solver, X, targets, weights):
    weights = torch.from_numpy(weights)[None]
    design = FoldDesign([X], weights / weights.sum())
    solutions = solver(design, torch.from_numpy(targets).float(), weights[:, None], ALPHAS)
    return [outputs[0, 0].flatten(0, 1).T.double() for outputs in solutions]


def scale_features(X, weights):
    X = X.astype(np.float64)
    return StandardScaler().fit(X[weights > 0], sample_weight=weights[weights > 0]).transform(X)


SIZES = st.integers(0, 2**31), st.sampled_from([30, 90, 300]), st.sampled_from([5, 40, 200])


@given(*SIZES, st.sampled_from([2, 3, 10]))
def test_log_loss_equals_scikit_learn(seed, row_count, column_count, class_count):
    X, y, weights = generate_problem(seed, row_count, column_count, class_count)
    targets = (y == np.arange(class_count == 2, class_count)[:, None])[None]
    Z, train = scale_features(X, weights), weights > 0
    for alpha, logits in zip(ALPHAS, run_solver(logistic.solve_logistic, X, targets, weights), strict=True):
        model = LogisticRegression(alpha=alpha, solver="newton-cg", tol=1e-9).fit(Z[train], y[train], weights[train])
        probabilities = (logits.sigmoid() if class_count == 2 else logits.softmax(1)).numpy()
        expected = log_loss(y[~train], model.predict_proba(Z[~train]))
        assert log_loss(y[~train], probabilities[~train]) == pytest.approx(expected, abs=1e-3)


@given(*SIZES)
def test_ridge_equals_scikit_learn(seed, row_count, column_count):
    X, y, weights = generate_problem(seed, row_count, column_count, 3)
    Z, train, y = scale_features(X, weights), weights > 0, np.c_[y, y == 1]
    for alpha, predicted in zip(ALPHAS, run_solver(solve_ridge, X, y.T[:, None], weights), strict=True):
        expected = Ridge(alpha).fit(Z[train], y[train], weights[train]).predict(Z)
        np.testing.assert_allclose(predicted, expected, atol=2e-3)


def test_constant_features_give_the_class_frequencies():
    y = np.array([0, 0, 0, 1, 2] * 4)
    targets = (y == np.arange(3)[:, None])[None]
    for logits in run_solver(logistic.solve_logistic, np.full((20, 6), 0.1, np.float32), targets, np.ones(20)):
        np.testing.assert_allclose(logits.softmax(1), np.tile([0.6, 0.2, 0.2], (20, 1)), atol=1e-6)


def test_test_rows_do_not_affect_the_fit():
    X, y, weights = generate_problem(0, 90, 200, 3)
    targets, changed = (y == np.arange(3)[:, None])[None], X.copy()
    changed[-10:] *= 3
    expected = run_solver(logistic.solve_logistic, X, targets, weights)[-1]
    targets[..., 60:] = targets[:, ::-1, 60:]
    np.testing.assert_allclose(
        run_solver(logistic.solve_logistic, changed, targets, weights)[-1][:80], expected[:80], atol=0.02
    )


def test_too_few_iterations_warn(monkeypatch):
    monkeypatch.setattr(logistic, "MAX_ITERATIONS", 2)
    X, y, weights = generate_problem(0, 90, 40, 2)
    with pytest.warns(ConvergenceWarning, match="Raise the smallest of alphas"):
        run_solver(logistic.solve_logistic, X, y[None, None], weights)
