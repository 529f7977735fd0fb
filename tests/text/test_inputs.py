import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from skctx import ContextualVectorizer
from skctx.text.inputs import MAX_CHARACTERS, read_pairs, read_texts

TEXTS = ["b c", "", "é"]
PAIRS = [("a", "b"), ("c", "d")]


@pytest.mark.parametrize(
    "X",
    [
        tuple(TEXTS),
        iter(TEXTS),
        dict(enumerate(TEXTS)).values(),
        [[text] for text in TEXTS],
        np.array(TEXTS),
        np.array(TEXTS, dtype=np.dtypes.StringDType()),
        np.array(TEXTS, dtype=object)[:, None],
        *(
            pd.Series(TEXTS, index=[5, 0, 5], dtype=dtype)
            for dtype in (object, "string", "string[pyarrow]", "category")
        ),
        pd.Index(TEXTS),
        pd.DataFrame({"text": TEXTS}, index=list("zyx")),
        pl.Series(TEXTS),
        pl.Series(TEXTS, dtype=pl.Categorical),
        pl.DataFrame({"text": TEXTS}),
        pa.array(TEXTS),
    ],
    ids=lambda X: type(X).__name__,
)
def test_text_containers(X):
    assert read_texts(X) == TEXTS


@pytest.mark.parametrize(
    "X", [iter(PAIRS), np.array(PAIRS), pd.DataFrame(PAIRS), pd.Series(PAIRS), pl.DataFrame(PAIRS, orient="row")]
)
def test_pair_containers(X):
    assert read_pairs(X) == PAIRS


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ("one text", r"one string.*\[text\]"),
        (np.array("one text"), "one string"),
        (None, "X is None"),
        ({"text": TEXTS}, "of type dict"),
        (set(TEXTS), "of type set"),
        (sparse.eye(2).tocsr(), "sparse"),
        (["a", None], r"X\[1\] is missing \(None\)"),
        (pd.Series(["a", np.nan], index=[7, 8]), r"X\[1\] is missing \(NaN\)"),
        (pd.Series(["a", None], dtype="string"), r"X\[1\] is missing"),
        (pl.Series(["a", None]), r"X\[1\] is missing"),
        (["a", 3], r"X\[1\] is of type int"),
        (["a", b"b"], r"X\[1\] is of type bytes.*Decode"),
        ([["a", "b", "c"], ["d"]], r"X\[0\] is a list of words"),
        (pd.DataFrame({"text": TEXTS, "label": ["x", "y", "z"]}), "two columns, 'text' and 'label'"),
        (pl.DataFrame({"text": TEXTS, "label": [0, 1, 0]}), "two columns, 'text' and 'label'"),
        (pd.DataFrame({"a": TEXTS, "b": TEXTS, "c": TEXTS}), "3 columns"),
    ],
)
def test_invalid_texts_raise(X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read_texts(X)


@pytest.mark.parametrize(
    ("X", "message"),
    [(["ab", "cd"], r"X\[0\] is of type str"), ([("a", "b"), ("c",)], r"X\[1\] has 1"), ([("a", 1)], r"X\[0\]\[1\]")],
)
def test_invalid_pairs_raise(X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read_pairs(X)


def test_max_characters():
    assert len(read_texts(["a" * MAX_CHARACTERS])[0]) == MAX_CHARACTERS
    with pytest.raises(ValueError, match=r"X\[1\] has 10,000,001 characters"):
        read_texts(["a", "a" * (MAX_CHARACTERS + 1)])


@pytest.mark.parametrize("column", ["a", "b"])
def test_missing_text_error_names_column(column):
    with pytest.raises(ValueError, match=f"The column is '{column}'"):
        ContextualVectorizer(pairs="joint")._read_input(
            pd.DataFrame(PAIRS, columns=["a", "b"]).assign(**{column: None})
        )
