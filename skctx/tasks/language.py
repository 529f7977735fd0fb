"""The tasks whose targets are tokens of the model's vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from skctx._utils.ragged import to_object_array
from skctx.metrics import rouge_score
from skctx.tasks.base import Task
from skctx.text.inputs import check_text, read_column

IGNORED_ID = -100  # a target that has no loss, as in torch and transformers


@dataclass(frozen=True)
class Generation(Task):
    """The target is a text."""

    name = "generation"
    has_target_per_unit = True

    @classmethod
    def read_targets(cls, y: Any, rows: Sequence[Any], name: str) -> np.ndarray:
        if y is None:
            raise ValueError(f"This estimator requires {name} to be passed, but the target {name} is None.")
        texts = [check_text(text, f"{name}[{i}]") for i, text in enumerate(read_column(y, "texts"))]
        if len(texts) != len(rows):
            raise ValueError(f"{name} has {len(texts)} rows, and X has {len(rows)}. Give one text per row.")
        return to_object_array(texts)

    def score(self, y: Any, predicted: np.ndarray, sample_weight: Any = None) -> float:
        return rouge_score(y, predicted, sample_weight=sample_weight)


@dataclass(frozen=True)
class LanguageModeling(Task):
    """The targets are tokens of X itself, so y is only each row's index."""

    name = "language_modeling"
    has_target_per_unit = True

    @classmethod
    def read_targets(cls, y: Any, rows: Sequence[Any], name: str) -> np.ndarray:
        return np.arange(len(rows))
