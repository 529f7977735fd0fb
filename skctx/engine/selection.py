"""Selecting the fastest backend for a transformer, and checking it against the reference."""

import warnings
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from skctx.engine.backends import Backend, attention
from skctx.engine.backends.bert import BertBackend, BertBlock, FrozenBertBlock
from skctx.engine.backends.packed import StockBackend
from skctx.engine.backends.reference import ReferenceBackend
from skctx.models.architectures import get_architecture
from skctx.models.spec import ModelSpec
from skctx.text.batch import TokenBatch
from skctx.text.windows import LengthRule, build_text_windows

_CHECK_ROWS = [("It is not so.", "Why?"), ("a", "b")]
_LONG_CHECK_ROW = "It is not so, or is it? " * 12, "Why? " * 30  # spans several tiles of a GPU's attention kernel
_FLOAT32_TOLERANCE, _HALF_TOLERANCE = 2e-3, 0.25  # relative; float32 allows for the user's TF32 mode
_check_results: dict[tuple[Any, ...], bool] = {}


def supports_flash_training(config: Any, device: torch.device) -> bool:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config.model_type != "mpnet" and attention.supports_flash(device, torch.bfloat16, head_dim)


def supports_kernels(device: torch.device) -> bool:
    """Whether the CUDA backend can run: it needs Triton, and the bfloat16 tensor cores of Ampere or later."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0) and find_spec("triton") is not None


def _create_fast_backend(model: Any, spec: ModelSpec, device: torch.device, is_frozen: bool) -> Backend:
    if is_frozen and supports_kernels(device):
        from skctx.engine.backends.cuda.backend import CudaBackend  # imports Triton

        return CudaBackend(model, spec, device)
    if get_architecture(model.config).block_paths:
        return BertBackend(model, spec, device, block_class=FrozenBertBlock if is_frozen else BertBlock)
    return StockBackend(model, spec, device)


def create_checked_backend(
    model: Any, tokenizer: Any, spec: ModelSpec, device: torch.device, is_frozen: bool
) -> Backend | None:
    """None if the fast backend differs from the reference. The next call then returns the reference."""
    architecture, reference = get_architecture(model.config), ReferenceBackend(model, spec, device)
    key = repr(model.config.to_dict() | {"_name_or_path": None}), device, model.dtype, is_frozen
    if architecture.layout != "packed" or _check_results.get(key) is False:
        return reference
    if key in _check_results:
        return _create_fast_backend(model, spec, device, is_frozen)

    rows = _CHECK_ROWS if device.type == "cpu" else [_LONG_CHECK_ROW, *_CHECK_ROWS]
    batch = build_text_windows(tokenizer, rows, LengthRule(max(spec.max_length, 8), "truncate"))
    expected = _compute_last_layer(reference, batch, spec, device)
    tolerances: dict[Any, float] = {None: _FLOAT32_TOLERANCE if model.dtype == torch.float32 else _HALF_TOLERANCE}
    if not is_frozen and supports_flash_training(model.config, device):  # mixed precision runs another attention kernel
        tolerances[torch.bfloat16] = _HALF_TOLERANCE
    try:
        backend = _create_fast_backend(model, spec, device, is_frozen)
        errors = {
            dtype: float((_compute_last_layer(backend, batch, spec, device, dtype) - expected).norm() / expected.norm())
            for dtype in tolerances
        }
        is_close = all(error <= tolerances[dtype] for dtype, error in errors.items())
        _check_results[key] = is_close or not expected.isfinite().all()  # the reference may overflow
        problem = f"its states differ by {max(errors.values()):.1%}"
    except torch.OutOfMemoryError:
        raise
    except Exception as exception:
        _check_results[key], problem = False, f"it raised {exception!r:.200}"
    if _check_results[key]:
        return backend
    message = f"The fast backend for {model.config.model_type} failed its check on {device}: {problem}."
    warnings.warn(f"{message} Using transformers' slower forward pass, which gives correct results.", stacklevel=2)
    return None


def _compute_last_layer(
    backend: Backend, batch: TokenBatch, spec: ModelSpec, device: torch.device, dtype: torch.dtype | None = None
) -> Tensor:
    """Under autocast to `dtype`, if one is given."""
    with torch.no_grad(), torch.autocast(device.type, dtype, enabled=dtype is not None):
        return next(backend.iter_hidden_states(batch, [spec.state_count - 1])).float()
