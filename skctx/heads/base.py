"""The base class of the heads: fitting, predicting and the fitted state."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.callback import with_callbacks
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from skctx._utils.devices import resolve_devices
from skctx._utils.persistence import PickleMixin
from skctx._utils.ragged import compute_lengths
from skctx._utils.randomness import PrivateRandomState
from skctx._utils.sharing import in_training_context, lock_devices
from skctx._utils.validation import check_number
from skctx.heads.features import Rows, read_word_arrays
from skctx.heads.network import Batch, Network, Shape
from skctx.heads.outputs import MAX_TOKENS, compute_losses, iter_batches, predict_rows
from skctx.heads.scalar_mix import measure_statistics
from skctx.tasks import TASKS, Task, load_task, store_task, targets
from skctx.text.inputs import materialize_input
from skctx.training.callbacks import FitReporter, History
from skctx.training.loop import FitContext, TrainingLoop
from skctx.training.parameters import EpochRule, TrainingMixin, check_validation_pair
from skctx.training.sampling import Sampler
from skctx.training.settings import Settings
from skctx.training.stopping import Validation

_EPOCH_RULE = EpochRule(min_epochs=12, min_steps=300)

# Each head's weights and the network built from them. Predicting must leave the estimator's attributes unchanged.
_networks: "WeakKeyDictionary[Head, tuple[Any, Network]]" = WeakKeyDictionary()


class Dataset(NamedTuple):
    rows: Rows
    y: np.ndarray
    weights: np.ndarray
    encoded: Any = None  # None before the task is known, and for validation rows with a tag that it does not have

    def take(self, indices: np.ndarray) -> "Dataset":
        """The rows at `indices`, which ascend."""
        if len(indices) == len(self.rows):
            return self
        return Dataset([self.rows[i] for i in indices.tolist()], *(array[indices] for array in self[1:]))


@dataclass(eq=False, repr=False, kw_only=True)
class Head(TrainingMixin, PickleMixin, BaseEstimator):
    """A fitted head holds its weights as NumPy arrays, from which each process builds the network."""

    __metadata_request__fit: ClassVar = {"X_val": True, "y_val": True}

    dropout: float = 0.5
    penalty: float = 0.001

    @with_callbacks
    @in_training_context
    def fit(self, X: Any, y: Any, sample_weight: Any = None, X_val: Any = None, y_val: Any = None) -> Self:
        """Train on X and y, whose shapes the class's docstring gives.

        Parameters
        ----------
        sample_weight : array of shape (n,), optional
        X_val, y_val : optional
            Data for early stopping, in place of a held-out `validation_fraction` of X.
        """
        self._check_parameters()
        check_validation_pair(X_val, y_val)
        check_number("dropout", self.dropout, 0, 0.99)
        check_number("penalty", self.penalty, 0)
        is_warm, task_class = self.warm_start and hasattr(self, "_weights"), self._get_task_class()
        fitted_name = getattr(self, "_task_name", task_class.name)
        if is_warm and fitted_name.replace("multilabel", "classification") != task_class.name:
            raise ValueError("warm_start=True cannot change the task. Set it to False to train a new network.")
        X, y, X_val, y_val = map(materialize_input, (X, y, X_val, y_val))  # callbacks read them again
        data = self._read_dataset(X, y, sample_weight, self._shape if is_warm else None)
        _find_trainable_rows(data)
        task = self._get_task() if is_warm else task_class.from_targets(data.y)
        if is_warm and task.has_target_per_unit:  # a regressor keeps the scale of its targets
            task = task.update(data.y)
        task = task.weight_units(getattr(self, "class_weight", None), data.y, data.weights)
        indices = _find_trainable_rows(data := self._encode_targets(task, data, "y"))
        _, layer_count, dim = data.rows[0].shape
        shape = Shape(layer_count, dim, task.output_count, **self._get_architecture())
        if is_warm and shape != Shape(*self._shape):
            raise ValueError("warm_start=True cannot change the network's size. Set it to False to train a new one.")

        seed = self._draw_seed()
        if X_val is None:
            indices, validation_indices = self._split_validation(indices, task.get_strata(data.y), seed)
            validation = data.take(validation_indices)
        else:
            validation = self._read_dataset(X_val, y_val, None, shape, "_val")
            with suppress(*[targets.UnknownLabelError] * task.has_target_per_unit):  # such a tag counts in the score
                validation = self._encode_targets(task, validation, "y_val")
        training, device = data.take(indices), resolve_devices(self.device)[0]
        with PrivateRandomState(seed) as random_state:
            network = (self._restore_network() if is_warm else self._create_network(shape, training.rows)).to(device)
        if not is_warm and (bias := task.compute_initial_bias(training.encoded, training.weights)) is not None:
            network.output.bias.data.copy_(torch.from_numpy(bias))
        network.generator = random_state.generator if device == "cpu" else torch.Generator(device).manual_seed(seed)
        previous_history = getattr(self, "history_", None) if is_warm else None

        def store_fit(estimator: Self, history: History) -> None:
            estimator._store_network(network, shape)
            store_task(estimator, task)
            estimator._store_history(history, previous_history)

        settings = self._create_settings(task, training, seed)
        reporter = FitReporter(self, X, y, sample_weight=sample_weight, X_val=X_val, y_val=y_val)
        reporter.begin_fit(0 if self._is_full_batch(validation) else settings.epochs, store_fit)
        store_fit(self, self._train(network, task, training, validation, settings, reporter))
        reporter.end_fit()
        return self

    def predict(self, X: Any) -> np.ndarray:
        """A target for each row of X. For tagging, a 1-D object array that holds a list of tags per sentence."""
        return self._predict(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy for classes and R2 for numbers. For tags, entity F1 if they are BIO-style and else accuracy."""
        return self._get_task().score(y, self.predict(X), sample_weight)

    def _predict(self, X: Any, method: str = "decode") -> np.ndarray:
        task = self._get_task()
        with self._open_network() as network:
            return predict_rows(network, task, self._read_fitted(X, task), method)

    def _predict_posteriors(self, X: Any) -> np.ndarray:
        if not self._get_task().has_target_per_unit:
            raise TypeError(f"This {type(self).__name__} predicts one target per text, but a tagger is needed.")
        return self._predict(X, "compute_posteriors")

    def _get_task_class(self) -> type[Task]:
        return TASKS[self.task]

    def _get_architecture(self) -> dict[str, Any]:
        """The fields of Shape that the parameters determine."""
        return {}

    def _read_rows(self, X: Any, name: str, task_name: str) -> Rows:
        return read_word_arrays(X, name)

    def _read_fitted(self, X: Any, task: Task) -> Rows:
        return self._check_shape(self._read_rows(X, "X", task.name), "X", self._shape)

    def _read_dataset(self, X: Any, y: Any, sample_weight: Any, shape: Any, suffix: str = "") -> Dataset:
        task_class = self._get_task_class()
        rows = self._check_shape(self._read_rows(X, f"X{suffix}", task_class.name), f"X{suffix}", shape)
        y = task_class.read_targets(y, rows, f"y{suffix}")
        return Dataset(rows, y, targets.read_weights(sample_weight, len(rows)))

    def _encode_targets(self, task: Task, data: Dataset, name: str) -> Dataset:
        class_weight = getattr(self, "class_weight", None)
        encoded, weights = task.apply_class_weight(class_weight, data.y, task.encode(data.y, name), data.weights)
        return data._replace(encoded=encoded, weights=weights)

    def _check_shape(self, rows: Rows, name: str, shape: tuple[int, ...] | None) -> Rows:
        if shape and len(rows) and rows[0].shape[1:] != shape[:2]:
            feature_count = np.prod(rows[0].shape[1:])
            raise ValueError(
                f"{name} has {feature_count} features, but {type(self).__name__} is expecting {shape[0] * shape[1]} "
                f"features as input: {shape[0]} layer(s) of {shape[1]}. Use the vectorizer that it was fitted with."
            )
        return rows

    def _create_network(self, shape: Shape, rows: Rows) -> Network:
        network = Network(shape, self.dropout)
        network.mix.set_statistics(measure_statistics(rows))
        return network

    def _compute_penalty(self, network: Network, task: Task, total_weight: float) -> Tensor:
        """The term that is added to the mean loss."""
        return self.penalty * network.mix.w.square().sum()

    def _is_full_batch(self, validation: Dataset) -> bool:
        """Whether L-BFGS trains. It evaluates trial points, at which there is no model to report to callbacks."""
        return False

    def _create_settings(self, task: Task, training: Dataset, seed: int) -> Settings:
        lengths = compute_lengths(training.rows)
        return self._create_loop_settings(
            task.count_targets(lengths),
            _EPOCH_RULE,
            is_weighted=task.get_output_weights() is not None,
            seed=seed,
            max_tokens=MAX_TOKENS,
            padded=True,
            sort_span=8 if np.ptp(lengths) else 1,
            max_norm=5.0,
        )

    def _train(
        self,
        network: Network,
        task: Task,
        training: Dataset,
        validation: Dataset,
        settings: Settings,
        reporter: FitReporter,
    ) -> History:
        encoded, costs = training.encoded, compute_lengths(training.rows)
        total_weight = float(training.weights.sum())

        def compute_loss(indices: np.ndarray, step: int) -> tuple[Tensor, float]:
            batch = Batch.from_rows(training.rows, indices, network.device)
            total = compute_losses(network, task, batch, encoded[indices]).sum()
            return total + len(indices) * self._compute_penalty(network, task, total_weight), len(indices)

        validate = partial(_validate, network, task, validation) if len(validation.rows) else None
        sampler, groups = Sampler(costs, training.weights), network.group_parameters()
        return TrainingLoop(network, compute_loss, sampler, settings, groups, validate, FitContext(reporter)).run()

    def _store_network(self, network: Network, shape: Shape) -> None:
        """Replace all state of an earlier fit."""
        for name in ("classes_", "history_", "_task_name", "_task_fields"):
            self.__dict__.pop(name, None)
        self._shape: tuple[Any, ...] = tuple(shape)
        self._weights = {name: tensor.cpu().numpy().copy() for name, tensor in network.state_dict().items()}
        self.weights_ = network.mix.w.detach().cpu().double().softmax(0).numpy()
        self.gamma_ = network.mix.gamma.item()
        self.scales_ = self._weights["mix.scales"]
        self.n_features_in_ = shape.layer_count * shape.dim

    def _get_task(self) -> Task:
        message = "This %(name)s has not been fitted with targets. Call fit(X, y) first."
        check_is_fitted(self, "_task_fields", msg=message)
        return load_task(self)

    @contextmanager
    def _open_network(self) -> Iterator[Network]:
        """The network for predicting. It is cached on a CPU, and released after the call on a GPU."""
        if (device := resolve_devices(self.device)[0]) != "cpu":
            with lock_devices([device]):
                yield self._restore_network().to(device)
            return
        weights, network = _networks.get(self, (None, None))
        if network is None or weights is not self._weights:
            _networks[self] = _, network = self._weights, self._restore_network()
        yield network

    def _restore_network(self) -> Network:
        with torch.device("meta"):  # draws no random numbers
            network = Network(Shape(*self._shape), self.dropout)
        network.load_state_dict({name: torch.tensor(array) for name, array in self._weights.items()}, assign=True)
        return network.eval()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags


def _find_trainable_rows(data: Dataset) -> np.ndarray:
    if not len(indices := np.flatnonzero((data.weights > 0) & (compute_lengths(data.rows) > 0))):
        raise ValueError("X has 0 sample(s) with any words or weight. At least 1 is required.")
    return indices


def _validate(network: Network, task: Task, data: Dataset) -> Validation:
    def compute_mean_loss() -> float:
        losses = np.zeros(len(data.rows))
        for indices, batch in iter_batches(data.rows, network.device):
            losses[indices] = compute_losses(network, task, batch, data.encoded[indices]).cpu().numpy()
        return float(losses @ data.weights / (data.weights[compute_lengths(data.rows) > 0].sum() or 1))

    if not task.has_target_per_unit:
        return Validation(-compute_mean_loss())  # on few rows, the loss is less noisy than the accuracy
    score = task.score(data.y, predict_rows(network, task, data.rows), data.weights)
    return Validation(score) if data.encoded is None else Validation(score, compute_mean_loss())
