"""The encoder's forward and backward pass in training, replayed from CUDA graphs.

A step has about a thousand kernels, and on a batch of sentences each is too short to hide the cost of its launch.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skctx._utils.devices import to_device
from skctx._utils.ragged import compute_offsets
from skctx._utils.randomness import use_seed
from skctx.engine.backends import attention
from skctx.engine.backends.cuda import graphs
from skctx.engine.backends.packed import PackedBackend
from skctx.text.batch import TokenBatch

_MAX_GRAPH_TOKENS = 3072  # a larger batch has longer kernels, and its graph would hold more memory
_TOKEN_MULTIPLE, _WINDOW_MULTIPLE = 128, 64


class TrainingGraphs:
    """The backward pass adds to each parameter's `grad` itself, so torch.autograd.grad does not see through it."""

    def __init__(self, backend: PackedBackend, module: nn.Module, last_layer: int) -> None:
        self._backend, self._module = backend, _EncoderModule(backend, module, last_layer)
        self._parameters = list(module.parameters())
        self._device = self._parameters[0].device
        self._trained_mask: list[bool] = []
        self._get_pending_node: Callable[[], Any] = lambda: None

    def compute_states(self, batch: TokenBatch) -> Tensor | None:
        """The last layer's (tokens, dim) states under half-precision autocast, or None if no graph serves `batch`."""
        token_count, trained_mask = len(batch.token_ids), [parameter.requires_grad for parameter in self._parameters]
        is_pending = getattr(self._get_pending_node(), "is_pending", False)  # a replay would destroy its activations
        is_half = torch.is_autocast_enabled(self._device.type)
        if is_pending or token_count > _MAX_GRAPH_TOKENS or not (is_half and any(trained_mask)):
            return None
        if trained_mask != self._trained_mask:  # gradual unfreezing has reached another layer
            self._trained_mask, self._graphs = trained_mask, graphs.GraphCache[_Step](self._device)

        # The padding is one more window, and the windows after it are empty.
        capacity = graphs.round_up(token_count, _TOKEN_MULTIPLE)
        lengths = np.zeros(graphs.round_up(len(batch) + 1, _WINDOW_MULTIPLE), dtype=np.int64)
        lengths[: len(batch) + 1] = [*batch.lengths, capacity - token_count]
        max_length = max(_TOKEN_MULTIPLE, 1 << (int(lengths.max()) - 1).bit_length())
        arrays = self._backend.build_table(batch, capacity), compute_offsets(lengths).astype(np.int32)
        key = arrays[0].shape, len(lengths), max_length, torch.get_autocast_dtype(self._device.type)
        if (step := self._graphs.get_graph(key, lambda: self._capture_step(arrays, max_length))) is None:
            return None
        for buffer, array in zip(step.inputs, arrays, strict=True):
            buffer.copy_(to_device(array, self._device))
        states = _ReplayFunction.apply(self._parameters[trained_mask.index(True)], step, self._graphs, token_count)
        self._get_pending_node = weakref.ref(states.grad_fn)
        return states

    def _capture_step(self, arrays: tuple[np.ndarray, np.ndarray], max_length: int) -> "_Step":
        step, dtype = _Step(), torch.get_autocast_dtype(self._device.type)
        table, offsets = step.inputs = [to_device(array, self._device) for array in arrays]
        parameters = {name: p for name, p in self._module.named_parameters() if p.requires_grad}
        leaves: dict[str, Tensor] = {}

        def attend(q: Tensor, k: Tensor, v: Tensor, options: attention.AttentionOptions) -> Tensor:
            return attention.compute_flash_attention(q, k, v, offsets, max_length, options)

        def run_forward() -> None:
            # A parameter's own autograd node belongs to the stream of its first use, which a capture cannot wait for.
            leaves.update({name: parameter.detach().requires_grad_() for name, parameter in parameters.items()})
            with torch.autocast(self._device.type, dtype, cache_enabled=False):
                step.states = torch.func.functional_call(self._module, leaves, (table, attend))

        def run_backward() -> None:
            with torch.autocast(self._device.type, enabled=False):
                gradients = torch.autograd.grad(step.states, list(leaves.values()), step.gradient, allow_unused=True)
            pairs: Any = [pair for pair in zip(parameters.values(), gradients, strict=True) if pair[1] is not None]
            for parameter, _ in pairs:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            torch._foreach_add_([parameter.grad for parameter, _ in pairs], [gradient for _, gradient in pairs])
            step.states = step.states.detach()

        def compute_sample(forward: graphs.Replay, backward: graphs.Replay) -> tuple[Tensor, Tensor]:
            """The states and the gradients' norms, under a fixed seed and for an arbitrary loss."""
            with use_seed(0, self._device):
                forward()
            step.gradient = torch.empty_like(step.states) if step.gradient is None else step.gradient
            step.gradient.copy_(step.states.detach().sin() / len(step.states))
            self._module.zero_grad(set_to_none=False)
            backward()
            norms = [parameter.grad.norm() for parameter in parameters.values() if parameter.grad is not None]
            return step.states.clone(), torch.stack(norms)

        with _preserve_gradients(list(parameters.values())):
            expected = compute_sample(run_forward, run_backward)
            step.replay_forward, step.replay_backward = self._graphs.capture(run_forward, run_backward)
            for pair in zip(compute_sample(step.replay_forward, step.replay_backward), expected, strict=True):
                graphs.check_replay(*pair)
        return step


@contextmanager
def _preserve_gradients(parameters: list[nn.Parameter]) -> Iterator[None]:
    """Restore each `grad` in place. One that the block creates becomes zero."""
    saved: Any = {parameter: parameter.grad.clone() for parameter in parameters if parameter.grad is not None}
    try:
        yield
    finally:
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.copy_(saved.get(parameter, 0))


class _EncoderModule(nn.Module):
    """A backend's forward pass as a module, whose parameters functional_call can replace."""

    def __init__(self, backend: PackedBackend, module: nn.Module, last_layer: int) -> None:
        super().__init__()
        self._backend, self.module, self._last_layer = backend, module, last_layer

    def forward(self, table: Tensor, attend: attention.Attention) -> Tensor:
        return next(self._backend.iter_packed_states(table, attend, [self._last_layer]))


class _Step:
    """The two graphs of one shape of batch, and the tensors that they read and write."""

    inputs: list[Tensor]
    states: Tensor
    gradient: Any = None  # of the loss, by `states`
    replay_forward: graphs.Replay
    replay_backward: graphs.Replay


class _ReplayFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, step: _Step, cache: graphs.GraphCache[_Step], token_count: int) -> Tensor:
        """`parameter` only makes the result require a gradient."""
        ctx.step, ctx.cache, ctx.is_pending = step, cache, True
        with cache.lock_buffers():
            step.replay_forward()
            return step.states[:token_count].clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        with ctx.cache.lock_buffers():
            ctx.step.gradient.zero_()[: len(gradient)].copy_(gradient)
            ctx.step.replay_backward()
        ctx.is_pending = False
        return None, None, None, None
