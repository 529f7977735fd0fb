"""X as users hold it: tables of any library, missing cells, and iterables that can be read once."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import skrub
import transformers as tf
from sklearn.base import clone
from tqdm import tqdm

import skctx
from skctx import ContextualVectorizer
from skctx.inspection import layer_scores
from tests.tiny import SENTENCES, build_checkpoint

COLUMNS = {"premise": ["a confidential film", "a book"], "hypothesis": ["a confidential room", "the end"]}


@pytest.mark.parametrize("build_table", [pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table])
def test_tables_set_feature_names_and_no_text_is_pickled(bert, build_table):
    X, pairs = build_table(COLUMNS), list(zip(*COLUMNS.values(), strict=True))
    for estimator, method in [
        (ContextualVectorizer(bert, pairs="joint"), "transform"),
        (skctx.BertFineTuneClassifier(bert, epochs=1), "predict_proba"),
    ]:
        assert estimator.fit(X, [0, 1]).feature_names_in_.tolist() == list(COLUMNS)
        assert b"confidential" not in pickle.dumps(estimator)
        np.testing.assert_array_equal(getattr(estimator, method)(X), getattr(estimator, method)(pairs))
    with pytest.raises(ValueError, match="two columns, 'premise' and 'hypothesis'"):
        ContextualVectorizer(bert).transform(X)


def test_a_mixer_reads_the_layers_of_a_pyarrow_table(bert):
    frame = ContextualVectorizer(bert, layers="all").set_output(transform="pandas").transform(SENTENCES[:20])
    mixer, table = skctx.LayerMixer(), pa.Table.from_pandas(frame)
    np.testing.assert_allclose(clone(mixer).fit(table).transform(table), mixer.fit(frame).transform(frame))


def test_single_pass_iterable(bert):
    def wrap_generator(values):
        return tqdm((value for value in values), disable=True)

    texts, y = SENTENCES[:20], [0, 1] * 10
    for vectorizer in (ContextualVectorizer(bert), skctx.TokenVectorizer(bert)):
        assert len(vectorizer.fit_transform(wrap_generator(texts))) == 20
    assert len(layer_scores(ContextualVectorizer(bert), wrap_generator(texts), wrap_generator(y), cv=2)) == 8
    assert (
        len(
            skctx.BertFineTuneClassifier(bert, epochs=1)
            .fit(wrap_generator(texts), wrap_generator(y))
            .predict(wrap_generator(texts))
        )
        == 20
    )
    stacks = skctx.TokenVectorizer(bert, layers="all", combine="stack").transform(texts)
    assert len(skctx.LayerMixer(epochs=1).fit(wrap_generator(stacks), y).predict(wrap_generator(stacks))) == 20


@pytest.mark.parametrize("dtype", [object, "str", "string", "category"])
def test_a_missing_cell_under_skrubs_table_vectorizer(bert, dtype):
    X = pd.DataFrame({"review": pd.Series([None, *SENTENCES[:49]], dtype=dtype)})
    with pytest.raises(ValueError) as raised:  # noqa: PT011 - skrub wraps the error
        skrub.TableVectorizer(high_cardinality=ContextualVectorizer(bert)).fit_transform(X)
    assert "The column is 'review'. Set handle_missing=\"empty\"" in str(raised.value.__cause__ or raised.value)
    vectorizer = ContextualVectorizer(bert, handle_missing="empty")
    actual = skrub.TableVectorizer(high_cardinality=vectorizer).fit_transform(X)
    np.testing.assert_allclose(actual, vectorizer.transform(["", *SENTENCES[:49]]), atol=1e-5)


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA])
def test_every_estimator_that_reads_texts_can_read_a_missing_one_as_empty(bert, tmp_path, missing):
    reader = build_checkpoint("bert", tmp_path, auto=tf.AutoModelForQuestionAnswering)
    options = {"epochs": 1, "random_state": 0}
    cases = [
        (skctx.TokenVectorizer(bert), "transform", lambda text: [[text, "a"], ["b", "c"]], None),
        (skctx.TokenVectorizer(bert), "transform", lambda text: np.array([[text], ["b c"]], dtype=object), None),
        (skctx.SpanVectorizer(bert), "transform", lambda text: [([text, "a"], 1)], None),
        (ContextualVectorizer(bert, pairs="joint"), "transform", lambda text: pd.DataFrame([["a", text]]), None),
        (skctx.BertFineTuneRegressor(bert, **options), "predict", lambda text: [text, "a"], [1, 2]),
        (skctx.BertFineTuneMultipleChoice(bert, **options), "predict_proba", lambda text: [("a", "b", text)], [0]),
        (skctx.RetrieverReader(reader), "predict", lambda text: [text, "a film"], None),
    ]
    for estimator, method, build_x, y in cases:
        with pytest.raises(ValueError, match=r'X\[0\].* is missing.*handle_missing="empty"'):
            estimator.fit(build_x(missing), y)
        expected = getattr(clone(estimator).fit(build_x(""), y), method)(build_x(""))
        actual = getattr(estimator.set_params(handle_missing="empty").fit(build_x(missing), y), method)(
            build_x(missing)
        )
        np.testing.assert_equal(list(actual), list(expected))


def test_a_column_of_texts_is_split_into_words_under_handle_missing(bert):
    X = np.array([["b c"], [None]], dtype=object)
    assert list(map(len, skctx.TokenVectorizer(bert, handle_missing="empty").transform(X))) == [2, 0]
