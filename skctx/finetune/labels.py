"""Writing class labels to a transformers config, and reading them from one."""

from dataclasses import replace
from enum import Enum
from typing import Any

import numpy as np

from skctx.finetune.network import Network
from skctx.models.checkpoint import Checkpoint, read_json


def describe_classes(classes: np.ndarray) -> dict[str, Any]:
    """transformers' labels are strings, so numbers and booleans are also stored with their type in skctx_labels."""
    names = [_format_label(label) for label in classes.tolist()]
    typed = classes.tolist() if classes.dtype.kind in "biuf" else None
    return {"id2label": dict(enumerate(names)), "label2id": {n: i for i, n in enumerate(names)}, "skctx_labels": typed}


def describe_label(label: Any) -> str:
    """A label as a text for a model to read."""
    return _format_label(label).replace("_", " ")


def read_head_config(checkpoint: Checkpoint, head_type: str | tuple[str, ...]) -> dict[str, Any]:
    """The config of a checkpoint whose head is of `head_type`."""
    config = read_json(checkpoint, "config.json")
    if config.get("architectures") and not any(name.endswith(head_type) for name in config["architectures"]):
        raise ValueError(
            f"model={checkpoint.name!r} is a {config['architectures'][0]}, with no trained head for this task. "
            "Pass it to the constructor and call fit."
        )
    return config


def read_classes(config: dict[str, Any]) -> np.ndarray:
    """The class labels in `config`, in the order of the checkpoint's outputs."""
    names = config.get("id2label") or {str(i): f"LABEL_{i}" for i in range(config.get("num_labels", 2))}
    labels = [names[str(i)] for i in range(len(names))]
    values = config.get("skctx_labels") or []
    return np.array(values if list(map(str, values)) == labels else labels)


def match_outputs(head_task: Any, task: Any) -> Any:
    """For each output of `task`, its index among those of `head_task`, or None if any is absent."""
    if head_task.name != task.name:
        return None
    if task.name not in ("classification", "tagging"):
        return np.arange(task.output_count) if head_task.output_count == task.output_count else None
    for normalize in (_format_label, lambda label: _format_label(label).casefold().removeprefix("label_")):
        indices = {normalize(label): i for i, label in enumerate(head_task.classes.tolist())}
        matches = [indices.get(normalize(label)) for label in task.classes.tolist()]
        if None not in matches and len(set(matches)) == len(matches):
            return np.array(matches)
    return None


def sort_outputs(network: Network, task: Any) -> Any:
    """Permute the head so that any classes are sorted, as scikit-learn expects, and return the task for it."""
    if not hasattr(task, "classes"):
        return task
    order = np.argsort(task.classes, kind="stable")
    network.select_outputs(order)
    return replace(task, classes=task.classes[order])


def _format_label(label: Any) -> str:
    return str(label.value if isinstance(label, Enum) else label)
