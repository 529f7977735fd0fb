"""Resolving relative paths consistently in joblib workers and their parent."""

import multiprocessing
import os
from contextlib import suppress
from pathlib import Path


def is_joblib_worker() -> bool:
    return multiprocessing.current_process().name.startswith("LokyProcess")


def make_absolute(path: str | os.PathLike[str]) -> Path:
    """Use the parent's working directory: a reused joblib worker's may be stale."""
    expanded, parent = Path(path).expanduser(), multiprocessing.parent_process()
    if parent and is_joblib_worker() and not expanded.is_absolute():
        import psutil

        with suppress(psutil.Error):
            return Path(psutil.Process(parent.pid).cwd()) / expanded
    return expanded.absolute()
