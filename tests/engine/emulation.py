"""Stand-ins on the CPU for the calls that need a GPU. Triton's kernels themselves run under its interpreter."""

from collections import OrderedDict
from contextlib import nullcontext
from itertools import pairwise
from types import SimpleNamespace

import torch

from skctx._utils import sharing
from skctx.engine import selection
from skctx.engine.backends import attention, onednn
from skctx.engine.backends.cuda import graphs


def emulate_cuda(monkeypatch):
    """Select the CUDA backend on the CPU, where a graph's replay calls its function again."""
    multiply = torch.mm

    def multiply_in_float32(a, b, out_dtype=None, **options):
        return multiply(a.to(out_dtype), b.to(out_dtype)) if out_dtype else multiply(a, b, **options)

    recorder = SimpleNamespace(record=torch.enable_grad(), order_streams=nullcontext, has_free_memory=lambda: True)
    monkeypatch.setattr(torch, "mm", multiply_in_float32)
    monkeypatch.setattr(graphs, "Recorder", lambda device: recorder)
    monkeypatch.setattr(selection, "supports_kernels", lambda device: True)
    monkeypatch.setattr(onednn, "is_faster", lambda *_, is_frozen: False)


def forget_models(monkeypatch):
    """The test loads and checks its models anew, and later tests do not get them."""
    monkeypatch.setattr(sharing, "_models", OrderedDict())
    monkeypatch.setattr(selection, "_check_results", {})


def emulate_flash_attention(monkeypatch):
    """Replace the operator with a loop that follows its documentation. Returns the list of its calls."""
    operator, calls = torch.ops.aten._flash_attention_forward, []
    names = [argument.name for argument in operator.default._schema.arguments]

    def compute_attention(*args, **kwargs):
        assert set(kwargs) < set(names[len(args) :])
        calls.append(call := dict(zip(names, args, strict=False)) | kwargs)
        with torch.utils._python_dispatch._disable_current_modes():
            offsets = call["cum_seq_q"].tolist()
        assert call["cum_seq_q"].dtype == torch.int32
        assert offsets[-1] == len(call["query"])
        left, right = call.get("window_size_left", 999), 0 if call["is_causal"] else call.get("window_size_right", 999)
        outputs, group_size = [], call["query"].shape[1] // call["key"].shape[1]
        for start, stop in pairwise(offsets):
            assert stop - start <= call["max_q"] == call["max_k"]
            q, k, v = (call[name][start:stop] for name in ("query", "key", "value"))
            k, v = (states.repeat_interleave(group_size, 1) for states in (k, v))
            distance = torch.arange(len(q)) - torch.arange(len(q))[:, None]
            scores = torch.einsum("qhd,khd->hqk", q, k) * (call["scale"] or q.shape[-1] ** -0.5)
            weights = scores.masked_fill((distance > right) | (-distance > left), -torch.inf).softmax(-1)
            outputs.append(torch.einsum("hqk,khd->qhd", weights, v))
        return (torch.cat(outputs),)

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", compute_attention)
    monkeypatch.setattr(attention, "supports_flash", lambda *_: True)
    return calls
