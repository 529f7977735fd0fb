import io
import random
import shutil
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import filelock
import numpy as np
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline

from skctx import ContextualVectorizer
from skctx.engine import extraction
from skctx.features import base
from skctx.store import capacity, locks, segment, store
from tests import oracle
from tests.tiny import DEPTH, SENTENCES, build_checkpoint


@pytest.fixture
def build_vectorizer(bert, tmp_path):
    return lambda model=bert, **options: ContextualVectorizer(model, **{"cache": tmp_path / "cache"} | options)


@pytest.fixture
def list_segments(tmp_path):
    return lambda: sorted((tmp_path / "cache").glob("*.segment"))


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    """A layer of SENTENCES under every pooling takes 1.3 MB."""
    return build_checkpoint("bert", tmp_path_factory.mktemp("large"), hidden_size=256)


def get_cached_layers(paths):
    return sorted({int(path.name.split("-")[1].removeprefix("layer")) for path in paths})


def simulate_read_only(monkeypatch):
    """Root ignores file modes, so they are simulated."""
    monkeypatch.setattr(filelock, "FileLock", Mock(side_effect=PermissionError))
    monkeypatch.setattr(Path, "unlink", Mock(side_effect=PermissionError))


def run_grid_search(vectorizer, texts):
    grid = {"vec__layers": list(range(DEPTH + 1)), "vec__pooling": ["mean", "max", "cls", "last"]}
    pipeline = Pipeline([("vec", vectorizer), ("clf", DummyClassifier())])
    GridSearchCV(pipeline, grid, cv=5, error_score="raise").fit(texts, np.arange(len(texts)) % 2)


def test_five_fold_search_encodes_each_text_1_2_times(build_vectorizer, texts, encoded):
    run_grid_search(build_vectorizer(), texts)
    assert len(encoded) == 1.2 * len(texts)


def test_transform_caches_requested_layers_then_all_layers(build_vectorizer, texts, encoded, list_segments):
    build_vectorizer(layers=1).transform(texts)
    build_vectorizer(layers=1, pooling="max").transform(texts)
    assert (encoded, get_cached_layers(list_segments())) == ([1] * len(texts), [1])
    for layer in (2, 0, 3):
        oracle.assert_close(
            build_vectorizer(layers=layer).transform(texts),
            oracle.compute_pooled(build_vectorizer().model, texts)[:, layer, :16],
        )
    assert encoded[len(texts) :] == [DEPTH] * len(texts)


def test_gpu_caches_all_layers_only_on_the_second_layer_request(
    build_vectorizer, texts, encoded, list_segments, monkeypatch
):
    monkeypatch.setattr(base, "resolve_devices", lambda *_: ("cpu:0",))  # any name but "cpu"
    build_vectorizer(layers=1).fit_transform(texts)
    assert get_cached_layers(list_segments()) == [1]
    for options in ({"layers": 1, "pooling": "max"}, {"layers": 3}):
        build_vectorizer(**options).fit_transform(texts)
    assert len(encoded) == 2 * len(texts)


def test_a_hit_does_not_load_the_model(build_vectorizer, texts, monkeypatch):
    build_vectorizer().fit_transform(texts)
    monkeypatch.setattr(extraction, "load_encoder", None)
    actual = build_vectorizer(layers=0, pooling="max").fit_transform(texts)
    oracle.assert_close(actual, oracle.compute_pooled(build_vectorizer().model, texts)[:, 0, 16:32])


@pytest.mark.parametrize(
    "change", [{"prefix": "a "}, {"max_length": 8}, {"long_text": "truncate"}, {"precision": "bfloat16"}]
)
def test_parameters_that_affect_the_result_change_the_key(build_vectorizer, change):
    texts = [" ".join(SENTENCES[:9])]
    before = build_vectorizer().fit_transform(texts)
    after = build_vectorizer(**change).fit_transform(texts)
    assert not np.array_equal(after, before)
    np.testing.assert_array_equal(after, build_vectorizer(cache=False, **change).transform(texts))


def test_distinct_texts_and_pairs_have_distinct_keys(build_vectorizer, texts):
    build_vectorizer().fit_transform([*texts[:19], "('a', 'b')"])
    oracle.assert_close(build_vectorizer().transform(texts[20:]), build_vectorizer(cache=False).transform(texts[20:]))
    pairs = [("a", "b"), ("ab", ""), ("", "ab")]
    for pair in pairs:
        oracle.assert_close(
            build_vectorizer(pairs="joint").transform([pair]),
            build_vectorizer(pairs="joint", cache=False).transform([pair]),
        )


def test_no_text_is_stored(build_vectorizer, tmp_path):
    build_vectorizer().fit_transform(["my secret diagnosis"])
    contents = [path.read_bytes() for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert any(contents)
    assert not any(b"secret" in content for content in contents)


def test_least_recently_used_layer_is_evicted(build_vectorizer, large_model, list_segments, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/mine.sqlite").write_bytes(bytes(5_000_000))
    for layer in (0, 1, 0, 2):
        build_vectorizer(large_model, layers=layer, cache_size=3).fit_transform(SENTENCES)
        time.sleep(0.02)
    segment_paths, unrelated_path = list_segments(), tmp_path / "cache/mine.sqlite"
    assert get_cached_layers(segment_paths) == [0, 2]
    assert sum(path.stat().st_size for path in segment_paths) <= 3 * 2**20
    assert unrelated_path.stat().st_size == 5_000_000


def test_a_search_too_large_for_the_cache_costs_a_pass_per_layer(build_vectorizer, large_model, encoded):
    run_grid_search(build_vectorizer(large_model, cache_size=2), SENTENCES)
    assert len(encoded) <= (DEPTH + 2) * len(SENTENCES)  # the refit is one more


@pytest.mark.parametrize("megabytes", [0, 0.3, 1])
def test_size_limit_holds_when_one_call_exceeds_it(
    build_vectorizer, large_model, list_segments, monkeypatch, megabytes
):
    monkeypatch.setitem(extraction._CHUNK_CHARACTERS, "cpu", 2000)
    expected = build_vectorizer(large_model, layers="all", cache=False).transform(SENTENCES)
    for _ in range(2):
        oracle.assert_close(
            build_vectorizer(large_model, layers="all", cache_size=megabytes).fit_transform(SENTENCES), expected
        )
    assert sum(path.stat().st_size for path in list_segments()) <= megabytes * 2**20


def test_capacity_depends_on_free_disk_and_memory(tmp_path, monkeypatch):
    cache_store = store.Store(tmp_path, "0" * 32, megabytes=8192, dim=4)
    monkeypatch.setattr(capacity, "_is_in_memory", lambda cache_store: False)
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=100e6))
    assert (cache_store.has_capacity([0], 40e6), cache_store.has_capacity([0], 51e6)) == (True, False)
    monkeypatch.setattr(capacity, "_is_in_memory", lambda cache_store: True)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=40e6))
    assert (cache_store.has_capacity([0], 8e6), cache_store.has_capacity([0], 11e6)) == (True, False)


def corrupt_file(path, rng):
    data = bytearray(path.read_bytes())
    kind = rng.choice(["truncate", "header", "scatter", "page"])
    if kind == "truncate":
        del data[rng.randrange(len(data)) :]
    elif kind == "page":
        start = rng.randrange(len(data) // 4096) * 4096
        data[start : start + 4096] = rng.randbytes(4096)
    else:
        for _ in range(200 if kind == "scatter" else 3):
            data[rng.randrange(len(data) if kind == "scatter" else 100)] = rng.randrange(256)
    path.write_bytes(data)


def test_corrupt_cache_is_recomputed_and_repaired(build_vectorizer, texts, list_segments, encoded):
    vectorizer = build_vectorizer(pooling="mean+max+cls+last")
    expected = vectorizer.fit_transform(texts)
    path = list_segments()[-1]
    original = path.read_bytes()
    recovery_count = 0
    for seed in range(100):
        path.write_bytes(original)
        corrupt_file(path, random.Random(seed))
        segment.memory_cache.clear()
        for _ in range(2):
            oracle.assert_close(vectorizer.transform(texts), expected)
        before = len(encoded)
        oracle.assert_close(vectorizer.transform(texts), expected)
        recovery_count += len(encoded) == before
    assert recovery_count == 100
    assert len(encoded) >= 90 * len(texts)  # verifies that the corrupt bytes were read


def test_segment_with_a_mismatched_name_is_a_miss(build_vectorizer, texts, list_segments):
    expected = build_vectorizer().fit_transform(texts)
    shutil.copyfile(list_segments()[0], list_segments()[-1])
    segment.memory_cache.clear()
    oracle.assert_close(build_vectorizer().transform(texts), expected)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="writes to /dev/full")
def test_a_full_disk(build_vectorizer, texts, monkeypatch):
    monkeypatch.setattr(segment, "open", lambda *_, **__: io.FileIO("/dev/full", "w"), raising=False)
    oracle.assert_close(build_vectorizer().fit_transform(SENTENCES), build_vectorizer(cache=False).transform(SENTENCES))


def test_read_only_cache_is_read_and_not_modified(build_vectorizer, texts, list_segments, encoded, monkeypatch):
    build_vectorizer().fit_transform(texts[:20])
    before = [path.read_bytes() for path in list_segments()]
    simulate_read_only(monkeypatch)
    actual = build_vectorizer().fit_transform(texts)
    assert len(encoded) == len(texts)
    assert [path.read_bytes() for path in list_segments()] == before
    oracle.assert_close(actual, build_vectorizer(cache=False).transform(texts))


def test_cache_directory_creation_failure_is_ignored(build_vectorizer, texts, tmp_path):
    (tmp_path / "file").touch()
    oracle.assert_close(
        build_vectorizer(cache=tmp_path / "file/cache").fit_transform(texts),
        build_vectorizer(cache=False).transform(texts),
    )


def test_lock_timeout_does_not_change_the_result(build_vectorizer, texts, list_segments, tmp_path, monkeypatch):
    build_vectorizer().fit_transform(texts[:5])
    monkeypatch.setattr(locks, "_CLAIM_TIMEOUT", 0.1)
    monkeypatch.setattr(locks, "WRITE_TIMEOUT", 0.1)
    with ExitStack() as acquired_locks:
        for name in ["write", *(f"{list_segments()[0].name[:2]}-{group}" for group in range(32))]:
            acquired_locks.enter_context(filelock.FileLock(tmp_path / f"cache/locks/{name}.lock"))
        oracle.assert_close(build_vectorizer().fit_transform(texts), build_vectorizer(cache=False).transform(texts))


def test_an_interrupted_job_resumes(build_vectorizer, encoded, monkeypatch):
    monkeypatch.setitem(extraction._CHUNK_CHARACTERS, "cpu", 5000)
    load = extraction.load_encoder

    def load_or_interrupt(*args):
        if len(encoded) >= 150:
            raise KeyboardInterrupt
        return load(*args)

    with monkeypatch.context() as patch:
        patch.setattr(extraction, "load_encoder", load_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            build_vectorizer(long_text="truncate").transform(SENTENCES)
    build_vectorizer(long_text="truncate").transform(SENTENCES)
    assert len(encoded) == len(SENTENCES)


def test_a_single_row_is_read_from_the_temporary_cache_but_stored_only_in_a_directory(bert, encoded, tmp_path):
    fitted, new = "a row that is fitted on alone", "a row that is only transformed"
    for cache, expected_count in (True, 3), (tmp_path, 2):
        encoded.clear()
        vectorizer = ContextualVectorizer(bert, cache=cache)
        vectorizer.fit_transform([fitted])
        for text in fitted, new, new:
            vectorizer.transform([text])
        assert len(encoded) == expected_count
