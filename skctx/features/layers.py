"""The `layers` and `combine` parameters, which mean the same in every vectorizer."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from skctx._utils.validation import is_integer
from skctx.models.spec import ModelSpec
from skctx.text.inputs import is_sequence

COMBINES = ("concat", "mean", "sum", "stack")


def resolve_layers(layers: Any, state_count: int) -> tuple[int, ...]:
    """Indices into hidden_states, from 0, in the order requested."""
    valid_range = f"this model has layers 0 (the embeddings) to {state_count - 1}, or {-state_count} to -1 from the end"
    if isinstance(layers, str) and layers == "all":
        return tuple(range(state_count))
    if isinstance(layers, str) and (last := re.fullmatch(r"last([1-9]\d*)", layers)):
        if int(last[1]) > state_count:
            raise ValueError(f'layers={layers!r} is out of range: {valid_range}. Use "all" for all layers.')
        return tuple(range(state_count - int(last[1]), state_count))
    requested = list(layers) if is_sequence(layers) or isinstance(layers, range) else [layers]
    if not requested or not all(map(is_integer, requested)):
        raise ValueError(
            f'layers={layers!r} must be an integer, a sequence of integers, "all", or "lastN", such as "last4".'
        )
    if not all(-state_count <= layer < state_count for layer in requested):
        raise ValueError(f"layers={layers!r} is out of range: {valid_range}. Use indices in that range.")
    resolved = tuple(int(layer) % state_count for layer in requested)
    if len(set(resolved)) < len(resolved):
        raise ValueError(f"layers={layers!r} names a layer twice: {valid_range}. Remove the duplicate.")
    return resolved


def combine_layers(layers: Sequence[np.ndarray], combine: str) -> np.ndarray:
    """Arrays of (n, dim), one per layer -> (n, n_layers * dim), (n, dim) or (n, n_layers, dim)."""
    if combine == "stack":
        return np.stack(layers, axis=1)
    if combine == "concat":
        return np.concatenate(layers, axis=1) if len(layers) > 1 else layers[0]
    total = layers[0].copy()
    for layer in layers[1:]:
        total += layer
    return total / len(layers) if combine == "mean" else total


def build_column_names(layers: Sequence[int], combine: str, poolings: Sequence[str], spec: ModelSpec) -> list[str]:
    if combine == "stack":
        raise ValueError(
            'combine="stack" gives an array of three dimensions, which has no column names and cannot be a '
            'DataFrame. Use combine="concat", whose names include the layer, or set_output(transform="default").'
        )
    labels = layers if combine == "concat" or len(layers) == 1 else [combine]
    widths = zip(labels, map(spec.get_width, layers), strict=False)
    return [f"layer{label}_{pooling}_{i}" for label, width in widths for pooling in poolings for i in range(width)]
