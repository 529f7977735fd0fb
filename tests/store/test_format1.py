"""Migration of a format 1 cache directory: writable, read-only, locked and corrupt."""

import random
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skctx.store import format1
from tests.store.test_cache import corrupt_file, simulate_read_only
from tests.stored.make import flatten_output
from tests.stored.test_stored import load_cases

ARCHIVE = Path(__file__).parents[1] / "stored/format1.zip"


@pytest.fixture
def check_vectorizers(tmp_path, monkeypatch):
    """Checks the results of the three stored vectorizers, whose cache is in the working directory."""
    zipfile.ZipFile(ARCHIVE).extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    cases = load_cases()[:3]

    def check():
        for vectorizer, _, X, expected in cases:
            np.testing.assert_allclose(flatten_output(vectorizer.transform(X)), expected, atol=1e-4)

    return check


def list_suffixes():
    return {path.suffix for path in Path("cache").iterdir() if path.is_file()}


def test_migration_keeps_every_hit(check_vectorizers, encoded):
    assert list_suffixes() == {".sqlite"}
    for _ in range(2):
        check_vectorizers()
        assert (list_suffixes(), encoded) == ({".segment"}, [])
    for path in Path("cache").glob("*.segment"):
        path.unlink()
    check_vectorizers()
    assert len(encoded) == 12


def test_read_only_directory_returns_hits(check_vectorizers, encoded, monkeypatch):
    simulate_read_only(monkeypatch)
    check_vectorizers()
    assert (list_suffixes(), encoded) == ({".sqlite"}, [])


def test_a_file_that_another_process_has_locked_is_kept(check_vectorizers):
    path = min(Path("cache").glob("*.sqlite"))
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        check_vectorizers()
    assert path.exists()
    check_vectorizers()
    assert list_suffixes() == {".segment"}


@pytest.mark.parametrize("seed", range(20))
def test_corrupt_files_do_not_change_the_result(check_vectorizers, seed):
    rng = random.Random(seed)
    for path in sorted(Path("cache").glob("*.sqlite")):
        corrupt_file(path, rng)
    check_vectorizers()


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 1)), max_size=30), st.integers(1, 8), st.booleans())
def test_sentence_record_round_trips(words, dim, is_truncated):
    words = np.array(words, dtype=np.int64).reshape(-1, 2)
    states = np.random.default_rng(0).normal(size=(words[:, 0].sum(), dim)).astype(np.float32)
    states[len(states) // 2 :] *= not is_truncated
    actual = format1._split_sentence(np.concatenate([states.ravel(), words.T.ravel()], dtype=np.float32), dim)
    np.testing.assert_array_equal(actual[0], states)
    np.testing.assert_array_equal(actual[1], words)


@pytest.mark.parametrize(
    ("path", "uri"),
    [(r"\\server\share\a b?.sqlite", "file:////server/share/a%20b%3F.sqlite"), (r"C:\a.sqlite", "file:///C:/a.sqlite")],
)
def test_the_uri_of_a_windows_path_has_no_host(path, uri):
    assert format1.format_uri(PureWindowsPath(path)) == uri
