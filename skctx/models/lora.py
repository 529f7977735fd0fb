"""Low-rank adapters (Hu et al. 2022) on the linear layers of a model's blocks, through peft."""

from typing import Any

import torch
from torch import Tensor, nn

from skctx.models.loading import list_all_blocks

_ALPHA = 16  # an adapter's output is scaled by alpha / rank, so that one learning rate suits every rank


def add_adapters(model: Any, rank: int) -> None:
    """Freeze `model`, and add adapters, which initially change no output."""
    try:
        import peft
    except ImportError as error:
        raise ImportError("lora_rank needs peft. Install skctx with its [lora] extra.") from error
    in_blocks = {module for block in list_all_blocks(model) for module in block.modules()}
    layers = {
        name: m for name, m in model.named_modules() if m in in_blocks and type(m).__name__ in ("Linear", "Conv1D")
    }
    is_transposed = not all(isinstance(layer, nn.Linear) for layer in layers.values())  # GPT-2's Conv1D
    config = peft.LoraConfig(r=rank, lora_alpha=_ALPHA, target_modules=list(layers), fan_in_fan_out=is_transposed)
    peft.inject_adapter_in_model(config, model).eval()


def is_adapter_weight(name: str) -> bool:
    return ".lora_" in name


@torch.no_grad()
def compute_merged_weights(model: Any) -> dict[str, Tensor]:
    """The state dict of the equivalent model without adapters. `model` is unchanged."""
    weights = {n.replace(".base_layer.", "."): w for n, w in model.state_dict().items() if not is_adapter_weight(n)}
    for name, module in model.named_modules():
        if hasattr(module, "lora_A"):
            weights[f"{name}.weight"] = module.get_delta_weight("default").add_(module.weight).contiguous()
    return weights
