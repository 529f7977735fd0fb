"""Entities and their scores, against seqeval."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval import metrics as seqeval
from seqeval.metrics.sequence_labeling import get_entities

from skctx import metrics
from skctx.text.tags import detect_scheme, find_entities

tag = st.sampled_from(["O", "O", *(f"{prefix}-{type_}" for prefix in "BIES" for type_ in ("PER", "creative-work"))])
corpus = st.lists(st.lists(st.tuples(tag, tag), min_size=1, max_size=8), min_size=1, max_size=6)


@given(st.lists(tag, max_size=12))
def test_entities(tags):
    assert find_entities(tags) == [(type_, start, end + 1) for type_, start, end in get_entities(tags)]


@pytest.mark.parametrize("average", ["micro", "macro", "weighted"])
@given(corpus=corpus)
def test_scores(corpus, average):
    true, predicted = ([["B-PER"], *([pair[i] for pair in row] for row in corpus)] for i in (0, 1))
    for name in ("precision", "recall", "f1"):
        expected = getattr(seqeval, f"{name}_score")(true, predicted, average=average, zero_division=0)
        assert getattr(metrics, f"entity_{name}_score")(true, predicted, average=average) == pytest.approx(expected)
    report = seqeval.classification_report(true, predicted, output_dict=True, zero_division=0)
    actual = metrics.entity_report(true, predicted)
    assert list(actual.index) == list(report)
    np.testing.assert_allclose(actual, [list(row.values()) for row in report.values()])


@pytest.mark.parametrize(
    ("tags", "scheme"),
    [
        ("B-X I-X B-X O B-Y", "BIO"),
        ("I-X I-X B-X O I-Y", "IOB1"),
        ("B-X E-X S-X O S-Y", "BIOES"),
        ("B-X L-X U-X O U-Y", "BIOES"),
        ("I-X E-X I-X O I-Y", None),
    ],
)
def test_schemes_yield_equal_entities(tags, scheme):
    assert find_entities(tags.split()) == [("X", 0, 2), ("X", 2, 3), ("Y", 4, 5)]
    assert detect_scheme([tags.split()]) == scheme


def test_scheme_detection_tolerates_errors():
    assert detect_scheme([["B-X", "I-X", "O"]] * 20 + [["O", "I-X"]]) == "BIO"


def test_weights_count_as_repeats():
    true, predicted = [["B-X"], ["B-X", "O"]], [["B-X"], ["O", "B-X"]]
    assert metrics.entity_f1_score(true, predicted, sample_weight=[3, 1]) == 0.75


def test_tagging_score_counts_entities_or_words():
    assert metrics.tagging_score([["B-X", "I-X", "O", "O"]], [["B-X", "O", "O", "O"]]) == 0
    assert metrics.tagging_score([["DET", "NOUN"], ["X"]], [["DET", "VERB"], ["X"]]) == pytest.approx(2 / 3)
    assert metrics.entity_f1_score([["O"], []], [["O"], []]) == 0


@pytest.mark.parametrize(
    ("true", "message"),
    [
        (["O"], "one tag per word"),
        ([["O", "O"]], "2 tags for 1"),
        ([["NOUN"]], "not an entity tag"),
        ([[None]], "missing"),
    ],
)
def test_invalid_tags(true, message):
    with pytest.raises(ValueError, match=message):
        metrics.entity_f1_score(true, [["O"]])
