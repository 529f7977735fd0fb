"""The scalar mix of layers in NumPy: the statistics that standardize it, its value and its gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from skctx._utils.ragged import Ragged, compute_lengths
from skctx.heads.features import Rows
from skctx.heads.lbfgs import LBFGS, Objective

_SAMPLE_TOKENS = 4096  # for the statistics of the layers
_BLOCK_ELEMENTS = 2**17  # so that a block's deviations stay in the L2 cache
_MAX_EVALUATIONS = 30
_MIN_TOLERANCE = 3e-4  # of a loss near 1; a tighter one does not improve the accuracy


class LayerStatistics(NamedTuple):
    scales: np.ndarray  # (layers,)
    means: np.ndarray  # (layers, dim)
    spread: np.ndarray  # (dim,), of the scaled layers


def measure_statistics(rows: Rows, normalize: bool = True) -> LayerStatistics:
    """From evenly spaced tokens of `rows`. Without `normalize`, the scales are 1."""
    blocks = _get_blocks(rows)
    step = max(1, sum(map(len, blocks)) // _SAMPLE_TOKENS)
    offsets = -np.cumsum([0, *map(len, blocks)]) % step
    parts = [block[offset::step] for block, offset in zip(blocks, offsets, strict=False)]
    means, variances = _compute_moments(parts[0] if len(parts) == 1 else np.concatenate(parts))
    scales = np.ones(len(means))
    if normalize:
        # The median, since a few features of a transformer are far larger than the rest.
        # A constant layer, such as the first token's embedding, is scaled by its root mean square.
        middle = (means.shape[1] - 1) // 2
        medians = np.sqrt(np.partition(variances, middle, axis=1)[:, middle])
        root_mean_square = np.sqrt((variances + means**2).mean(1))
        scales = np.where(medians > 1e-4 * root_mean_square, medians, root_mean_square)
        scales[scales == 0] = 1
    spread = np.sqrt((variances / scales[:, None] ** 2).mean(0))
    spread = np.maximum(spread, 0.1 * spread.mean()) if spread.any() else np.ones_like(spread)
    return LayerStatistics(*(array.astype(np.float32) for array in (scales, means, spread)))


def _compute_moments(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance along axis 0, in one pass. Subtracting the first token prevents cancellation."""
    totals, square_totals = np.zeros((2, *sample.shape[1:]))
    block_size = max(16, _BLOCK_ELEMENTS // max(1, sample[0].size))
    for start in range(0, len(sample), block_size):
        deviations = sample[start : start + block_size] - sample[0]
        totals += deviations.sum(0)
        square_totals += np.einsum("ijk,ijk->jk", deviations, deviations)
    shifts = totals / len(sample)
    return sample[0] + shifts, np.maximum(square_totals / len(sample) - shifts**2, 0)


def _compute_weights(w: np.ndarray) -> np.ndarray:
    """softmax(w)"""
    exponentials = np.exp(w - w.max())
    return exponentials / exponentials.sum()


def mix_layers(rows: Rows, w: np.ndarray, statistics: LayerStatistics) -> np.ndarray:
    """What `ScalarMix` computes with gamma = 1, for all tokens of `rows`: (tokens, dim)."""
    blocks, factors = _get_blocks(rows), (_compute_weights(w) / statistics.scales).astype(np.float32)
    mixed = np.empty((sum(map(len, blocks)), len(statistics.spread)), np.float32)
    for block, output in zip(blocks, Ragged.from_lengths(mixed, compute_lengths(blocks)), strict=True):
        np.matmul(factors, block, out=output)
    mixed -= factors @ statistics.means
    mixed /= statistics.spread
    return mixed


def backpropagate_mix(rows: Rows, w: np.ndarray, statistics: LayerStatistics, gradient: np.ndarray) -> np.ndarray:
    """The gradient by `w`, given the `gradient` by the result of `mix_layers`, which is overwritten."""
    blocks, weights = _get_blocks(rows), _compute_weights(w)
    gradient /= statistics.spread
    parts = Ragged.from_lengths(gradient[:, :, None], compute_lengths(blocks))
    products = np.concatenate([block @ part for block, part in zip(blocks, parts, strict=True)])  # (tokens, layers, 1)
    by_weight = (products.sum((0, 2), dtype=np.float64) - statistics.means @ gradient.sum(0)) / statistics.scales
    return weights * (by_weight - weights @ by_weight)


def minimize_over_mix(objective: Objective, start: np.ndarray, penalty: float, tolerance: float) -> np.ndarray:
    """Minimize a loss over the logits of a mix. Steps are at most 1, since a saturated softmax has no gradient."""
    optimizer = LBFGS(initial_curvature=0.01 + 2 * penalty, max_step=1.0)
    return optimizer.minimize(objective, start, max(tolerance, _MIN_TOLERANCE), _MAX_EVALUATIONS)


def _get_blocks(rows: Rows) -> Sequence[np.ndarray]:
    """(tokens, layers, dim) arrays that hold all tokens in order. A stack of texts is one block."""
    return [rows[:, 0]] if isinstance(rows, np.ndarray) else rows
