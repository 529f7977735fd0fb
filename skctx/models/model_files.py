"""Listing the files that determine a model's output, and rejecting unsupported layouts."""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from skctx.models.elmo import files as elmo_files

# The digests in pickles of format 1 cover only these files.
FORMAT1_PATTERNS = (
    "config.json", "generation_config.json", "model.safetensors", "model-*.safetensors", "model.safetensors.index.json",
    # The tokenizer.
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.txt",
    "vocab.json", "merges.txt", "spiece.model", "spm.model", "sentencepiece.bpe.model", "tokenizer.model",
    # The modules of sentence-transformers.
    "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json",
    "[0-9]_*/config.json", "[0-9]_*/model.safetensors",
)  # fmt: skip
PATTERNS = (*FORMAT1_PATTERNS, "sentencepiece.model", "sentence_*_config.json")
DOWNLOAD_PATTERNS = [*PATTERNS, "model.safetensors-*.safetensors", "adapter_config.json", "router_config.json"]
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# These declare remote code that transformers has ported.
_PORTED_FAMILIES = ("eurobert", "gte", "jina_embeddings_v3", "nomic_bert")


def list_model_files(directory: Path) -> tuple[str, ...]:
    """Paths relative to `directory`. Empty if it holds no model."""
    if not (directory / "config.json").exists():
        return elmo_files.find_files(directory)

    def find_files(*patterns: str) -> set[str]:
        return {path.relative_to(directory).as_posix() for pattern in patterns for path in directory.glob(pattern)}

    files = find_files(*PATTERNS)
    files.update(select_pickled_weights(files | find_files("pytorch_model*", "[0-9]_*/pytorch_model.bin")))
    for index in files & {"model.safetensors.index.json", "pytorch_model.bin.index.json"}:
        shards = set(_read_config(directory / index).get("weight_map", {}).values())
        if missing := sorted(name for name in shards if Path(name).name != name or not (directory / name).is_file()):
            if "model.safetensors" in files:  # transformers then ignores the index
                continue
            raise FileNotFoundError(f"{directory / index} names the shard {missing[0]!r}, which is missing.")
        files |= shards
    return tuple(sorted(files))


def select_pickled_weights(files: Collection[str]) -> list[str]:
    """PyTorch pickle files in directories without safetensors."""
    paths = [PurePosixPath(file) for file in files]
    has_safetensors = {path.parent for path in paths if path.name in _WEIGHT_FILES[:2]}
    return [
        str(path)
        for path in paths
        if path.match("pytorch_model*.bin*")
        and path.parent not in has_safetensors
        and (len(path.parts) == 1 or path.parts[0][0].isdigit())
    ]


def has_weights(files: Collection[str]) -> bool:
    return any(name in files for name in _WEIGHT_FILES)


def is_weight_file(name: str) -> bool:
    return name.endswith((".safetensors", ".bin")) or name in _WEIGHT_FILES


def check_layout(name: str, directory: Path) -> None:
    """Raise if `directory` holds a model that transformers' built-in classes would not reproduce."""
    if (directory / "adapter_config.json").exists():
        raise ValueError(
            f"model={name!r} is a PEFT adapter. Load it with peft, call merge_and_unload(), save it with its "
            "tokenizer, and pass that directory."
        )
    modules = _read_config(directory / "modules.json") or [{}]
    type_, path = modules[0].get("type", "Transformer").rpartition(".")[2], modules[0].get("path", "")
    if type_ != "Transformer" and not (directory / "config.json").exists():
        raise ValueError(
            f"model={name!r} is a sentence-transformers model that starts with a {type_} module. skctx needs one "
            "that starts with a Transformer. Choose another model, or pass the subdirectory of a transformer."
        )
    if path and not (directory / "config.json").exists():
        raise ValueError(
            f"model={name!r} has the old sentence-transformers layout, with its transformer in {path}/. Load it with "
            "SentenceTransformer, call save(directory), and pass that directory."
        )
    config = _read_config(directory / "config.json")
    for file in () if config.get("model_type") in _PORTED_FAMILIES else ("config.json", "tokenizer_config.json"):
        if overrides := _read_config(directory / file).get("auto_map"):
            raise ValueError(
                f"model={name!r} declares its own code in the auto_map of {file} ({overrides!r:.120}), and skctx never "
                "runs it. If transformers' built-in classes are equivalent, remove auto_map from a copy."
            )


def _read_config(path: Path) -> Any:
    """{} for a file that is absent or invalid. Later readers report invalid files."""
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return {}
