"""LayerMixer: ELMo's learned scalar mix of layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import torch
from sklearn import config_context
from sklearn.base import TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted
from tqdm.auto import tqdm

from skctx._utils.devices import resolve_devices
from skctx._utils.progress import get_bar_options
from skctx._utils.ragged import compute_lengths, to_object_array
from skctx._utils.randomness import PrivateRandomState
from skctx._utils.validation import check_choice, check_number
from skctx.heads.base import Dataset, Head
from skctx.heads.features import (
    Rows,
    find_name_prefix,
    group_columns_by_layer,
    is_word_level,
    read_stack,
    read_word_arrays,
)
from skctx.heads.full_batch import FullBatchSolver
from skctx.heads.leave_one_out import is_small_sample, select_mix
from skctx.heads.network import Network, Shape
from skctx.heads.outputs import check_finite_output, predict_stack
from skctx.heads.scalar_mix import measure_statistics, mix_layers
from skctx.tasks.base import Task, set_task_tags
from skctx.tasks.classification import LabelTask
from skctx.text.inputs import check_columns, get_column_names, materialize_input
from skctx.training.callbacks import FitReporter, History
from skctx.training.settings import Settings

_ADAMW_PARAMETERS = ("epochs", "learning_rate", "batch_size", "weight_decay", "dropout", "validation_fraction")
_MULTILABEL_ALPHA_FACTOR = 0.25  # a larger penalty keeps the probabilities of rare labels below the threshold of 0.5
_FULL_PENALTY_TARGETS = 2000  # rows times classes; with fewer, the full `alpha` favours the most frequent class


@dataclass(eq=False, repr=False)
class LayerMixer(TransformerMixin, Head):
    """A weighted sum of layers, with the weights learned for a task (Peters et al. 2018).

    ``mix = gamma_ * sum_j weights_[j] * h_j / scales_[j]``

    `fit` learns the mix together with a linear model, which `predict` uses. `transform` returns the mix for the next
    step. With no y, the mix is uniform or the given `weights`. On fewer than 500 rows, or 20 for each class, the mix
    is chosen first, by a ridge regression's leave-one-out error.

    X is a stack of shape (n, n_layers, dim), a DataFrame with a vectorizer's column names, a 2-D array with
    `n_layers`, or a `TokenVectorizer`'s stacks. For a target per sentence, the linear model reads the mean of the
    words. For several labels per row, y is a 0/1 matrix of shape (n, n_labels), and all labels share the mix.

    Parameters
    ----------
    task : {"classification", "regression", "tagging"}, default="classification"
        It is not inferred from y, because cross-validation reads the estimator type before `fit`.
    n_layers : int, optional
        For a 2-D array: the number of layers concatenated along its columns.
    weights : array of shape (n_layers,), optional
        The proportions of the mix. With y, the initial value.
    gamma : float, default=1.0
        The scale of the mix. AdamW trains it from this value. L-BFGS keeps it, since the linear model absorbs it.
    normalize : bool, default=True
        Divide each layer by its scale in the training data, so that weights compare across layers.
    penalty : float, default=0.001
        Adds ``penalty * ||w||^2`` to the loss, where ``weights_ = softmax(w)``. It regularizes toward a uniform mix.
    alpha : float, default=4.0
        The linear model's L2 penalty, scaled so that one value suits most sizes: `LogisticRegression`'s `alpha`
        is ``alpha * dim / n_outputs``, or a quarter of that under multilabel. Except for regression, L-BFGS
        multiplies it by ``min(1, n * n_classes / 2000)``, where n is the total weight of the rows.
    solver : {"auto", "adamw"}, default="auto"
        ``"auto"`` runs L-BFGS on all rows until it converges, on the CPU. It uses minibatch AdamW instead, on `device`,
        if `fit` gets `X_val`, if `early_stopping` is True, or if one of `dropout`, `epochs`, `learning_rate`,
        `batch_size`, `weight_decay` and `validation_fraction` differs from its default.
    dropout : float, default=0.0
    epochs : int or "auto", default="auto"
        For AdamW, ``"auto"`` is 12, or more if that gives fewer than 300 updates.
    learning_rate : float, default=0.001
        The initial learning rate of AdamW. It decays linearly to 0.
    batch_size : int, default=64
    weight_decay : float, default=0.0
    early_stopping : bool or "auto", default="auto"
        Keep the epoch with the best validation score, and stop 5 epochs after it. ``"auto"`` does so given `X_val`,
        or with AdamW if `validation_fraction` selects at least 100 rows.
    validation_fraction : float, default=0.1
    class_weight : "balanced" or dict, optional
        Not for regression. For tagging, a dict's keys are tags, or entity types such as ``"PER"``. Under
        multilabel it applies to the 0s and 1s of each label, and may be a list with a dict per label.
    warm_start : bool, default=False
        Continue training from the fitted weights.
    random_state : int or RandomState, optional
    device, verbose
        As for `ContextualVectorizer`.

    Attributes
    ----------
    weights_ : ndarray of shape (n_layers,)
        They sum to 1.
    gamma_ : float
    scales_ : ndarray of shape (n_layers,)
        The median standard deviation of each layer's features, or 1 without `normalize`.
    classes_ : ndarray
    history_ : DataFrame
        A row per epoch: ``epoch``, ``loss``, ``seconds`` and any ``validation_score``, which is `score` for tagging
        and otherwise minus the loss. An epoch of L-BFGS is one evaluation of the loss on all rows.

    Examples
    --------
    >>> import numpy as np
    >>> from skctx import LayerMixer
    >>> X = np.random.default_rng(0).normal(size=(500, 4, 8))
    >>> mixer = LayerMixer(random_state=0).fit(X, X[:, 2, 0] > 0)
    >>> int(mixer.weights_.argmax()), mixer.transform(X).shape
    (2, (500, 8))
    """

    task: str = "classification"
    _: KW_ONLY
    n_layers: int | None = None
    weights: Any = None
    gamma: float = 1.0
    normalize: bool = True
    alpha: float = 4.0
    solver: str = "auto"
    dropout: float = 0.0
    batch_size: int = 64
    weight_decay: float = 0.0
    class_weight: Any = None

    _name_prefix = ""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, X_val: Any = None, y_val: Any = None) -> Self:
        """Learn the mix and its linear model. With no y, only measure the layers' scales."""
        check_choice("task", self.task, ("classification", "regression", "tagging"))
        check_choice("normalize", self.normalize, (True, False))
        check_choice("solver", self.solver, ("auto", "adamw"))
        check_number("alpha", self.alpha, 0)
        check_number("gamma", self.gamma, -np.inf)
        if self.n_layers is not None:
            check_number("n_layers", self.n_layers, 1, integer=True)
        if self.class_weight is not None and self.task == "regression":
            raise ValueError('class_weight does not apply to task="regression". Use sample_weight.')
        X = materialize_input(X)
        if not self.warm_start:
            self.__dict__.pop("feature_names_in_", None)
        if y is not None:
            super().fit(X, y, sample_weight, X_val, y_val)
        else:
            rows = self._read_stacks(X, "X")
            if not sum(map(len, rows)):
                raise ValueError("X has 0 sample(s), so the layers' scales cannot be measured. Pass some rows.")
            shape = Shape(rows[0].shape[1], rows[0].shape[2], output_count=1)
            with PrivateRandomState():
                self._store_network(self._create_network(shape, rows), shape)
        self._word_level = is_word_level(X)
        if (names := get_column_names(X)) and all(isinstance(name, str) for name in names):
            self.feature_names_in_ = np.array(names, dtype=object)
        self._name_prefix = find_name_prefix(getattr(self, "feature_names_in_", ()))
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The mix: (n, dim), or for word-level X a 1-D object array of (n_words, dim) arrays."""
        check_is_fitted(self, "weights_")
        X = materialize_input(X)
        factors = (self.gamma_ * self.weights_ / self.scales_).astype(np.float32)
        with self._defer_finite_check(X):
            rows = self._check_shape(self._read_stacks(X, "X"), "X", self._shape)
            if isinstance(rows, np.ndarray):
                return check_finite_output(factors @ rows[:, 0])
            return to_object_array(factors @ row for row in rows)

    @available_if(lambda self: getattr(self, "_task_name", self.task) != "regression")
    def predict_proba(self, X: Any) -> np.ndarray:
        """(n, n_classes), or for tagging a 1-D object array of (n_words, n_classes) arrays."""
        return self._predict(X, "compute_probabilities")

    @available_if(lambda self: not getattr(self, "_word_level", False))
    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """``mix_0``, ``mix_1`` and so on, after any prefix that all columns of X share. `input_features` is ignored."""
        check_is_fitted(self, "weights_")
        return np.array([f"{self._name_prefix}mix_{i}" for i in range(self._shape[1])], dtype=object)

    def to_allennlp(self) -> Any:
        """A ``ScalarMix`` of allennlp-light that computes what `transform` does. It needs ``skctx[allennlp]``."""
        check_is_fitted(self, "weights_")
        try:
            from allennlp_light.modules.scalar_mix import ScalarMix
        except ImportError as error:
            raise ImportError("to_allennlp needs allennlp-light. Install skctx with its [allennlp] extra.") from error
        factors = self.weights_ / self.scales_  # the scales fold into the weights and gamma
        mix = ScalarMix(len(factors), initial_scalar_parameters=_compute_logits(factors).tolist())
        mix.gamma.data.fill_(self.gamma_ * float(factors.sum()))
        return mix

    @classmethod
    def from_allennlp(cls, scalar_mix: Any) -> Self:
        """A mixer that, after ``fit(X)``, transforms as a ``ScalarMix`` of allennlp-light does."""
        if scalar_mix.do_layer_norm:
            raise ValueError(
                "This ScalarMix has do_layer_norm=True, whose result depends on the batch, so no LayerMixer equals it. "
                "Set its do_layer_norm to False to take its weights, and then set normalize=True on the mixer."
            )
        weights = torch.cat(list(scalar_mix.scalar_parameters)).detach().double().softmax(0)
        return cls(weights=weights.tolist(), gamma=scalar_mix.gamma.item(), normalize=False)

    def _predict(self, X: Any, method: str = "decode") -> np.ndarray:
        X, task = materialize_input(X), self._get_task()
        if is_word_level(X) or resolve_devices(self.device)[0] != "cpu":
            return super()._predict(X, method)
        with self._defer_finite_check(X):
            return predict_stack(self._weights, task, self._read_fitted(X, task), method)

    @contextmanager
    def _defer_finite_check(self, X: Any) -> Iterator[None]:
        """Scan X for NaN and infinity only if an output has them: the scan takes as long as the mix."""
        try:
            with config_context(assume_finite=True), np.errstate(invalid="ignore"):
                yield
        except FloatingPointError:
            self._read_stacks(X, "X")
            raise

    def _read_stacks(self, X: Any, name: str) -> Rows:
        X = materialize_input(X)
        fitted_names = list(getattr(self, "feature_names_in_", ()))
        check_columns(X, fitted_names, name)
        if fitted_names and np.ndim(X) == 2 and (by_layer := group_columns_by_layer(fitted_names)):
            X = np.asarray(X)[:, list(by_layer.values())] if np.shape(X)[1] == len(fitted_names) else X
        rows: Any = read_word_arrays(X, name) if is_word_level(X) else read_stack(X, self.n_layers, name)[:, None]
        if len(rows) and rows[0].shape[1] < 2:
            raise ValueError(
                f"{name} has a single layer, so there is nothing to mix. "
                'Give the vectorizer layers="all" and combine="stack".'
            )
        return rows

    def _read_rows(self, X: Any, name: str, task_name: str) -> Rows:
        rows = self._read_stacks(X, name)
        if task_name == "tagging" and isinstance(rows, np.ndarray):
            raise ValueError(f'task="tagging" needs words, but {name} has one stack per text. Use a TokenVectorizer.')
        if task_name == "tagging" or isinstance(rows, np.ndarray):
            return rows
        return [row.mean(0, keepdims=True) if len(row) else row for row in rows]

    def _create_network(self, shape: Shape, rows: Rows) -> Network:
        network = Network(shape, self.dropout)
        network.mix.set_statistics(measure_statistics(rows, self.normalize))
        network.mix.gamma.data.fill_(self.gamma)
        if self.weights is not None:
            weights = np.asarray(self.weights, dtype=np.float64)
            if weights.shape != (shape.layer_count,) or not ((weights >= 0).all() and 0 < weights.sum() < np.inf):
                raise ValueError(
                    f"weights must be {shape.layer_count} numbers, one per layer, none negative and not all 0."
                )
            network.mix.w.data.copy_(torch.from_numpy(_compute_logits(weights)))
        return network

    def _uses_adamw(self) -> bool:
        """Whether a parameter requests minibatch training. Validation data does so too."""
        is_customized = any(getattr(self, name) != getattr(LayerMixer, name) for name in _ADAMW_PARAMETERS)
        return self.solver == "adamw" or is_customized or self.early_stopping not in ("auto", False)

    def _split_validation(self, indices: np.ndarray, strata: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        return super()._split_validation(indices, strata, seed) if self._uses_adamw() else (indices, indices[:0])

    def _is_full_batch(self, validation: Dataset) -> bool:
        return not (self._uses_adamw() or len(validation.rows))

    def _train(
        self,
        network: Network,
        task: Task,
        training: Dataset,
        validation: Dataset,
        settings: Settings,
        reporter: FitReporter,
    ) -> History:
        rows, _, weights, encoded = training
        # (units, problems). A row has 1 unit, or a tagged sentence's word count.
        unit_weights = weights.repeat(compute_lengths(rows))[:, None] * task.build_problem_weights(encoded)
        is_full_batch = self._is_full_batch(validation)
        selects_mix = self.learning_rate and is_small_sample(len(unit_weights), task.output_count)
        if is_full_batch or selects_mix:
            targets = task.build_target_matrix(encoded)
        if selects_mix:
            w, statistics = network.mix.w.numpy(force=True).astype(np.float64), network.mix.get_statistics()
            w = select_mix(rows, targets, unit_weights.mean(1), w, statistics, self.penalty, settings.seed)
            network.mix.w.requires_grad_(False).copy_(torch.from_numpy(w))
        if is_full_batch:
            return self._train_full_batch(network, task, training, targets, unit_weights)
        return super()._train(network, task, training, validation, settings, reporter)

    @torch.no_grad()
    def _train_full_batch(
        self, network: Network, task: Task, training: Dataset, targets: np.ndarray, unit_weights: np.ndarray
    ) -> History:
        mix, output, rows = network.mix, network.output, training.rows
        w, statistics = mix.w.numpy(force=True).astype(np.float64), mix.get_statistics()
        gamma, total_weight = mix.gamma.item() or 1.0, float(training.weights.sum())
        parameters = np.column_stack([gamma * output.weight.numpy(force=True), output.bias.numpy(force=True)])
        l2_penalty = self._scale_alpha(network, task) / total_weight
        if isinstance(task, LabelTask):
            l2_penalty *= min(1.0, total_weight * task.output_count / _FULL_PENALTY_TARGETS)
        with tqdm(desc="Training", unit=" epochs", **get_bar_options(self.verbose)) as bar:
            solver = FullBatchSolver(task, targets, unit_weights / total_weight, l2_penalty, parameters, bar.update)
            if mix.w.requires_grad:
                w = solver.fit_mix(rows, w, statistics, self.penalty)
            solver.fit_linear_model(mix_layers(rows, w, statistics), self.penalty * float(w @ w))
        mix.w.copy_(torch.from_numpy(w))
        mix.gamma.fill_(gamma)
        output.weight.copy_(torch.from_numpy(solver.parameters[:, :-1] / gamma))
        output.bias.copy_(torch.from_numpy(solver.parameters[:, -1]))
        return solver.history

    def _scale_alpha(self, network: Network, task: Task) -> float:
        """`alpha` in the units of `LogisticRegression`."""
        factor = _MULTILABEL_ALPHA_FACTOR if task.name == "multilabel" else 1
        return factor * float(self.alpha) * network.output.in_features / network.output.out_features

    def _compute_penalty(self, network: Network, task: Task, total_weight: float) -> torch.Tensor:
        squared_norm = network.mix.gamma.square() * network.output.weight.square().sum()
        l2_penalty = self._scale_alpha(network, task) * squared_norm / (2 * total_weight * task.problem_count)
        return super()._compute_penalty(network, task, total_weight) + l2_penalty

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = True
        tags.target_tags.required = False
        tags.transformer_tags.preserves_dtype = ["float32"]
        return set_task_tags(tags, self.task, multilabel=True)


def _compute_logits(proportions: np.ndarray) -> np.ndarray:
    """The minimum-norm w such that softmax(w) equals the normalized `proportions`."""
    logits = np.log(np.maximum(proportions / proportions.sum(), 1e-12))
    return logits - logits.mean()
