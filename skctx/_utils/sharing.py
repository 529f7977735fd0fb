"""How estimators, threads and workers share loaded models and GPUs."""

import gc
import os
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache, wraps
from typing import Any, cast

import filelock
import torch

from skctx._utils.devices import resolve_devices
from skctx._utils.memory import keep_freed_memory
from skctx._utils.paths import is_joblib_worker
from skctx._utils.randomness import PrivateRandomState, get_generator_lock
from skctx._utils.temporary import get_temporary_cache_directory

_MAX_LOADED_MODELS = 4  # on each device
_loading_lock = threading.RLock()
_mps_lock = threading.RLock()  # PyTorch's MPS backend is not thread-safe
_models: OrderedDict[tuple[str, Hashable], Any] = OrderedDict()  # by (device, key), least recently used first


def get_loading_lock() -> AbstractContextManager[Any]:
    """Held while a model loads, since transformers changes process-wide settings for that time."""
    return _loading_lock


def get_shared_model[Model](device: str, key: Hashable, load: Callable[[], Model]) -> Model:
    """The frozen model that `key` names, loaded once for the whole process."""
    with suppress(KeyError):
        _models.move_to_end((device, key))
        return _models[device, key]
    with get_loading_lock(), PrivateRandomState(), torch.inference_mode(False), torch.device("cpu"):
        if (model := _models.get((device, key))) is None:  # or another thread just loaded it
            for oldest in [name for name in list(_models) if name[0] == device][: 1 - _MAX_LOADED_MODELS]:
                _models.pop(oldest, None)
            keep_freed_memory()
            model = _models[device, key] = load()
        return model


def _reset_after_fork() -> None:
    """OpenMP's threads do not survive a fork, so a child that used them would hang."""
    global _loading_lock
    _loading_lock = threading.RLock()
    torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


@contextmanager
def lock_devices(devices: Sequence[str], *, free: bool = False, collect: bool = False) -> Iterator[None]:
    """joblib workers lock each GPU and then unload its models. With `free`, any process empties torch's cache, after
    a garbage collection if `collect`, which takes as long as encoding thousands of texts.
    """
    gpus = sorted(set(devices) - {"cpu"})
    is_worker = is_joblib_worker()
    with ExitStack() as stack:
        if any(gpu.startswith("mps") for gpu in gpus):
            stack.enter_context(_mps_lock)
        if gpus and is_worker and (directory := get_temporary_cache_directory(create=True)):
            for index in sorted({torch.device(gpu).index or 0 for gpu in gpus}):
                # No timeout: a fit may take hours, and the system releases the lock of a process that dies.
                with suppress(OSError):  # a singleton is reentrant, for a callback that predicts during a fit
                    stack.enter_context(filelock.FileLock(directory / f"gpu-{index}.lock", is_singleton=True))
        if gpus and (is_worker or free):
            stack.callback(_release_gpu_memory, gpus, unload=is_worker, collect=collect or is_worker)
        yield


def _release_gpu_memory(gpus: list[str], *, unload: bool, collect: bool) -> None:
    for name in list(_models):
        if unload and name[0] in gpus:
            _models.pop(name, None)
    if collect:
        gc.collect()
    if empty_cache := getattr(torch.get_device_module(gpus[0]), "empty_cache", None):
        with get_generator_lock(torch.device(gpus[0])):  # not while another thread records a graph
            empty_cache()


def in_training_context[Method: Callable[..., Any]](fit: Method) -> Method:
    """Run `fit` with gradients enabled and its device locked. Its network is out of scope when GPU memory is freed."""

    @wraps(fit)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        device = resolve_devices(self.device)[0]
        with (
            lock_devices([device], free=True, collect=True),
            torch.inference_mode(False),
            torch.enable_grad(),
            # On autograd's own thread, which all fits share, a backward pass that waits for a lock blocks the others.
            torch.autograd.set_multithreading_enabled(False),
        ):
            return fit(self, *args, **kwargs)

    return cast(Method, wrapper)


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], thread_count: int
) -> Iterator[Result]:
    """`map`, with up to `thread_count` items in progress while the caller handles an earlier result."""
    if min(thread_count, len(items)) <= 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(thread_count) as executor:
        running: deque[Future[Result]] = deque()
        for item in items:
            finished = [running.popleft().result()] if len(running) == thread_count else []
            running.append(executor.submit(function, item))
            yield from finished
        yield from (future.result() for future in running)


def use_worker_stream(device: str, worker_index: int) -> AbstractContextManager[Any]:
    """On CUDA, lets one worker copy while another computes."""
    return torch.cuda.stream(_get_stream(device, worker_index)) if device.startswith("cuda") else nullcontext()


@cache  # torch keeps freed memory per stream, so new streams would multiply it
def _get_stream(device: str, worker_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
