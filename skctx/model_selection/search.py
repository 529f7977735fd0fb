"""LayerSearchCV: a cross-validated search over layers, poolings and regularization, for one pass of the encoder."""

import time
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn import config_context
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone
from sklearn.metrics import check_scoring
from sklearn.model_selection import check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, _safe_indexing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from skctx._utils import persistence
from skctx._utils.devices import resolve_devices
from skctx._utils.progress import create_progress_bar
from skctx._utils.sharing import lock_devices
from skctx._utils.validation import check_choice, check_number
from skctx.features.base import iter_feature_sets
from skctx.model_selection.cross_validation import build_folds, solve_folds
from skctx.model_selection.fold_model import Fold, FoldModel
from skctx.model_selection.grid import build_variants, check_task, get_default_alphas, list_candidates
from skctx.model_selection.results import format_results, select_best_index
from skctx.model_selection.targets import SearchTargets, build_pipeline, read_search_targets
from skctx.tasks.base import set_task_tags
from skctx.tasks.targets import check_class_weight, read_weights
from skctx.text.inputs import TextInputMixin, is_sequence, materialize_input, store_column_names


class _SearchData(NamedTuple):
    X: Any
    targets: SearchTargets
    sample_weight: np.ndarray | None


def _is_refitted(search: "LayerSearchCV") -> bool:
    if not search.refit:
        raise AttributeError("best_estimator_ is not available with refit=False. Set refit=True.")
    return True


@dataclass(eq=False, repr=False)
class LayerSearchCV(TextInputMixin, MetaEstimatorMixin, persistence.PickleMixin, BaseEstimator):
    """Cross-validate a linear model on every layer, pooling and alpha, and refit the best.

    The result is that of ``GridSearchCV`` over a Pipeline of the vectorizer, ``StandardScaler`` and
    ``LogisticRegression`` or ``Ridge``. The texts are encoded once, and all folds are solved together on the
    vectorizer's device.

    Parameters
    ----------
    vectorizer : ContextualVectorizer, SpanVectorizer, TokenVectorizer, or a list of them
        A list compares encoders, and adds ``"vec"`` to `best_params_`.
    layers : sequence, optional
        The candidates, each any value of the vectorizer's `layers`. By default every single layer.
    poolings : sequence of str, optional
        Values of the vectorizer's `pooling`, by default ``"mean"``, ``"cls"`` and ``"max"``. For words and spans,
        values of `subwords`, by default the vectorizer's current value.
    alphas : sequence of float, optional
        Values of the linear model's `alpha`. By default about 0.001, 0.01, 0.1 and 1 times the number of rows, and ten
        times those for regression.
    task : {"classification", "regression", "tagging"}, default="classification"
        For classification, y has shape (n,), or is a 0/1 matrix of shape (n, n_labels). For regression it has shape
        (n,) or (n, n_outputs). Tagging takes a `TokenVectorizer` and a list of tags per sentence.
    class_weight : "balanced" or dict, optional
        As for ``LogisticRegression``. For tagging, a dict's keys may also be entity types.
    scoring : str, callable, list or dict, optional
        As for ``GridSearchCV``. By default accuracy, R2, or a tagger's `score`.
    cv : int, splitter or iterable of splits, default=5
    refit : bool, str or callable, default=True
        As for ``GridSearchCV``.
    verbose : bool or "auto", default="auto"
        ``"auto"`` shows a progress bar after a few seconds, on a terminal or in a notebook.

    Attributes
    ----------
    best_estimator_ : Pipeline
        The steps ``vec``, ``scale`` and ``clf``. For multilabel y, ``clf`` is a ``OneVsRestClassifier``. For tagging
        the steps are ``vec`` and ``clf``, a `TokenTagger` that holds the scaler and the logistic regression.
    cv_results_, best_params_, best_score_, best_index_, n_splits_, multimetric_, refit_time_, classes_
        As for ``GridSearchCV``. Fits that are solved together share their time equally, and encoding is not counted.

    Examples
    --------
    >>> from skctx import ContextualVectorizer, LayerSearchCV
    >>> from skctx.datasets import load_sample
    >>> data = load_sample()
    >>> vec = ContextualVectorizer("sentence-transformers/all-MiniLM-L6-v2")
    >>> search = LayerSearchCV(vec).fit(data["text"], data["label"])
    >>> sorted(search.best_params_)
    ['clf__alpha', 'vec__layers', 'vec__pooling']
    >>> search.predict(["A wonderful film."]).tolist()
    ['positive']
    """

    vectorizer: Any
    _: KW_ONLY
    layers: Sequence[Any] | None = None
    poolings: Sequence[str] | None = None
    alphas: Sequence[float] | None = None
    task: str = "classification"
    class_weight: Any = None
    scoring: Any = None
    cv: Any = 5
    refit: Any = True
    verbose: bool | str = "auto"

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Run the search.

        Parameters
        ----------
        X : as the vectorizer takes it
        y : as `task` describes
        groups : array of shape (n,), optional
            For the splitter.
        sample_weight : array of shape (n,), optional
            For the scaler, the linear model and the scorer.
        """
        self._check_parameters()
        variants = build_variants(self.vectorizer, self.layers, self.poolings)
        for variant in variants:
            check_task(variant.vectorizer, self.task)
        X, y = materialize_input(X), materialize_input(y)
        if not (rows := variants[0].vectorizer._read_input(X)):
            raise ValueError("X has 0 sample(s). The search requires at least 1.")
        targets = read_search_targets(self.task, y, rows)
        weights = read_weights(sample_weight, len(rows))
        data = _SearchData(X, targets, None if sample_weight is None else weights)
        splitter = check_cv(self.cv, targets.y, classifier=self.task == "classification")
        folds = build_folds(list(splitter.split(rows, targets.y, groups)), X, y, targets)
        if not folds:
            raise ValueError("cv gave no splits. If it is a generator, it is exhausted: pass a list or a splitter.")
        alphas = get_default_alphas(self.task, weights.sum()) if self.alphas is None else list(self.alphas)
        candidates = list_candidates(variants, targets.alpha_parameter, alphas)
        results, features = self._evaluate(data, variants, alphas, folds, candidates)

        for name in [name for name in vars(self) if name.endswith("_") and not name.startswith("_")]:
            delattr(self, name)
        self.cv_results_, self.n_splits_ = results, len(folds)
        self.multimetric_ = "mean_test_score" not in results
        store_column_names(self, X)
        if self.multimetric_ and not self.refit:
            return self
        self._check_refit([key.removeprefix("mean_test_") for key in results if key.startswith("mean_test_")])
        metric = self.refit if self.multimetric_ else "score"
        self.best_index_ = select_best_index(results, self.refit, metric)
        self.best_params_ = results["params"][self.best_index_]
        if not callable(self.refit):
            self.best_score_ = results[f"mean_test_{metric}"][self.best_index_]
        if self.refit:
            variant_index, alpha_index = list(candidates)[self.best_index_]
            start_time, features = time.perf_counter(), features.get(variant_index)  # frees the other feature sets
            vectorizer = variants[variant_index].vectorizer
            self.best_estimator_ = self._fit_pipeline(data, vectorizer, alphas[alpha_index], features=features)
            self.refit_time_ = time.perf_counter() - start_time
        return self

    @available_if(_is_refitted)
    def predict(self, X: Any) -> np.ndarray:
        """The predictions of `best_estimator_`."""
        return self._get_best_estimator().predict(X)

    @available_if(lambda self: _is_refitted(self) and self.task != "regression")
    def predict_proba(self, X: Any) -> np.ndarray:
        """(n, n_classes), or for tagging a 1-D object array of (n_words, n_classes) arrays."""
        return self._get_best_estimator().predict_proba(X)

    @available_if(lambda self: _is_refitted(self) and self.task == "classification")
    def decision_function(self, X: Any) -> np.ndarray:
        """The logits: (n, n_classes), or (n,) for two classes."""
        return self._get_best_estimator().decision_function(X)

    @available_if(_is_refitted)
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The score of `best_estimator_` under `scoring`."""
        estimator = self._get_best_estimator()
        scores = _call_scorer(self._get_scorer(), estimator, X, y, sample_weight)
        if self.multimetric_ and callable(self.refit):
            raise ValueError("refit is a callable, so it selects none of the scorers. Score best_estimator_ directly.")
        return scores[self.refit if self.multimetric_ else "score"]

    @property
    def classes_(self) -> np.ndarray:
        return self._get_best_estimator().classes_

    def _get_best_estimator(self) -> Pipeline:
        check_is_fitted(self, "best_estimator_")
        return self.best_estimator_

    def _get_scorer(self) -> Any:
        return _score_by_default if self.scoring is None else check_scoring(scoring=self.scoring)

    def _check_parameters(self) -> None:
        check_choice("task", self.task, ("classification", "regression", "tagging"))
        check_choice("verbose", self.verbose, ("auto", True, False))
        check_class_weight(self.class_weight)
        if self.task == "regression" and self.class_weight is not None:
            raise ValueError('class_weight does not apply to task="regression". Use sample_weight.')
        if self.alphas is not None:
            if not ((is_sequence(self.alphas) or isinstance(self.alphas, range)) and len(self.alphas)):
                raise ValueError(f"alphas={self.alphas!r} must be a list of positive numbers, such as [10, 100].")
            for alpha in self.alphas:
                check_number("alphas", alpha, 1e-30, 1e30)
        self._get_scorer()
        if isinstance(self.scoring, list | tuple | set | dict) and self.refit:
            self._check_refit(list(self.scoring))

    def _check_refit(self, metrics: list[str]) -> None:
        if metrics != ["score"] and not callable(self.refit) and self.refit not in metrics:
            raise ValueError(f"With several scorers, refit must be one of {metrics}, a callable, or False.")

    def _evaluate(
        self, data: _SearchData, variants: list[Any], alphas: list[float], folds: list[Fold], candidates: dict[Any, Any]
    ) -> tuple[dict[str, Any], Any]:
        """`cv_results_`, and the features that are still in memory, by the index of their variant."""
        scorer, candidate_indices = self._get_scorer(), {key: i for i, key in enumerate(candidates)}
        shape = len(candidates), len(folds)
        scores: dict[str, np.ndarray] = defaultdict(lambda: np.full(shape, np.nan))
        times = {"fit_time": np.zeros(shape), "score_time": np.zeros(shape)}
        weights = read_weights(data.sample_weight, len(data.targets.unit_counts))
        with create_progress_bar(self.verbose, shape[0] * shape[1], "Fitting") as progress_bar:
            for features in iter_feature_sets([variant.vectorizer for variant in variants], data.X):
                indices, start_time = list(features), time.perf_counter()
                vectorizer = variants[indices[0]].vectorizer
                device = resolve_devices(vectorizer.device, vectorizer.precision)[0]
                device = device if device.startswith("cuda") else "cpu"  # MPS has no float64
                with lock_devices([device], free=True):
                    for set_index, fold_index, alpha_index, outputs in solve_folds(
                        list(features.values()), data.targets, folds, alphas, weights, self.class_weight, device
                    ):
                        scoring_start_time, fold, index = time.perf_counter(), folds[fold_index], indices[set_index]
                        fit = partial(
                            self._fit_pipeline, data, variants[index].vectorizer, alphas[alpha_index], fold.train_rows
                        )
                        model = FoldModel(data.targets, fold, outputs, fit)
                        test_weights = None if data.sample_weight is None else weights[fold.test_rows]
                        score_index = candidate_indices[index, alpha_index], fold_index
                        for name, score in _call_scorer(scorer, model, fold.X_test, fold.y_test, test_weights).items():
                            scores[name][score_index] = score
                        times["score_time"][score_index] = time.perf_counter() - scoring_start_time
                        progress_bar.update()
                solved_indices = [candidate_indices[key] for key in product(indices, range(len(alphas)))]
                solver_seconds = time.perf_counter() - start_time - times["score_time"][solved_indices].sum()
                times["fit_time"][solved_indices] = solver_seconds / (len(solved_indices) * len(folds))
        return format_results(list(candidates.values()), times, scores), features

    def _fit_pipeline(
        self, data: _SearchData, vectorizer: Any, alpha: float, rows: np.ndarray | None = None, features: Any = None
    ) -> Pipeline:
        """Fit on `rows`, or on all. `features` is the vectorizer's output for them, if it is already known."""
        values = data.X, data.targets.y, data.sample_weight
        X, y, weights = (value if rows is None or value is None else _safe_indexing(value, rows) for value in values)
        class_weight = data.targets.resolve_class_weight(self.class_weight)
        pipeline = build_pipeline(data.targets.task.name, clone(vectorizer), class_weight)
        pipeline.set_params(**{data.targets.alpha_parameter: alpha})
        pipeline[0].fit(X)
        features = pipeline[0].transform(X) if features is None else features
        if data.targets.task.name != "tagging":
            features = features.astype(np.float64)  # Ridge would round y to float32, which loses a large mean
        with config_context(enable_metadata_routing=True):
            pipeline[1:].fit(features, y, **{} if weights is None else {"sample_weight": weights})
        return pipeline

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return set_task_tags(tags, self.task, multilabel=True)


def _score_by_default(estimator: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
    return estimator.score(X, y, sample_weight=sample_weight)


def _call_scorer(scorer: Any, estimator: Any, X: Any, y: Any, sample_weight: Any) -> dict[str, float]:
    """The scores by name. As in GridSearchCV, a scorer that takes no weights is called unweighted, with a warning."""
    with config_context(enable_metadata_routing=False):
        try:
            scores = scorer(estimator, X, y, **{} if sample_weight is None else {"sample_weight": sample_weight})
        except TypeError as error:
            if sample_weight is None or "unexpected keyword argument 'sample_weight'" not in str(error):
                raise
            warnings.warn(f"scoring={scorer!r} takes no sample_weight, so its scores are unweighted.", stacklevel=2)
            scores = scorer(estimator, X, y)
    return scores if isinstance(scores, dict) else {"score": scores}
