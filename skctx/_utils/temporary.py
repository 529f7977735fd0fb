"""Temporary cache and scratch directories. Those of a killed process are removed by the next run."""

import atexit
import hmac
import multiprocessing
import os
import shutil
import stat
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

_RUN_PREFIX = "skctx-run-"
_SCRATCH_PREFIX = "skctx-scratch-"


def get_temporary_cache_directory(create: bool) -> Path | None:
    """The directory shared with this run's workers, or None if absent or not private."""
    directory = _get_run_path()
    if create and not _is_private(directory):
        _remove_stale_directories()
        # A worker may exit before the run ends, so its parent is the owner.
        owner = multiprocessing.parent_process() or multiprocessing.current_process()
        with suppress(OSError):
            directory.mkdir(mode=0o700)
            (directory / f"owner-{owner.pid}").touch()
    return directory if _is_private(directory) else None


def create_scratch_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix=f"{_SCRATCH_PREFIX}{os.getpid()}-")


def _get_run_path() -> Path:
    # Workers inherit the authkey under loky, fork and spawn, so they derive the same path.
    return _derive_run_path(tempfile.gettempdir(), bytes(multiprocessing.current_process().authkey))


@cache
def _derive_run_path(root: str, key: bytes) -> Path:
    return Path(root, f"{_RUN_PREFIX}{hmac.new(key, b'skctx cache', 'sha256').hexdigest()[:24]}")


def _is_private(directory: Path) -> bool:
    try:
        status = directory.lstat()
    except OSError:
        return False
    private = os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o077)
    return private and stat.S_ISDIR(status.st_mode)


def _remove_stale_directories() -> None:
    root = Path(tempfile.gettempdir())
    owners = [(marker.parent, marker.name.removeprefix("owner-")) for marker in root.glob(f"{_RUN_PREFIX}*/owner-*")]
    owners += [(directory, directory.name.split("-")[2]) for directory in root.glob(f"{_SCRATCH_PREFIX}*")]
    for directory, pid in owners:
        import psutil

        if _is_private(directory) and pid.isdecimal() and not psutil.pid_exists(int(pid)):
            shutil.rmtree(directory, ignore_errors=True)


def _clean_up(pid: int) -> None:
    """Only the root process removes the directory: other workers may still use it."""
    if os.getpid() == pid and multiprocessing.parent_process() is None:
        with suppress(OSError):
            if _is_private(_get_run_path()):
                shutil.rmtree(_get_run_path(), ignore_errors=True)
            _remove_stale_directories()


def register_cleanup() -> None:
    """Call this on import, because the root process may leave all encoding to its workers."""
    atexit.register(_clean_up, os.getpid())
