"""Early stopping."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_STOPPING_EPOCHS = 5  # without a better validation score or loss


class Validation(NamedTuple):
    score: float  # to maximize
    loss: float = math.inf  # breaks ties of the score


class EarlyStopping:
    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self._parameters = parameters
        self._best_weights: list[Tensor] = []
        self._best_rank, self._lowest_loss, self._epochs_since_improvement = (-math.inf, -math.inf), math.inf, 0

    @property
    def should_stop(self) -> bool:
        return self._epochs_since_improvement >= _STOPPING_EPOCHS

    def record(self, validation: Validation) -> None:
        """Record the result of the current weights."""
        rank = validation.score, -validation.loss
        self._epochs_since_improvement += 1
        if rank > self._best_rank or validation.loss < self._lowest_loss:
            self._epochs_since_improvement, self._lowest_loss = 0, min(self._lowest_loss, validation.loss)
        if rank >= self._best_rank:
            self._best_rank, self._best_weights = rank, []  # frees the previous copy first
            self._best_weights = [parameter.detach().to("cpu", copy=True) for parameter in self._parameters]

    @torch.no_grad()
    def restore_best_weights(self) -> None:
        for parameter, weight in zip(self._parameters, self._best_weights, strict=False):
            parameter.copy_(weight)

    def get_state(self) -> tuple[Any, ...]:
        return self._best_weights, self._best_rank, self._lowest_loss, self._epochs_since_improvement

    def set_state(self, state: tuple[Any, ...]) -> None:
        self._best_weights, self._best_rank, self._lowest_loss, self._epochs_since_improvement = state
