"""Rows of different lengths, held in one array."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Ragged:
    """Row i is values[offsets[i] : offsets[i + 1]]."""

    values: np.ndarray  # (value_count, ...)
    offsets: np.ndarray  # (row_count + 1,), from 0 to value_count

    @classmethod
    def from_lengths(cls, values: np.ndarray, lengths: Any) -> "Ragged":
        return cls(values, compute_offsets(lengths))

    @classmethod
    def from_rows(cls, rows: Sequence[Any], dtype: Any = np.int64) -> "Ragged":
        offsets = compute_offsets(list(map(len, rows)))
        return cls(np.fromiter(chain.from_iterable(rows), dtype, offsets[-1]), offsets)

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.values[start:stop] for start, stop in pairwise(self.offsets.tolist()))

    def __getitem__(self, row_indices: np.ndarray) -> "Ragged":
        return self.slice_rows(row_indices, 0, self.lengths[row_indices])

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.offsets.nbytes

    def get_row(self, index: int | np.integer) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def slice_rows(self, row_indices: np.ndarray, starts: Any, stops: np.ndarray) -> "Ragged":
        """Row k of the result is row `row_indices[k]`, from `starts[k]` to `stops[k]`."""
        lengths = stops - starts
        return Ragged.from_lengths(self.values[expand_ranges(self.offsets[row_indices] + starts, lengths)], lengths)

    def fill_empty(self, value: Any, where: Any = True) -> "Ragged":
        """A copy in which each empty row that the mask `where` selects holds `value`."""
        is_empty = (self.lengths == 0) & where
        return Ragged.from_lengths(np.insert(self.values, self.offsets[:-1][is_empty], value), self.lengths + is_empty)


def compute_lengths(rows: Sequence[Any] | np.ndarray) -> np.ndarray:
    return np.fromiter(map(len, rows), np.int64, len(rows))


def compute_offsets(lengths: Any) -> np.ndarray:
    """(n,) lengths -> (n + 1,) offsets."""
    offsets = np.zeros(len(lengths) + 1, dtype=np.int64)
    offsets[1:] = lengths
    return offsets.cumsum()


def expand_ranges(starts: Any, lengths: np.ndarray) -> np.ndarray:
    """The concatenation of range(start, start + length) for each start and length."""
    shifts = (starts + lengths - lengths.cumsum()).repeat(lengths)
    return shifts + np.arange(len(shifts))


def concatenate_rows(blocks: Sequence[Any]) -> Any:
    """The rows of all `blocks`, which are either all Ragged or all NumPy arrays."""
    if len(blocks) == 1:
        return blocks[0]
    if not isinstance(blocks[0], Ragged):
        return np.concatenate(blocks)
    values, lengths = (np.concatenate([getattr(block, name) for block in blocks]) for name in ("values", "lengths"))
    return Ragged.from_lengths(values, lengths)


def join_columns(columns: Sequence[Ragged]) -> Ragged:
    """Row i of the result is the concatenation of row i of each of `columns`."""
    offsets = compute_offsets(sum(column.lengths for column in columns))
    values, starts = np.empty(offsets[-1], dtype=columns[0].values.dtype), offsets[:-1]
    for column in columns:
        values[expand_ranges(starts, column.lengths)] = column.values
        starts = starts + column.lengths
    return Ragged(values, offsets)


def to_object_array(rows: Iterable[Any]) -> np.ndarray:
    """A 1-D array of the rows, even if they have equal lengths."""
    return np.fromiter(rows, dtype=object)


def split_rows(values: np.ndarray, lengths: Any) -> np.ndarray:
    """A 1-D object array of consecutive views of `values`."""
    return to_object_array(Ragged.from_lengths(values, lengths))
