"""The saved state from which an interrupted fit resumes: one file per fit, named by a digest of its inputs."""

import hashlib
import io
import json
import os
import time
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock
import torch

from skctx._utils.paths import make_absolute
from skctx.training.distributed import ProcessGroup

SAVE_SECONDS = 300.0  # between two saves within an epoch
_STATE_VERSION = 3  # increment it when the state, or the training that continues from it, changes


def compute_fit_digest(*inputs: Any) -> bytes:
    """A digest of nested lists, arrays and scalars, which is equal in every process."""
    digest = hashlib.sha256()
    for value in (_STATE_VERSION, *inputs):
        digest.update(json.dumps(value, default=lambda v: v.tolist() if hasattr(v, "tolist") else repr(v)).encode())
        digest.update(b"\0")
    return digest.digest()


class CheckpointFile:
    """Only rank 0 reads and writes the file, so the ranks need no shared file system."""

    def __init__(self, directory: str | os.PathLike[str], digest: bytes, process_group: ProcessGroup) -> None:
        self._path, self._process_group = make_absolute(directory) / f"{digest.hex()[:32]}.pt", process_group
        self._lock = filelock.FileLock(self._path.with_suffix(".lock"))  # two processes may run the same fit
        self._save_time, self._state = time.monotonic(), self._read_state()

    @property
    def seed(self) -> int | None:
        """The seed of the fit that saved the state, if any did."""
        return self._state and self._state["seed"]

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._save_time >= SAVE_SECONDS

    def pop_state(self) -> dict[str, Any] | None:
        state, self._state = self._state, None
        return state

    def write_state(self, state: dict[str, Any]) -> None:
        """Replace the file atomically. A failure only warns, since training can continue."""
        self._save_time = time.monotonic()
        if self._process_group.rank:
            return
        partial_path = self._path.with_suffix(".part")
        try:
            with self._lock:
                try:
                    with open(partial_path, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                        torch.save(state, file)
                        file.flush()
                        os.fsync(file.fileno())
                    partial_path.replace(self._path)
                finally:
                    partial_path.unlink(missing_ok=True)
        except (OSError, RuntimeError) as error:  # torch.save reports a full disk as either
            warnings.warn(f"Training continues, but its state was not saved to {self._path}: {error}", stacklevel=2)

    def _read_state(self) -> Any:
        content = b"" if self._process_group.rank else self._read_file()
        if self._process_group.size > 1:
            (size,) = self._process_group.broadcast([len(content)])
            content = bytearray(content or int(size))
            self._process_group.broadcast_tensors([torch.frombuffer(content, dtype=torch.uint8)] if size else [])
        return torch.load(io.BytesIO(content), "cpu", weights_only=True) if content else None

    def _read_file(self) -> Any:
        """The file's bytes, which are empty if it is absent or damaged."""
        try:
            Path.mkdir(self._path.parent, 0o700, parents=True, exist_ok=True)
            with self._lock:
                content = self._path.read_bytes() if self._path.exists() else b""
        except OSError as error:
            raise OSError(
                f"checkpoint_directory={str(self._path.parent)!r} must be a writable directory: {error}"
            ) from None
        # torch.load does not verify the archive's checksums. A damaged header raises any of several errors.
        with suppress(Exception):
            if zipfile.ZipFile(io.BytesIO(content)).testzip() is None:
                return content
        if content:
            warnings.warn(f"{self._path} is damaged, so training starts from the beginning.", stacklevel=2)
        return b""
