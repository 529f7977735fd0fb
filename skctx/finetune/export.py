"""Saving a trained model as a Checkpoint in memory."""

import copy
import shutil
import tempfile
from pathlib import Path
from typing import Any

from skctx._utils.memory import release_freed_memory
from skctx._utils.temporary import create_scratch_directory
from skctx.models import averaging
from skctx.models.checkpoint import Checkpoint
from skctx.models.loading import silence_transformers
from skctx.models.lora import compute_merged_weights

# The prefixes of the files that training invalidates. A digit begins a sentence-transformers module.
_REPLACED_FILES = ("config.json", "model", "pytorch_model", "modules.json", "config_sentence_transformers.json")


def read_unchanged_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Call this before training, during which the checkpoint's directory may be removed."""
    if checkpoint.is_elmo:
        files = {"options.json": checkpoint.read(checkpoint.files[0])}
    else:
        names = (name for name in checkpoint.files if not (name.startswith(_REPLACED_FILES) or name[0].isdigit()))
        files = {name: checkpoint.read(name) for name in names}
    checkpoint.verify()
    return files


def check_disk_space(model: Any) -> None:
    """Call this before training, whose result would be lost if `export_model` found the disk full."""
    required_bytes, directory = sum(parameter.nbytes for parameter in model.parameters()), tempfile.gettempdir()
    if shutil.disk_usage(directory).free < required_bytes:
        raise OSError(
            f"The tuned model is written to {directory}, which lacks the {required_bytes / 2**20:,.0f} MB for it. "
            "Free some space, or set TMPDIR to another directory."
        )


def export_model(model: Any, source: Checkpoint, files: dict[str, bytes], config: dict[str, Any]) -> Checkpoint:
    """A checkpoint of `files` and of `model`, which was loaded from `source`, with `config` merged into its own."""
    name = source.name if source.name.startswith("tuned ") else f"tuned {source.name}"
    if source.is_elmo:
        return Checkpoint.from_contents(name, files | {"weights.hdf5": model.serialize_weights()})
    release_freed_memory()  # the copies below cannot reuse the fragments that training left
    weights = compute_merged_weights(model)
    if config.get(averaging.CONFIG_KEY):
        weights = averaging.append_averaging_block(model, weights)
        config = config | {"num_hidden_layers": model.config.num_hidden_layers + 1}
    model.should_save_on_this_rank = lambda is_main_process: True  # under torchrun, transformers saves only on rank 0
    with create_scratch_directory() as directory, silence_transformers():
        model.save_pretrained(directory, state_dict=weights)
        del weights
        release_freed_memory()
        saved_config = copy.deepcopy(model.config)  # the model may continue to train
        saved_config.update(config | {"use_cache": model.can_generate()})
        saved_config.save_pretrained(directory)
        return Checkpoint.from_contents(name, files | {p.name: p.read_bytes() for p in Path(directory).iterdir()})
