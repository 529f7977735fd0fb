"""The CUDA backend: a frozen packed backend on the Triton kernels, whose small batches are replayed from graphs."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from skctx._utils.devices import to_device
from skctx.engine.backends.attention import AttentionOptions
from skctx.engine.backends.bert import BertBackend, FrozenBertBlock
from skctx.engine.backends.cuda import graphs, kernels
from skctx.engine.backends.cuda.layers import FusedBertBlock, SplitLinear
from skctx.engine.backends.onednn import find_linear_layers
from skctx.engine.backends.packed import PackedBackend, StockBackend
from skctx.models.architectures import get_architecture
from skctx.models.loading import find_blocks
from skctx.models.spec import ModelSpec
from skctx.text.batch import TokenBatch

_MAX_GRAPH_TOKENS = 2048  # a larger batch has kernels that are long enough to hide their launches


class CudaBackend:
    layout = "packed"

    def __init__(self, model: Any, spec: ModelSpec, device: torch.device) -> None:
        self._device, self._graphs = device, graphs.GraphCache[_InferenceGraph](device)
        is_float32 = model.dtype == torch.float32
        weights = (layer.weight for block in find_blocks(model) for layer in find_linear_layers(block))
        is_split = is_float32 and all(weight.abs().max() < SplitLinear.MAX_WEIGHT for weight in weights)
        self._packed: PackedBackend
        if get_architecture(model.config).block_paths:
            block_class = FrozenBertBlock if is_float32 and not is_split else FusedBertBlock
            self._packed = BertBackend(model, spec, device, block_class=block_class)
        else:
            self._packed = StockBackend(model, spec, device)
        for block in find_blocks(model) if is_split else ():
            for layer in find_linear_layers(block):
                setattr(layer.parent, layer.name, SplitLinear(layer.weight, layer.module.bias))

    def iter_hidden_states(
        self, batch: TokenBatch, layers: Sequence[int], token_indices: Tensor | None = None
    ) -> Iterator[Tensor]:
        token_count = len(batch.token_ids)
        is_small = token_count <= _MAX_GRAPH_TOKENS
        capacity = 1 << (token_count - 1).bit_length() if is_small else token_count  # few sizes need few graphs
        table = self._build_table(batch, graphs.round_up(capacity, kernels.TOKEN_MULTIPLE))
        if is_small and (states := self._replay(table, tuple(layers))) is not None:
            return iter(states[:, :token_count] if token_indices is None else states[:, token_indices])
        layer_states = self._run(to_device(table, self._device), layers, token_indices)
        return (states[:token_count] for states in layer_states) if token_indices is None else layer_states

    def _build_table(self, batch: TokenBatch, capacity: int) -> np.ndarray:
        """The packed backend's table, and two more rows: the start and the stop of each token's window.

        Each token of the padding is a window of its own.
        """
        bounds = np.arange(capacity) + np.array([[0], [1]])
        bounds[:, : len(batch.token_ids)] = np.repeat([batch.offsets[:-1], batch.offsets[1:]], batch.lengths, axis=1)
        return np.concatenate([self._packed.build_table(batch, capacity), bounds])

    def _run(self, table: Tensor, layers: Sequence[int], token_indices: Tensor | None = None) -> Iterator[Tensor]:
        def attend(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
            return kernels.compute_attention(q, k, v, table[-2:], options)

        return self._packed.iter_packed_states(table[:-2], attend, layers, token_indices)

    def _replay(self, table: np.ndarray, layers: tuple[int, ...]) -> Tensor | None:
        """(layers, capacity, dim), or None if there is no graph for these shapes."""

        def create_graph() -> _InferenceGraph:
            inputs, outputs = to_device(table, self._device), []
            (replay,) = self._graphs.capture(lambda: outputs.append(torch.stack(list(self._run(inputs, layers)))))
            replay()
            graphs.check_replay(outputs[-1], outputs[0])  # the first is the warm-up's
            del outputs[:-1]
            return _InferenceGraph(inputs, replay, outputs)

        if (graph := self._graphs.get_graph((table.shape, layers), create_graph)) is None:
            return None
        with self._graphs.lock_buffers():
            graph.inputs.copy_(torch.from_numpy(table), non_blocking=True)
            graph.replay()
            return graph.outputs[-1].clone()


class _InferenceGraph(NamedTuple):
    inputs: Tensor
    replay: graphs.Replay
    outputs: list[Tensor]  # the last is the one that `replay` writes
