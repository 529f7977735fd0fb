"""Gradient checkpointing: a block keeps only its input, and runs again in the backward pass.

transformers' own would miss the blocks of the explicit backend, and repeat the dropout of the global generator only.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint as run_checkpointed

from skctx._utils.randomness import capture_random_state
from skctx.engine.backends.bert import BertBackend
from skctx.engine.encoder import Encoder
from skctx.models.loading import list_all_blocks


def enable_recomputation(encoder: Encoder) -> None:
    backend = encoder.backend
    for block in backend.blocks if isinstance(backend, BertBackend) else list_all_blocks(encoder.model):
        block.forward = partial(_run_block, block.forward, encoder.device)


def _run_block(forward: Callable[..., Any], device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return run_checkpointed(
        partial(forward, **kwargs),
        *args,
        use_reentrant=False,
        preserve_rng_state=False,
        context_fn=lambda: (nullcontext(), capture_random_state(device)),
    )
