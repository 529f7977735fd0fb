"""Running a head's network over rows, for losses and for predictions."""

from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skctx._utils.batching import split_batches
from skctx._utils.devices import to_device
from skctx._utils.ragged import compute_lengths, concatenate_rows, split_rows, to_object_array
from skctx.heads.features import Rows
from skctx.heads.network import Batch, Network
from skctx.heads.scalar_mix import LayerStatistics, mix_layers
from skctx.tasks import crf
from skctx.tasks.base import Task
from skctx.tasks.tagging import TagPosterior
from skctx.text.tags import get_allowed_transitions

MAX_TOKENS = 4096  # per forward pass, padding included
_MIN_TAG_WEIGHT = 1e-4


def compute_losses(network: Network, task: Task, batch: Batch, encoded: np.ndarray) -> Tensor:
    """The loss of each row."""
    logits = network(batch)[0]
    if not network.crf:
        return task.compute_losses(logits, encoded, batch.lengths)
    if (tag_weights := task.get_output_weights()) is not None:
        # The loss is of a whole sequence, so it has no term per word to weight. Logit adjustment (Menon et al. 2021)
        # has the same optimum: the model learns p(tags) * the product of their weights.
        logits = logits - to_device(np.log(np.maximum(tag_weights, _MIN_TAG_WEIGHT)), logits.device)
    tags = to_device(np.concatenate(encoded), logits.device)
    return -network.crf.compute_log_likelihood(batch.pad(logits), batch.pad(tags), batch.mask)


def iter_batches(rows: Rows, device: torch.device) -> Iterator[tuple[np.ndarray, Batch]]:
    """Batches of the rows that have tokens, each with the indices of its rows."""
    lengths = compute_lengths(rows)
    order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    for part in split_batches(lengths[order], MAX_TOKENS, padded=True):
        yield order[part], Batch.from_rows(rows, order[part], device)


@torch.no_grad()
def map_batches(network: Network, rows: Rows, compute: Callable[[Batch], np.ndarray], defaults: Any) -> np.ndarray:
    """The result of `compute` for each row. `defaults` holds the results of the rows without tokens."""
    results = np.empty((len(rows), *defaults.shape[1:]), dtype=defaults.dtype)
    results[compute_lengths(rows) == 0] = defaults
    for indices, batch in iter_batches(rows, network.device):
        results[indices] = compute(batch)
    return results


def predict_rows(network: Network, task: Any, rows: Rows, method: str = "decode") -> np.ndarray:
    """The result of the task's `method`. Decoding runs on the CPU in float64, which keeps long sentences exact."""
    decode = getattr(task, method)
    if network.crf:
        transitions = network.crf.constrain_transitions(get_allowed_transitions(task.scheme, task.classes.tolist()))

    def predict_batch(batch: Batch) -> np.ndarray:
        logits = network(batch)[0]
        if not network.crf:
            return decode(logits.cpu().double().numpy(), batch.lengths)
        return _decode_crf(task, method, batch.pad(logits).cpu().double(), batch.mask.cpu(), transitions)

    # A sentence without words has no tags, and its logits for any other task are the output layer's bias.
    unit_counts = np.full((compute_lengths(rows) == 0).sum(), int(not task.has_target_per_unit))
    bias = network.output.bias.detach().cpu().double().numpy()
    return map_batches(network, rows, predict_batch, decode(np.tile(bias, (unit_counts.sum(), 1)), unit_counts))


def _decode_crf(task: Any, method: str, emissions: Tensor, mask: Tensor, transitions: Tensor) -> np.ndarray:
    lengths = mask.sum(1).numpy()
    if method == "compute_probabilities":
        return split_rows(crf.compute_marginals(emissions, mask, transitions)[mask].numpy(), lengths)
    tags = task.get_tag_lists(crf.decode_viterbi(emissions, mask, transitions)[mask].numpy(), lengths)
    if method == "decode":
        return tags
    marginals = crf.compute_marginals(emissions, mask, transitions, backward_scores := torch.empty_like(emissions))
    arrays = (split_rows(tensor[mask].numpy(), lengths) for tensor in (marginals, backward_scores))
    return to_object_array(map(TagPosterior, tags, *arrays, repeat(transitions[:-1, :-1].numpy())))


def predict_stack(state: dict[str, np.ndarray], task: Task, rows: Rows, method: str) -> np.ndarray:
    """`predict_rows` for a linear model on a stack per text, from the network's `state` and in NumPy.

    After a call to NumPy's BLAS, its threads spin and delay torch's, for longer than this whole prediction takes.
    """
    decode = getattr(task, method)
    statistics = LayerStatistics(*(state[f"mix.{name}"] for name in LayerStatistics._fields))
    coefficients, results = state["mix.gamma"] * state["output.weight"], []
    for start in range(0, max(len(rows), 1), MAX_TOKENS):
        mixed = mix_layers(rows[start : start + MAX_TOKENS], state["mix.w"], statistics)
        logits = check_finite_output(mixed @ coefficients.T + state["output.bias"])
        results.append(decode(logits.astype(np.float64), np.ones(len(logits), np.int64)))
    return concatenate_rows(results)


def check_finite_output(output: np.ndarray) -> np.ndarray:
    if not np.isfinite(output).all():
        raise FloatingPointError("An output is NaN or infinite. Check X for extreme values.")
    return output
