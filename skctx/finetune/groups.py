"""Freezing, gradual unfreezing and discriminative learning rates, after ULMFiT (Howard and Ruder 2018)."""

from itertools import takewhile
from typing import Any

from torch import nn

from skctx._utils.validation import check_number
from skctx.engine.encoder import Encoder
from skctx.finetune.head_types import HEAD_TYPES
from skctx.finetune.network import Network
from skctx.models.loading import find_blocks, get_text_encoder
from skctx.models.lora import is_adapter_weight
from skctx.training.settings import ParameterGroup

_OUTPUT_RATE_FACTOR = 10.0  # the output layer is new, and small data gives it few steps
_ADAPTER_RATE_FACTOR = 10.0  # LoRA needs about ten times the learning rate of full tuning
_UNFREEZING_FRACTION = 0.5  # of the steps, after which gradual unfreezing has reached the embeddings


def group_parameters(network: Network, layer_decay: float, freeze: Any, gradual: bool) -> list[ParameterGroup]:
    """Parameters in no group are frozen here, so that the backward pass stops above them."""
    layers = _list_layer_parameters(network.encoder)
    frozen_count = len(layers) if isinstance(freeze, str) and freeze == "all" else freeze
    check_number("freeze", frozen_count, 0, len(layers), integer=True)
    names = {parameter: name for name, parameter in network.model.named_parameters()}
    adapters = {parameter for parameter, name in names.items() if is_adapter_weight(name)}
    if HEAD_TYPES[network.head_type].is_pretrained:
        head, output = [p for p, name in names.items() if name in network.encoder.missing_weights], []
    else:
        head = [parameter for module in network.list_head_modules() for parameter in module.parameters(recurse=False)]
        output = list(network.output.parameters())

    trainable = {*adapters, *head} if adapters else set(network.parameters())
    trainable -= {parameter for layer in layers[:frozen_count] for parameter in layer}
    if network.head_options.is_probe:  # any hidden layer of its head only standardizes
        trainable -= set(head) - set(output)
    for parameter in network.parameters():
        parameter.requires_grad_(parameter in trainable)

    grouped = {parameter for layer in (*layers, output) for parameter in layer}
    others = [parameter for parameter in network.parameters() if parameter not in grouped]
    output_factor = 1.0 if network.head_options.is_probe else _OUTPUT_RATE_FACTOR
    groups, trained = [ParameterGroup(output, output_factor), ParameterGroup(others)], layers[frozen_count:]
    for depth, layer in enumerate(reversed(trained)):
        frozen_fraction = _UNFREEZING_FRACTION * (depth + 1) / len(trained) if gradual else 0
        groups.append(ParameterGroup(layer, layer_decay**depth, frozen_fraction))
    return [
        ParameterGroup([p for p in parameters if p in subset], rate_factor * factor, frozen_fraction)
        for parameters, rate_factor, frozen_fraction in groups
        for subset, factor in ((trainable - adapters, 1.0), (trainable & adapters, _ADAPTER_RATE_FACTOR))
    ]


def _list_layer_parameters(encoder: Encoder) -> list[list[nn.Parameter]]:
    """The parameters of the embeddings, then those of each block."""
    if encoder.checkpoint.is_elmo:
        lstm_pairs = map(nn.ModuleList, zip(*encoder.model.directions, strict=True))
        return [list(module.parameters()) for module in (encoder.model.words, *lstm_pairs)]
    module, block_count = get_text_encoder(encoder.model), encoder.spec.state_count - 1
    lists: Any = (child for child in module.modules() if isinstance(child, nn.ModuleList) and len(child) == block_count)
    layers = [list(block.parameters()) for block in find_blocks(encoder.model) or next(lists, [])]
    in_blocks = {parameter for layer in layers for parameter in layer}
    tables: list[Any] = [child.weight for child in module.modules() if isinstance(child, nn.Embedding)]
    below_blocks = takewhile(lambda parameter: parameter not in in_blocks, module.parameters())
    return [[parameter for parameter in dict.fromkeys([*below_blocks, *tables]) if parameter not in in_blocks], *layers]
