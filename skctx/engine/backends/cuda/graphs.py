"""CUDA graphs, which replay the hundreds of kernels of a forward or backward pass in one launch."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from skctx._utils.randomness import get_generator_lock

Replay = Callable[[], object]

_CALLS_BEFORE_CAPTURE = 3  # a capture runs the function several times, so a rare shape gets no graph
_MAX_GRAPHS = 32


class GraphCache[Graph]:
    """The graphs of one model, which share their memory. A replay overwrites the outputs of every earlier one."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._recorder = device, Recorder(device)
        self._graphs: dict[Hashable, Graph] = {}
        self._call_counts: Counter[Hashable] = Counter()
        self._is_enabled = True

    def get_graph(self, key: Hashable, create_graph: Callable[[], Graph]) -> Graph | None:
        """The graph for `key`, or None until `key` has recurred. `create_graph` calls `capture`."""
        if key in self._graphs or not self._is_enabled or len(self._graphs) >= _MAX_GRAPHS:
            return self._graphs.get(key)
        with self.lock_buffers():
            self._call_counts[key] += 1
            if self._call_counts[key] == _CALLS_BEFORE_CAPTURE and self._recorder.has_free_memory():
                try:
                    self._graphs[key] = create_graph()
                except Exception as error:  # also a lack of memory, since the caller needs less without a graph
                    self._is_enabled = False
                    warnings.warn(f"The fast backend runs without CUDA graphs: {error!s:.200}", stacklevel=2)
        return self._graphs.get(key)

    def capture(self, *functions: Replay) -> list[Replay]:
        """Run `functions` once in order, which loads their kernels, and then record each without running it."""
        with _SynchronizationCheck(self._device):
            for function in functions:
                function()
        return [self._recorder.record(function) for function in functions]

    @contextmanager
    def lock_buffers(self) -> Iterator[None]:
        """Exclusive use of the graphs' memory, among threads and among streams."""
        with get_generator_lock(self._device), self._recorder.order_streams():
            yield


class Recorder:
    """Every call of CUDA's graph and stream interfaces."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool, self._last_use = device, torch.cuda.graph_pool_handle(), torch.cuda.Event()

    def has_free_memory(self) -> bool:
        """Graphs keep their memory, so they must leave enough for the batches that run without one."""
        free_bytes, total_bytes = torch.cuda.mem_get_info(self._device)
        return free_bytes > total_bytes / 3

    def record(self, function: Replay) -> Replay:
        """Unlike torch.cuda.graph, this neither waits for other threads' kernels nor empties the allocator's cache."""
        graph, stream = torch.cuda.CUDAGraph(), _get_capture_stream(self._device)
        stream.wait_stream(torch.cuda.current_stream(self._device))  # a capture resets the seed that replays read
        with torch.cuda.stream(stream):
            # cuBLAS's workspace must be in this pool: one from another pool is freed with that pool's graphs.
            torch._C._cuda_clearCublasWorkspaces()
            with torch.inference_mode(False):  # it creates tensors of the generator, which a later fit updates
                graph.capture_begin(self._pool, capture_error_mode="relaxed")
            try:
                function()
            finally:
                with torch.inference_mode(False):
                    graph.capture_end()
                torch._C._cuda_clearCublasWorkspaces()
        return graph.replay

    @contextmanager
    def order_streams(self) -> Iterator[None]:
        """The kernels of this block run after those of the previous one, whatever its stream."""
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(self._last_use)
        try:
            yield
        finally:
            self._last_use.record(stream)


class _SynchronizationCheck(TorchDispatchMode):
    """Refuses an operator that passes data between the host and the device. It would leave a capture broken."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        tensors = [value for value in (*args, result) if isinstance(value, Tensor)]
        is_copy = len({tensor.device.type for tensor in tensors if tensor.ndim}) > 1
        is_read = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))
        if operator is torch.ops.aten.index.Tensor:  # only a mask makes its shape depend on data
            is_read = any(index is not None and index.dtype == torch.bool for index in args[1])
        is_upload = operator is torch.ops.aten.lift_fresh.default  # torch.tensor(values, device=...)
        if is_copy or ((is_read or is_upload) and tensors[0].device.type == self._device.type):
            raise RuntimeError(f"The model calls {operator}, which waits for the device.")
        return result


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch hands out the same 32 streams of each priority in turn, and few callers take those of high priority."""
    return torch.cuda.Stream(device, priority=-1)


def check_replay(actual: Tensor, expected: Tensor) -> None:
    """Raise unless a graph's result is that of the same kernels without a graph."""
    if expected.isfinite().all() and not (actual.float() - expected.float()).norm() <= 0.01 * expected.float().norm():
        raise RuntimeError("A replay gave other values than the same kernels without a graph.")


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
