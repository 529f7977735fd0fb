"""Reading the SQLite files of format 1, each of which holds one layer with a record per key and part."""

import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import groupby
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import quote

import numpy as np
from xxhash import xxh3_64_intdigest

from skctx._utils.ragged import Ragged
from skctx.store.keys import parse_keys

_BLOCK_BYTES = 2**24
_DAMAGED_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def read_blocks(path: Path, dim: int, keys: np.ndarray | None = None) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
    """The (keys, parts) of blocks of the intact records, for all keys or for `keys`.

    Raises OSError if the file cannot be read now, for example because another process has locked it.
    """
    blocks: dict[tuple[bytes, ...], dict[bytes, list[bytes]]] = defaultdict(dict)  # by the parts that a key has
    sizes: dict[tuple[bytes, ...], int] = defaultdict(int)
    for key, group in groupby(_read_records(path, keys), key=lambda record: record[0]):
        _, parts, values = zip(*group, strict=True)
        blocks[parts][key] = list(values)
        sizes[parts] += sum(map(len, values))
        if sizes[parts] >= _BLOCK_BYTES:
            del sizes[parts]
            yield _convert_block(parts, blocks.pop(parts), dim)
    yield from (_convert_block(parts, block, dim) for parts, block in blocks.items())


def _read_records(path: Path, keys: np.ndarray | None) -> Iterator[tuple[bytes, bytes, bytes]]:
    """(key, part, value), grouped by key. They end where the file is damaged."""
    condition = "" if keys is None else "WHERE key = ?"
    query = f"SELECT key, part, checksum, value FROM entries {condition} ORDER BY key, part"
    # A damaged file can give values of any type and size, and error messages that are not UTF-8.
    with suppress(TypeError, UnicodeDecodeError, MemoryError):
        try:
            # Writable if possible, so that SQLite can roll back the journal of a killed writer.
            with closing(sqlite3.connect(f"{format_uri(path)}?mode=rw", uri=True, timeout=1)) as connection:
                for parameters in [()] if keys is None else ((key.tobytes(),) for key in keys):
                    for key, part, checksum, value in connection.execute(query, parameters):
                        seed = xxh3_64_intdigest(key, xxh3_64_intdigest(f"{path.name}/".encode() + part))
                        if checksum == xxh3_64_intdigest(value, seed) >> 1:
                            yield key, part, value
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF not in _DAMAGED_CODES:
                raise OSError(f"{path} cannot be read ({error})") from None


def _convert_block(parts: tuple[bytes, ...], block: dict[bytes, list[bytes]], dim: int) -> tuple[np.ndarray, Any]:
    keys, columns = parse_keys(list(block)), zip(*block.values(), strict=True)
    if parts != (b"pieces",):
        arrays = (np.frombuffer(b"".join(column), dtype=np.float32).reshape(len(keys), -1) for column in columns)
        return keys, dict(zip(map(bytes.decode, parts), arrays, strict=True))
    columns = zip(*(_split_sentence(np.frombuffer(value, np.float32), dim) for value in next(columns)), strict=True)
    states, words = (Ragged.from_lengths(np.concatenate(rows), list(map(len, rows))) for rows in columns)
    return keys, {"states": states, "words": words}


def _split_sentence(values: np.ndarray, dim: int) -> tuple[np.ndarray, np.ndarray]:
    """`values` is the tokens' states, each word's token count, and each word's lead. The sizes were not stored."""
    for token_count in range(-(-len(values) // (dim + 2)), len(values) // dim + 1):
        if len(words := values[token_count * dim :]) % 2 == 0:
            words = words.reshape(2, -1).T
            if (words[:, 0] >= 1).all() and words[:, 0].sum() == token_count and (words % 1 == 0).all():
                return values[: token_count * dim].reshape(-1, dim), words.astype(np.int64)
    raise OSError("a record does not have the layout of a sentence")


def format_uri(path: PurePath) -> str:
    """SQLite refuses a URI with a host, so the server of a UNC path goes into the URI's path."""
    text = path.as_posix()
    return f"file://{'' if text.startswith('/') else '/'}{quote(os.fsencode(text), safe='/:')}"
