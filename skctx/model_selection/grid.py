"""The candidates of a LayerSearchCV, in the order that GridSearchCV would list them."""

from collections.abc import Sequence
from itertools import groupby, product
from typing import Any, NamedTuple

from sklearn.base import clone

from skctx.features.base import Vectorizer
from skctx.features.token import TokenVectorizer
from skctx.text.inputs import is_sequence

_DEFAULT_POOLINGS = ("mean", "cls", "max")


class Variant(NamedTuple):
    """A vectorizer with one choice of layers and pooling."""

    source_index: int  # in the list of vectorizers
    vectorizer: Any  # fitted, so that all variants use the same weights
    parameters: dict[str, Any]  # as `best_params_` names them


def build_variants(vectorizer: Any, layers: Any, poolings: Any) -> list[Variant]:
    """Every combination, checked against its model before anything is encoded."""
    is_list = isinstance(vectorizer, list | tuple) and len(vectorizer) > 0
    poolings = [poolings] if isinstance(poolings, str) else poolings
    for name, values, example in (("layers", layers, [9, 12, "last4"]), ("poolings", poolings, ["mean", "cls"])):
        if values is not None and not ((is_sequence(values) or isinstance(values, range)) and len(values)):
            raise ValueError(f"{name}={values!r} must be a list of candidates, such as {example}, or None.")

    variants = []
    for index, source in enumerate(vectorizer if is_list else [vectorizer]):
        if not isinstance(source, Vectorizer):
            raise TypeError(f"vectorizer={source!r:.60} must be from skctx, such as ContextualVectorizer(model).")
        base = clone(source).set_params(layers="all", combine="concat" if source.combine == "stack" else source.combine)
        if hasattr(base, "set_output"):
            base.set_output(transform="default")
        pooling_name = "pooling" if hasattr(base, "pooling") else "subwords"
        default_poolings = _DEFAULT_POOLINGS if pooling_name == "pooling" else [base.subwords]
        layer_candidates = base._resolve_settings().layers if layers is None else layers
        for layer, pooling in product(layer_candidates, default_poolings if poolings is None else poolings):
            parameters = {"vec": source} if is_list else {}
            parameters |= {"vec__layers": layer, f"vec__{pooling_name}": pooling}
            variant = clone(base).set_params(layers=layer, **{pooling_name: pooling}).fit()
            variants.append(Variant(index, variant, parameters))
    return variants


def check_task(vectorizer: Any, task: str) -> None:
    if getattr(vectorizer, "subwords", None) == "keep":
        raise ValueError('subwords="keep" gives a row per subword, and tags need one per word. Use "first".')
    if isinstance(vectorizer, TokenVectorizer) != (task == "tagging"):
        raise ValueError(
            f'task={task!r} is invalid for a {type(vectorizer).__name__}. Use task="tagging" with a TokenVectorizer, '
            "and the other tasks with a ContextualVectorizer or SpanVectorizer."
        )


def get_default_alphas(task: str, total_weight: float) -> list[float]:
    """The squared error has about ten times the curvature of the cross-entropy, so it needs larger alphas."""
    first_power = -2 if task == "regression" else -3
    return [float(f"{total_weight * 10.0**power:.1g}") for power in range(first_power, first_power + 4)]


def list_candidates(
    variants: Sequence[Variant], alpha_parameter: str, alphas: Sequence[float]
) -> dict[tuple[int, int], dict[str, Any]]:
    """(index of the variant, index of the alpha) -> parameters."""
    candidates = {}
    for _, indices in groupby(range(len(variants)), key=lambda index: variants[index].source_index):
        for (alpha_index, alpha), index in product(enumerate(alphas), indices):
            candidates[index, alpha_index] = {alpha_parameter: alpha} | variants[index].parameters
    return candidates
