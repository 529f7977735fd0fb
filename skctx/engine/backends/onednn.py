"""Float32 linear layers on oneDNN, where it beats MKL, to which PyTorch sends them.

MKL does not use AVX-512 on AMD processors, and lays the weights out anew in every call. With AVX2 it is the faster
for a full batch, and oneDNN for the few tokens of one text.
"""

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_SMALL_BATCH_TOKENS = 160
_SMALL_CALLS = 32  # after which a second copy of the weights, in oneDNN's layout, is worth creating


def is_faster(device: torch.device, dtype: torch.dtype, *, is_frozen: bool) -> bool:
    return (
        device.type == "cpu"
        and dtype == torch.float32
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() in (("AVX512", "AVX2") if is_frozen else ("AVX512",))
    )


class FrozenLinear(nn.Module):
    """x @ weight.T + bias, through the operators that torch.compile uses for the same purpose."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        if torch.backends.cpu.get_cpu_capability() == "AVX512":
            self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), 1024)
        else:  # MKL is 2% faster on column-major weights
            self.weight = weight.detach().T.contiguous().T
        self.small_batch_weight = self.weight
        self.bias: Any = None if bias is None else bias.detach()
        self._small_calls = count(1)

    def forward(self, x: Tensor) -> Tensor:
        is_small = x.numel() <= _SMALL_BATCH_TOKENS * x.shape[-1]
        if is_small and not self.small_batch_weight.is_mkldnn and next(self._small_calls) == _SMALL_CALLS:
            self.small_batch_weight = torch.ops.mkldnn._reorder_linear_weight(self.weight.contiguous(), 32)
        if is_small or self.weight.is_mkldnn:
            return _apply_linear(x, self.small_batch_weight, self.bias)
        return nn.functional.linear(x, self.weight, self.bias)


def add_linear(residual: Tensor, linear: nn.Module, x: Tensor) -> Tensor:
    """residual + linear(x). MKL adds its product to the output, which saves one pass over it."""
    if isinstance(linear, FrozenLinear) and not linear.weight.is_mkldnn and len(x) > _SMALL_BATCH_TOKENS:
        return (residual + linear.bias).addmm_(x, linear.weight.T)
    return linear(x).add_(residual)


class TrainableLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cpu") or not x.numel():  # half precision is on oneDNN already
            return super().forward(x)
        return _LinearFunction.apply(x, self.weight, self.bias)


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _apply_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        rows = gradient.reshape(-1, gradient.shape[-1])  # (tokens, outputs)
        return (
            _apply_linear(gradient, weight.T) if needs_x else None,
            _apply_linear(rows.T, x.reshape(len(rows), -1).contiguous().T) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )


def _apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class LinearLayer(NamedTuple):
    parent: nn.Module
    name: str
    module: Any
    weight: Tensor  # (outputs, inputs)


def find_linear_layers(module: nn.Module) -> Iterator[LinearLayer]:
    for name, child in list(module.named_children()):
        if type(child) is nn.Linear:
            yield LinearLayer(module, name, child, child.weight)
        elif type(child).__name__ == "Conv1D":  # GPT-2's, stored transposed
            yield LinearLayer(module, name, child, child.get_parameter("weight").T)
        else:
            yield from find_linear_layers(child)


def convert_linear_layers(module: nn.Module, *, is_frozen: bool) -> None:
    for layer in find_linear_layers(module):
        if is_frozen:
            setattr(layer.parent, layer.name, FrozenLinear(layer.weight, layer.module.bias))
        elif type(layer.module) is nn.Linear:
            layer.module.__class__ = TrainableLinear
