"""Resolving a model's files and computing their content digest."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from skctx._utils.paths import make_absolute
from skctx._utils.temporary import create_scratch_directory
from skctx.models import model_files
from skctx.models.elmo import files as elmo_files
from skctx.models.hub import download_snapshot
from skctx.models.model_files import list_model_files


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    """A model's files, in a directory or in memory. Two checkpoints are equal if their content is."""

    name: str  # the `model` argument
    source: Path | dict[str, bytes]
    files: tuple[str, ...]
    digest: str
    commit: str | None = None  # on the hub

    @classmethod
    def from_contents(cls, name: str, contents: dict[str, bytes]) -> "Checkpoint":
        """An in-memory checkpoint, pickled with its files."""
        digests = {file: hashlib.sha256(content).hexdigest() for file, content in contents.items()}
        return cls(name, contents, tuple(sorted(contents)), _combine_digests(digests))

    def __repr__(self) -> str:
        return f"<Checkpoint {self.digest[:8]} of {self.name}>"

    def __sklearn_clone__(self) -> "Checkpoint":
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    @property
    def is_elmo(self) -> bool:
        return "config.json" not in self.files

    def read(self, name: str) -> bytes:
        return (self.source / name).read_bytes() if isinstance(self.source, Path) else self.source[name]

    @contextmanager
    def open_directory(self, *, weights: bool = True) -> Iterator[Path]:
        """A directory with the files, for libraries that require paths."""
        if isinstance(self.source, Path):
            self.verify()
            yield self.source
            self.verify()  # detects files replaced during the read
        else:
            with create_scratch_directory() as directory:
                self._copy_files(
                    Path(directory), [name for name in self.files if weights or not model_files.is_weight_file(name)]
                )
                yield Path(directory)

    def verify(self) -> None:
        """Raise if the files no longer match `digest`."""
        if isinstance(self.source, Path) and _hash_files(self.source, list_model_files(self.source)) != self.digest:
            raise ValueError(
                f"The files of {self.name!r} have changed since they were pinned. Restore them, or call fit again."
            )

    def matches(self, digest: str) -> bool:
        """Whether a pinned `digest`, of either format, matches these files."""
        if digest == self.digest or not isinstance(self.source, Path):
            return digest == self.digest
        files = tuple(
            name for name in self.files if any(fnmatch(name, pattern) for pattern in model_files.FORMAT1_PATTERNS)
        )
        return digest == _hash_files(self.source, files)

    def update_config(self, changes: dict[str, Any]) -> "Checkpoint":
        """A copy in memory, with `changes` made to its config.json."""
        config = json.dumps(read_json(self, "config.json") | changes, indent=2).encode()
        contents = {name: self.read(name) for name in self.files}
        return Checkpoint.from_contents(self.name, contents | {"config.json": config})

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Copy the files to `directory`. Raise if it contains another model's files."""
        self.verify()
        target = make_absolute(directory)
        existing = (
            path.relative_to(target).as_posix() for pattern in model_files.PATTERNS for path in target.glob(pattern)
        )
        for name in {*existing, *list_model_files(target), *(name for name in self.files if (target / name).exists())}:
            if name not in self.files or (target / name).read_bytes() != self.read(name):
                raise FileExistsError(
                    f"{str(target)!r} holds another model's {name}. Choose another directory, or delete that one."
                )
        self._copy_files(target, [name for name in self.files if not (target / name).exists()])

    def _copy_files(self, target: Path, names: Sequence[str]) -> None:
        """Atomic per file, with config.json last, so an interrupted copy can be retried."""
        for name in sorted(names, key=lambda name: (name == "config.json", name.endswith(".json"))):
            path = target / name
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.part")  # all ranks may save to one directory
            try:
                partial.write_bytes(self.read(name))
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)


def read_json(checkpoint: Checkpoint, name: str) -> Any:
    """A JSON file of the checkpoint, or {} if it is absent."""
    if name not in checkpoint.files:
        return {}
    try:
        return json.loads(checkpoint.read(name))
    except ValueError as error:
        raise ValueError(f"{name} of {checkpoint.name!r} is not valid JSON ({error}). Restore the file.") from None


def resolve_checkpoint(model: Any, revision: str | None = None, *, is_pinned: bool = False) -> Checkpoint:
    """Resolve `model`. A directory is read on every call, and a hub name once per process.

    With `is_pinned`, the caller compares the digest with the fitted one, so layout checks are skipped.
    """
    if isinstance(model, Checkpoint):
        return model
    if not isinstance(model, str | os.PathLike) or model == "":
        raise TypeError(f"model={model!r:.80} must be a name on the Hugging Face Hub, a directory, or an encoder_.")
    name = os.fspath(model)
    path = make_absolute(name)
    if path.is_dir():
        return _read_directory(name, path, is_pinned)
    if name in elmo_files.RELEASES:
        return _read_directory(name, elmo_files.fetch_release(name), is_pinned)
    if isinstance(model, str) and not path.exists() and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        return _read_hub(name, revision, is_pinned)
    raise FileNotFoundError(
        f"model={name!r} is not a directory. Pass a directory with config.json, "
        "or a name on the Hugging Face Hub such as 'google-bert/bert-base-uncased'."
    )


@cache
def _read_hub(name: str, revision: str | None, is_pinned: bool) -> Checkpoint:
    directory = download_snapshot(name, revision, is_pinned=is_pinned)
    return _read_directory(name, directory, is_pinned, commit=directory.name)


def _read_directory(name: str, directory: Path, is_pinned: bool, commit: str | None = None) -> Checkpoint:
    if not is_pinned:
        model_files.check_layout(name, directory)
    files = list_model_files(directory)
    if not files:
        raise FileNotFoundError(
            f"model={name!r} has no config.json, nor one ELMo options file (JSON) beside one weights file (HDF5). "
            "Pass a save_pretrained directory."
        )
    if "config.json" in files and not model_files.has_weights(files):
        raise FileNotFoundError(
            f"model={name!r} has no model.safetensors or pytorch_model.bin. Pass a save_pretrained directory."
        )
    return Checkpoint(name, directory, files, _hash_files(directory, files), commit)


def _hash_files(directory: Path, files: tuple[str, ...]) -> str:
    digests = {}
    for name in files:
        stat = (directory / name).stat()
        digests[name] = _hash_file(directory / name, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return _combine_digests(digests)


def _combine_digests(digests: dict[str, str]) -> str:
    return hashlib.sha256("".join(f"{name}\0{digests[name]}\0" for name in sorted(digests)).encode()).hexdigest()


@lru_cache(maxsize=4096)
def _hash_file(path: Path, version: tuple[int, ...]) -> str:
    """A file's SHA-256. `version` invalidates the cache when the file changes."""
    blob = path.resolve()
    if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
        return blob.name  # the hub names large files by their SHA-256
    with blob.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
