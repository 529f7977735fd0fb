import pickle
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import sklearn
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import StackingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline, make_union

from skctx import ContextualVectorizer
from skctx._utils import persistence, progress
from tests import oracle
from tests.tiny import DIM, build_checkpoint

any_text = st.text(st.characters(), max_size=30) | st.sampled_from(["", "   ", "\0", "\ud83d", "\u200b", "the " * 90])


@pytest.mark.parametrize("family", ["bert", "gpt2", "t5"])
@given(texts=st.lists(any_text, min_size=1, max_size=6))
def test_rows_are_finite_and_independent_of_the_batch(tiny, family, texts):
    cached = ContextualVectorizer(tiny(family), layers=[1, -1], pooling="mean+max+cls+last")
    uncached = clone(cached).set_params(cache=False)
    unbatched = np.vstack([uncached.transform([text]) for text in texts])
    assert np.isfinite(unbatched).all()
    oracle.assert_close(cached.fit_transform(texts), unbatched)
    oracle.assert_close(cached.transform(texts[::-1]), unbatched[::-1])


@pytest.mark.parametrize(("options", "shape"), [({}, (DIM,)), ({"layers": "all", "combine": "stack"}, (4, DIM))])
def test_zero_rows(bert, options, shape):
    assert ContextualVectorizer(bert, **options).fit_transform([]).shape == (0, *shape)


def test_repeated_texts_are_encoded_once(bert, encoded):
    rows = ContextualVectorizer(bert, cache=False).transform(["a", "b", "a", "b", "a"])
    assert len(encoded) == 2
    np.testing.assert_array_equal(rows, rows[[0, 1, 0, 1, 0]])
    assert not np.allclose(rows[0], rows[1])


@pytest.mark.parametrize(
    ("layers", "indices"), [(np.int64(-2), [2]), ("last2", [2, 3]), ((3, 0), [3, 0]), (range(2), [0, 1])]
)
@pytest.mark.parametrize("combine", ["concat", "mean", "sum", "stack"])
def test_layers_are_pooled_and_then_combined(bert, texts, layers, indices, combine):
    stack = oracle.compute_pooled(bert, texts[:3])[:, indices, : 2 * DIM]
    expected = {"concat": stack.reshape(3, -1), "mean": stack.mean(1), "sum": stack.sum(1), "stack": stack}[combine]
    actual = ContextualVectorizer(bert, layers=layers, combine=combine, pooling="mean+max").transform(texts[:3])
    assert actual.dtype == np.float32
    oracle.assert_close(actual, expected)


def test_normalize(bert, texts):
    raw = ContextualVectorizer(bert, layers="last2").transform(texts)
    normalized = ContextualVectorizer(bert, layers="last2", normalize=True).transform(texts)
    oracle.assert_close(normalized, raw / np.linalg.norm(raw, axis=1, keepdims=True))


def test_separate_pairs(bert, texts):
    u, v = np.split(ContextualVectorizer(bert).transform(texts), 2)
    vectorizer = ContextualVectorizer(bert, pairs="separate")
    actual = vectorizer.transform(zip(texts[:20], texts[20:], strict=True))
    oracle.assert_close(actual, np.hstack([u, v, abs(u - v), u * v]))
    assert list(vectorizer.get_feature_names_out()[::DIM]) == [
        f"{name}_layer3_mean_0" for name in ("u", "v", "absdiff", "product")
    ]


def test_swapped_pair_columns_raise(bert):
    X = pd.DataFrame({"premise": ["a"], "hypothesis": ["b"]})
    vectorizer = ContextualVectorizer(bert, pairs="joint").fit(X)
    with pytest.raises(ValueError, match="in that order"):
        vectorizer.transform(X[["hypothesis", "premise"]])


def test_prefix_changes_without_refit(bert):
    vectorizer = ContextualVectorizer(bert, prefix="query: ")
    vectorizer.fit_transform(["the film"])
    actual = vectorizer.set_params(prefix="passage: ").transform(["the film"])
    oracle.assert_close(actual[0], oracle.compute_hidden_states(bert, "passage: the film")[-1].mean(0))


def test_fit_does_not_consume_a_generator(bert, texts):
    stream = iter(texts)
    assert len(ContextualVectorizer(bert).fit(stream).transform(stream)) == len(texts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": 4}, r"layers=4 is out of range.*0 \(the embeddings\) to 3"),
        ({"layers": [0, -5]}, "out of range"),
        ({"layers": "last5"}, "out of range"),
        ({"layers": [3, -1]}, "twice"),
        *(({"layers": layers}, "must be an integer") for layers in ([], 1.0, True, "first", None)),
        *(({"pooling": pooling}, "mean\\+max") for pooling in ("avg", "mean+mean", None, ["mean"])),
        ({"combine": "cat"}, "'concat'"),
        ({"normalize": "l2"}, "normalize="),
        ({"pairs": True}, "'joint'"),
        ({"prefix": None}, "must be a string"),
        ({"max_length": 0}, "at least 1"),
        ({"long_text": "cut"}, "'window'"),
        ({"precision": "float64"}, "'float32'"),
        ({"cache": None}, "True, False or the path"),
        ({"cache": __file__}, "is a file"),
        ({"cache_size": -1}, "at least 0"),
        ({"verbose": "yes"}, "verbose="),
    ],
)
def test_fit_checks_the_parameters(bert, options, message):
    with pytest.raises(ValueError, match=message):
        ContextualVectorizer(bert, **options).fit(["a"])


@pytest.mark.parametrize("index", [[9, 2, 5], [1, 1, 1], ["x", "y", "z"]])
@pytest.mark.parametrize("to_container", [lambda series: series, lambda series: series.to_frame("text")])
def test_pandas_output_keeps_the_index(bert, texts, index, to_container):
    vectorizer = ContextualVectorizer(bert, layers=[0, -1], pooling="cls+mean")
    expected = vectorizer.transform(texts[:3])
    frame = vectorizer.set_output(transform="pandas").fit_transform(to_container(pd.Series(texts[:3], index=index)))
    assert list(frame.index) == index
    assert list(frame.columns[::DIM]) == ["layer0_cls_0", "layer0_mean_0", "layer3_cls_0", "layer3_mean_0"]
    oracle.assert_close(frame.to_numpy(), expected)


def test_polars_output(bert):
    frame = ContextualVectorizer(bert, layers="all", combine="sum").set_output(transform="polars").transform(["a"])
    assert frame.columns[0] == "layersum_mean_0"


def test_a_stack_cannot_be_a_dataframe(bert):
    vectorizer = ContextualVectorizer(bert, layers="all", combine="stack")
    with sklearn.config_context(transform_output="pandas"), pytest.raises(ValueError, match='combine="concat"'):
        vectorizer.transform(["a"])
    with pytest.raises(ValueError, match='combine="concat"'):
        vectorizer.set_output(transform="pandas").fit_transform(["a"])


def test_in_scikit_learns_composites(bert, texts):
    y = np.arange(len(texts)) % 2
    vectorizer = ContextualVectorizer(bert)
    expected = vectorizer.transform(texts)
    table = pd.DataFrame({"text": texts, "stars": y}, index=range(100, 140))
    for column in ("text", ["text"]):
        columns = make_column_transformer((vectorizer, column), remainder="passthrough").set_output(transform="pandas")
        oracle.assert_close(columns.fit_transform(table).to_numpy()[:, :-1], expected)
    oracle.assert_close(make_union(vectorizer, TfidfVectorizer()).fit_transform(texts)[:, :DIM].toarray(), expected)

    pipeline = make_pipeline(vectorizer, LogisticRegression())
    for ensemble in (StackingClassifier([("bert", pipeline)], cv=2), CalibratedClassifierCV(pipeline, cv=2)):
        np.testing.assert_allclose(ensemble.fit(texts, y).predict_proba(texts).sum(1), 1, rtol=1e-5)
    with sklearn.config_context(enable_metadata_routing=True):
        weighted = make_pipeline(vectorizer, LogisticRegression().set_fit_request(sample_weight=True))
        assert weighted.fit(texts, y, sample_weight=1 + 999 * y).predict(texts).all()


@pytest.mark.parametrize("cached", [True, False])
def test_eight_threads_on_one_estimator(tmp_path, texts, cached):
    vectorizer = ContextualVectorizer(
        build_checkpoint("bert", tmp_path / "model", seed=8), layers=2, cache=cached and tmp_path
    )
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(vectorizer.transform, [texts[i:] for i in range(16)]))
    expected = vectorizer.set_params(cache=False).transform(texts)
    for i, result in enumerate(results):
        oracle.assert_close(result, expected[i:])


def test_memory_is_the_output_plus_a_constant(tmp_path):
    vectorizer = ContextualVectorizer(
        build_checkpoint("bert", tmp_path / "model", hidden_size=256), layers=0, cache=tmp_path
    )
    vectorizer.transform(["warm"])

    def measure_memory_overhead(texts):
        tracemalloc.start()
        size = vectorizer.transform(texts).nbytes
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak - size

    assert measure_memory_overhead([f"{i}" for i in range(100_000)]) < 60e6  # the output is 100 MB
    assert measure_memory_overhead(["the film " * 50_000, *map(str, range(-500, 0))]) < 20e6


def test_progress(bert, texts, capsys, monkeypatch):
    vectorizer = ContextualVectorizer(bert, cache=False)
    monkeypatch.setattr(progress, "DISPLAY_DELAY", 0)
    vectorizer.transform(texts)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    vectorizer.transform(texts)
    assert "Encoding" in capsys.readouterr().err
    vectorizer.set_params(verbose=True).transform([*texts, "the " * 500])
    assert "41/41" in capsys.readouterr().err


class TestSaving:
    def test_pickle_stores_the_digest_and_not_the_weights(self, bert, texts):
        vectorizer = ContextualVectorizer(bert).fit(texts)
        data = pickle.dumps(vectorizer)
        assert len(data) < 1000
        assert b"torch" not in data
        oracle.assert_close(pickle.loads(data).transform(texts), vectorizer.transform(texts))

    def test_an_overwritten_directory(self, tmp_path, texts):
        vectorizer = ContextualVectorizer(build_checkpoint("bert", tmp_path, seed=1))
        old = vectorizer.fit_transform(texts[:5])
        data = pickle.dumps(vectorizer)
        expected = ContextualVectorizer(tmp_path, cache=False).transform(texts)
        build_checkpoint("bert", tmp_path, seed=2)
        oracle.assert_close(vectorizer.transform(texts), expected)  # the fitted instance keeps its loaded weights
        with pytest.raises(ValueError, match="other weights"):
            pickle.loads(data).transform(texts)
        new = vectorizer.fit_transform(texts[:5])
        oracle.assert_close(new, oracle.compute_pooled(str(tmp_path), texts[:5])[:, -1, :DIM])
        assert not np.allclose(new, old, atol=0.1)

    def test_directory_overwritten_before_loading_raises(self, tmp_path):
        vectorizer = ContextualVectorizer(build_checkpoint("bert", tmp_path, seed=3)).fit()
        build_checkpoint("bert", tmp_path, seed=4)
        with pytest.raises(ValueError, match="have changed since they were pinned"):
            vectorizer.transform(["a"])

    def test_exported_model_loads_without_its_source(self, tmp_path, bert, texts):
        vectorizer = ContextualVectorizer(build_checkpoint("bert", tmp_path / "source", seed=5), cache=False)
        expected = vectorizer.fit_transform(texts)
        vectorizer.save_pretrained(tmp_path / "shipped")
        shutil.rmtree(tmp_path / "source")
        restored = pickle.loads(pickle.dumps(vectorizer))
        oracle.assert_close(restored.set_params(model=tmp_path / "shipped").transform(texts), expected)
        with pytest.raises(ValueError, match="other weights"):
            restored.set_params(model=bert).transform(texts)
        with pytest.raises(FileExistsError, match="another model"):
            ContextualVectorizer(bert).save_pretrained(tmp_path / "shipped")

    def test_unavailable_device_or_cache_falls_back(self, tmp_path, bert, texts):
        vectorizer = ContextualVectorizer(bert, cache=tmp_path / "cache")
        expected = vectorizer.fit_transform(texts)
        data = pickle.dumps(vectorizer.set_params(device="cuda:99"))
        shutil.rmtree(tmp_path / "cache")
        with pytest.warns(UserWarning, match="saved device"), pytest.warns(UserWarning, match="saved cache"):
            restored = pickle.loads(data)
        oracle.assert_close(restored.transform(texts), expected)
        assert not (tmp_path / "cache").exists()

    def test_newer_format_raises(self, bert, monkeypatch):
        with monkeypatch.context() as patch:
            patch.setattr(persistence, "FORMAT", persistence.FORMAT + 1)
            data = pickle.dumps(ContextualVectorizer(bert).fit())
        with pytest.raises(ValueError, match="Upgrade skctx"):
            pickle.loads(data)
