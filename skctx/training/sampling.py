"""Sampling the batches of an epoch."""

import math
from typing import NamedTuple

import numpy as np

from skctx.training.settings import Settings

_RUN_LENGTH = 4


class Sampler(NamedTuple):
    """Each array is (example_count,)."""

    costs: np.ndarray  # in tokens
    weights: np.ndarray | None = None  # sampling in proportion to them lets any batch estimate the weighted loss
    strata: np.ndarray | None = None  # a batch has runs of several examples from one stratum

    @property
    def is_weighted(self) -> bool:
        return self.weights is not None and bool(np.ptp(self.weights) > 0)

    def count_batches(self, settings: Settings) -> int:
        return math.ceil(len(self.costs) / settings.batch_size)

    def sample_batches(self, settings: Settings, rng: np.random.Generator) -> list[np.ndarray]:
        """One epoch's batches, of nearly equal size, each sorted by descending cost."""
        order = rng.permutation(len(self.costs))
        if self.weights is not None and self.is_weighted:
            totals = self.weights[order].cumsum()  # systematic resampling: each count is within 1 of its expected value
            points = (np.arange(len(order)) + rng.random()) * totals[-1] / len(order)
            order = rng.permutation(order[totals[:-1].searchsorted(points, "right")])
        if self.strata is not None:
            order = order[np.argsort(self.strata[order], kind="stable")]
            runs = np.array_split(order, math.ceil(len(order) / _RUN_LENGTH))
            order = np.concatenate([runs[i] for i in rng.permutation(len(runs))])
        shuffled, batches = np.array_split(order, self.count_batches(settings)), []
        for start in range(0, len(shuffled), settings.sort_span):
            span = shuffled[start : start + settings.sort_span]
            indices = np.concatenate(span)
            batches += np.array_split(indices[np.argsort(-self.costs[indices], kind="stable")], len(span))
        return [batches[i] for i in rng.permutation(len(batches))]
