"""The settings of one run of the training loop."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn


@dataclass(frozen=True)
class Settings:
    epochs: int
    learning_rate: float
    batch_size: int
    weight_decay: float
    seed: int
    max_tokens: int  # per forward pass; a larger batch accumulates its gradient over several
    padded: bool = False  # whether an example costs as much as the longest of its forward pass
    sort_span: int = 1  # the number of batches over which examples are sorted by cost, to reduce padding
    is_separable: bool = True  # whether a batch's loss is a sum over its examples, so that the batch can be split
    is_weighted: bool = False  # whether the loss weights its terms itself
    warmup: float = 0.0  # the fraction of the steps over which the learning rate rises
    schedule: str = "slanted_triangular"
    precision: torch.dtype = torch.float32  # of the arithmetic; the weights stay in float32
    max_norm: float = 1.0  # of the gradient
    stop_early: bool = True
    validates_start: bool = False  # whether the initial weights are a candidate of early stopping
    verbose: bool | str = False


class ParameterGroup(NamedTuple):
    parameters: list[nn.Parameter]
    rate_factor: float = 1.0  # multiplies the learning rate
    frozen_fraction: float = 0.0  # of the steps, counted from the first
