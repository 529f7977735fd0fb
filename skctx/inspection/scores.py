"""Cross-validated scores per layer."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import is_classifier
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import check_cv, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted

from skctx._utils.validation import is_integer
from skctx.features.base import iter_feature_sets
from skctx.features.token import TokenVectorizer
from skctx.inspection.display import Display, draw_legend
from skctx.model_selection.grid import build_variants
from skctx.model_selection.search import LayerSearchCV
from skctx.text.inputs import materialize_input


def layer_scores(
    vectorizer: Any,
    X: Any,
    y: Any,
    estimator: Any = None,
    *,
    poolings: Sequence[str] | None = None,
    cv: Any = 5,
    groups: Any = None,
    scoring: Any = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Cross-validate an estimator on each layer's features, for one pass of the encoder.

    Parameters
    ----------
    vectorizer : ContextualVectorizer, TokenVectorizer or SpanVectorizer
        Its `layers` and `combine` are ignored.
    X, y : as the vectorizer and the estimator take them
    estimator : optional
        By default scaling and ``LogisticRegression(alpha=100)`` (per word for a `TokenVectorizer`), which
        `LayerSearchCV` solves without `n_jobs`. For a `y` with fractions, scaling and ``RidgeCV``.
    poolings : sequence of str, optional
        Values of the vectorizer's `pooling`, or of its `subwords`. By default its current value.
    cv, groups, scoring, n_jobs
        As for ``cross_val_score``. Every layer gets the same splits.

    Returns
    -------
    DataFrame
        The columns ``layer``, ``pooling``, ``fold`` and ``score``.

    Examples
    --------
    >>> from skctx import ContextualVectorizer
    >>> from skctx.datasets import load_sample
    >>> data = load_sample()[:60]
    >>> vec = ContextualVectorizer("sentence-transformers/all-MiniLM-L6-v2")
    >>> scores = layer_scores(vec, data["text"], data["label"])
    >>> scores.pivot_table("score", "layer", "pooling").shape
    (7, 1)
    """
    task = "tagging" if isinstance(vectorizer, TokenVectorizer) else "classification"
    if poolings is None:
        poolings = getattr(vectorizer, "pooling", None)
    X, y = materialize_input(X), materialize_input(y)
    if estimator is None and task != "tagging" and type_of_target(y).startswith("continuous"):
        to_float64 = FunctionTransformer(np.float64)  # RidgeCV would round y to float32, which loses a large mean
        estimator = make_pipeline(to_float64, StandardScaler(), RidgeCV([10.0**power for power in range(6)]))
    if estimator is None:
        options = {"alphas": [100], "task": task, "scoring": scoring, "cv": cv, "refit": False}
        search = LayerSearchCV(vectorizer, poolings=poolings, **options).fit(X, y, groups)
        settings = [list(parameters.values())[1:] for parameters in search.cv_results_["params"]]
        scores = np.array([search.cv_results_[f"split{i}_test_score"] for i in range(search.n_splits_)]).T
    else:
        variants = build_variants(vectorizer, None, poolings)
        splits = list(check_cv(cv, y, classifier=is_classifier(estimator)).split(X, y, groups))
        options = {"cv": splits, "scoring": scoring, "n_jobs": n_jobs, "error_score": "raise"}
        settings = [list(variant.parameters.values()) for variant in variants]
        # Vectorizers are stateless, so encoding before the split cannot leak.
        scores = np.array([
            cross_val_score(estimator, chunk[index], y, **options)
            for chunk in iter_feature_sets([variant.vectorizer for variant in variants], X)
            for index in chunk
        ])  # fmt: skip
    rows = [(*key, *score) for key, by_fold in zip(settings, scores, strict=True) for score in enumerate(by_fold)]
    return pd.DataFrame(rows, columns=["layer", "pooling", "fold", "score"])


class LayerScoresDisplay(Display):
    """Mean score by layer for each pooling, with a band of one standard deviation over folds.

    Parameters
    ----------
    data : DataFrame
        From `layer_scores`.
    score_name : str, default="Score"

    Attributes
    ----------
    data, ax_, figure_, lines_
    """

    def __init__(self, data: pd.DataFrame, *, score_name: str = "Score") -> None:
        self.data, self.score_name = data, score_name

    @classmethod
    def from_estimator(
        cls,
        vectorizer: Any,
        X: Any,
        y: Any,
        estimator: Any = None,
        *,
        poolings: Sequence[str] | None = None,
        cv: Any = 5,
        groups: Any = None,
        scoring: Any = None,
        n_jobs: int | None = None,
        ax: Any = None,
    ) -> Self:
        """Compute `layer_scores` and draw them."""
        data = layer_scores(
            vectorizer, X, y, estimator, poolings=poolings, cv=cv, groups=groups, scoring=scoring, n_jobs=n_jobs
        )
        return cls(data, score_name=_format_score_name(scoring)).plot(ax)

    @classmethod
    def from_search(cls, search: Any, *, metric: str | None = None, ax: Any = None) -> Self:
        """Draw a fitted search over `layers`, taking the best of its other parameters at each point.

        `metric` selects one of several scorers. By default it is the one in ``refit``.
        """
        check_is_fitted(search, "cv_results_")
        results = search.cv_results_
        metric = metric or (search.refit if search.multimetric_ else "score")
        if f"mean_test_{metric}" not in results:
            metrics = [name.removeprefix("mean_test_") for name in results if name.startswith("mean_test_")]
            raise ValueError(f"Set metric to one of the search's scorers: {metrics}.")
        best: dict[tuple[Any, str], int] = {}
        for i in pd.Series(results[f"mean_test_{metric}"]).dropna().sort_values(ascending=False, kind="stable").index:
            params = {name.rpartition("__")[2]: value for name, value in results["params"][i].items()}
            if "layers" in params:
                layer = params["layers"] if is_integer(params["layers"]) else str(params["layers"])
                pooling = params.get("pooling", params.get("subwords", ""))
                best.setdefault((layer, _format_label(pooling, params.get("vec"))), i)
        if not best:
            raise ValueError('The search has no scores by layer. Add e.g. "vec__layers" to its grid.')
        rows = [
            (layer, pooling, fold, results[f"split{fold}_test_{metric}"][i])
            for (layer, pooling), i in sorted(best.items(), key=lambda item: item[1])
            for fold in range(search.n_splits_)
        ]
        data = pd.DataFrame(rows, columns=["layer", "pooling", "fold", "score"])
        return cls(data, score_name=_format_score_name(search.scoring if metric == "score" else metric)).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw on `ax`, or on a new figure."""
        ax = self._prepare_axes(ax)
        layers = self.data["layer"].unique().tolist()
        # Order: non-negative indices, negative indices, multi-layer values.
        numbered = sorted(filter(is_integer, layers), key=lambda layer: (layer < 0, layer))
        layers = numbered + [layer for layer in layers if not is_integer(layer)]
        self.lines_, names = [], []
        for pooling, group in self.data.groupby("pooling", sort=False):
            by_layer = group["score"].groupby(group["layer"].map(layers.index))
            mean, std = by_layer.mean(), by_layer.std(ddof=0)
            (line,) = ax.plot(mean.index, mean, marker="o", markersize=4)
            ax.fill_between(mean.index, mean - std, mean + std, color=line.get_color(), alpha=0.15, linewidth=0)
            self.lines_.append(line)
            names.append(str(pooling))
        step = len(layers) // 26 + 1
        ax.set_xticks(range(0, len(layers), step), [str(layer) for layer in layers[::step]])
        ax.set(xlabel="Layer", ylabel=self.score_name)
        if any(names):
            draw_legend(ax, self.lines_, names, title="Pooling")
        return self


def _format_label(pooling: str, vectorizer: Any) -> str:
    """Includes the model name, to distinguish encoders in one search."""
    model = getattr(vectorizer, "model", None)
    return pooling if model is None else f"{pooling} ({getattr(model, 'name', model)})".strip()


def _format_score_name(scoring: Any) -> str:
    return scoring.replace("_", " ").capitalize() if isinstance(scoring, str) else "Score"
