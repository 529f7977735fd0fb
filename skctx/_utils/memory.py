"""Two adjustments to glibc's allocator. docs/architecture.md has the measurements behind them."""

import ctypes
import platform
from collections.abc import Hashable

MAX_REUSED_BYTES = 2**25  # glibc's limit: it maps each larger block anew
_MAX_FREE_BYTES = 2**28  # at the top of the heap
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_IS_GLIBC = platform.libc_ver()[0] == "glibc"
_SHAPES_PER_TRIM = 16  # the batch after a trim is slower, because it faults its memory in again
_seen_shapes: set[Hashable] = set()


def keep_freed_memory() -> None:
    """Let the next batch reuse freed activations, instead of faulting their pages in again."""
    if _IS_GLIBC:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, MAX_REUSED_BYTES)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, _MAX_FREE_BYTES)


def trim_memory(shape: Hashable) -> None:
    """Call this after each batch on oneDNN, whose record of each new shape fragments the heap."""
    if shape not in _seen_shapes:
        _seen_shapes.add(shape)
        if len(_seen_shapes) % _SHAPES_PER_TRIM == 0:
            release_freed_memory()


def release_freed_memory() -> None:
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
