"""Frozen modules that run on the kernels."""

from typing import Any

import torch
from torch import Tensor, nn

from skctx.engine.backends.bert import FrozenBertBlock
from skctx.engine.backends.cuda import kernels


class SplitLinear(nn.Module):
    """A float32 linear layer on tensor cores. Each operand is the sum of a high and a low float16 term:

    x @ W.T  =  [x_low, x_high, x_high] @ [W_high, W_low, W_high].T,  less the negligible x_low @ W_low.T

    Powers of two that cancel in the product fit the terms to float16's range, for |x| < 1.6e7 and |W| < 255. The small
    terms come first, since tensor cores truncate their running sum. With bfloat16 terms, which need no scales,
    ModernBERT-base's error reaches 2e-4.
    """

    MAX_WEIGHT = torch.finfo(torch.float16).max / kernels.WEIGHT_SCALE.value

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        weight = weight.detach() * kernels.WEIGHT_SCALE.value
        high = weight.half()
        self._weight = torch.cat([high / kernels.LOW_SCALE.value, (weight - high).half(), high], dim=1).T
        self.bias = None if bias is None else bias.detach()

    def multiply(self, operand: Tensor) -> Tensor:
        """The product of an output of `split_operand`, without the bias."""
        return torch.mm(operand, self._weight, out_dtype=torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        y = self.multiply(kernels.split_operand(x.flatten(0, -2))).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y.add_(self.bias)


class FusedBertBlock(FrozenBertBlock):
    """Each bias, residual and activation is applied by the kernel that reads or writes the product anyway."""

    def compute_output(self, attended: Tensor, x: Tensor) -> Tensor:
        h = kernels.add_layer_norm(_multiply(self.output, attended), self.output.bias, x, self.attention_norm)
        if isinstance(self.up, SplitLinear):
            y = self.down.multiply(kernels.split_operand(_multiply(self.up, h), self.up.bias, gelu=True))
        else:  # cuBLAS's epilogue has GELU's tanh approximation, whose error of 5e-4 is near float16's rounding
            y = _multiply(self.down, torch._addmm_activation(self.up.bias, h, self.up.weight.T, use_gelu=True))
        return kernels.add_layer_norm(y, self.down.bias, h, self.norm)


def _multiply(linear: Any, x: Tensor) -> Tensor:
    """linear(x), without the bias."""
    if isinstance(linear, SplitLinear):
        return linear.multiply(kernels.split_operand(x))
    return nn.functional.linear(x, linear.weight)
