"""`cv_results_`, with GridSearchCV's keys and types."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from scipy.stats import rankdata

from skctx._utils.ragged import to_object_array


def format_results(
    candidates: Sequence[dict[str, Any]], times: dict[str, np.ndarray], scores: dict[str, np.ndarray]
) -> dict[str, Any]:
    """`times` and `scores` map a name to an array of shape (candidates, folds)."""
    results: dict[str, Any] = {}
    for name, seconds in times.items():
        results |= {f"mean_{name}": seconds.mean(1), f"std_{name}": seconds.std(1)}
    for name in dict.fromkeys(name for candidate in candidates for name in candidate):
        values = [candidate.get(name) for candidate in candidates]
        array = np.array(values) if all(isinstance(value, Real) for value in values) else to_object_array(values)
        results[f"param_{name}"] = np.ma.MaskedArray(array, [name not in candidate for candidate in candidates])
    results["params"] = list(candidates)
    for name, by_fold in scores.items():
        mean = by_fold.mean(1)
        results |= {f"split{i}_test_{name}": column for i, column in enumerate(by_fold.T)}
        results |= {f"mean_test_{name}": mean, f"std_test_{name}": by_fold.std(1)}
        results[f"rank_test_{name}"] = rankdata(np.where(np.isnan(mean), np.inf, -mean), "min").astype(np.int32)
    return results


def select_best_index(results: dict[str, Any], refit: Any, metric: str) -> int:
    if not callable(refit):
        return int(results[f"rank_test_{metric}"].argmin())
    index = refit(results)
    if index not in range(len(results["params"])):
        raise ValueError(f"refit returned {index!r}, which is not the index of a candidate in cv_results_.")
    return int(index)
