"""A segment: an immutable file with the keys of some rows and their arrays for one layer.

The file is the header's length (8 bytes, little-endian), the header, and the arrays. The header is JSON, and gives each
array's dtype, shape, offset after the header and XXH3 checksum. The file's name ends with its size and with the
checksum of its layer's name and its header, so the name identifies the content.
"""

import json
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, cached
from xxhash import xxh3_64_hexdigest

from skctx._utils.ragged import Ragged
from skctx.store.keys import KeyIndex

MEMORY_BYTES = 2**28  # the most that the process keeps of verified arrays and keys
_ENTRY_BYTES = 4096  # the Python objects of one entry in that memory, generously
_MAX_HEADER_BYTES = 2**16
_OFFSETS = "/offsets"  # the suffix of the second array of a Ragged part

memory_cache: LRUCache[Any, Any] = LRUCache(MEMORY_BYTES, getsizeof=lambda entry: _ENTRY_BYTES + entry.nbytes)
_memory_lock = threading.Lock()


class Segment(NamedTuple):
    keys: np.ndarray
    keys_checksum: str  # equal for the layers of one write, which then share one index
    parts: frozenset[str]
    read_part: Callable[[str], Any]  # returns an array or a Ragged with a row per key, or raises OSError

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes


def write_segment(directory: Path, layer_name: str, keys: np.ndarray, parts: dict[str, Any]) -> None:
    """The caller holds the directory's write lock. There is no fsync, since the checksums detect a torn file."""
    arrays = {"keys": keys}
    for part, values in parts.items():
        is_ragged = isinstance(values, Ragged)
        arrays |= {part: values.values, part + _OFFSETS: values.offsets} if is_ragged else {part: values}
    entries, offset = {}, 0
    for name, array in arrays.items():
        arrays[name] = array = np.ascontiguousarray(array)
        entries[name] = array.dtype.str, array.shape, offset, xxh3_64_hexdigest(array.data)
        offset += array.nbytes
    header = json.dumps(entries).encode()
    partial = directory / ".skctx-segment.part"  # one name, so the next write replaces that of a killed process
    partial.unlink(missing_ok=True)
    try:
        # Vectors can reveal their texts, so only the owner may read them.
        with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.writelines([len(header).to_bytes(8, "little"), header, *(array.data for array in arrays.values())])
        size = 8 + len(header) + offset
        partial.replace(directory / f"{layer_name}-{size}-{_compute_checksum(layer_name, header)}.segment")
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


@cached(memory_cache, key=lambda directory, name: (directory, name), lock=_memory_lock)
def open_segment(directory: Path, name: str) -> Segment:
    """Raises OSError if the file is absent or damaged."""
    path, (layer_name, _, checksum) = directory / name, name.removesuffix(".segment").rsplit("-", 2)
    with path.open("rb") as file:
        header = file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES))
    if _compute_checksum(layer_name, header) != checksum:
        raise _remove_damaged(path)
    entries = {
        array_name: (path, dtype, tuple(shape), 8 + len(header) + offset, array_checksum)
        for array_name, (dtype, shape, offset, array_checksum) in json.loads(header).items()
    }

    def read_part(part: str) -> Any:
        values = _read_array(*entries[part])
        return Ragged(values, _read_array(*entries[part + _OFFSETS])) if part + _OFFSETS in entries else values

    parts = frozenset(name for name in entries if name != "keys" and not name.endswith(_OFFSETS))
    return Segment(read_part("keys"), entries["keys"][-1], parts, read_part)


@cached(LRUCache(8), key=lambda segments: tuple(segment.keys_checksum for segment in segments), lock=_memory_lock)
def index_segments(segments: Sequence[Segment]) -> KeyIndex:
    return KeyIndex(np.concatenate([segment.keys for segment in segments]))


@cached(memory_cache, key=lambda *entry: entry, lock=_memory_lock)
def _read_array(path: Path, dtype: str, shape: tuple[int, ...], offset: int, checksum: str) -> np.ndarray:
    """The file is read, not mapped: a mapped file that is truncated kills the process with SIGBUS."""
    array = np.empty(shape, dtype)
    with path.open("rb") as file:
        file.seek(offset)
        is_complete = file.readinto(array.data) == array.nbytes
    if not is_complete or xxh3_64_hexdigest(array.data) != checksum:
        raise _remove_damaged(path)
    array.flags.writeable = False
    return array


def _compute_checksum(layer_name: str, header: bytes) -> str:
    return xxh3_64_hexdigest(layer_name.encode() + header)


def _remove_damaged(path: Path) -> OSError:
    with suppress(OSError):
        path.unlink()
    return OSError(f"{path} does not match its checksum")
