"""The features of one namespace in a cache directory. Any failure is a miss or a skipped write, never an error."""

import math
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from skctx._utils.batching import split_batches
from skctx._utils.ragged import compute_offsets, concatenate_rows
from skctx.store import capacity, format1, locks
from skctx.store.keys import KeyIndex
from skctx.store.segment import Segment, index_segments, open_segment, write_segment

Features = dict[tuple[int, str], Any]  # (layer, part) -> an array or a Ragged, with one row per key

_READ_BYTES = 2**26  # the most features in one block of hits
# Eight segments of a size class are merged, up to this size. So a layer has about 32 smaller files at most.
_MERGE_COUNT, _MERGED_BYTES = 8, 2**22
_SMALL_ROW_COUNT = 256


class Selection(NamedTuple):
    layers: tuple[int, ...]  # ascending
    parts: tuple[str, ...]


class Store:
    def __init__(self, directory: Path, namespace: str, megabytes: float, dim: int) -> None:
        """`dim` is the width of a vector, which format 1 does not record."""
        self.directory, self.namespace, self._megabytes, self._dim = directory, namespace, megabytes, dim

    def read(self, keys: np.ndarray, selection: Selection, sizes: Any) -> Iterator[tuple[np.ndarray, Features]]:
        """Blocks of the keys that have all of `selection`: their indices, and copies of their features.

        `sizes` estimates the bytes of each key's features.
        """
        files, query, segments = self._list_files(), KeyIndex(keys), []
        for layer_name in map(self._get_layer_name, selection.layers):
            with suppress(OSError, ValueError):  # marks the layer as recently used
                os.utime(self.directory / min(files[layer_name]))
            segments.append(self._open_segments(files[layer_name], selection.parts, keys))
        # Each is (layers, keys).
        segment_ids, row_indices = np.stack([_locate_keys(query, candidates) for candidates in segments], axis=1)
        if not len(hits := np.flatnonzero((segment_ids >= 0).all(0))):
            return

        # A block normally has one segment per layer. If the layers were written separately, it spans many.
        hits = hits[np.lexsort(segment_ids[::-1].take(hits, axis=1).astype(np.uint16))]  # 16 bits allow a radix sort
        boundaries = np.flatnonzero(np.diff(segment_ids.take(hits, axis=1)).any(0)) + 1
        for group in np.split(hits, boundaries) if len(boundaries) < sum(map(len, segments)) else [hits]:
            for block in (group[part] for part in split_batches(sizes[group], _READ_BYTES)):
                try:
                    features = {
                        (layer, part): _gather_rows(segments[i], segment_ids[i][block], row_indices[i][block], part)
                        for i, layer in enumerate(selection.layers)
                        for part in selection.parts
                    }
                except OSError:
                    continue
                yield block, features

    def contains(self, keys: np.ndarray) -> np.ndarray:
        """Whether each key has any part in any layer."""
        files = self._list_files()
        names = [name for layer_name in files if layer_name.startswith(self.namespace) for name in files[layer_name]]
        return _locate_keys(KeyIndex(keys), self._open_segments(names, (), keys))[0] >= 0

    def has_capacity(self, layers: Collection[int], byte_count: float) -> bool:
        """Whether `byte_count` could be added to `layers` if every other layer were evicted."""
        files = capacity.list_files(self.directory)
        excess, evictable = self._compute_excess(files, layers, byte_count)
        return excess <= capacity.count_bytes(files, evictable)

    def write(self, keys: np.ndarray, features: Features, protected_layers: Collection[int]) -> None:
        """Store `features`, unless that would require evicting their own layers or `protected_layers`."""
        layers: dict[int, dict[str, Any]] = defaultdict(dict)
        for (layer, part), values in features.items():
            layers[layer][part] = values
        byte_count = sum(values.nbytes for values in features.values()) + keys.nbytes * len(layers)
        with ExitStack() as stack, suppress(OSError):
            if not locks.acquire_lock(self.directory, "write", stack, locks.WRITE_TIMEOUT):
                return
            files = capacity.list_files(self.directory)
            excess, evictable = self._compute_excess(files, {*layers, *protected_layers}, byte_count)
            if excess > capacity.count_bytes(files, evictable):
                return
            if excess <= 0 or capacity.evict_layers(self.directory, files, evictable, excess):
                for layer, parts in layers.items():
                    layer_name = self._get_layer_name(layer)
                    write_segment(self.directory, layer_name, keys, parts)
                    self._merge_segments(layer_name, files[layer_name], parts)

    def _merge_segments(self, layer_name: str, sizes: dict[str, int], parts: Collection[str]) -> None:
        """Merge the small segments that have exactly `parts`, in each size class that has enough of them."""
        size_classes = defaultdict(list)
        for name, size in sizes.items():
            if size < _MERGED_BYTES and name.endswith(".segment"):
                size_classes[min(3, int(math.log(_MERGED_BYTES / size, _MERGE_COUNT)))].append(name)
        for names in (names for names in size_classes.values() if len(names) >= _MERGE_COUNT):
            opened = {name: open_segment(self.directory, name) for name in names}
            segments = {name: segment for name, segment in opened.items() if segment.parts == set(parts)}
            if len(segments) >= _MERGE_COUNT:
                readers = [segment.read_part for segment in segments.values()]
                merged = {part: concatenate_rows([read(part) for read in readers]) for part in ("keys", *parts)}
                write_segment(self.directory, layer_name, merged.pop("keys"), merged)
                for name in segments:
                    capacity.remove_file(self.directory / name)

    def _list_files(self) -> capacity.LayerFiles:
        """The directory's files, after the migration of this namespace's format-1 files where that is possible."""
        files = capacity.list_files(self.directory)
        old_layers = [name for name in files if name.startswith(self.namespace) and f"{name}.sqlite" in files[name]]
        with ExitStack() as stack, suppress(OSError):
            if old_layers and locks.acquire_lock(self.directory, "write", stack):
                for layer_name in old_layers:
                    for keys, parts in format1.read_blocks(self.directory / f"{layer_name}.sqlite", self._dim):
                        write_segment(self.directory, layer_name, keys, parts)
                    capacity.remove_file(self.directory / f"{layer_name}.sqlite")
        return capacity.list_files(self.directory) if old_layers else files

    def _open_segments(self, names: Collection[str], parts: Collection[str], keys: np.ndarray) -> list[Segment]:
        """The segments that have `parts`. A format-1 file that was not migrated gives its records for `keys`."""
        segments = []
        for name in names:
            with suppress(OSError):
                if name.endswith(".segment"):
                    segments.append(open_segment(self.directory, name))
                    continue
                for found, arrays in format1.read_blocks(self.directory / name, self._dim, keys):
                    segments.append(Segment(found, xxh3_64_hexdigest(found), frozenset(arrays), arrays.__getitem__))
        distinct = {segment.keys_checksum: segment for segment in segments if segment.parts.issuperset(parts)}
        return [distinct[checksum] for checksum in sorted(distinct)]

    def _compute_excess(self, files: Any, layers: Collection[int], byte_count: float) -> tuple[float, set[str]]:
        """The bytes to evict before adding `byte_count` to `layers`, and the names of the other layers."""
        excess = capacity.compute_excess(self.directory, self._megabytes, files, len(layers), byte_count)
        return excess, set(files) - set(map(self._get_layer_name, layers))

    def _get_layer_name(self, layer: int) -> str:
        return f"{self.namespace}-layer{layer}"


def _locate_keys(query: KeyIndex, segments: Sequence[Segment]) -> np.ndarray:
    """(2, keys): the index of a segment that has each key, or -1, and the key's row in it."""
    locations, lengths = np.full((2, len(query)), -1), np.array([len(segment.keys) for segment in segments])
    # Small segments change with every small write, so the large ones have a separate index, which stays cached.
    for ids in filter(len, map(np.flatnonzero, (lengths < _SMALL_ROW_COUNT, lengths >= _SMALL_ROW_COUNT))):
        key_indices, positions = query.intersect(index_segments([segments[i] for i in ids.tolist()]))
        offsets = compute_offsets(lengths[ids])
        found = offsets.searchsorted(positions, "right") - 1
        locations[0][key_indices], locations[1][key_indices] = ids[found], positions - offsets[found]
    return locations


def _gather_rows(segments: Sequence[Segment], segment_ids: np.ndarray, row_indices: np.ndarray, part: str) -> Any:
    if (segment_ids == segment_ids[0]).all():
        values = segments[segment_ids[0]].read_part(part)
        return values.take(row_indices, axis=0) if isinstance(values, np.ndarray) else values[row_indices]
    blocks = [segments[i].read_part(part)[row_indices[segment_ids == i]] for i in np.unique(segment_ids)]
    return concatenate_rows(blocks)[segment_ids.argsort(kind="stable").argsort()]
