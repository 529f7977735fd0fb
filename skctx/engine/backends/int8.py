"""Linear layers in 8-bit integers on oneDNN, with a scale for each token, so that no row depends on its batch.

A few channels of a transformer's states are far larger than the rest, and would use up the 8 bits. So each input is
first centered and rescaled, and the weights compensate (after SmoothQuant, Xiao et al. 2023):

    x @ W.T + b  =  ((x - center) / spread) @ (W * spread).T + (W @ center + b)

Center and spread come from fixed texts. They affect only the rounding: no value is clipped.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skctx.engine.backends import Backend
from skctx.engine.backends.onednn import find_linear_layers
from skctx.models.spec import ModelSpec
from skctx.text.batch import TokenBatch, Tokenizer
from skctx.text.windows import LengthRule, build_text_windows

_CALIBRATION_TEXTS = (
    "The river rose overnight, and by morning the lower road to the mill was closed.",
    "why hasn't my order arrived yet?",
    "We compare three estimators on 12,400 samples and find that the simplest one has the lowest error (p < 0.05).",
    "Honestly, it's a dull, overlong mess... but the last ten minutes are wonderful!",
    "Maria Okafor, 54, was elected mayor of Port Ellis on Tuesday after a recount.",
    "Thanks",
    "Heat the oil, add two chopped onions, and stir until they are soft. Do not let them burn.",
    "lol no way @sam that game was sooo good #friday",
    "The tenant shall give written notice no later than thirty days before the end of the term.",
    "Das Wetter ist heute schlecht. Mañana será otro día.",
    "She said that he would never forgive them, and for a long time nobody spoke.",
    "Shares fell 3.2% as the bank cut its forecast for 2019.",
)
_WEIGHT_LEVELS = 64  # not 127: without VNNI, a sum of two products must fit in 16 bits
_AS_FLOATS: Any = (1.0, 0, torch.float32, "none", [], "")  # the output's scale, zero and type; no activation
_POINTWISE = ([1, 1], [0, 0], [1, 1], 1)  # stride, padding, dilation, groups


class Quantizer:
    """(tokens, inputs) -> bytes around 128, and each token's scale. Layers that read the same input share one."""

    def __init__(self, samples: Tensor, weights: Sequence[Tensor]) -> None:
        self.center = samples.mean(0)
        deviation = (samples - self.center).std(0)
        deviation += deviation.mean() / 2 + 1e-12  # a channel that is small in these texts may be large in others
        weight_rms = torch.cat(list(weights)).square().mean(0).sqrt() + 1e-12
        self.spread = (deviation / weight_rms).sqrt()
        self.factor, self.shift = 1 / self.spread, -self.center / self.spread
        # Floats above 2**23 are integers, so adding that rounds, and leaves the integer in the lowest byte.
        self._rounding_offset = torch.full_like(deviation, 2**23 + 128)
        self._is_shared = len(weights) > 1
        self._previous = threading.local()

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if getattr(self._previous, "x", None) is x:
            return self._previous.result
        normalized = torch.addcmul(self.shift, x, self.factor).reshape(-1, x.shape[-1])
        scale = torch.maximum(normalized.amax(1, keepdim=True), -normalized.amin(1, keepdim=True))
        scale.div_(127).clamp_(min=1e-30)
        torch.addcmul(self._rounding_offset, normalized, scale.reciprocal(), out=normalized)
        result = normalized.view(torch.int32).to(torch.uint8), scale
        if self._is_shared:
            self._previous.x, self._previous.result = x, result
        return result


class Int8Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, quantizer: Quantizer) -> None:
        super().__init__()
        self.quantizer = quantizer
        self.bias = nn.functional.linear(quantizer.center, weight, bias)
        weight = weight * quantizer.spread
        self.scales = weight.abs().amax(1).clamp(min=1e-30) / _WEIGHT_LEVELS
        self.weight = (weight / self.scales[:, None]).round().to(torch.int8).contiguous()
        offset, zeros = -128 * self.weight.sum(1) * self.scales, torch.zeros(len(weight), dtype=torch.int64)
        prepare = _prepare_convolution if _prefers_convolution() else _prepare_matrix_product
        self.multiply = prepare(self.weight, self.scales, zeros, offset)

    def forward(self, x: Tensor) -> Tensor:
        rounded, scale = self.quantizer(x)
        y = self.multiply(rounded)
        return torch.addcmul(self.bias, y, scale, out=y).view(*x.shape[:-1], -1)


def _prepare_matrix_product(weight: Tensor, *affine: Tensor) -> Callable[[Tensor], Tensor]:
    """Bytes of (tokens, inputs) -> floats of (tokens, outputs). `affine` is each output's scale, zero and offset."""
    packed = torch.ops.onednn.qlinear_prepack(weight, [1024, weight.shape[1]])
    return lambda x: torch.ops.onednn.qlinear_pointwise.default(x, 1.0, 0, packed, *affine, *_AS_FLOATS)


def _prepare_convolution(weight: Tensor, *affine: Tensor) -> Callable[[Tensor], Tensor]:
    """The same product, as a 1x1 convolution over an image of one row, with a pixel per token."""
    shape = [1, weight.shape[1], 1, 1024]
    packed = torch.ops.onednn.qconv_prepack(weight[:, :, None, None], affine[0], 1.0, 0, *_POINTWISE, shape)

    def multiply(x: Tensor) -> Tensor:
        image = x.view(1, 1, *x.shape).permute(0, 3, 1, 2)
        y = torch.ops.onednn.qconv_pointwise.default(image, 1.0, 0, packed, *affine, *_POINTWISE, *_AS_FLOATS)
        return y.permute(0, 2, 3, 1).reshape(len(x), -1)

    return multiply


def _prefers_convolution() -> bool:
    """With plain AVX2, oneDNN keeps only a convolution's weights packed. Elsewhere their layout may vary by input."""
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx2")) and not (features.get("avx_vnni") or features.get("avx512_f"))


class Int8Backend:
    """Wraps a float32 backend, and replaces the linear layers inside `modules` that it calls."""

    @torch.no_grad()
    def __init__(self, backend: Backend, modules: Sequence[nn.Module], tokenizer: Tokenizer, spec: ModelSpec) -> None:
        self._backend, self.layout = backend, backend.layout
        rule, layers = LengthRule(spec.max_length), range(spec.state_count)
        # Special tokens alone are unstable in int8 (cosine 0.79 in BERT-base), so they keep their float32 states.
        blanks = [build_text_windows(tokenizer, [row], rule) for row in ("", " ", ("", ""))]
        self._blank_states = {b.token_ids.tobytes(): list(backend.iter_hidden_states(b, layers)) for b in blanks}
        self._max_blank_length = max(len(blank.token_ids) for blank in blanks)

        linear_layers = {layer.module: layer for module in modules for layer in find_linear_layers(module)}
        inputs: dict[nn.Module, list[Tensor]] = defaultdict(list)
        with ExitStack() as hooks:
            for module in linear_layers:
                hooks.enter_context(module.register_forward_pre_hook(lambda m, args: inputs[m].append(args[0])))
            windows = build_text_windows(tokenizer, _CALIBRATION_TEXTS, rule)
            for indices in np.array_split(np.arange(len(windows)), 1 if self.layout == "packed" else len(windows)):
                list(backend.iter_hidden_states(windows.take(indices), layers[-1:]))  # padding would skew the samples
        layers_by_input = defaultdict(list)
        for module, tensors in inputs.items():
            layers_by_input[id(tensors[0])].append(linear_layers[module])
        for group in layers_by_input.values():
            samples = torch.cat([x.reshape(-1, x.shape[-1]) for x in inputs[group[0].module]])
            quantizer = Quantizer(samples, [layer.weight for layer in group])
            for layer in group:
                setattr(layer.parent, layer.name, Int8Linear(layer.weight, layer.module.bias, quantizer))

    def iter_hidden_states(
        self, batch: TokenBatch, layers: Sequence[int], token_indices: Tensor | None = None
    ) -> Iterator[Tensor]:
        candidates = np.flatnonzero(batch.lengths <= self._max_blank_length).tolist()
        blanks = {i: exact for i in candidates if (exact := self._blank_states.get(batch.tokens.get_row(i).tobytes()))}
        if not blanks:
            yield from self._backend.iter_hidden_states(batch, layers, token_indices)
            return
        for layer, states in zip(layers, self._backend.iter_hidden_states(batch, layers), strict=True):
            for i, exact in blanks.items():
                states[batch.offsets[i] : batch.offsets[i + 1]] = exact[layer]
            yield states if token_indices is None else states[token_indices]
