"""Store in isolation, against a dict as the reference."""

import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from skctx._utils.ragged import Ragged
from skctx.store import segment
from skctx.store.keys import hash_rows
from skctx.store.store import Selection, Store

PARTS = ("fixed", "ragged")


def compute_keys(rows):
    return hash_rows(list(map(str, rows)))


def compute_features(rows, layers, width=2):
    rows = np.array(rows)
    features = {(layer, "fixed"): np.outer(rows + layer / 4, np.ones(width, np.float32)) for layer in layers}
    ragged = {(layer, "ragged"): Ragged.from_lengths(rows.repeat(rows % 3) + layer, rows % 3) for layer in layers}
    return features | ragged


def read_rows(store, rows, layers, width=2):
    """The rows that are hits, after checking their features."""
    hits = []
    for indices, features in store.read(compute_keys(rows), Selection(tuple(layers), PARTS), np.ones(len(rows))):
        block = [rows[index] for index in indices]
        for name, expected in compute_features(block, layers, width).items():
            assert [row.tolist() for row in features[name]] == [row.tolist() for row in expected]
        hits += block
    return sorted(hits)


ROWS, LAYERS = st.sets(st.integers(0, 30), min_size=1).map(list), st.sets(st.integers(0, 2), min_size=1).map(sorted)


@given(st.lists(st.tuples(ROWS, LAYERS), max_size=40), ROWS, LAYERS)
def test_read_returns_exactly_the_rows_that_have_every_layer(writes, rows, layers):
    written = {(row, layer) for rows, layers in writes for row in rows for layer in layers}
    with tempfile.TemporaryDirectory() as directory:
        store = Store(Path(directory), "0" * 32, 100, 2)
        for written_rows, written_layers in writes:
            store.write(compute_keys(written_rows), compute_features(written_rows, written_layers), ())
        assert read_rows(store, rows, layers) == sorted(
            r for r in rows if all((r, layer) in written for layer in layers)
        )
        assert store.contains(compute_keys(rows)).tolist() == [row in dict(written) for row in rows]


def test_one_row_writes_are_merged(tmp_path):
    store = Store(tmp_path, "0" * 32, 100, 2)
    for row in range(600):
        store.write(compute_keys([row]), compute_features([row], [0], 384), ())
    assert len(list(tmp_path.glob("*.segment"))) <= 24
    assert read_rows(store, list(range(600)), [0], 384) == list(range(600))


def test_memory_cache_stays_under_its_limit(tmp_path):
    store, width = Store(tmp_path, "0" * 32, 1000, 2), 2**20
    rows = list(range(segment.MEMORY_BYTES // (8 * width) + 4))
    for row in rows:
        store.write(compute_keys([row]), compute_features([row], [0], width), ())
    blocks = store.read(compute_keys(rows), Selection((0,), PARTS), np.full(len(rows), 8 * width))
    assert sum(len(indices) for indices, _ in blocks) == len(rows)
    assert (
        0.9 * segment.MEMORY_BYTES < sum(entry.nbytes for entry in segment.memory_cache.values()) < segment.MEMORY_BYTES
    )
