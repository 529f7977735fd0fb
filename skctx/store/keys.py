"""The digests that identify rows and settings, and searching among them."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

_KEY_VERSION = 1  # of the meaning of keys and features, not of the files that hold them
_MAX_MEMOIZED_ROWS, _MAX_MEMOIZED_BYTES = 2**16, 512


def compute_namespace(*settings: Any) -> str:
    """A digest of everything other than the row, layer and part that determines a feature."""
    return hashlib.blake2b(repr((_KEY_VERSION, *settings)).encode(), digest_size=16).hexdigest()


class _Digests(dict[Any, bytes]):
    """Computes the digest of a row, and keeps those of short rows, which a search hashes again in every fit."""

    def __missing__(self, row: Any) -> bytes:
        data = b"s" + row.encode("utf-8", "surrogatepass") if isinstance(row, str) else ascii(row).encode()
        digest = hashlib.blake2b(data, digest_size=16).digest()
        if len(data) <= _MAX_MEMOIZED_BYTES:
            if len(self) >= _MAX_MEMOIZED_ROWS:
                self.clear()
            self[row] = digest
        return digest


_digests = _Digests()


def hash_rows(rows: Sequence[Any]) -> np.ndarray:
    """The (row_count, 2) uint64 keys of strings, or of tuples of strings and integers."""
    return parse_keys(map(_digests.__getitem__, rows))


def parse_keys(digests: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(digests), dtype="<u8").reshape(-1, 2)


class KeyIndex:
    """Keys, sorted by their first 64 bits."""

    def __init__(self, keys: np.ndarray) -> None:
        self._order = keys[:, 0].argsort()
        self._high, self._low = keys.take(self._order, axis=0).T.copy()

    def __len__(self) -> int:
        return len(self._order)

    def intersect(self, other: "KeyIndex") -> tuple[np.ndarray, np.ndarray]:
        """The indices of the common keys, in these keys and in those of `other`."""
        if len(self) > len(other):
            return other.intersect(self)[::-1]
        positions = other._high[:-1].searchsorted(self._high)
        is_common = (other._high[positions] == self._high) & (other._low[positions] == self._low)
        return self._order[is_common], other._order[positions[is_common]]
