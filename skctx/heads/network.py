"""The network of every head: a scalar mix, then any of a projection, a BiLSTM and attention, then a linear output."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from skctx._utils.devices import to_device
from skctx._utils.ragged import compute_lengths, expand_ranges
from skctx._utils.randomness import apply_dropout
from skctx.heads.features import Rows
from skctx.heads.scalar_mix import LayerStatistics
from skctx.tasks.crf import CRF
from skctx.training.settings import ParameterGroup


class Shape(NamedTuple):
    layer_count: int
    dim: int
    output_count: int
    hidden_size: int = 0  # of each direction of the BiLSTM; 0 for none
    attention: bool = False
    crf: bool = False
    projection_size: int = 0  # of a GELU layer that feeds both the BiLSTM and the output; 0 for none


@dataclass(frozen=True)
class Batch:
    """The tokens of non-empty sentences, concatenated."""

    x: Tensor  # (tokens, layers, dim)
    lengths: np.ndarray  # (sentences,)

    @classmethod
    def from_rows(cls, rows: Rows, indices: np.ndarray, device: torch.device) -> "Batch":
        if isinstance(rows, np.ndarray):
            is_view = rows.flags.carray and (np.diff(indices) == 1).all()  # consecutive rows need no copy
            stack = rows[indices[0] : indices[-1] + 1] if is_view else rows[indices]
            return cls(to_device(stack, device).flatten(0, 1), np.full(len(stack), stack.shape[1]))
        selected = [rows[i] for i in indices.tolist()]
        return cls(to_device(np.concatenate(selected), device), compute_lengths(selected))

    @cached_property
    def mask(self) -> Tensor:
        """(sentences, steps): True for tokens and False for padding."""
        return to_device(np.arange(self.lengths.max()) < self.lengths[:, None], self.x.device)

    @cached_property
    def _padded_indices(self) -> Tensor:
        """Indexing with `mask` itself would synchronize with the device."""
        return to_device(expand_ranges(np.arange(len(self.lengths)) * self.lengths.max(), self.lengths), self.x.device)

    def pad(self, values: Tensor) -> Tensor:
        """(tokens, ...) -> (sentences, steps, ...)"""
        padded = values.new_zeros(self.mask.numel(), *values.shape[1:]).index_copy_(0, self._padded_indices, values)
        return padded.unflatten(0, self.mask.shape)

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._padded_indices)


class ScalarMix(nn.Module):
    """gamma * sum_j softmax(w)_j * h_j / scale_j, then standardized. All statistics are fixed before training."""

    scales: Tensor
    means: Tensor
    spread: Tensor

    def __init__(self, layer_count: int, dim: int) -> None:
        super().__init__()
        self.w = nn.Parameter(torch.zeros(layer_count))
        self.gamma = nn.Parameter(torch.ones(()))
        self.register_buffer("scales", torch.ones(layer_count))
        self.register_buffer("means", torch.zeros(layer_count, dim))
        self.register_buffer("spread", torch.ones(dim))

    def set_statistics(self, statistics: LayerStatistics) -> None:
        self.scales, self.means, self.spread = map(torch.from_numpy, statistics)

    def get_statistics(self) -> LayerStatistics:
        return LayerStatistics(*(buffer.cpu().numpy() for buffer in (self.scales, self.means, self.spread)))

    def forward(self, x: Tensor) -> Tensor:
        """(tokens, layers, dim) -> (tokens, dim)"""
        factors = self.gamma * self.w.softmax(0) / self.scales
        mixed = factors * x[:, 0] if len(factors) == 1 else (factors.expand(len(x), 1, -1) @ x)[:, 0]
        return (mixed - factors @ self.means) / self.spread


class BiLSTM(nn.Module):
    """Two LSTMs over right-padded batches, which is faster than one bidirectional LSTM over packed sequences."""

    def __init__(self, dim: int, hidden_size: int) -> None:
        super().__init__()
        self.rightward = nn.LSTM(dim, hidden_size, batch_first=True)
        self.leftward = nn.LSTM(dim, hidden_size, batch_first=True)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        """(tokens, dim) -> (tokens, 2 * hidden_size)"""
        reversed_batch = Batch(batch.x, batch.lengths[::-1])  # flipping all tokens also reverses the sentence order
        rightward = batch.unpad(self.rightward(batch.pad(x))[0])
        leftward = reversed_batch.unpad(self.leftward(reversed_batch.pad(x.flip(0)))[0]).flip(0)
        return torch.cat([rightward, leftward], dim=1)


class Network(nn.Module):
    generator: torch.Generator  # for dropout; set before training

    def __init__(self, shape: Shape, dropout: float = 0.0) -> None:
        super().__init__()
        width = 2 * shape.hidden_size + shape.projection_size or shape.dim
        self.mix = ScalarMix(shape.layer_count, shape.dim)
        self.dropout = dropout
        self.projection = nn.Linear(shape.dim, shape.projection_size) if shape.projection_size else None
        self.lstm = BiLSTM(shape.projection_size or shape.dim, shape.hidden_size) if shape.hidden_size else None
        self.attention = nn.Linear(width, 1, bias=False) if shape.attention else None
        self.output = nn.Linear(width, shape.output_count)
        self.crf = CRF(shape.output_count) if shape.crf else None
        if not self.lstm:  # a linear model needs no random initialization
            nn.init.zeros_(self.output.weight)
            nn.init.zeros_(self.output.bias)
        if self.projection and shape.layer_count == 1:  # gamma would cost the projection's gradient by its input
            self.mix.requires_grad_(False)
        self.float()  # independent of torch's default dtype

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Outputs per token; or with attention, per sentence, and the attention per token."""
        x = self._apply_dropout(self.mix(batch.x))
        if self.projection:
            x = self._apply_dropout(nn.functional.gelu(self.projection(x)))
        if self.lstm:
            states = self._apply_dropout(self.lstm(x, batch))
            x = torch.cat([states, x], dim=1) if self.projection else states
        if not self.attention:
            return self.output(x), None
        attention = batch.pad(self.attention(x)[:, 0]).masked_fill(~batch.mask, -torch.inf).softmax(1)
        return self.output((attention[:, None] @ batch.pad(x))[:, 0]), batch.unpad(attention)

    @property
    def device(self) -> torch.device:
        return self.output.weight.device

    def group_parameters(self) -> list[ParameterGroup]:
        """Per-module learning rate multipliers: Adam's step size is uniform, but some modules need larger updates."""
        output_rate = 1.0 if self.lstm else (1024 / self.output.in_features) ** 0.5  # fewer inputs need larger weights
        rates = {self.mix: 30.0, self.lstm: 1.0, self.attention: 1.0, self.output: output_rate, self.crf: 10.0}
        if self.projection:  # more inputs need smaller updates, or the layer underfits
            rates[self.projection] = min(1.0, (128 / self.projection.in_features) ** 0.5)
        return [ParameterGroup([p for p in m.parameters() if p.requires_grad], rate) for m, rate in rates.items() if m]

    def _apply_dropout(self, x: Tensor) -> Tensor:
        return apply_dropout(x, self.dropout, self.generator) if self.training else x
