"""Mean pooling for models of BERT's form, whose classification heads in transformers read only the first token.

A saved model gets one more block, which moves the mean into that token. Its queries and keys are 0, so its attention is
uniform. Its values are the identity, and its MLP is 0. So the first token becomes

    layer_norm(first + GAIN * mean)

skctx removes the block when it loads such a model, and computes that formula directly.
"""

from typing import Any

import torch
from torch import Tensor

from skctx.models.architectures import get_architecture

CONFIG_KEY = "skctx_averaging_block"
_GAIN = 256.0  # the residual connection's share is negligible, and float16 does not overflow


def supports_averaging(config: Any) -> bool:
    """MPNet adds its position bias in every block, so its attention cannot be uniform."""
    return get_architecture(config).block_paths is not None and config.model_type != "mpnet"


def compute_averaged_states(first: Tensor, mean: Tensor) -> Tensor:
    """The block's output for the first token. All are (windows, dim)."""
    return torch.nn.functional.layer_norm(first + _GAIN * mean, mean.shape[-1:])


def append_averaging_block(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """`weights`, which is a state dict of `model`, with those of the block."""
    path, count = f"{model.base_model_prefix}.{get_architecture(model.config).blocks}", model.config.num_hidden_layers
    prefix = f"{path}.{count - 1}."
    last_block = {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}
    return weights | {
        f"{path}.{count}.{name}": weight for name, weight in _build_block(model.config, last_block).items()
    }


def remove_averaging_block(model: Any, name: str) -> None:
    """Remove the block from a model that was loaded from the checkpoint `name`, if it has one."""
    if not getattr(model.config, CONFIG_KEY, False):
        return
    blocks = model.base_model.get_submodule(get_architecture(model.config).blocks)
    weights = blocks[-1].state_dict()
    if not all(torch.equal(weights[key], weight) for key, weight in _build_block(model.config, weights).items()):
        raise ValueError(
            f"The last block of {name!r} was saved to average the tokens, but has been trained since. To use it as an "
            'ordinary block, remove the entries that start with "skctx_" from its config.json.'
        )
    del blocks[-1]
    model.config.update({CONFIG_KEY: False, "num_hidden_layers": len(blocks)})


def _build_block(config: Any, template: dict[str, Tensor]) -> dict[str, Tensor]:
    """The block's weights, with the names and shapes of `template`."""
    paths: Any = get_architecture(config).block_paths
    weights = {name: torch.zeros_like(weight) for name, weight in template.items()}
    weights[f"{paths.value}.weight"].fill_diagonal_(1)
    weights[f"{paths.output}.weight"].fill_diagonal_(_GAIN)
    for norm_path in (paths.attention_norm, paths.norm):
        weights[f"{norm_path}.weight"].fill_(1)
    return weights
