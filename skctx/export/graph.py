"""The part of an exported graph that all estimators share: its inputs, the encoder and the pooling."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from skctx._utils.randomness import PrivateRandomState
from skctx._utils.sharing import get_loading_lock
from skctx.engine.backends.reference import get_padding_id
from skctx.models.checkpoint import Checkpoint
from skctx.models.loading import get_text_encoder, load_model, load_tokenizer


class Graph(nn.Module):
    """A private copy of a stock model, on batches that are padded on the right. It has only traceable operations.

    With `has_pairs`, the tokenizer gives the segment ids. Otherwise they follow from each row's length.
    """

    rows_per_sample = 1
    output_names: Sequence[str]  # the last output is the one that the export verifies
    LENGTH_GUARD: ClassVar = "length_guard"

    def __init__(
        self,
        checkpoint: Checkpoint,
        max_length: int,
        *,
        has_pairs: bool,
        auto_class: str | None = None,
        config_changes: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        with get_loading_lock(), PrivateRandomState(), torch.device("cpu"):
            self.model, _ = load_model(checkpoint, torch.float32, auto_class, config_changes or {}, "eager")
            self.tokenizer = load_tokenizer(checkpoint, self.model.config)
            self.length_guard = nn.Buffer(torch.ones(max_length + 1, 1, dtype=torch.int64))
        self.name, self.max_length, self.padding_id = checkpoint.name, max_length, get_padding_id(self.model.config)
        has_type_ids = has_pairs and bool(self.tokenizer.pair.type_ids)
        self.input_names = ["input_ids", "attention_mask", *["token_type_ids"] * has_type_ids]

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Any:
        lengths = attention_mask.sum(1)
        # ONNX has no assertion, but this index is out of bounds for a row of more than max_length tokens.
        attention_mask = attention_mask * self.length_guard.index_select(0, lengths)
        if not len(self.tokenizer.single):
            input_ids, attention_mask = self._fill_empty_rows(input_ids, attention_mask)
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        if token_type_ids is not None:
            inputs["token_type_ids"] = token_type_ids
        elif self.tokenizer.single.type_ids:
            inputs["token_type_ids"] = self._build_type_ids(attention_mask)
        if self.model.config.model_type == "xlnet":  # the exporter cannot translate its 1.0 - mask for integers
            inputs["attention_mask"] = attention_mask.float()
        return self.compute_outputs(inputs)

    def compute_outputs(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """A tensor for each of `output_names`, from the model's arguments."""
        raise NotImplementedError

    def compute_hidden_states(self, inputs: dict[str, Tensor]) -> Sequence[Tensor]:
        """(batch, sequence, dim) for every layer. The exporter removes the layers that no output depends on."""
        return get_text_encoder(self.model)(**inputs, output_hidden_states=True).hidden_states

    def _fill_empty_rows(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Without special tokens, an empty text has no tokens. As in build_text_windows, it gets the unknown token."""
        # One more column, because a batch of empty texts has none.
        columns = torch.arange(torch.sym_min(input_ids.shape[1] + 1, self.max_length))
        input_ids = nn.functional.pad(input_ids, (0, 1), value=self.padding_id).index_select(1, columns)
        mask = nn.functional.pad(attention_mask, (0, 1)).index_select(1, columns)
        is_filled = (columns == 0) & (mask == 0)
        return input_ids.masked_fill(is_filled, self.tokenizer.unknown_id), mask.masked_fill(is_filled, 1)

    def _build_type_ids(self, attention_mask: Tensor) -> Tensor:
        """The segment ids of single texts, whose special tokens may have their own, as XLNet's do."""
        template, positions = self.tokenizer.single, torch.arange(attention_mask.shape[1])
        before, after = map(len, template.specials)
        text_stops = attention_mask.sum(1, keepdim=True) - after
        segment_indices = positions.clamp(max=before) + (positions - text_stops + 1).clamp(0, after)
        return torch.tensor(template.type_ids)[segment_indices]


def pool_padded_states(states: Tensor, attention_mask: Tensor, pooling: str, skipped_count: int = 0) -> Tensor:
    """(batch, sequence, dim) -> (batch, dim), by "mean", "max", "first" or "last".

    The first `skipped_count` tokens do not count, except for a row's last token.
    """
    last_indices = attention_mask.long().sum(1, keepdim=True) - 1
    first_indices = last_indices.clamp(max=skipped_count)
    if pooling in ("first", "last"):
        indices = first_indices if pooling == "first" else last_indices
        return states.gather(1, indices[..., None].expand(-1, 1, states.shape[2]))[:, 0]
    positions = torch.arange(states.shape[1])
    is_excluded = ((positions < first_indices) | (positions > last_indices))[..., None]
    if pooling == "max":
        return states.masked_fill(is_excluded, -torch.inf).amax(1)
    return states.masked_fill(is_excluded, 0).sum(1) / (last_indices - first_indices + 1)
