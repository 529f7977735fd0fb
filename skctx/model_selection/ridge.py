"""scikit-learn's Ridge for many feature sets and folds, with one Gram matrix for all alphas."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from skctx.model_selection.design import FoldDesign


def solve_ridge(design: FoldDesign, targets: Tensor, row_weights: Tensor, alphas: Sequence[float]) -> Iterator[Tensor]:
    """The predictions for all rows, (sets, folds, labels, 1, rows), for each of `alphas`.

    `targets` is (labels, 1, rows). `row_weights` is (folds, 1, rows), and 0 for test rows.
    """
    set_count, _, width = design.x.shape
    coefficients = design.x.new_zeros(len(alphas), set_count, len(row_weights), len(targets), 1, width)
    for fold, weights in enumerate(row_weights[:, 0].float()):
        rows = weights.nonzero()[:, 0]
        weights, y = weights[rows, None], targets[:, 0, rows].T
        intercepts = (weights * y).sum(0) / weights.sum()  # the columns of Z are centred
        z, y = design.standardize_rows(fold, rows).mul_(weights.sqrt()), (y - intercepts) * weights.sqrt()
        is_dual = len(rows) < width  # the smaller system
        gram, rhs = (z @ z.mT, y.expand(set_count, -1, -1)) if is_dual else (z.mT @ z, z.mT @ y)
        identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
        for output, alpha in zip(coefficients[:, :, fold, :, 0], alphas, strict=True):
            solution = torch.linalg.solve(gram + alpha * identity, rhs)
            output[..., :-1], output[..., -1] = (z.mT @ solution if is_dual else solution).mT, intercepts
    return map(design.multiply, coefficients)
