"""Random numbers from private generators, so that fits in several threads share neither a lock nor a random state."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_DROPOUT_LEVELS = 2**16
_RANDOM_FUNCTIONS = frozenset({"normal_", "uniform_", "kaiming_uniform_", "trunc_normal_", "normal", "rand", "randn"})
_seeded_generator: ContextVar[torch.Generator] = ContextVar("seeded_generator")  # of the innermost use_seed
_generator_locks: dict[tuple[str, int], AbstractContextManager[Any]] = {}


def apply_dropout(x: Tensor, p: float, generator: torch.Generator) -> Tensor:
    """Dropout with 16 random bits per value. On a CPU, PyTorch's own draws 64 bits, one value at a time."""
    dropped_levels = round(p * _DROPOUT_LEVELS)
    if dropped_levels in (0, _DROPOUT_LEVELS):
        return x * 0 if dropped_levels else x
    bits = torch.empty(x.numel() // 4 + 1, dtype=torch.int64, device=x.device)
    bits = bits.random_(-(2**63), None, generator=generator).view(torch.int16)
    is_kept = bits[: x.numel()].view(x.shape) >= dropped_levels - _DROPOUT_LEVELS // 2
    return x * is_kept.to(x.dtype).mul_(_DROPOUT_LEVELS / (_DROPOUT_LEVELS - dropped_levels))


class PrivateRandomState(torch.overrides.TorchFunctionMode):
    """In this thread, weight initialization and dropout on the CPU draw from `generator`, not the global one."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", None), kwargs or {}
        if name in _RANDOM_FUNCTIONS and kwargs.get("generator") is None:
            tensor = args[0] if args else kwargs.get("tensor")
            if torch.device(getattr(tensor, "device", None) or kwargs.get("device") or "cpu").type == "cpu":
                kwargs = kwargs | {"generator": self.generator}
        elif func is functional.dropout and args[0].is_cpu and kwargs["training"]:
            return apply_dropout(args[0], kwargs["p"], self.generator)
        elif func is functional.scaled_dot_product_attention and kwargs.get("dropout_p") and args[0].is_cpu:
            return self._compute_attention(*args, **kwargs)
        return func(*args, **kwargs)

    def _compute_attention(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """scaled_dot_product_attention, which takes no generator. On a CPU it has no fused kernel for dropout."""
        if options.get("enable_gqa"):
            key, value = (states.repeat_interleave(query.shape[-3] // key.shape[-3], -3) for states in (key, value))
        scores = (query * (options.get("scale") or query.shape[-1] ** -0.5)) @ key.mT
        mask = options.get("attn_mask")
        if options.get("is_causal"):
            mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
        if mask is not None:
            scores = scores.where(mask, torch.finfo(scores.dtype).min) if mask.dtype == torch.bool else scores + mask
        return apply_dropout(scores.softmax(-1), options["dropout_p"], self.generator) @ value


def get_generator_lock(device: torch.device) -> AbstractContextManager[Any]:
    """Held while the device's generator is seeded, and while a CUDA graph, which uses it, is recorded or replayed."""
    return _generator_locks.setdefault((device.type, device.index or 0), threading.RLock())


def use_seed(seed: int, device: torch.device) -> AbstractContextManager[None]:
    """Make a forward pass on `device` reproducible, and leave the global random state unchanged."""
    cpu_state, device_state = (torch.Generator(name).manual_seed(seed).get_state() for name in ("cpu", device))
    return _use_states(cpu_state, device_state, device)


def capture_random_state(device: torch.device) -> AbstractContextManager[None]:
    """Within `use_seed`: a context that repeats the random numbers that are drawn next."""
    cpu_state = _seeded_generator.get().get_state()
    device_state = cpu_state if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return _use_states(cpu_state, device_state, device)


@contextmanager
def _use_states(cpu_state: Tensor, device_state: Tensor, device: torch.device) -> Iterator[None]:
    """An accelerator's fused kernels take no generator, so the device's own is locked, set and restored."""
    with PrivateRandomState() as random_state, ExitStack() as stack:
        stack.callback(_seeded_generator.reset, _seeded_generator.set(random_state.generator.set_state(cpu_state)))
        if device.type != "cpu":
            module = torch.get_device_module(device)
            stack.enter_context(get_generator_lock(device))
            stack.callback(module.set_rng_state, module.get_rng_state(device), device)
            module.set_rng_state(device_state, device)
        yield
