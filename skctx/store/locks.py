"""The file locks through which processes share a cache directory. No process waits for one indefinitely."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import filelock
import numpy as np

WRITE_TIMEOUT = 30.0  # seconds, after which a write is skipped
_CLAIM_TIMEOUT = 60.0  # seconds, after which a process encodes the rows that another has claimed
_GROUP_COUNT = 32


def acquire_lock(directory: Path, name: str, stack: ExitStack, timeout: float = 0) -> bool | None:
    """Hold a lock until `stack` closes. False if another process holds it, None if the directory allows no locks."""
    try:
        stack.enter_context(filelock.FileLock(directory / "locks" / f"{name}.lock", timeout=timeout))
    except filelock.Timeout:
        return False
    except (OSError, NotImplementedError):
        return None
    return True


def claim_rows(directory: Path, namespace: str, keys: np.ndarray, costs: np.ndarray) -> Iterator[np.ndarray]:
    """Partition the indices of `keys` into claims whose `costs` sum to about 1. Each is locked until the next.

    Keys are locked in groups, so that concurrent processes encode different rows and then read each other's.
    """
    groups = (keys[:, 0] % _GROUP_COUNT).astype(np.int64)
    group_costs = np.bincount(groups, weights=costs)
    pending, deadline = np.flatnonzero(group_costs).tolist(), time.monotonic() + _CLAIM_TIMEOUT
    while pending:
        with ExitStack() as stack:
            is_claimed = np.zeros(len(group_costs), dtype=bool)
            for group in pending:
                is_locked = acquire_lock(directory, f"{namespace[:2]}-{group}", stack) is False
                is_claimed[group] = not is_locked or time.monotonic() > deadline
                if group_costs @ is_claimed >= 0.8:
                    break
            if is_claimed.any():
                yield np.flatnonzero(is_claimed[groups])
                pending, deadline = [g for g in pending if not is_claimed[g]], time.monotonic() + _CLAIM_TIMEOUT
            else:
                time.sleep(0.02)
