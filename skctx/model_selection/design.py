"""Feature matrices as each fold's StandardScaler would transform them, without a copy per fold."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from skctx.engine.backends import onednn

_BLOCK_ELEMENTS = 2**18  # per float64 block on a CPU, so that it stays in the L2 cache
_CONSTANT_RATIO = 1e-11  # a variance below this fraction of the mean square is the rounding error of float64 sums


class FoldDesign:
    """For each feature set s and fold f, the matrix Z[s, f] = [(X[s] - mean[s, f]) / scale[s, f], 1].

    All folds share one X, and apply their statistics to the coefficients, so a product with Z is one matrix product
    for all folds. A column that is constant in a fold's training rows is 0 in that fold's Z.
    """

    def __init__(self, feature_sets: Sequence[np.ndarray], row_weights: Tensor) -> None:
        """Each feature set is (rows, columns). `row_weights` is (folds, rows) in float64, and each fold's sum to 1."""
        set_count, (row_count, column_count) = len(feature_sets), feature_sets[0].shape
        self.x = row_weights.new_ones(set_count, row_count, column_count + 1, dtype=torch.float32)
        columns = self.x[..., :-1]
        for output, features in zip(columns, feature_sets, strict=True):
            output.copy_(torch.from_numpy(features))
        columns -= columns[:, :1].clone()  # subtracting an actual row first makes a constant column exactly 0
        columns -= columns.mean(1, keepdim=True)

        mean = row_weights.new_zeros(set_count, len(row_weights), column_count + 1)
        mean_square = torch.zeros_like(mean)
        block_rows = max(1, _BLOCK_ELEMENTS // column_count) if self.x.is_cpu else 4096
        for block, weights in zip(self.x.split(block_rows, 1), row_weights.split(block_rows, 1), strict=True):
            block = block.double()
            mean += weights @ block
            mean_square += weights @ block.square_()
        variance = mean_square - mean.square()
        inverse_scale = torch.where(variance > _CONSTANT_RATIO * mean_square, variance.rsqrt(), 0)
        mean[..., -1], inverse_scale[..., -1] = 0, 1

        # Rescale the columns, since float32 products of values near 1e-33, as MiniLM has, would underflow.
        size = mean_square.amax(1, keepdim=True).sqrt().clamp_(min=1e-37).float()
        self.x /= size
        self.mean = (mean / size).float()[:, :, None, None]  # (sets, folds, 1, 1, columns + 1)
        self.inverse_scale = (inverse_scale * size).float()[:, :, None, None]

        self._packed = None
        if set_count == 1 and onednn.is_faster(self.x.device, self.x.dtype, is_frozen=False):
            self._packed = onednn.FrozenLinear(self.x[0], None), onednn.FrozenLinear(self.x[0].T, None)

    def standardize_rows(self, fold: int, rows: Tensor) -> Tensor:
        """`rows` of a fold's Z, without the column of ones: (sets, rows, columns)."""
        return self.x[:, rows, :-1].sub_(self.mean[:, fold, 0, :, :-1]).mul_(self.inverse_scale[:, fold, 0, :, :-1])

    def multiply(self, coefficients: Tensor) -> Tensor:
        """coefficients @ Z.T: (sets, folds, labels, outputs, columns + 1) -> (..., rows)"""
        shared = coefficients * self.inverse_scale
        shared[..., -1] -= (shared * self.mean).sum(-1)
        if self._packed:
            return self._packed[0](shared)
        return (shared.flatten(1, 3) @ self.x.mT).unflatten(1, shared.shape[1:4])

    def multiply_transposed(self, values: Tensor) -> Tensor:
        """values @ Z: (sets, folds, labels, outputs, rows) -> (..., columns + 1)"""
        if self._packed:
            shared = self._packed[1](values)
        else:
            shared = (values.flatten(1, 3) @ self.x).unflatten(1, values.shape[1:4])
        return torch.addcmul(shared, shared[..., -1:], self.mean, value=-1).mul_(self.inverse_scale)
