"""Detection of target leakage: a column of X that encodes y."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

_MIN_ROWS = 20  # with fewer rows, a column can match y one-to-one by chance


def check_no_target_column(rows: Sequence[Any], y: np.ndarray) -> None:
    """Raise if a column of X equals y or a column of y, directly or through a one-to-one mapping."""
    if not rows or isinstance(rows[0], str):
        return
    targets = [y.tolist()] if y.ndim == 1 else [*y.T.tolist(), list(map(tuple, y.tolist()))]
    for column, cells in enumerate(zip(*rows, strict=False)):
        if any(_matches_target(cells, target) for target in targets):
            raise ValueError(
                f"Column {column} of X is y itself{'' if y.ndim == 1 else ' or one of its columns'}, or names its "
                "values one to one. Pass the text column alone."
            )


def _matches_target(cells: Sequence[str], target: Sequence[Any]) -> bool:
    pairs = set(zip(cells, target, strict=True))
    is_one_to_one = 1 < len(pairs) == len(set(cells)) == len(set(target))
    return all(_is_equal(*pair) for pair in pairs) or (is_one_to_one and len(cells) >= max(_MIN_ROWS, 2 * len(pairs)))


def _is_equal(cell: str, value: Any) -> bool:
    with suppress(ValueError):
        return cell == str(value) or float(cell) == value
    return False
