import os

import dask.dataframe as dd
import joblib
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline

from skctx import ContextualVectorizer, SpanVectorizer, TokenVectorizer
from skctx.datasets import load_sample
from tests import oracle

SAMPLE = load_sample().set_axis(pd.Index(range(1000, 1320), name="id"))


class LoadLogger:
    """Worker callback, also run after a restart: logs the process id on each model load."""

    def __init__(self, log):
        self.log = log

    def __call__(self):
        from skctx.engine import encoder

        def load_and_log(*args, load_model=encoder.load_model):
            with self.log.open("a") as file:
                print(os.getpid(), file=file)
            return load_model(*args)

        encoder.load_model = load_and_log


@pytest.fixture
def parquet(tmp_path):
    dd.from_pandas(SAMPLE, npartitions=8).to_parquet(tmp_path / "parts")
    return dd.read_parquet(tmp_path / "parts")


def test_cluster_recovers_from_a_worker_exit(bert, parquet, tmp_path):
    def exit_once(partition, marker=tmp_path / "died"):
        if partition.index[0] == 1160 and not marker.exists():
            marker.touch()
            os._exit(1)
        return partition

    vectorizer = ContextualVectorizer(bert, layers=2)
    pipeline = Pipeline([("vec", vectorizer), ("clf", LogisticRegression())])
    search = GridSearchCV(pipeline, {"vec__layers": [0, 3]}, n_jobs=-1, scoring="neg_log_loss", error_score="raise")
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path, "threads_per_worker": 2}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        client.register_worker_callbacks(LoadLogger(tmp_path / "loads"))
        with joblib.parallel_config(backend="dask"):
            scores = search.fit(SAMPLE["text"], SAMPLE["label"]).cv_results_["mean_test_score"]
        texts = parquet["text"].map_partitions(exit_once, meta=("text", str))
        features = vectorizer.set_params(cache=False).transform(texts).compute()

    assert (tmp_path / "died").exists()
    loads = (tmp_path / "loads").read_text().split()
    assert len(loads) == len(set(loads))
    pd.testing.assert_index_equal(features.index, SAMPLE.index, exact=False)
    oracle.assert_close(features.to_numpy(), vectorizer.transform(SAMPLE["text"]))
    serial_search = search.set_params(n_jobs=None).fit(SAMPLE["text"], SAMPLE["label"])
    np.testing.assert_allclose(scores, serial_search.cv_results_["mean_test_score"], atol=1e-3)


def test_the_result_is_lazy_and_keeps_its_parameters(bert, parquet, encoded):
    vectorizer = ContextualVectorizer(bert, layers=1, cache=False)
    lazy = vectorizer.fit_transform(parquet[["text"]])
    assert not encoded
    expected = vectorizer.set_output(transform="pandas").transform(SAMPLE[["text"]])
    vectorizer.set_params(layers=2)
    pd.testing.assert_frame_equal(lazy.compute(), expected, atol=1e-4)


def test_words_spans_and_empty_partitions(bert, parquet):
    subset = parquet[parquet.index.to_series() < 1010]
    words = TokenVectorizer(bert).transform(subset["text"]).compute()
    oracle.assert_close(np.vstack(words), np.vstack(TokenVectorizer(bert).transform(SAMPLE["text"][:10])))
    spans = SpanVectorizer(bert).transform(subset[["text"]].assign(start=0, end=2)).compute()
    oracle.assert_close(spans.to_numpy(), SpanVectorizer(bert).transform([(t, 0, 2) for t in SAMPLE["text"][:10]]))


def test_several_targets_need_a_fit_on_a_sample(bert, parquet):
    X = parquet[parquet.index.to_series() < 1010][["text"]].assign(start=0, end=1, other_start=0, other_end=2)
    with pytest.raises(ValueError, match=r"fit\(X.head\(\)\)"):
        SpanVectorizer(bert).transform(X).compute()
    actual = SpanVectorizer(bert).fit(X.head()).transform(X).compute()
    oracle.assert_close(actual.to_numpy(), SpanVectorizer(bert).transform(X.compute()))


def test_errors(bert, parquet):
    with pytest.raises(ValueError, match=r"(?s)X\[2\] is missing.*begins \[1000\]"):
        ContextualVectorizer(bert).transform(parquet["text"].mask(parquet.index.to_series() == 1002)).compute()
    with pytest.raises(ValueError, match="two columns"):
        ContextualVectorizer(bert).transform(parquet).compute()
    with pytest.raises(ValueError, match='combine="concat"'):
        ContextualVectorizer(bert, combine="stack").transform(parquet["text"])
    with pytest.raises(ValueError, match='transform="default"'):
        ContextualVectorizer(bert).set_output(transform="pandas").transform(parquet["text"])
