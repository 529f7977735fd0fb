"""Running an encoder on windows, batch by batch."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skctx._utils.batching import split_batches
from skctx._utils.memory import trim_memory
from skctx.engine.encoder import Encoder
from skctx.text.batch import TokenBatch

ProgressCallback = Callable[[float], object]  # receives the fraction of the windows that a batch completed


def split_windows(encoder: Encoder, windows: TokenBatch, max_tokens: int, indices: np.ndarray) -> list[np.ndarray]:
    """Batches of `indices`, with the longest windows first so that a lack of memory shows immediately."""
    if len(indices) == 1:
        return [indices]
    order = indices[np.argsort(-windows.lengths[indices], kind="stable")]
    layout = encoder.backend.layout
    runs = np.split(order, np.flatnonzero(np.diff(windows.lengths[order])) + 1) if layout == "equal" else [order]
    is_padded = layout != "packed"
    return [run[part] for run in runs for part in split_batches(windows.lengths[run], max_tokens, padded=is_padded)]


def run_batches[Result](
    encoder: Encoder,
    windows: TokenBatch,
    compute: Callable[[TokenBatch], Result],
    progress_callback: ProgressCallback | None = None,
) -> Iterator[tuple[TokenBatch, Result]]:
    """Each batch with its result from `compute`, in inference mode. Batches shrink if the device runs out of memory."""
    pending = deque(split_windows(encoder, windows, encoder.batch_tokens, np.arange(len(windows))))
    while pending:
        batch = windows.take(pending[0]) if len(windows) > 1 else windows
        try:
            # The caller's autocast would change the precision, which is part of the cache's key.
            with torch.inference_mode(), _disable_autocast(encoder.device.type):
                result = compute(batch)
        except RuntimeError as error:
            if "out of memory" not in str(error):  # MPS has no error class for it
                raise
            if len(batch) == 1:
                raise MemoryError(
                    f"One window of {len(batch.token_ids):,} tokens does not fit on {encoder.device}. "
                    'Lower max_length, set precision="bfloat16", or use device="cpu".'
                ) from error
            pending = deque(split_windows(encoder, windows, len(batch.token_ids) // 2, np.concatenate(list(pending))))
            continue
        pending.popleft()
        yield batch, result
        if encoder.fragments_heap:
            trim_memory((encoder.spec.dim, len(batch.token_ids)))
        if progress_callback:
            progress_callback(len(batch) / len(windows))


def run_batches_to_host(
    encoder: Encoder,
    windows: TokenBatch,
    compute: Callable[[TokenBatch], Iterable[Tensor]],
    progress_callback: ProgressCallback | None = None,
) -> Iterator[tuple[TokenBatch, list[Tensor]]]:
    """Each batch with its tensors from `compute`, on the CPU. CUDA computes the next batch while the caller reads."""
    is_cuda = encoder.device.type == "cuda"

    def start_copies(batch: TokenBatch) -> tuple[list[Tensor], Any]:
        tensors = [tensor.to("cpu", non_blocking=is_cuda) for tensor in compute(batch)]
        return tensors, is_cuda and torch.cuda.current_stream(encoder.device).record_event()

    results: Any = chain(run_batches(encoder, windows, start_copies, progress_callback), [None])
    for (batch, (tensors, copy_event)), _ in pairwise(results):  # each is yielded after the next has started
        if is_cuda:
            copy_event.synchronize()
        yield batch, tensors


def _disable_autocast(device_type: str) -> AbstractContextManager[Any]:
    return torch.autocast(device_type, enabled=False) if torch.is_autocast_enabled(device_type) else nullcontext()
