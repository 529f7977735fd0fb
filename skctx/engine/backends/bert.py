"""The backend for blocks of BERT's form: an explicit loop over packed tokens.

h = norm(x + attention(x W_q, x W_k, x W_v) W_out);  y = norm(h + gelu(h W_up) W_down)
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from skctx.engine.backends.attention import Attention, AttentionOptions
from skctx.engine.backends.onednn import add_linear
from skctx.engine.backends.packed import PackedBackend, get_model_inputs
from skctx.models.architectures import BertBlockPaths, get_architecture
from skctx.models.loading import get_text_encoder
from skctx.models.spec import ModelSpec

_MPNET_RADIUS = 128  # all greater distances share the bias of this one


class BertBackend(PackedBackend):
    def __init__(self, model: Any, spec: ModelSpec, device: torch.device, *, block_class: type["BertBlock"]) -> None:
        super().__init__(spec, device)
        module, (_, blocks_path, _, paths) = get_text_encoder(model), get_architecture(model.config)
        self.embeddings = module.embeddings
        self.projection = getattr(module, "embeddings_project", None)  # ELECTRA's
        self._bias_table = None
        if model.config.model_type == "mpnet":
            buckets = module.encoder.relative_position_bucket(torch.arange(-_MPNET_RADIUS, _MPNET_RADIUS + 1))
            self._bias_table, self._buckets = module.encoder.relative_attention_bias, buckets.to(device)
        head_count = model.config.num_attention_heads
        self.blocks = [block_class(block, paths, head_count) for block in module.get_submodule(blocks_path)]
        if issubclass(block_class, FrozenBertBlock):  # frees the separate query, key and value weights
            module.set_submodule(blocks_path, nn.ModuleList(self.blocks))

    def iter_packed_states(
        self, table: Tensor, attend: Attention, layers: Sequence[int], token_indices: Tensor | None = None
    ) -> Iterator[Tensor]:
        x = self.embeddings(**get_model_inputs(table))[0]  # (tokens, dim)
        x, position_bias = self.projection(x) if self.projection else x, self.compute_position_bias()
        for layer in range(layers[-1]):
            if layer in layers:
                yield x if token_indices is None else x[token_indices]
            x = self.blocks[layer](x, attend, position_bias, token_indices if layer + 1 == layers[-1] else None)
        yield x if layers[-1] or token_indices is None else x[token_indices]

    def compute_position_bias(self) -> Tensor | None:
        """See AttentionOptions."""
        return None if self._bias_table is None else self._bias_table(self._buckets).T.contiguous()


class BertBlock(nn.Module):
    """It shares the modules of a stock block."""

    def __init__(self, block: nn.Module, paths: BertBlockPaths | Any, head_count: int) -> None:
        super().__init__()
        modules: list[Any] = [block.get_submodule(path) if path else nn.Identity() for path in paths]
        *projections, self.attention_dropout, self.output, self.output_dropout, self.attention_norm = modules[:7]
        self.up, self.down, self.down_dropout, self.norm = modules[7:]
        self.qkv: Any = nn.ModuleList(projections)
        self.head_count = head_count

    def forward(self, x: Tensor, attend: Attention, position_bias: Any, token_indices: Tensor | None) -> Tensor:
        """(tokens, dim) -> (tokens, dim). With `token_indices`, only those tokens continue after the attention."""
        q, k, v = self.compute_projections(x)
        dropout = self.attention_dropout.p * self.attention_dropout.training
        attended = attend(q, k, v, AttentionOptions(dropout=dropout, position_bias=position_bias)).flatten(1)
        if token_indices is not None:
            attended, x = attended[token_indices], x[token_indices]
        return self.compute_output(attended, x)

    def compute_projections(self, x: Tensor) -> Sequence[Tensor]:
        return [linear(x).view(len(x), self.head_count, -1) for linear in self.qkv]

    def compute_output(self, attended: Tensor, x: Tensor) -> Tensor:
        h = self.attention_norm(self.output_dropout(self.output(attended)) + x)
        return self.norm(self.down_dropout(self.down(nn.functional.gelu(self.up(h)))) + h)


class FrozenBertBlock(BertBlock):
    """It computes Q, K and V in one product, and works in place."""

    def __init__(self, block: nn.Module, paths: BertBlockPaths | Any, head_count: int) -> None:
        super().__init__(block, paths, head_count)
        projections = self.qkv
        self.qkv = nn.Linear(projections[0].in_features, 3 * projections[0].out_features, device="meta")
        self.qkv.weight = nn.Parameter(torch.cat([linear.weight for linear in projections]), requires_grad=False)
        self.qkv.bias = nn.Parameter(torch.cat([linear.bias for linear in projections]), requires_grad=False)

    def compute_projections(self, x: Tensor) -> Sequence[Tensor]:
        return self.qkv(x).view(len(x), 3, self.head_count, -1).unbind(1)

    def compute_output(self, attended: Tensor, x: Tensor) -> Tensor:
        h = self.attention_norm(add_linear(x, self.output, attended))
        intermediate = self.up(h)
        return self.norm(add_linear(h, self.down, torch.ops.aten.gelu.out(intermediate, out=intermediate)))
