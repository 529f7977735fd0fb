"""scikit-learn's L2 logistic regression, solved for many feature sets, folds and labels at once.

    minimize  sum_i weight_i * cross_entropy(y_i, Z_i @ coefficients) + alpha / 2 * |coefficients except intercept|^2

The method is preconditioned nonlinear conjugate gradient (Polak-Ribiere). An iteration takes two matrix products,
which all problems share. Logits are linear in the step size, so the line search needs none.

Tensors are (sets, folds, labels, outputs, rows or columns). Multiclass y has one label with a softmax over its
outputs. Binary and multilabel y have one sigmoid output per label.
"""

import warnings
from collections.abc import Iterator, Sequence

import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from skctx.model_selection.design import FoldDesign
from skctx.model_selection.preconditioner import Preconditioner

MAX_ITERATIONS = 1000
_MAX_STEP_HALVINGS = 30
_CURVATURE_INTERVAL = 4  # iterations between updates of the preconditioner's scale
_SATURATED_LOGIT = 1e3  # for a class that is absent from a fold: its probability is exactly 0, and 0 * logit is 0


def solve_logistic(
    design: FoldDesign, targets: Tensor, row_weights: Tensor, alphas: Sequence[float]
) -> Iterator[Tensor]:
    """The logits of all rows for each of `alphas`. Each solution starts from the previous one, so pass them descending.

    `targets` is (labels, outputs, rows) of 0 and 1. `row_weights` is (folds, labels or 1, rows), and 0 for test rows.
    """
    total_weights = row_weights.sum(-1, keepdim=True).float()[..., None]  # (folds, labels or 1, 1, 1)
    loss = _CrossEntropy(targets, row_weights.float()[:, :, None] / total_weights)
    preconditioner = Preconditioner(design, loss.weights.mean(1, keepdim=True))
    intercepts = loss.compute_prior_logits()
    coefficients = intercepts.new_zeros(len(design.x), *intercepts.shape, design.x.shape[-1])
    coefficients[..., -1] = intercepts
    for alpha in alphas:
        yield _minimize(design, loss, preconditioner, coefficients, alpha / total_weights)


class _CrossEntropy:
    """The weighted mean loss of each problem, as a function of its logits."""

    def __init__(self, targets: Tensor, weights: Tensor) -> None:
        self.targets, self.weights = targets, weights
        self.is_softmax = targets.shape[1] > 1
        self._negative_targets = -targets * weights
        self._class_weights = -self._negative_targets.sum(-1, keepdim=True)
        self._class_indices = targets.max(1, keepdim=True).indices

    def compute_prior_logits(self) -> Tensor:
        """The best intercepts for zero coefficients: (folds, labels, outputs)."""
        logits = self._class_weights[..., 0].log()
        if not self.is_softmax:
            logits -= ((1 - self.targets) * self.weights).sum(-1).log()
        return logits.clamp(-_SATURATED_LOGIT, _SATURATED_LOGIT)

    def evaluate(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities and the loss."""
        if self.is_softmax:
            probabilities = logits.softmax(-2)
            likelihoods = probabilities.gather(-2, self._class_indices.expand(*logits.shape[:2], -1, -1, -1))
        else:
            probabilities = logits.sigmoid()
            likelihoods = torch.addcmul(-logits, logits, self.targets, value=2).sigmoid_()
        return probabilities, -_dot(likelihoods.clamp_(min=1e-37).log_(), self.weights)

    def compute_gradient(self, probabilities: Tensor) -> Tensor:
        return torch.addcmul(self._negative_targets, probabilities, self.weights)

    def compute_mean_curvature(self, probabilities: Tensor) -> Tensor:
        """The mean of p * (1 - p) for each output."""
        variances = torch.addcmul(probabilities, probabilities, probabilities, value=-1)
        return variances.mul_(self.weights).sum(-1, keepdim=True).clamp_(min=1e-12)

    def compute_curvature_along(self, probabilities: Tensor, change: Tensor) -> Tensor:
        """The second derivative along `change`: its mean variance under `probabilities`."""
        weighted = probabilities * change
        squared_mean = weighted.sum(-2, keepdim=True).square_()
        return _dot(weighted.mul_(change).sum(-2, keepdim=True).sub_(squared_mean).clamp_(min=0), self.weights)

    def remove_shift(self, direction: Tensor) -> Tensor:
        """Centre `direction` over the outputs: softmax is shift-invariant."""
        if not self.is_softmax:
            return direction
        present = self._class_weights > 0
        direction *= present
        return direction.sub_(direction.sum(-2, keepdim=True) / present.sum(-2, keepdim=True)).mul_(present)


def _minimize(
    design: FoldDesign, loss: _CrossEntropy, preconditioner: Preconditioner, coefficients: Tensor, penalty: Tensor
) -> Tensor:
    """Update `coefficients` in place, and return their logits. `penalty` is alpha over the total weight."""
    tolerance = _get_tolerance(design.x.shape[1], penalty)
    logits = design.multiply(coefficients)
    probabilities, value = loss.evaluate(logits)
    direction, previous_gradient = torch.zeros_like(coefficients), torch.zeros_like(coefficients)
    previous_decrement = torch.ones_like(value)
    for iteration in range(MAX_ITERATIONS):
        gradient = design.multiply_transposed(loss.compute_gradient(probabilities))
        gradient[..., :-1].addcmul_(coefficients[..., :-1], penalty)
        if iteration % _CURVATURE_INTERVAL == 0:
            curvature = loss.compute_mean_curvature(probabilities)
        scaled = loss.remove_shift(preconditioner.apply(gradient, curvature, penalty))
        decrement = _dot(scaled, gradient)  # about twice the objective's distance from its minimum
        active = decrement > 2 * tolerance
        if not active.any():
            return logits

        momentum = ((decrement - _dot(scaled, previous_gradient)) / previous_decrement).clamp_(min=0)
        direction.mul_(torch.where(active, momentum, 0)).sub_(scaled)
        previous_gradient, previous_decrement = gradient, decrement.clamp(min=1e-30)

        # One Newton step along the direction, halved while it raises the objective.
        change = design.multiply(direction)
        penalty_slope = penalty * _dot(direction[..., :-1], coefficients[..., :-1])
        penalty_curvature = penalty * _dot(direction[..., :-1], direction[..., :-1])
        total_curvature = loss.compute_curvature_along(probabilities, change) + penalty_curvature
        step = torch.where(active, -_dot(gradient, direction) / total_curvature.clamp(min=1e-30), 0)
        rejected = torch.zeros_like(active)
        for _ in range(_MAX_STEP_HALVINGS):
            step = torch.where(rejected, step / 2, step)
            new_logits = torch.addcmul(logits, step, change)
            probabilities, new_value = loss.evaluate(new_logits)
            increase = new_value - value + step * (penalty_slope + step * penalty_curvature / 2)
            rejected = increase > 1e-5 * value + 1e-7  # more than the rounding error
            if not rejected.any():
                break
        logits, value = new_logits, new_value
        coefficients.addcmul_(step, direction)
    message = f"A logistic regression did not converge in {MAX_ITERATIONS} iterations. Raise the smallest of alphas."
    warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return logits


def _get_tolerance(row_count: int, penalty: Tensor) -> Tensor:
    """The accepted distance of the mean objective from its minimum.

    It is tighter for few rows, where errors do not average out in a score, and more so for a weak penalty, where the
    coefficients' error is largest: up to sqrt(2 * distance / penalty). The lower bound is float32's resolution.
    """
    return (1e-6 * (row_count / 3000) ** 2 * (penalty / 1e-3).clamp(max=1)).clamp(1e-11, 1e-6)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum((-2, -1), keepdim=True)
