"""Fitting layer weights on small data, where the training loss favours the layer that overfits most.

The mix minimises a ridge regression's leave-one-out error. With G = (Z Z' + ridge I)^-1, leaving out
row i gives the residual (G Y)_i / G_ii, so no model is refitted.
"""

import numpy as np

from skctx.heads.features import Rows
from skctx.heads.scalar_mix import LayerStatistics, backpropagate_mix, minimize_over_mix, mix_layers

_SAMPLE_ROWS = 1000  # the cost is cubic
_MIN_RIDGE = 0.01  # relative to the mean squared norm of a row
_DIRECT_INVERSE_SIZE = 64


def is_small_sample(row_count: int, output_count: int) -> bool:
    """With more rows, the training loss is as accurate, and faster."""
    return row_count < max(500, 20 * output_count)


def select_mix(
    rows: Rows,
    targets: np.ndarray,
    weights: np.ndarray,
    w: np.ndarray,
    statistics: LayerStatistics,
    penalty: float,
    seed: int,
) -> np.ndarray:
    """The best logits of the mix, starting from `w`. `targets` and `weights` have a row per token."""
    stack = rows[:, 0] if isinstance(rows, np.ndarray) else np.concatenate(rows)
    if len(stack) > _SAMPLE_ROWS:
        sample = np.random.default_rng(seed).permutation(len(stack))[:_SAMPLE_ROWS]
        stack, targets, weights = stack[sample], targets[sample], weights[sample]
    row_scales = np.sqrt(weights / weights.mean()).astype(np.float32)[:, None]
    y = row_scales * (targets - targets.mean(0))
    y /= np.sqrt(np.vdot(y, y) + 1e-12)

    def compute_objective(vector: np.ndarray) -> tuple[float, np.ndarray]:
        w, ridge = vector[:-1], float(np.exp(vector[-1]))
        mixed = mix_layers([stack], w, statistics)
        loss, gradient, ridge_gradient = compute_ridge_error(mixed, y, row_scales, _MIN_RIDGE + ridge)
        w_gradient = backpropagate_mix([stack], w, statistics, gradient) + 2 * penalty * w
        return loss + penalty * float(w @ w), np.append(w_gradient, ridge * ridge_gradient)

    return minimize_over_mix(compute_objective, np.append(w, 0), penalty, tolerance=0.5 / len(stack))[:-1]


def compute_ridge_error(
    mixed: np.ndarray, y: np.ndarray, row_scales: np.ndarray, ridge: float
) -> tuple[float, np.ndarray, float]:
    """The sum of squared leave-one-out residuals, and its gradients by `mixed` and by `ridge`."""
    z = row_scales * mixed
    norm = (float(np.vdot(z, z)) / len(z) + 1e-12) ** 0.5
    z /= norm
    kernel = z @ z.T + row_scales * row_scales.T  # the second term is the intercept
    kernel.flat[:: len(z) + 1] += ridge
    root = _invert_cholesky_factor(kernel)
    inverse = root.T @ root
    diagonal, dual = inverse.diagonal()[:, None], inverse @ y
    residuals = dual / diagonal
    errors = np.square(residuals).sum(1, keepdims=True)

    # d(inverse) = -inverse @ d(kernel) @ inverse. `by_kernel` is half the symmetric gradient by the kernel.
    scaled, cross = inverse * np.sqrt(2 * errors / diagonal).T, inverse @ (residuals / diagonal) @ dual.T
    by_kernel = scaled @ scaled.T - cross - cross.T
    gradient = by_kernel @ z
    gradient -= float(np.vdot(gradient, z)) / len(z) * z  # through `norm`
    gradient *= 2 / norm * row_scales
    return float(errors.sum()), gradient, float(by_kernel.trace())


def _invert_cholesky_factor(matrix: np.ndarray) -> np.ndarray:
    """L^-1, where L L' = `matrix`. Recursion on blocks is several times as fast as np.linalg.inv's float64 LU."""
    if len(matrix) <= _DIRECT_INVERSE_SIZE:
        return np.linalg.inv(np.linalg.cholesky(matrix))
    result, half = np.zeros_like(matrix), len(matrix) // 2
    result[:half, :half] = upper = _invert_cholesky_factor(matrix[:half, :half])
    corner = matrix[half:, :half] @ upper.T
    result[half:, half:] = lower = _invert_cholesky_factor(matrix[half:, half:] - corner @ corner.T)
    result[half:, :half] = -lower @ corner @ upper
    return result
