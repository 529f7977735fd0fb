"""Validation of y, of its classes and of the rows' weights."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import column_or_1d
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from skctx.text.inputs import is_sequence, read_rows


class UnknownLabelError(ValueError):
    """A label that the fitted model has no output for."""


def read_labels(y: Any, row_count: int, name: str = "y", *, multilabel: bool = False) -> np.ndarray:
    """One class per row. With `multilabel`, a 0/1 matrix is accepted too."""
    y = y.toarray() if multilabel and hasattr(y, "toarray") else y
    array = read_target_array(y, row_count, name, allows_vectors=multilabel)
    if multilabel and array.ndim == 2 and array.shape[1] > 1:
        if not np.isin(array, (0, 1)).all():
            raise ValueError(f"{name} has several columns, so it must hold only 0 and 1. See MultiLabelBinarizer.")
        return array.astype(np.int64)
    labels = column_or_1d(array, warn=True)
    if labels.dtype == object and not all(isinstance(label, str) for label in labels):
        if len({isinstance(label, str) for label in labels}) > 1:
            raise ValueError(f"{name} mixes strings with other labels. Convert them all to one type.")
        labels = np.array(labels.tolist())
    check_classification_targets(labels)
    return labels


def read_target_array(y: Any, row_count: int, name: str, *, allows_vectors: bool) -> np.ndarray:
    if y is None:
        raise ValueError(f"This estimator requires {name} to be passed, but the target {name} is None.")
    if hasattr(y, "__array__"):
        array = np.asarray(y)
    else:
        rows = read_rows(y, "targets")
        is_uniform = len(set(map(type, rows))) == 1 and not (is_sequence(rows[0]) and len(set(map(np.shape, rows))) > 1)
        is_string_subclass = is_uniform and isinstance(rows[0], str) and type(rows[0]) not in (str, np.str_)  # an Enum
        array = np.array(rows, dtype=None if is_uniform and not is_string_subclass else object)
    if array.ndim == 0 or len(array) != row_count:
        raise ValueError(
            f"{name} has {len(np.atleast_1d(array))} rows, and X has {row_count}. Give one target per row."
        )
    if array.dtype == object and array.ndim == 1 and any(map(is_sequence, array)):
        are_vectors = all(is_sequence(row) and not any(isinstance(item, str) for item in row) for row in array)
        if not (allows_vectors and are_vectors and len(set(map(len, array))) == 1):
            raise ValueError(
                f'{name} holds a list per row. For a tag per word, use a tagger or task="tagging". For several labels '
                "per row, convert them with MultiLabelBinarizer."
            )
        array = np.array(array.tolist())
    if (missing := np.argwhere(pd.isna(array))).size:
        raise ValueError(f"{name}[{missing[0, 0]}] is missing (NaN). Drop the row, or give it a target.")
    return array


def find_classes(labels: np.ndarray) -> np.ndarray:
    classes = np.unique(labels)
    if len(classes) < 2:
        raise ValueError(f"y has only one class, {classes.tolist()}. Training needs examples of at least two.")
    return classes


def find_class_indices(classes: np.ndarray, labels: np.ndarray, name: str = "y") -> np.ndarray:
    indices = pd.Index(classes, dtype=object).get_indexer(pd.Index(labels, dtype=object))
    if (indices < 0).any():
        unknown = labels[indices < 0].tolist()[0]
        raise UnknownLabelError(
            f"{name} has the label {unknown!r}, which is not among the classes {classes.tolist()!r:.200}."
        )
    return indices.astype(np.int64)


def flatten_tags(tags: Any) -> np.ndarray:
    flat = [tag for row in tags for tag in row]
    return read_labels(flat, len(flat)) if flat else np.array([])


def read_weights(sample_weight: Any, row_count: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(row_count)
    weights = np.asarray(sample_weight).astype(np.float64)
    if weights.shape != (row_count,):
        raise ValueError(
            f"sample_weight has shape {weights.shape}, and X has {row_count} rows. Give one weight per row."
        )
    if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
        raise ValueError("sample_weight must be finite and not negative, with at least one non-zero weight.")
    return weights


def apply_class_weight(class_weight: Any, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`weights` times the factor of each row's label. As in LogisticRegression, "balanced" counts by `weights`."""
    check_class_weight(class_weight)
    if class_weight is None or not len(labels):
        return weights
    classes, indices = np.unique(labels, return_inverse=True)
    with np.errstate(divide="ignore"):  # "balanced" is infinite for a class whose weights are all 0
        factors = compute_class_weight(class_weight, classes=classes, y=labels, sample_weight=weights)
    return weights * np.nan_to_num(factors, posinf=0)[indices]


def check_class_weight(class_weight: Any) -> None:
    if not (class_weight is None or isinstance(class_weight, dict) or class_weight == "balanced"):
        raise ValueError(f'class_weight={class_weight!r} must be None, "balanced", or a dict from label to weight.')
