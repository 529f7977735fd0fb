import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import Pipeline

from skctx import TokenTagger, TokenVectorizer, split_words
from skctx.text.word_windows import cover_words
from tests import oracle
from tests.tiny import DIM, FAMILIES, SENTENCES, WORDS

STACK = {"layers": "all", "combine": "stack"}
SENTENCE_LISTS = [*map(split_words, SENTENCES[:4]), ["Zebras", "qux"], ["Wow"]]
EDGE_CASE_WORDS = ["", " ", "\u200b", "\xad", "😀", "New York", "[SEP]", "\ud83d"]


@pytest.mark.parametrize("family", FAMILIES)
def test_word_vectors_equal_the_reference(tiny, family):
    for subwords in ("first", "mean", "last", "keep"):
        actual = TokenVectorizer(tiny(family), subwords=subwords, **STACK).fit_transform(SENTENCE_LISTS)
        for rows, words in zip(actual, SENTENCE_LISTS, strict=True):
            oracle.assert_close(rows, oracle.compute_word_vectors(tiny(family), words, subwords))


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-cased", "FacebookAI/roberta-base", "distilbert/distilgpt2", "google-t5/t5-small"]
)
def test_real_checkpoints(name):
    words = ["A", "Zürich", "xylophonist", "paid", "€", "30", "."]
    for subwords in ("first", "mean"):
        (actual,) = TokenVectorizer(name, subwords=subwords, **STACK).transform([words])
        oracle.assert_close(actual, oracle.compute_word_vectors(name, words, subwords))


@pytest.mark.parametrize("family", ["roberta", "gpt2", "xlm-roberta"])
def test_standalone_space_token_is_not_the_first_subword(tiny, family):
    ((hidden, subwords),) = oracle.compute_word_states(tiny(family), ["Qux"])
    assert subwords[0] in ("Ġ", "▁")
    oracle.assert_close(TokenVectorizer(tiny(family), **STACK).transform([["Qux"]])[0], hidden[[1]])


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "elmo"])
@given(st.lists(st.lists(st.text(max_size=5) | st.sampled_from(EDGE_CASE_WORDS), max_size=40), min_size=1, max_size=4))
def test_each_word_has_one_finite_row_independent_of_the_batch(tiny, elmo, family, sentences):
    model = elmo if family == "elmo" else tiny(family)
    batched = TokenVectorizer(model).fit_transform(sentences)
    assert batched.shape == (len(sentences),)
    for rows, words in zip(batched, sentences, strict=True):
        assert (rows.shape, rows.dtype) == ((len(words), DIM), np.float32)
        assert np.isfinite(rows).all()
        np.testing.assert_allclose(rows, TokenVectorizer(model, cache=False).transform([words])[0], atol=1e-4)


@pytest.mark.parametrize("word", EDGE_CASE_WORDS, ids=ascii)
def test_edge_case_word_does_not_shift_adjacent_rows(tiny, word):
    vectorizer = TokenVectorizer(tiny("t5"), layers=0)  # T5 has no position embeddings
    with_word, without_word = vectorizer.transform([["the", word, "film"], ["the", "film"]])
    np.testing.assert_array_equal(with_word[[0, 2]], without_word)


@given(st.lists(st.integers(1, 9), max_size=60), st.integers(1, 40))
def test_each_subword_is_assigned_to_one_window_with_context(counts, capacity):
    windows, total = cover_words(counts, capacity, truncate=False), sum(counts)
    assert [i for _, start, stop in windows for i in range(start, stop)] == list(range(total))
    for offset, start, stop in windows:
        assert 0 <= offset <= start < stop <= offset + capacity
        assert offset == 0 or start - offset >= capacity // 4 - 9
        assert offset + capacity >= total or offset + capacity - stop >= capacity // 4


def test_a_long_sentence_is_read_through_overlapping_windows(bert):
    words = WORDS[:20]
    (actual,) = TokenVectorizer(bert, max_length=12, **STACK).transform([words])
    left, middle, right = (oracle.compute_word_vectors(bert, words[i : i + 10], "first") for i in (0, 5, 10))
    oracle.assert_close(actual, np.concatenate([left[:7], middle[2:7], right[2:]]))

    (truncated,) = TokenVectorizer(bert, max_length=12, long_text="truncate", **STACK).transform([words])
    oracle.assert_close(truncated, np.concatenate([left, np.zeros_like(left)]))
    with pytest.raises(ValueError, match=r"X\[1\] has 22 tokens"):
        TokenVectorizer(bert, max_length=12, long_text="error").transform([["a"], words])


@pytest.mark.parametrize(
    "to_container",
    [
        list,
        iter,
        np.array,
        pl.Series,
        lambda rows: pd.Series(rows, index=[4, 4]),
        lambda rows: pd.DataFrame({"words": rows}),
        lambda rows: pd.DataFrame({"text": [" ".join(row) for row in rows]}),
        lambda rows: np.array([[" ".join(row)] for row in rows]),
    ],
)
def test_sentence_containers(bert, to_container):
    sentences = [["the", "film"], ["a", "book"]]
    with sklearn.config_context(transform_output="pandas"):  # which does not apply to arrays of arrays
        actual = TokenVectorizer(bert).transform(to_container(sentences))
    assert actual.shape == (2,)
    oracle.assert_close(actual[1], oracle.compute_word_vectors(bert, sentences[1], "first")[:, -1])


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ("one string", "one string"),
        ([["a"], None], r"X\[1\] is missing"),
        ([["a", float("nan")]], r"X\[0\]\[1\] is missing"),
        (pd.DataFrame({"words": [["a"]], "tags": [["O"]]}), "column of sentences alone"),
    ],
)
def test_invalid_sentences_raise(bert, X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TokenVectorizer(bert).transform(X)


def test_zero_rows_empty_sentence_and_duplicates(bert):
    vectorizer = TokenVectorizer(bert, layers="last2")
    assert vectorizer.transform([]).shape == (0,)
    empty, first, duplicate = vectorizer.transform(["", "a b", "a b"])
    assert empty.shape == (0, 2 * DIM)
    np.testing.assert_array_equal(first, duplicate)
    assert not np.shares_memory(first, duplicate)


def test_a_search_over_layers_and_subwords_costs_about_one_pass(bert, texts, tmp_path, encoded):
    tags = [["B-X" if word.istitle() else "O" for word in split_words(text)] for text in texts]
    pipeline = Pipeline(
        [("vec", TokenVectorizer(bert, cache=tmp_path, max_length=64)), ("tag", TokenTagger(GaussianNB()))]
    )
    grid = {"vec__layers": [0, 1, 2, 3], "vec__subwords": ["first", "mean", "last"]}
    GridSearchCV(pipeline, grid, error_score="raise").fit(texts, tags)
    assert len(encoded) <= 1.25 * len(texts)
