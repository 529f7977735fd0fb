"""Downloading a model from the Hugging Face Hub, with fallback to the local cache."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors, snapshot_download, try_to_load_from_cache
from tqdm.auto import tqdm

from skctx._utils.progress import get_bar_options
from skctx.models.model_files import DOWNLOAD_PATTERNS, has_weights, select_pickled_weights

TIMEOUT = 10.0  # seconds; snapshot_download has no timeout
_MAX_POLL_SECONDS = 2**31 // 1000  # httpcore2 2.19 raises OverflowError for a longer timeout


def download_snapshot(name: str, revision: str | None, *, is_pinned: bool = False) -> Path:
    """The snapshot directory, named after the commit.

    With `is_pinned`, the caller compares the files with a digest, so an offline copy needs no other check.
    """

    class ProgressBar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs.pop("name", None)
            super().__init__(*args, **kwargs | get_bar_options("auto"))

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_POLL_SECONDS)
    fetch = partial(snapshot_download, name, revision=revision, tqdm_class=ProgressBar)
    try:
        info = huggingface_hub.HfApi().model_info(name, revision=revision, timeout=TIMEOUT)
        filenames = [file.rfilename for file in info.siblings or ()]
        directory = Path(str(fetch(allow_patterns=[*DOWNLOAD_PATTERNS, *select_pickled_weights(filenames)])))
    except Exception as error:  # the client's HTTP library, and so the error type, varies by release
        try:
            directory = Path(str(fetch(allow_patterns=["config.json"], local_files_only=True)))
        except (OSError, errors.HFValidationError):
            raise OSError(f"model={name!r} {_describe_failure(error, revision)}") from None
        if not is_pinned and (missing := _find_uncached_files(name, directory)):
            raise OSError(
                f"model={name!r} cannot be downloaded ({type(error).__name__}), and the local copy may be incomplete: "
                f"{missing[0]} is not cached, nor known to be absent from the model. Use the model once with a "
                "network, or pass a complete directory as model."
            ) from None
        return directory
    for file in _find_uncached_files(name, directory):
        with suppress(Exception):  # the hub's cache records the absence, for later offline use
            huggingface_hub.HfApi().hf_hub_download(name, file, revision=directory.name, etag_timeout=TIMEOUT)
    return directory


def _find_uncached_files(name: str, directory: Path) -> Sequence[str]:
    """Files that affect results and are neither cached nor recorded as absent."""
    if (directory.parents[1] / "trees" / f"{directory.name}.json").exists():  # the list of the commit's files
        with suppress(OSError):
            snapshot_download(name, revision=directory.name, allow_patterns=DOWNLOAD_PATTERNS, local_files_only=True)
            return []
    files = ["modules.json", "tokenizer_config.json"]
    if (directory / "modules.json").exists():
        files += ["sentence_bert_config.json", "config_sentence_transformers.json"]
    if not has_weights([path.name for path in directory.iterdir()]):
        files.append("model.safetensors")
    return [file for file in files if try_to_load_from_cache(name, file, revision=directory.name) is None]


def _describe_failure(error: Exception, revision: str | None) -> str:
    if isinstance(error, errors.RevisionNotFoundError):
        return f"has no revision {revision!r}. Give one of its branches, tags or commits."
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
        return (
            "is neither a directory nor a model that you can read on the Hugging Face Hub. Check the spelling "
            "of the name (owner/name, as in google-bert/bert-base-uncased) and revision. "
            "For a private or gated model, run `hf auth login` first."
        )
    reason = str(error).partition("\n")[0]
    return (
        f"is not on this machine and could not be downloaded ({type(error).__name__}: {reason}). Check the "
        "network, or call save_pretrained(directory) where the model is present and pass that directory as model."
    )
