"""An approximate inverse Hessian for linear models on standardized features.

    Hessian ~ curvature * covariance + penalty * I,    covariance ~ factor.T @ factor + remainder * I

`factor` is a randomized Nystrom approximation (Frangella, Tropp and Udell 2023), so the cost is linear in the number of
columns. It is computed from each fold's training rows, which keeps the iterates in the span of those rows.
"""

import torch
from torch import Tensor

from skctx.model_selection.design import FoldDesign

RANK = 128  # on BERT-base, 64 takes a fifth more iterations, and 256 takes more time


class Preconditioner:
    def __init__(self, design: FoldDesign, weights: Tensor) -> None:
        """`weights` is (folds, 1, 1, rows), and each fold's sum to 1."""
        set_count, column_count = len(design.x), design.x.shape[-1] - 1
        shape = column_count, min(RANK, column_count)
        gaussian = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
        probes = torch.nn.functional.pad(torch.linalg.qr(gaussian).Q.T, (0, 1)).to(design.x.device)
        projected = design.multiply(probes.expand(set_count, len(weights), 1, -1, -1))
        sketch = design.multiply_transposed(projected.mul_(weights))[:, :, 0]  # (sets, folds, rank, columns + 1)
        sketch[..., -1] = 0

        core = (sketch @ probes.T).double()
        diagonal = core.diagonal(dim1=-2, dim2=-1)
        diagonal += 1e-5 * diagonal.sum(-1, keepdim=True) + 1e-12  # positive definite despite rounding
        factor = torch.linalg.solve_triangular(torch.linalg.cholesky(core).float(), sketch, upper=False)
        eigenvalues, rotation = torch.linalg.eigh((factor @ factor.mT).double())
        self._factor = rotation.float().mT @ factor  # orthogonal rows, whose squared norms are the eigenvalues
        self._eigenvalues = eigenvalues.float().clamp(min=0)[:, :, None, None]  # (sets, folds, 1, 1, rank)

        trace = (design.inverse_scale[..., :-1] > 0).sum(-1, keepdim=True)  # each varying column has variance 1
        remainder = (trace - self._eigenvalues.sum(-1, keepdim=True)) / column_count
        self._remainder = torch.maximum(remainder, 1e-4 * self._eigenvalues[..., -1:])  # bounds float32's error

    def apply(self, gradient: Tensor, curvature: Tensor, penalty: Tensor) -> Tensor:
        """Hessian^-1 @ gradient for each output, by the Woodbury identity. The last column is the intercept."""
        diagonal = curvature * self._remainder + penalty
        projections = (gradient.flatten(2, 3) @ self._factor.mT).unflatten(2, gradient.shape[2:4])
        projections *= curvature / (curvature * self._eigenvalues + diagonal)
        result = (gradient - (projections.flatten(2, 3) @ self._factor).view_as(gradient)).div_(diagonal)
        result[..., -1:] = gradient[..., -1:] / curvature
        return result
