"""Decoding tags within the scheme of the training data."""

from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skctx import BertFineTuneTagger, SequenceTagger
from skctx.tasks.tagging import Tagging
from skctx.text.tags import is_valid_transition

TAG_SETS = {"BIO": "B-X B-Y I-X I-Y O", "IOB1": "B-X I-X I-Y O", "BIOES": "B-X E-X I-X O S-X"}
WORDS = [["the", "film", "is", "good"], ["a", "book", "is", "not", "good"]]
BIO = [["B-X", "I-X", "O", "B-Y"], ["B-Y", "I-Y", "O", "B-X", "B-X"]]
IOB1 = [["I-X", "I-X", "O", "I-Y"], ["I-Y", "I-Y", "O", "I-X", "B-X"]]


def is_valid_sequence(scheme, tags):
    return all(is_valid_transition(scheme, *pair) for pair in pairwise(["O", *tags, "O"]))


@given(st.sampled_from(list(TAG_SETS)), st.lists(st.integers(0, 4), max_size=5), st.integers(0, 1000))
def test_decoding_equals_a_search_over_all_valid_sequences(scheme, lengths, seed):
    classes = np.array(TAG_SETS[scheme].split())
    logits = np.random.default_rng(seed).normal(size=(sum(lengths), len(classes)))
    expected = []
    for row, length in zip(np.split(logits, np.cumsum(lengths, dtype=int)), lengths, strict=False):
        paths = [list(path) for path in product(range(len(classes)), repeat=length)]
        valid = [path for path in paths if is_valid_sequence(scheme, classes[path])]
        expected.append(classes[max(valid, key=lambda path: row[range(length), path].sum())].tolist())
    assert Tagging(classes, scheme).decode(logits, np.array(lengths, dtype=int), in_scheme=True).tolist() == expected


def test_an_entity_ends_before_the_truncated_words():
    logits = np.array([[9.0, 0, 0, 0, 1], [0, 0, 9, 0, 1], [0, 0, 0, 0, 0]])
    task = Tagging(np.array(TAG_SETS["BIOES"].split()), "BIOES")
    assert task.decode(logits, np.array([3]), in_scheme=True).tolist() == [["B-X", "E-X", "O"]]
    assert task.decode(logits, np.array([3])).tolist() == [["B-X", "I-X", "O"]]  # as LayerSearchCV's folds need


def test_a_type_that_never_has_a_b_tag_is_still_predicted():
    y = [["B-X", "I-X", "O"]] * 9 + [["O", "I-Y", "O"]]
    X = [np.eye(4)[[["O", "B-X", "I-X", "I-Y"].index(tag) for tag in tags]] for tags in y]
    tagger = SequenceTagger(hidden_size=0, dropout=0, learning_rate=0.1, random_state=0).fit(X, y)
    assert tagger._get_task().scheme == "BIO"
    assert tagger.predict(X).tolist() == y


def test_a_fine_tuner_predicts_valid_sequences_also_after_saving(bert, tmp_path):
    tagger = BertFineTuneTagger(bert, epochs=20, learning_rate=0.01, random_state=0).fit(WORDS, BIO)
    X = [np.random.default_rng(seed).permutation(WORDS[0] + WORDS[1]).tolist() for seed in range(10)]
    assert not all(is_valid_sequence("BIO", tagger.classes_[row.argmax(1)]) for row in tagger.predict_proba(X))
    assert all(is_valid_sequence("BIO", tags) for tags in tagger.predict(X))
    tagger.save_pretrained(tmp_path)
    assert BertFineTuneTagger.from_pretrained(tmp_path).predict(X).tolist() == tagger.predict(X).tolist()


@pytest.mark.parametrize("is_fine_tuner", [True, False])
def test_a_warm_start_changes_the_scheme_only_if_the_new_tags_contradict_it(bert, is_fine_tuner):
    tagger = BertFineTuneTagger(bert) if is_fine_tuner else SequenceTagger(hidden_size=0)
    X = WORDS if is_fine_tuner else [np.eye(5)[: len(words)] for words in WORDS]
    tagger.set_params(epochs=1, warm_start=True).fit(X, BIO)
    assert tagger.fit(X, IOB1)._get_task().scheme == "IOB1"
    assert tagger.fit(X, [["O"] * len(words) for words in WORDS])._get_task().scheme == "IOB1"
