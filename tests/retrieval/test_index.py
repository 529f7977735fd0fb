"""The BM25 index against bm25s, and the passages against plain word segmentation."""

import bm25s
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skctx.retrieval.bm25 import BM25Index
from skctx.retrieval.passages import split_passages
from skctx.text.segmentation import find_words

FRAGMENTS = ["a", "The", "n't", "'s", "U.S.", "3.14", "7", "@", "-", ".", "www.", "é", "中", " ", " ", " ", "\t"]
FRAGMENTS += ["\u00a0", "\u00ad", "\u0301", "\u0600", "\u200d", "\x1c"]  # invisible, combining and prepended characters


@pytest.mark.parametrize("query", [["w1"], ["w0", "w7", "w7", "unknown", "w30"], ["unknown"]])
def test_scores_match_bm25s(query):
    rng = np.random.default_rng(0)
    passages = [[f"w{i}" for i in rng.geometric(0.1, rng.integers(1, 60)) - 1] for _ in range(50)]
    reference = bm25s.BM25(k1=0.9, b=0.4)
    reference.index(passages, show_progress=False)
    np.testing.assert_allclose(BM25Index(passages).compute_scores(query), reference.get_scores(query), rtol=1e-5)


def test_empty_query_scores_zero():
    assert BM25Index([["a"], ["b"]]).compute_scores([]).tolist() == [0, 0]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join), st.integers(1, 12))
def test_paragraph_is_one_passage_exactly_if_its_words_fit(text, size):
    words, passages = find_words(text), list(split_passages(text, size))
    if len(words) > size:
        assert len(passages) > 1
    else:
        assert passages == ([(words[0].start, words[-1].end)] if words else [])
