"""The task whose target is one or more numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.metrics import r2_score
from sklearn.utils import check_array
from torch import Tensor

from skctx._utils.devices import to_device
from skctx.tasks.base import Task
from skctx.tasks.targets import read_target_array


@dataclass(frozen=True)
class Regression(Task):
    """Models train on (y - mean) / scale, so that one learning rate suits any y."""

    name = "regression"
    mean: np.ndarray  # () or (output_count,), as a row of y
    scale: np.ndarray

    @property
    def output_count(self) -> int:
        return self.mean.size

    @classmethod
    def read_targets(cls, y: Any, rows: Sequence[Any], name: str) -> np.ndarray:
        values = read_target_array(y, len(rows), name, allows_vectors=True)
        return check_array(values, ensure_2d=False, dtype=np.float64, input_name=name)

    @classmethod
    def from_targets(cls, y: np.ndarray) -> "Regression":
        scale = y.std(axis=0)
        return cls(np.asarray(y.mean(axis=0)), np.where(scale > 0, scale, 1.0))

    def update(self, y: np.ndarray) -> "Regression":
        self.encode(y, "y")  # checks the number of outputs
        return self.from_targets(y)

    def encode(self, y: np.ndarray, name: str) -> np.ndarray:
        """(row_count, output_count) for any shape of y, so that the loss cannot broadcast."""
        if y.size != len(y) * self.output_count:
            raise ValueError(f"{name} has shape {y.shape}, but {self.output_count} value(s) per row are needed.")
        return (y.reshape(len(y), self.output_count) - self.mean) / self.scale

    def compute_losses(self, logits: Tensor, encoded: np.ndarray, unit_counts: np.ndarray) -> Tensor:
        return (logits - to_device(encoded.astype(np.float32), logits.device)).square().mean(1)

    def build_target_matrix(self, encoded: np.ndarray) -> np.ndarray:
        return encoded.astype(np.float32)

    def compute_loss_gradient(self, logits: np.ndarray, target_matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        errors = logits - target_matrix
        return np.square(errors).mean(1), errors * (2 / self.output_count)

    def decode(self, logits: np.ndarray, unit_counts: np.ndarray) -> np.ndarray:
        return (logits * self.scale + self.mean).reshape(len(logits), *self.mean.shape)

    def score(self, y: Any, predicted: np.ndarray, sample_weight: Any = None) -> float:
        return float(r2_score(y, predicted, sample_weight=sample_weight))
