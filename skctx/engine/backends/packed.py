"""The packed backends, which run a model on one row that holds every window, with no padding."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from skctx._utils.devices import to_device
from skctx._utils.ragged import expand_ranges
from skctx.engine.backends.attention import Attention, AttentionOptions, Packing
from skctx.engine.backends.reference import ReferenceBackend
from skctx.models.loading import get_text_encoder
from skctx.models.spec import ModelSpec
from skctx.text.batch import TokenBatch

_ATTENTION_NAME = "skctx_packed"
_INPUT_NAMES = "input_ids", "position_ids", "token_type_ids"


class PackedBackend:
    """A subclass has the forward pass. It reads only tensors on the device, so that a CUDA graph can record it."""

    layout = "packed"

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self._first_position, self._device = spec.first_position, device

    def iter_hidden_states(
        self, batch: TokenBatch, layers: Sequence[int], token_indices: Tensor | None = None
    ) -> Iterator[Tensor]:
        table = to_device(self.build_table(batch, len(batch.token_ids)), self._device)
        return self.iter_packed_states(table, Packing(batch.lengths, self._device).attend, layers, token_indices)

    def build_table(self, batch: TokenBatch, capacity: int) -> np.ndarray:
        """(2 or 3, capacity): each token's id, position, and any type id. Zeros follow the last token."""
        rows: Any = [batch.token_ids, expand_ranges(self._first_position, batch.lengths), batch.type_ids]
        table = np.zeros((2 if batch.type_ids is None else 3, capacity), dtype=np.int64)
        table[:, : len(batch.token_ids)] = rows[: len(table)]
        return table

    def iter_packed_states(
        self, table: Tensor, attend: Attention, layers: Sequence[int], token_indices: Tensor | None = None
    ) -> Iterator[Tensor]:
        raise NotImplementedError


class StockBackend(PackedBackend):
    """transformers' own modules, with skctx's attention registered in them."""

    def __init__(self, model: Any, spec: ModelSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self._reference = ReferenceBackend(model, spec, device)
        transformers.AttentionInterface.register(_ATTENTION_NAME, _compute_packed_attention)
        model.set_attn_implementation(_ATTENTION_NAME)
        # GPT-2 searches the token ids for padding, which waits for the device and so prevents a CUDA graph.
        get_text_encoder(model).warn_if_padding_and_no_attention_mask = lambda *arguments: None

    def iter_packed_states(
        self, table: Tensor, attend: Attention, layers: Sequence[int], token_indices: Tensor | None = None
    ) -> Iterator[Tensor]:
        for states in self._reference.compute_hidden_states(get_model_inputs(table) | {"skctx_attend": attend}, layers):
            yield states[0] if token_indices is None else states[0, token_indices]


def get_model_inputs(table: Tensor) -> dict[str, Any]:
    """The rows of a table as arguments of a model or its embeddings, each of shape (1, tokens)."""
    return dict(zip(_INPUT_NAMES, table[:, None], strict=False))


def _compute_packed_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    skctx_attend: Attention,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """(1, heads, tokens, head_dim) -> (1, tokens, heads, head_dim), as transformers calls it."""
    q, k, v = (states[0].transpose(0, 1) for states in (query, key, value))
    return skctx_attend(q, k, v, AttentionOptions(bool(module.is_causal), dropout, scaling, sliding_window))[None], None
