"""The object that a scorer receives as the estimator of one candidate and fold."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, TargetTags
from sklearn.utils.metaestimators import available_if

from skctx.model_selection.targets import SearchTargets
from skctx.tasks.base import set_task_tags


@dataclass(frozen=True)
class Fold:
    train_rows: np.ndarray
    test_rows: np.ndarray
    train_units: np.ndarray
    test_units: np.ndarray
    class_indices: np.ndarray  # of the classes among the training rows
    X_test: Any
    y_test: Any


def _is_logistic(model: "FoldModel") -> bool:
    return model._task.name != "regression"


class FoldModel:
    """Predicts the fold's test rows from the solver's outputs, as the fitted Pipeline would.

    A scorer that passes other rows or reads the Pipeline's steps gets the actual Pipeline, fitted on demand.
    """

    def __init__(
        self, targets: SearchTargets, fold: Fold, outputs: np.ndarray, fit_pipeline: Callable[[], Pipeline]
    ) -> None:
        """`outputs` is (test unit count, output count)."""
        self._targets, self._fold, self._fit_pipeline = targets, fold, fit_pipeline
        self._task, self._logits = targets.task, outputs.astype(np.float64)
        self._unit_counts, self.classes_ = targets.unit_counts[fold.test_rows], targets.classes[fold.class_indices]
        if targets.has_one_class_per_unit:  # for two classes, the solver gives only the second one's logit
            self._task = replace(self._task, classes=self.classes_)
            logits = self._logits
            self._logits = logits[:, fold.class_indices] if targets.is_multiclass else np.pad(logits, ((0, 0), (1, 0)))

    def predict(self, X: Any) -> np.ndarray:
        if X is not self._fold.X_test:
            return self._pipeline.predict(X)
        return self._task.decode(self._logits, self._unit_counts)

    @available_if(_is_logistic)
    def decision_function(self, X: Any) -> np.ndarray:
        if X is not self._fold.X_test or self._task.name == "tagging":
            return self._pipeline.decision_function(X)
        is_binary = self._task.name == "classification" and len(self.classes_) == 2
        return np.diff(self._logits)[:, 0] if is_binary else self._logits

    @available_if(_is_logistic)
    def predict_proba(self, X: Any) -> np.ndarray:
        if X is not self._fold.X_test:
            return self._pipeline.predict_proba(X)
        return self._task.compute_probabilities(self._logits, self._unit_counts)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        if X is not self._fold.X_test or y is not self._fold.y_test:
            return self._pipeline.score(X, y, sample_weight=sample_weight)
        if self._task.name != "classification":
            return self._task.score(y, self.predict(X), sample_weight)
        # accuracy_score would validate y again for each of the hundreds of fits.
        is_correct = self._fold.class_indices[self._logits.argmax(1)] == self._targets.values[self._fold.test_units, 0]
        return float(np.average(is_correct, weights=sample_weight))

    def __getitem__(self, key: Any) -> Any:
        return self._pipeline[key]

    @property
    def named_steps(self) -> Any:
        return self._pipeline.named_steps

    @cached_property
    def _pipeline(self) -> Pipeline:
        return self._fit_pipeline()

    def __sklearn_tags__(self) -> Tags:
        return set_task_tags(Tags(None, TargetTags(required=True)), self._task.name)
