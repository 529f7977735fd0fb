"""A vectorizer over a Dask collection: lazily, one partition at a time."""

from typing import Any

import numpy as np
import pandas as pd


def transform_partitions(vectorizer: Any, X: Any) -> Any:
    """A Dask DataFrame of the features, or a Series of word arrays, with the index of X. `vectorizer` is pinned."""
    column_names = vectorizer.get_feature_names_out() if hasattr(vectorizer, "get_feature_names_out") else None
    empty = np.empty(0, dtype=object) if column_names is None else np.empty((0, len(column_names)), dtype=np.float32)
    meta = _attach_index(empty, pd.Index([], dtype=X.index.dtype, name=X.index.name), column_names)
    return X.map_partitions(_transform_partition, vectorizer, column_names, meta=meta, enforce_metadata=False)


def _transform_partition(partition: Any, vectorizer: Any, column_names: np.ndarray | None) -> Any:
    try:
        features = vectorizer._transform(partition, is_fitting=False)
    except (TypeError, ValueError) as error:
        error.add_note(f"Row indices are relative to the partition whose index begins {list(partition.index[:1])}.")
        raise
    if column_names is not None and features.shape[1] != len(column_names):
        raise ValueError(
            f"X gives {features.shape[1]} features, but the lazy result has {len(column_names)} columns. If its rows "
            "have several targets, call fit(X.head()) before transform(X)."
        )
    return _attach_index(features, partition.index, column_names)


def _attach_index(features: np.ndarray, index: pd.Index, column_names: np.ndarray | None) -> Any:
    if column_names is None:
        return pd.Series(features, index, name="words", dtype=object)
    return pd.DataFrame(features, index, list(column_names), copy=False)
