"""Attention within each window of a packed batch, on PyTorch's kernels."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import scaled_dot_product_attention

from skctx._utils.devices import to_device
from skctx._utils.ragged import compute_offsets

# The largest ratio of two window lengths in a group. On a GPU, padding costs less than many small kernels.
_MAX_LENGTH_RATIO = {"cpu": 1, "gpu": 2}


class AttentionOptions(NamedTuple):
    is_causal: bool = False
    dropout: float = 0.0
    scale: float | None = None  # of the scores; head_dim ** -0.5 by default
    sliding_window: int | None = None  # a token attends to those at a distance below this
    # (heads, 2 * radius + 1): added to the scores, by the key's position minus the query's, clipped to the radius
    position_bias: Tensor | None = None


# (q, k, v, options) -> the attended values. All are (tokens, heads, head_dim), and k and v may have fewer heads.
Attention = Callable[[Tensor, Tensor, Tensor, AttentionOptions], Tensor]


class WindowGroup:
    """Consecutive windows that attend as one dense batch, padded to the length of the first."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.shape, self.token_count, self._device = (len(lengths), lengths[0]), sum(lengths), device
        self._masks: dict[int | None, Tensor | None] = {}
        self._is_token: Tensor | None = None  # (windows, length), if there is any padding
        if self.token_count < len(lengths) * lengths[0]:
            is_token = np.arange(lengths[0]) < np.array(lengths)[:, None]
            arrays = is_token, is_token.cumsum() - 1, np.flatnonzero(is_token)  # padding repeats the last token
            self._is_token, self._source_indices, self._token_indices = (to_device(array, device) for array in arrays)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        if options.sliding_window not in self._masks:  # the other options are the same in every layer
            # A mask with gradients is built once, so a block that is recomputed must not count its saved tensors.
            with saved_tensors_hooks(Tensor.detach, Tensor.detach) if torch.is_grad_enabled() else nullcontext():
                self._masks[options.sliding_window] = self._build_mask(options)
        mask = self._masks[options.sliding_window]
        padded = scaled_dot_product_attention(
            self._pad(q),
            self._pad(k),
            self._pad(v),
            attn_mask=mask,
            dropout_p=options.dropout,
            is_causal=options.is_causal and mask is None,
            scale=options.scale,
            enable_gqa=k.shape[1] < q.shape[1],
        )
        states = padded.transpose(1, 2).flatten(0, 1)
        return states if self._is_token is None else states.index_select(0, self._token_indices)

    def _pad(self, states: Tensor) -> Tensor:
        """(tokens, heads, head_dim) -> (windows, heads, length, head_dim)"""
        states = states if self._is_token is None else states.index_select(0, self._source_indices)
        return states.view(*self.shape, *states.shape[1:]).transpose(1, 2)

    def _build_mask(self, options: AttentionOptions) -> Tensor | None:
        """Which keys each query attends to, or what is added to their scores. Causal queries precede the padding."""
        length, window = self.shape[1], options.sliding_window
        mask = None if self._is_token is None or options.is_causal else self._is_token[:, None, None]
        if options.position_bias is not None:
            bias = expand_position_bias(options.position_bias, length)
            return bias if mask is None else bias.where(mask, -torch.inf)
        if window is None or length <= window:
            return mask
        distances = _compute_distances(length, self._device)
        is_near = (distances > -window) & (distances < (1 if options.is_causal else window))
        # Padding attends to itself, because a query without keys gives NaN.
        return is_near if mask is None else (is_near & mask) | (distances == 0)


class Packing:
    """The window boundaries of a batch, in the forms that the attention of every layer needs."""

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        self._lengths, self._device = lengths, device

    @cached_property
    def offsets(self) -> Tensor:
        return to_device(compute_offsets(self._lengths).astype(np.int32), self._device)

    @cached_property
    def groups(self) -> list[WindowGroup]:
        max_ratio = _MAX_LENGTH_RATIO["cpu" if self._device.type == "cpu" else "gpu"]
        groups: list[list[int]] = []
        for length in self._lengths.tolist():
            if not (groups and length <= groups[-1][0] <= length * max_ratio):
                groups.append([])
            groups[-1].append(length)
        return [WindowGroup(lengths, self._device) for lengths in groups]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        if options.position_bias is None and supports_flash(v.device, v.dtype, v.shape[-1]):
            return compute_flash_attention(q, k, v, self.offsets, int(self._lengths.max()), options)
        sizes = [group.token_count for group in self.groups]
        parts = zip(self.groups, *(states.split_with_sizes(sizes) for states in (q, k, v)), strict=True)
        outputs = [group.attend(query, key, value, options) for group, query, key, value in parts]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def expand_position_bias(position_bias: Tensor, length: int) -> Tensor:
    """(heads, 2 * radius + 1) -> (1, heads, length, length)"""
    radius = position_bias.shape[1] // 2
    return position_bias[None, :, _compute_distances(length, position_bias.device).clamp(-radius, radius) + radius]


def _compute_distances(length: int, device: torch.device) -> Tensor:
    """(queries, keys): the key's position minus the query's."""
    positions = torch.arange(length, device=device)
    return positions - positions[:, None]


def supports_flash(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Whether `compute_flash_attention` accepts such values."""
    return (
        device.type == "cuda"
        and dtype != torch.float32
        and head_dim in range(8, 129, 8)
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def compute_flash_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, max_length: int, options: AttentionOptions
) -> Tensor:
    """FlashAttention's variable-length kernel, with gradients. torch's public wrapper of it has no dropout."""
    window = {}
    if options.sliding_window is not None:
        radius = options.sliding_window - 1
        window = {"window_size_left": radius, "window_size_right": 0 if options.is_causal else radius}
    q, k = q.to(v.dtype), k.to(v.dtype)  # under autocast, rotary embeddings and norms give float32
    layout = offsets, offsets, max_length, max_length
    return torch.ops.aten._flash_attention_forward(
        q, k, v, *layout, options.dropout, options.is_causal, False, scale=options.scale, **window
    )[0]
