"""Data-parallel training on torch.distributed. Every rank holds the whole model and data, and a shard of each batch.

DistributedDataParallel does not serve: it reduces from autograd's hooks, which a replayed CUDA graph never calls, and
it needs a backward pass on every rank in every step.
"""

import atexit
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from skctx._utils.batching import split_batches
from skctx._utils.paths import is_joblib_worker

_BUCKET_BYTES = 2**26  # of gradients, which are reduced as one tensor
_group_lock = threading.Lock()  # collectives of two fits must not interleave


class ProcessGroup:
    """The ranks of one fit. By default it has one rank, and no method communicates."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()

    def broadcast(self, values: Sequence[float]) -> list[float]:
        """The `values` of rank 0."""
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        self.broadcast_tensors([tensor])
        return tensor.tolist()

    @torch.no_grad()
    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` with those of rank 0."""
        for tensor in tensors if self.size > 1 else ():
            buffer = tensor.contiguous()
            self._run_collective(dist.broadcast, buffer, src=0)
            tensor.copy_(buffer)

    def compute_sum(self, values: Sequence[float]) -> list[float]:
        """The sum of each of `values` over the ranks."""
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        if self.size > 1:
            self._run_collective(dist.all_reduce, tensor)
        return tensor.tolist()

    def check_digest(self, digest: bytes) -> None:
        """Raise on every rank unless all have the same `digest`."""
        if self.compute_sum([self.broadcast(list(digest)) != list(digest)])[0]:
            raise ValueError(
                f"The {self.size} ranks called fit with different data or parameters. Pass all rows in the same order "
                "on every rank, since fit shards them itself, and set random_state on any split or shuffle before it."
            )

    def select_shard(self, batch: np.ndarray) -> np.ndarray:
        """This rank's examples. The shards have similar costs if `batch` is sorted by cost."""
        return batch[self.rank :: self.size]

    def sum_gradients(self, parameters: Sequence[nn.Parameter], loss: Tensor, weight: float) -> float:
        """Sum `loss` and the gradients over the ranks in place, and return the sum of `weight`."""
        if self.size == 1:
            return weight
        # This runs on gloo, which raises if a rank has died. NCCL would wait for its timeout.
        weight, *gradient_counts = self.compute_sum([weight, *(p.grad is not None for p in parameters)])
        tensors = [loss]
        for parameter, gradient_count in zip(parameters, gradient_counts, strict=True):
            if gradient_count:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                tensors.append(parameter.grad)
        for part in split_batches([tensor.nbytes for tensor in tensors], _BUCKET_BYTES):
            bucket = torch.cat([tensor.flatten() for tensor in tensors[part]])
            self._run_collective(dist.all_reduce, bucket)
            for tensor, values in zip(tensors[part], bucket.split([t.numel() for t in tensors[part]]), strict=True):
                tensor.copy_(values.view_as(tensor))
        return weight

    def close(self) -> None:
        """Close the connections, so that any rank that still waits for this one raises."""
        dist.destroy_process_group(self._group)
        self._group = None

    def _run_collective(self, collective: Any, tensor: Tensor, **options: Any) -> None:
        try:
            return collective(tensor, group=self._group, **options)
        except RuntimeError as error:
            cause = str(error)  # its traceback would keep the connections open
        raise RuntimeError(
            f"Rank {self.rank} of {self.size} lost its connection to another rank, whose output has the cause. To "
            f"resume after such a failure, set checkpoint_directory. torch.distributed reported: {cause}"
        )


@contextmanager
def join_process_group(device: str) -> Iterator[ProcessGroup]:
    """All ranks under torchrun or in the caller's default group. A joblib worker only inherits torchrun's variables."""
    is_initialized = dist.is_available() and dist.is_initialized()
    size = dist.get_world_size() if is_initialized else int(os.environ.get("WORLD_SIZE", 1))
    if size == 1 or is_joblib_worker():
        yield ProcessGroup()
        return
    # NCCL needs a GPU for each rank.
    uses_nccl = device.startswith("cuda") and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= torch.cuda.device_count()
    with _group_lock:
        if not dist.is_initialized():
            dist.init_process_group("gloo")
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        group = ProcessGroup(dist.new_group(backend="cpu:gloo,cuda:nccl" if uses_nccl else "gloo"))
        try:
            yield group
        finally:
            group.close()
