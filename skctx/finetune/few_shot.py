"""FewShotClassifier: a linear head on a sentence encoder that is tuned briefly with a contrastive loss."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skctx._utils.devices import to_device
from skctx._utils.ragged import to_object_array
from skctx.finetune.base import LabelledRows
from skctx.finetune.classifier import TunedClassifier
from skctx.finetune.examples import Dataset, compute_training_logits
from skctx.finetune.head_types import HeadOptions
from skctx.finetune.labels import describe_label
from skctx.finetune.network import Network
from skctx.finetune.probe import fit_probe, pools_mean_natively, prefers_mean
from skctx.models.checkpoint import Checkpoint
from skctx.tasks import Task, targets
from skctx.text.inputs import check_text, read_texts
from skctx.training.parameters import EpochRule
from skctx.training.sampling import Sampler
from skctx.training.settings import Settings

_MIN_ALPHA = (
    4.0  # of the head, times the features per class. The tuned features overstate the margin of their own rows.
)


@dataclass(eq=False, repr=False)
class FewShotClassifier(TunedClassifier):
    """Classify texts from a handful of rows per class.

    A sentence encoder is tuned so that the cosine of two texts is 1 if they share a class and 0 otherwise, as in SetFit
    (Tunstall et al. 2022), but on all pairs of a batch at once. The head is then a logistic regression.

    X holds n texts. y has shape (n,), or is a 0/1 matrix of shape (n, n_labels). The other parameters and attributes
    are those of `BertFineTuneClassifier`, less `probe` and `pooling`.

    Parameters
    ----------
    model : str, path or encoder_, default="sentence-transformers/all-MiniLM-L6-v2"
    class_descriptions : dict, optional
        A text for any of the labels, which counts as one more row of its class. By default a label that is a string
        describes itself, with spaces for underscores. If the labels are arbitrary codes, pass ``{}``.
    epochs : int or "auto", default="auto"
        ``"auto"`` is the 3 to 16 epochs that come closest to 60 updates.
    learning_rate : float, default=6e-5
    batch_size : int, default=64
        The rows that are compared with each other. Under ``torchrun``, one rank computes the whole batch.
    early_stopping : bool or "auto", default=False

    Examples
    --------
    >>> from skctx import FewShotClassifier
    >>> texts = ["The match ended 2-1.", "She won the race.", "Shares fell sharply.", "The bank raised its rates."]
    >>> classifier = FewShotClassifier(random_state=0).fit(texts, ["sports", "sports", "finance", "finance"])
    >>> classifier.predict(["Profits doubled."]).tolist()
    ['finance']
    """

    _probe_epoch_rule = EpochRule(min_epochs=3, min_steps=60, max_epochs=16)

    model: Any = "sentence-transformers/all-MiniLM-L6-v2"
    _: KW_ONLY
    class_descriptions: Mapping[Any, str] | None = None
    learning_rate: float = 6e-5
    batch_size: int = 64
    early_stopping: bool | str = False

    def _read_rows(self, X: Any) -> list[Any]:
        return read_texts(X)

    def _read_training_rows(self, X: Any, y: Any, sample_weight: Any, is_warm: bool) -> tuple[Task, LabelledRows]:
        """With a row for each description, whose weight is the mean of its class."""
        task, data = super()._read_training_rows(X, y, sample_weight, is_warm)
        if not (descriptions := self._read_descriptions(task)):
            return task, data
        indices, classes = list(descriptions), task.classes  # type: ignore[attr-defined]
        y = np.eye(len(classes), dtype=np.int64)[indices] if data.y.ndim == 2 else classes[indices]
        members = task.build_target_matrix(data.encoded)[:, indices]
        weights = data.weights @ members / np.maximum(members.sum(0), 1)
        arrays = map(np.concatenate, zip(data[1:], (y, task.encode(y, "y"), weights), strict=True))
        return task, LabelledRows([*data.rows, *descriptions.values()], *arrays)

    def _read_descriptions(self, task: Any) -> dict[int, str]:
        """By the index of the class."""
        if self.class_descriptions is None:
            return {i: describe_label(label) for i, label in enumerate(task.classes.tolist()) if isinstance(label, str)}
        if not isinstance(self.class_descriptions, Mapping):
            raise TypeError(f"class_descriptions={self.class_descriptions!r:.60} must be a dict from label to text.")
        texts = {
            label: check_text(text, f"class_descriptions[{label!r}]") for label, text in self.class_descriptions.items()
        }
        indices = targets.find_class_indices(task.classes, to_object_array(texts), "class_descriptions")
        return dict(sorted(zip(indices.tolist(), texts.values(), strict=True)))

    def _find_trained_head(self, checkpoint: Checkpoint, head_type: str, task: Task) -> None:
        return None

    def _select_head_options(self, checkpoint: Checkpoint, task: Task, rows: list[Any]) -> HeadOptions:
        return HeadOptions(is_probe=True, reads_mean=prefers_mean(checkpoint) and not pools_mean_natively(checkpoint))

    def _initialize_head(self, network: Network, task: Any, training: Dataset, head_task: Any) -> None:
        """The loss does not read the head."""

    def _complete_head(self, network: Network, task: Any, training: Dataset) -> None:
        is_training = network.training
        fit_probe(network, task, training, _MIN_ALPHA * network.output.in_features / task.output_count)
        network.train(is_training)

    def _create_settings(self, network: Network, task: Task, data: Dataset, seed: int) -> Settings:
        return replace(super()._create_settings(network, task, data, seed), is_separable=False, sort_span=1)

    def _create_sampler(self, task: Task, data: Dataset) -> Sampler:
        return super()._create_sampler(task, data)._replace(strata=task.build_target_matrix(data.encoded).argmax(1))

    def _compute_loss(self, network: Network, task: Any, data: Dataset, max_tokens: int) -> tuple[Tensor, float]:
        """The mean of (1 - cos)^2 over the pairs that share a class, plus the mean of cos^2 over the others."""
        memberships = task.build_target_matrix(data.encoded)
        is_positive, is_pair = memberships @ memberships.T > 0, ~np.eye(len(memberships), dtype=bool)
        if not (is_positive & is_pair).any():
            return torch.zeros(()), 0
        examples = replace(data.examples, pooling="mean")
        vectors = compute_training_logits(network, examples, max_tokens, network.encode).float()
        with torch.autocast(vectors.device.type, enabled=False):
            vectors = torch.nn.functional.normalize(vectors)
            errors = vectors @ vectors.T - to_device(is_positive.astype(np.float32), vectors.device)
        shares = sum(mask / max(mask.sum(), 1) for mask in (is_positive & is_pair, ~is_positive & is_pair))
        return (errors.square() * to_device(np.asarray(shares, np.float32), vectors.device)).sum(), 1
