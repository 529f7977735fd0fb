"""The dense and normalising modules that a sentence-transformers checkpoint runs after pooling."""

import io
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import safetensors.torch
import torch

from skctx.models.checkpoint import Checkpoint, read_json
from skctx.models.spec import read_spec

Step = Callable[[Any], Any]  # from an array to an array, or for the ONNX export from a tensor to a tensor

_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")


def normalize_vectors(vectors: Any) -> Any:
    """Scale the vectors to unit length along the last axis. A zero vector stays zero."""
    if isinstance(vectors, torch.Tensor):
        return torch.nn.functional.normalize(vectors, dim=-1)
    return vectors * (1 / np.maximum(np.sqrt(np.vecdot(vectors, vectors)), 1e-12))[..., None]


def load_steps(checkpoint: Checkpoint) -> tuple[Step, ...]:
    return _load_steps(checkpoint) if "modules.json" in checkpoint.files else ()


@lru_cache(maxsize=16)
def _load_steps(checkpoint: Checkpoint) -> tuple[Step, ...]:
    checkpoint.verify()
    declared = read_spec(checkpoint).declared
    steps: list[Step] = []
    for module_type, subdirectory in declared.modules:
        if module_type == "Normalize":
            steps.append(normalize_vectors)
        elif module_type == "Dense":
            steps.append(_load_dense(checkpoint, subdirectory))
        elif module_type != "Dropout":
            raise _build_error(checkpoint, f"a {module_type} module")
    if declared.truncate_dim:
        steps.append(lambda vectors: vectors[..., : declared.truncate_dim])
    return tuple(steps)


def _load_dense(checkpoint: Checkpoint, subdirectory: str) -> Step:
    config = read_json(checkpoint, f"{subdirectory}/config.json")
    name = config.get("activation_function", "Tanh").rpartition(".")[2]
    if name not in _ACTIVATIONS or config.get("use_residual"):
        raise _build_error(checkpoint, f"a dense module with {'a residual' if name in _ACTIVATIONS else name}")
    if f"{subdirectory}/pytorch_model.bin" in checkpoint.files:
        content = io.BytesIO(checkpoint.read(f"{subdirectory}/pytorch_model.bin"))
        tensors = torch.load(content, map_location="cpu", weights_only=True)
    else:
        tensors = safetensors.torch.load(checkpoint.read(f"{subdirectory}/model.safetensors"))
    weight = tensors["linear.weight"].float()
    bias = tensors["linear.bias"].float() if "linear.bias" in tensors else None
    activation = getattr(torch.nn, name)()

    def apply_dense(vectors: Any) -> Any:
        if isinstance(vectors, np.ndarray):
            return apply_dense(torch.from_numpy(vectors)).numpy()
        return activation.forward(torch.nn.functional.linear(vectors, weight, bias))

    return apply_dense


def _build_error(checkpoint: Checkpoint, feature: str) -> ValueError:
    return ValueError(
        f"model={checkpoint.name!r} declares {feature}, which skctx does not run. "
        'Set normalize=False, or a pooling such as "mean", to use the pooled states without it.'
    )
