"""Splitting work into batches of bounded cost."""

from collections.abc import Iterator
from typing import Any

import numpy as np


def split_batches(costs: Any, budget: float, *, padded: bool = False) -> Iterator[slice]:
    """Consecutive slices that each cost at most `budget`, or hold one item.

    With `padded`, `costs` must be in descending order, and every item costs as much as the first of its batch.
    """
    if len(costs) == 1:
        yield slice(0, 1)
        return
    totals, start = np.cumsum(costs), 0
    while start < len(totals):
        if padded:
            stop = start + budget // max(1, costs[start])
        else:
            stop = totals.searchsorted(totals[start] - costs[start] + budget, "right")
        stop = min(max(int(stop), start + 1), len(totals))
        yield slice(start, stop)
        start = stop
