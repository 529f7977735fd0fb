"""The parameters that every trained estimator has, and the validation split that they specify."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.callback import CallbackSupportMixin
from sklearn.utils import check_random_state

from skctx._utils.validation import check_choice, check_number
from skctx.training.callbacks import History
from skctx.training.settings import Settings

MIN_VALIDATION_ROWS = 100  # the score of fewer rows is too noisy for early_stopping="auto"
_AUTO_BATCH_ROWS = 32
_AUTO_BATCH_TARGETS = 768  # 32 sentences of 24 words, so that a tagger makes as many updates on documents


class EpochRule(NamedTuple):
    """epochs="auto" makes at least `min_steps` updates, within these bounds."""

    min_epochs: int
    min_steps: int
    max_epochs: int = 1000


@dataclass(eq=False, repr=False, kw_only=True)
class TrainingMixin(CallbackSupportMixin):
    """A subclass overrides the defaults that differ for it."""

    epochs: int | str = "auto"
    learning_rate: float = 0.001
    batch_size: int | str = 32
    weight_decay: float = 0.1
    early_stopping: bool | str = "auto"
    validation_fraction: float = 0.1
    warm_start: bool = False
    random_state: Any = None
    device: Any = "auto"
    verbose: bool | str = "auto"

    def _check_parameters(self) -> None:
        for name in ("epochs", "batch_size"):
            if getattr(self, name) != "auto":
                check_number(name, getattr(self, name), 1, integer=True)
        check_number("learning_rate", self.learning_rate, 0)
        check_number("weight_decay", self.weight_decay, 0)
        check_number("validation_fraction", self.validation_fraction, 0, 1)
        check_choice("early_stopping", self.early_stopping, ("auto", True, False))
        check_choice("warm_start", self.warm_start, (True, False))
        check_choice("verbose", self.verbose, ("auto", True, False))

    def _draw_seed(self) -> int:
        """random_state=None draws new entropy, and leaves NumPy's global state unchanged."""
        generator = np.random.RandomState() if self.random_state is None else check_random_state(self.random_state)
        return int(generator.randint(2**31 - 1))

    def _create_loop_settings(self, target_counts: np.ndarray, rule: EpochRule, **options: Any) -> Settings:
        """`target_counts` is (row_count,). `options` are the fields that no shared parameter determines."""
        auto_batch_size = min(_AUTO_BATCH_ROWS, math.ceil(_AUTO_BATCH_TARGETS / max(1, target_counts.mean())))
        batch_size = auto_batch_size if self.batch_size == "auto" else int(self.batch_size)
        auto_epochs = max(rule.min_epochs, math.ceil(rule.min_steps / math.ceil(len(target_counts) / batch_size)))
        epochs = min(auto_epochs, rule.max_epochs) if self.epochs == "auto" else int(self.epochs)
        options |= {"stop_early": bool(self.early_stopping), "verbose": self.verbose}
        return Settings(epochs, self.learning_rate, batch_size, self.weight_decay, **options)

    def _store_history(self, history: History, previous: pd.DataFrame | None) -> None:
        """`previous` is the history that a warm start continues."""
        self.history_ = pd.DataFrame(history)
        if previous is not None:
            self.history_ = pd.concat([previous, self.history_], ignore_index=True)
            self.history_["epoch"] = self.history_.index + 1

    def _split_validation(self, indices: np.ndarray, strata: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Split `indices` into training and validation rows. Every stratum keeps at least one training row."""
        fraction, is_validation = self.validation_fraction, np.zeros(len(indices), dtype=bool)
        is_auto, strata = self.early_stopping == "auto", strata[indices]
        if fraction * len(indices) >= MIN_VALIDATION_ROWS if is_auto else self.early_stopping:
            shuffled = np.random.default_rng(seed).permutation(len(indices))
            for stratum in np.unique(strata):
                rows = shuffled[strata[shuffled] == stratum]
                is_validation[rows[: min(round(fraction * len(rows)), len(rows) - 1)]] = True
            if not (is_auto or is_validation.any()):
                raise ValueError(
                    f"validation_fraction={fraction} of {len(indices)} rows leaves none to validate on. "
                    "Raise it, pass X_val and y_val, or set early_stopping=False."
                )
        return indices[~is_validation], indices[is_validation]


def check_validation_pair(X_val: Any, y_val: Any) -> None:
    if (X_val is None) != (y_val is None):
        raise ValueError("X_val and y_val come together. Pass both, or neither.")
