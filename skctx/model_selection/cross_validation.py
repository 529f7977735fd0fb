"""Solving every fold and alpha of the given feature sets, in batches under a memory budget."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.utils import _safe_indexing

from skctx._utils.batching import split_batches
from skctx.model_selection.design import FoldDesign
from skctx.model_selection.fold_model import Fold
from skctx.model_selection.logistic import solve_logistic
from skctx.model_selection.preconditioner import RANK
from skctx.model_selection.ridge import solve_ridge
from skctx.model_selection.targets import SearchTargets

_CPU_SOLVER_BYTES = 2**30
_CPU_BATCH_BYTES = 2**25  # feature sets are solved together only while they stay in the L3 cache
_SOLVER_ARRAY_COUNT = 8  # simultaneously allocated arrays of the size of the logits or the coefficients


class Solution(NamedTuple):
    set_index: int
    fold_index: int
    alpha_index: int
    outputs: np.ndarray  # (test units, outputs)


def build_folds(splits: Sequence[tuple[Any, Any]], X: Any, y: Any, targets: SearchTargets) -> list[Fold]:
    folds = []
    for index, split in enumerate(splits):
        train, test = (np.arange(len(targets.unit_counts))[np.asarray(rows)] for rows in split)  # or masks
        train_units, class_indices = targets.get_units(train), np.arange(len(targets.classes))
        if targets.has_one_class_per_unit:
            class_indices = np.unique(targets.values[train_units])
            if len(class_indices) < 2:
                raise ValueError(
                    f"The training rows of fold {index} have only the classes {targets.classes[class_indices].tolist()}"
                    ", and two are needed. Use a cv that shuffles or stratifies, or add rows of the other classes."
                )
        X_test, y_test = _safe_indexing(X, test), _safe_indexing(y, test)
        folds.append(Fold(train, test, train_units, targets.get_units(test), class_indices, X_test, y_test))
    return folds


def solve_folds(
    feature_sets: Sequence[np.ndarray],
    targets: SearchTargets,
    folds: Sequence[Fold],
    alphas: Sequence[float],
    sample_weight: np.ndarray,
    class_weight: Any,
    device: str,
) -> Iterator[Solution]:
    """Each of `feature_sets` is a vectorizer's output. `sample_weight` has a weight per row."""
    solve = solve_ridge if targets.task.name == "regression" else solve_logistic
    matrix = torch.from_numpy(targets.build_matrix()).to(device)
    unit_weights = sample_weight.repeat(targets.unit_counts)
    alpha_order = np.argsort(alphas)[::-1].tolist()

    for set_indices, fold_indices in _plan_batches(feature_sets, targets, len(folds), device):
        batch_folds = [folds[i] for i in fold_indices]
        weights = np.stack([np.bincount(f.train_units, minlength=len(unit_weights)) for f in batch_folds])
        weights = weights * unit_weights
        loss_weights = np.stack([
            targets.compute_loss_weights(fold.train_units, fold_weights, class_weight)
            for fold, fold_weights in zip(batch_folds, weights, strict=True)
        ])  # fmt: skip
        if not (loss_weights.sum(-1) > 0).all():
            raise ValueError("sample_weight or class_weight is 0 for all training rows of a fold. Use another cv.")

        # The contexts exclude the yield, so that scorers run in the caller's grad and autocast modes.
        with torch.inference_mode(), torch.autocast(matrix.device.type, enabled=False):
            row_weights = torch.from_numpy(weights / weights.sum(1, keepdims=True)).to(device)
            design = FoldDesign([_flatten_words(feature_sets[i]) for i in set_indices], row_weights)
            test_units = [torch.from_numpy(fold.test_units).to(device) for fold in batch_folds]
            outputs = [
                [logits[:, i].flatten(1, 2)[..., units].mT.cpu().numpy() for i, units in enumerate(test_units)]
                for logits in solve(
                    design, matrix, torch.from_numpy(loss_weights).to(device), [alphas[i] for i in alpha_order]
                )
            ]
            del design
        for alpha_index, by_fold in zip(alpha_order, outputs, strict=True):
            for fold_index, by_set in zip(fold_indices, by_fold, strict=True):
                for set_index, set_outputs in zip(set_indices, by_set, strict=True):
                    yield Solution(set_index, fold_index, alpha_index, set_outputs)


def _flatten_words(features: np.ndarray) -> np.ndarray:
    return np.concatenate(list(features)) if features.dtype == object else features


def _plan_batches(
    feature_sets: Sequence[np.ndarray], targets: SearchTargets, fold_count: int, device: str
) -> Iterator[tuple[list[int], list[int]]]:
    """The indices of feature sets of equal width, and of folds, to solve together."""
    unit_count, widths = len(targets.values), [features[0].shape[-1] for features in feature_sets]
    if device == "cpu":
        solver_bytes, batch_bytes = _CPU_SOLVER_BYTES, _CPU_BATCH_BYTES
    else:
        solver_bytes = batch_bytes = torch.cuda.mem_get_info(device)[0] // 4
    for width in dict.fromkeys(widths):
        set_indices, fold_indices = np.flatnonzero(np.equal(widths, width)).tolist(), list(range(fold_count))
        fold_bytes = 4 * (unit_count + width) * (_SOLVER_ARRAY_COUNT * targets.output_count + RANK)
        set_bytes = 4 * 3 * unit_count * width + min(fold_count * fold_bytes, solver_bytes)
        set_batches = split_batches([set_bytes] * len(set_indices), batch_bytes)
        for set_batch, fold_batch in product(set_batches, split_batches([fold_bytes] * fold_count, solver_bytes)):
            yield set_indices[set_batch], fold_indices[fold_batch]
