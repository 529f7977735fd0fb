"""The files of a cache directory, and the bound on their size."""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import psutil

# The layer's name, then the size of a segment. A file of format 1 has no size in its name.
_FILE_NAME = re.compile(r"([0-9a-f]{32}-layer\d+)(?:-(\d+)-[0-9a-f]{16}\.segment|\.sqlite)")
_match_file_name = lru_cache(2**14)(_FILE_NAME.fullmatch)
_OVERHEAD_FACTOR, _OVERHEAD_BYTES = 1.02, 4096  # keys, and a header per layer

LayerFiles = dict[str, dict[str, int]]  # layer name -> file name -> size


def list_files(directory: Path) -> LayerFiles:
    """The cache's files. Any other file in `directory` is ignored."""
    files: LayerFiles = defaultdict(dict)
    with suppress(OSError):
        for match in filter(None, map(_match_file_name, os.listdir(directory))):  # noqa: PTH208
            layer_name, size = match.groups()
            files[layer_name][match[0]] = int(size or (directory / match[0]).stat().st_size)
    return files


def compute_excess(directory: Path, megabytes: float, files: LayerFiles, layer_count: int, byte_count: float) -> float:
    """The bytes by which `files` would exceed the bound if `byte_count` were added to `layer_count` layers."""
    used = count_bytes(files, files)
    try:
        bound = min(megabytes * 2**20, (shutil.disk_usage(directory).free + used) / 2)
    except OSError:
        bound = 0
    if _is_in_memory(directory):
        bound = min(bound, (psutil.virtual_memory().available + used) / 4)
    return used + byte_count * _OVERHEAD_FACTOR + layer_count * _OVERHEAD_BYTES - bound


def count_bytes(files: LayerFiles, layer_names: Collection[str]) -> int:
    return sum(sum(files[name].values()) for name in layer_names)


def evict_layers(directory: Path, files: LayerFiles, layer_names: Collection[str], byte_count: float) -> bool:
    """Remove whole layers of `layer_names`, least recently used first, and return whether `byte_count` was freed."""

    def get_last_use(layer_name: str) -> int:
        with suppress(OSError):
            return max((directory / name).stat().st_mtime_ns for name in files[layer_name])
        return 0

    for layer_name in sorted(layer_names, key=get_last_use):
        if byte_count > 0:
            byte_count -= sum(size for name, size in files[layer_name].items() if remove_file(directory / name))
    return byte_count <= 0


def remove_file(path: Path) -> bool:
    with suppress(OSError):
        path.unlink()
        path.with_name(f"{path.name}-journal").unlink(missing_ok=True)  # SQLite's, in format 1
        return True
    return False


@lru_cache(maxsize=64)
def _is_in_memory(directory: Path) -> bool:
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    directory = directory.resolve()
    return next((types[path] for path in (directory, *directory.parents) if path in types), "") in ("tmpfs", "ramfs")
