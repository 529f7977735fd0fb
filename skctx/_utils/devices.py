"""The `device` parameter, and copies to a device."""

import os
from typing import Any

import numpy as np
import torch

_MAX_PINNED_BYTES = 2**24  # PyTorch keeps pinned memory for reuse
_MAX_UNPINNED_BYTES = 2**16  # CUDA queues a smaller copy without waiting, even from pageable memory


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """`array` as a tensor on `device`. A copy to CUDA does not wait for the kernels that are already queued."""
    tensor, is_cuda = torch.from_numpy(array), device.type == "cuda"
    if is_cuda and _MAX_UNPINNED_BYTES < array.nbytes <= _MAX_PINNED_BYTES:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=is_cuda)


def resolve_devices(device: Any, precision: str = "float32") -> tuple[str, ...]:
    """The device names for `device`. Raise if one is unavailable or does not support `precision`."""
    if precision == "int8":
        if device != "auto" and set(resolve_devices(device)) != {"cpu"}:
            raise ValueError(f'precision="int8" runs on the CPU, not on {device!r}. Use "bfloat16", or device="cpu".')
        if not torch.backends.mkldnn.is_available():
            raise ValueError('precision="int8" needs oneDNN, which this build of PyTorch lacks. Use "float32".')
        return ("cpu",)
    if isinstance(device, list | tuple) and device:
        return tuple(name for item in device for name in resolve_devices(item))
    cuda_count = torch.cuda.device_count() if torch.cuda.is_available() else 0  # the count ignores an unusable driver
    counts = {"cuda": cuda_count, "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if isinstance(device, str) and device in ("auto", "cuda") and cuda_count and "LOCAL_RANK" in os.environ:
        return (f"cuda:{int(os.environ['LOCAL_RANK']) % cuda_count}",)  # under torchrun, each rank has its own GPU
    if isinstance(device, str) and device == "auto":
        return (next(name for name, count in counts.items() if count),)
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(
            f'device={device!r} is not known. Use "auto", "cpu", "mps", "cuda", "cuda:1", or a list of GPUs.'
        ) from None
    if parsed.type not in counts and hasattr(getattr(torch, parsed.type, None), "device_count"):
        counts[parsed.type] = getattr(torch, parsed.type).device_count()
    if (parsed.index or 0) >= counts.get(parsed.type, 0):
        raise ValueError(
            f"device={device!r} is not available: PyTorch {torch.__version__} sees {counts.get(parsed.type, 0)} "
            f'{parsed.type} devices. Use device="auto", or install a build of PyTorch that supports it.'
        )
    return (str(parsed),)
