"""BertFineTuneRegressor: a number, or several, per text or pair.

The head of `encoder_` predicts standardized values, and y = output * scale + mean in float64. Only
`save_pretrained` folds that into the weights, because a float32 bias cannot hold a large mean exactly.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.base import RegressorMixin
from sklearn.utils import Tags
from torch import Tensor

from skctx._utils.randomness import PrivateRandomState
from skctx.finetune import labels
from skctx.finetune.base import FineTuner
from skctx.finetune.examples import Dataset, predict_logits
from skctx.finetune.leaks import check_no_target_column
from skctx.finetune.network import Network
from skctx.finetune.onnx_export import OnnxExportMixin
from skctx.finetune.probe import PooledProbeMixin
from skctx.finetune.window_pooling import WindowPoolingMixin
from skctx.models.checkpoint import Checkpoint
from skctx.tasks.regression import Regression

_CALIBRATION_ROWS = 256


@dataclass(eq=False, repr=False)
class BertFineTuneRegressor(RegressorMixin, PooledProbeMixin, WindowPoolingMixin, OnnxExportMixin, FineTuner):
    """Fine-tune a pretrained model to predict numbers from texts or pairs of texts.

    X holds n texts, or two columns that are read as one sequence. y has shape (n,) or (n, n_outputs), at any scale:
    it is standardized for training, and the saved model predicts in its units.

    The parameters and attributes are those of `BertFineTuneClassifier`, less `class_weight` and `classes_`.
    ``window_pooling="auto"`` is ``"max"`` for pairs, so that one relevant passage decides, and otherwise ``"mean"``.
    """

    _task_class, _default_head_type = Regression, "SequenceClassification"
    _default_window_poolings = "mean", "max"

    def predict(self, X: Any) -> np.ndarray:
        """In the shape of the y that was fitted."""
        return self._predict(X)

    def _read_targets(self, y: Any, rows: list[Any], name: str) -> np.ndarray:
        values = super()._read_targets(y, rows, name)
        check_no_target_column(rows, values)
        return values

    def _read_declared_task(self, checkpoint: Checkpoint) -> Regression:
        config = labels.read_head_config(checkpoint, self._default_head_type)
        output_count = len(labels.read_classes(config))
        if output_count > 1 and config.get("problem_type") != "regression":
            raise ValueError(f"model={checkpoint.name!r} predicts classes. Use BertFineTuneClassifier.from_pretrained.")
        zeros = np.zeros((output_count,) if output_count > 1 else ())
        mean = config["skctx_mean"] if "skctx_mean" in config else zeros + config.get("skctx_offset", 0)
        return Regression(np.asarray(mean), np.asarray(config.get("skctx_scale", zeros + 1)))

    def _describe_task(self, task: Regression) -> dict[str, Any]:
        return {"problem_type": "regression", "skctx_mean": task.mean.tolist(), "skctx_scale": task.scale.tolist()}

    @torch.no_grad()
    def _adopt_head(self, network: Network, task: Regression) -> Regression:
        """The inverse of `_export_for_transformers`."""
        config = network.model.config
        if (folded := getattr(config, "skctx_folded", None)) is not None:
            _rescale_outputs(network, 1 / task.scale, np.zeros(task.output_count))
            if (bias := _find_bias(network)) is not None:
                bias.copy_(bias.new_tensor(folded["bias"]))
            config.skctx_folded = None
        return task

    def _initialize_head(self, network: Network, task: Regression, training: Dataset, head_task: Any) -> None:
        """Convert a trained head to the scaling of y. One that is worse than a constant gets a least-squares line."""
        if head_task is None:
            super()._initialize_head(network, task, training, head_task)
            return
        sample = training.subsample(_CALIBRATION_ROWS)
        outputs, y = predict_logits(network.eval(), sample.examples).double().numpy(), sample.encoded
        factor = np.ravel(head_task.scale) / np.ravel(task.scale)
        shift = (np.ravel(head_task.mean) - np.ravel(task.mean)) / np.ravel(task.scale)
        if np.mean((factor * outputs + shift - y) ** 2) > 1:  # y has variance 1
            centered = outputs - outputs.mean(0)
            factor = (centered * y).sum(0) / np.maximum((centered**2).sum(0), 1e-30)
            shift = y.mean(0) - factor * outputs.mean(0)
        _rescale_outputs(network, factor, shift)

    def _export_for_transformers(self) -> Checkpoint:
        """With a head that predicts in the units of y. The config keeps the exact values, for `from_pretrained`."""
        task = self._get_task()
        with PrivateRandomState():
            network = self._create_network(self.encoder_, self._head_type, task, "cpu")
        bias = _find_bias(network)
        folded = {"bias": None if bias is None else bias.tolist()}
        _rescale_outputs(network, task.scale, task.mean)
        if bias is None and np.any(task.mean):
            warnings.warn(
                f"{self.encoder_.name!r} has no bias that could hold the mean of y. from_pretrained restores it, but "
                f"to the outputs of transformers you must add {task.mean.tolist()}.",
                stacklevel=3,
            )
        return network.export(self._describe_task(task) | {"skctx_folded": folded})

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _find_bias(network: Network) -> Tensor | None:
    """The head's bias. A causal model's head has none, but the layer norm directly before it may."""
    if network.output.bias is not None:
        return network.output.bias
    return getattr(getattr(network.model.base_model, "ln_f", None), "bias", None)


@torch.no_grad()
def _rescale_outputs(network: Network, factor: np.ndarray, shift: np.ndarray) -> None:
    """Make the network give factor * output + shift. Without any bias, the shift is left out."""
    weight, bias = network.output.weight, _find_bias(network)
    factor, shift = np.ravel(factor), np.ravel(shift)
    weight *= weight.new_tensor(factor[:, None])
    if bias is not None and bias is network.output.bias:
        bias.copy_(bias.new_tensor(bias.cpu().numpy() * factor + shift))
    elif bias is not None:
        bias += bias.new_tensor(np.linalg.pinv(weight.cpu().double().numpy()) @ shift)
