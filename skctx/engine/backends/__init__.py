"""The implementations of the forward pass, and their interface."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from torch import Tensor

from skctx.text.batch import TokenBatch


class Backend(Protocol):
    layout: str  # how windows share a batch: "packed", "padded" or "equal"

    def iter_hidden_states(
        self, batch: TokenBatch, layers: Sequence[int], token_indices: Tensor | None = None
    ) -> Iterator[Tensor]:
        """For each of the ascending `layers`, the (tokens, dim) states of all tokens, or of `token_indices`."""
