"""BertFineTuneMultipleChoice: the best of several continuations or answers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from skctx.finetune import labels
from skctx.finetune.base import FineTuner
from skctx.finetune.examples import Examples
from skctx.finetune.network import Network
from skctx.finetune.window_pooling import WindowPoolingMixin
from skctx.models.checkpoint import Checkpoint
from skctx.tasks.classification import MultipleChoice
from skctx.text.inputs import check_text, is_sequence, read_rows
from skctx.text.windows import LengthRule, renumber_row_errors


@dataclass(eq=False, repr=False)
class BertFineTuneMultipleChoice(WindowPoolingMixin, FineTuner):
    """Fine-tune a pretrained model to pick the best of several choices.

    Each row of X is (context, choice, choice, ...), and rows may differ in their number of choices. y is the index
    of the right choice, from 0. Each choice is scored with the context alone, so their order does not matter.

    The parameters and attributes are those of `BertFineTuneClassifier`, less `class_weight`, `probe`, `pooling` and
    `classes_`.
    ``window_pooling="auto"`` is ``"max"``: a choice scores as in the window of the context that supports it best.
    """

    _task_class, _default_head_type = MultipleChoice, "MultipleChoice"
    _default_window_poolings = "max", "max"

    def predict(self, X: Any) -> np.ndarray:
        """The index of each row's best choice: (n,)."""
        return self._predict(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        """(n, most choices in any row), with 0 where a row has fewer."""
        logits, choice_counts = map(np.concatenate, zip(*self._map_logits(X, lambda *arrays: arrays), strict=True))
        return self._get_task().compute_probabilities(logits, choice_counts)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy."""
        return self._get_task().score(y, self.predict(X), sample_weight)

    def _read_rows(self, X: Any) -> list[Any]:
        rows = read_rows(X, "(context, choice, choice, ...) rows")
        for i, row in enumerate(rows):
            if not (is_sequence(row) and len(row) >= 3):
                raise ValueError(
                    f"X[{i}] is not (context, choice, choice, ...). Give a context and two choices or more."
                )
        return [
            tuple(check_text(text, f"X[{i}][{j}]", column_index=j) for j, text in enumerate(row))
            for i, row in enumerate(rows)
        ]

    def _read_declared_task(self, checkpoint: Checkpoint) -> MultipleChoice:
        labels.read_head_config(checkpoint, self._default_head_type)
        return MultipleChoice()

    def _build_examples(self, network: Network, rows: list[Any], rule: LengthRule, unit_counts: Any = None) -> Examples:
        choice_counts = np.array([len(row) - 1 for row in rows])
        pairs = [(context, choice) for context, *choices in rows for choice in choices]
        with renumber_row_errors(lambda index: choice_counts.cumsum().searchsorted(index, "right")):
            return super()._build_examples(network, pairs, rule, choice_counts)
