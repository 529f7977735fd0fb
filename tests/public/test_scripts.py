"""Tag schemes, words, graphemes, and scripts without spaces."""

import unicodedata
from itertools import pairwise

import numpy as np
import pytest
import regex
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from sklearn.dummy import DummyClassifier
from torchmetrics.functional.text import squad

import skctx
from skctx import metrics, split_words
from skctx.datasets import load_conll
from skctx.inspection import predict_entities
from tests.tiny import build_checkpoint

SCHEMES = ["B-PER M-PER E-PER O", "B_PER I_PER I_PER O", "b-per i-per i-per o", "PER-B PER-I PER-I O"]


@pytest.mark.parametrize("spelling", SCHEMES)
def test_every_entity_tag_format_is_scored_by_entity(tmp_path, spelling):
    tags = spelling.split() + spelling.split()[-1:] * 16
    X, y = [np.eye(20)], [tags]
    assert skctx.TokenTagger(DummyClassifier()).fit(X, y).score(X, y) == 0
    assert metrics.entity_report(y, y)["support"]["micro avg"] == 1

    (tmp_path / "a.conll").write_text("".join(f"w{i} NN I-NP {tag}\n" for i, tag in enumerate(tags)))
    assert load_conll(tmp_path / "a.conll")["tags"].tolist() == y

    crf = skctx.SequenceTagger(hidden_size=0, epochs=1, random_state=0).fit(X, y)
    for predicted in crf.predict(np.random.default_rng(0).normal(0, 50, (30, 6, 20))):
        assert (tags[-1], tags[1]) not in pairwise([tags[-1], *predicted])


def test_invalid_tag_error_includes_the_row_index(bert):
    y = [["B-PER", "I-PER", "O"], ["O", "O", "O"], ["O", "0", "B-LOC"]]
    for tagger, X in [
        (skctx.TokenTagger(DummyClassifier()), np.ones((3, 3, 2))),
        (skctx.SequenceTagger(epochs=1), np.ones((3, 3, 2))),
        (skctx.BertFineTuneTagger(bert, epochs=1), ["a b c"] * 3),
    ]:
        with pytest.raises(ValueError, match=r"y\[2\] has the tag '0'"):
            tagger.fit(X, y)
    with pytest.raises(ValueError, match=r"y_true\[2\] has the tag '0'"):
        metrics.tagging_score(y, [["O"] * 3] * 3)


def test_parts_of_speech_that_look_like_entity_tags_are_scored_by_word():
    assert metrics.tagging_score([["S", "E", "B", "V", "NOUN"]], [["S", "E", "B", "V", "V"]]) == 0.8


@pytest.mark.hub
def test_entities_of_a_real_tagger():
    expected = {
        "The firm hired J. R. Brown.": ["J. R. Brown"],
        "They opened the Paris-Berlin route.": ["Paris", "Berlin"],
        "The London-based firm grew.": ["London"],
        "Follow @Microsoft and #London": ["Microsoft", "London"],
        "We met O'Brien and Jean-Pierre Dupont.": ["O'Brien", "Jean-Pierre Dupont"],
        "She lives in \u200eNorway\u200e.": ["Norway"],
        "She lives in Nor\xadway.": ["Nor\xadway"],
    }
    entities = predict_entities(skctx.BertFineTuneTagger.from_pretrained("dslim/bert-base-NER"), list(expected))
    assert {text: entities["text"][entities["row"] == i].tolist() for i, text in enumerate(expected)} == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("メアリーはパリに", "メ ア リ ー は パ リ に"),
        ("私はGoogleで働く", "私 は Google で 働 く"),
        ("ที่นี่กรุงเทพ", "ที่ นี่ ก รุ ง เ ท พ"),
        ("in \u200eNorway\u200e.\ufeff Nor\xadway", "in Norway . Norway"),
        ("می\u200cروم 한국어", "می\u200cروم 한국어"),
    ],
)
def test_split_words(text, words):
    assert split_words(text) == words.split(" ")


@given(st.text(st.sampled_from("a1.-@'\u0301\u20e3\ufe0f\u0e48\u0e33\u0e17\u3099\u304b\u093f\u0915")))
def test_no_word_splits_a_grapheme(text):
    boundaries = {match.end() for match in regex.finditer(r"\X", text)}
    assert set(np.cumsum([len(word) for word in split_words(text)])) <= boundaries


@pytest.mark.parametrize("answer", ["Cafe\u0301", "नमस्ते", "ที่นี่"])
def test_an_answer_keeps_its_combining_marks(tmp_path, answer):
    reader = skctx.BertFineTuneReader(build_checkpoint("bert", tmp_path), epochs=40, learning_rate=0.01, random_state=0)
    X = [("what", f"the {answer} book")]
    assert reader.fit(X, [answer]).predict(X).tolist() == [answer]


ALPHABETS = {
    "Thai": "กขคงจฉชซญดตถทนบปผพฟมยรลวสหอ",
    "kana": "あいうえおかきくけこさしすせそたちつてとなにぬねの",
    "accents": "áéíóúàèñõü",
}


@pytest.mark.parametrize("script", ALPHABETS)
def test_bm25_finds_the_passage_in_any_script(tmp_path, script):
    """Passages of 30 random words, and questions that hold 4 of those and 2 others."""
    rng, separator = np.random.default_rng(0), " " if script == "accents" else ""
    words = np.array(["".join(rng.choice(list(ALPHABETS[script]), rng.integers(3, 7))) for _ in range(2000)])
    passages = rng.choice(words, (100, 30))
    questions = [separator.join([*rng.choice(passage, 4), *rng.choice(words, 2)]) for passage in passages]
    retriever = skctx.RetrieverReader(
        build_checkpoint("bert", tmp_path, auto=tf.AutoModelForQuestionAnswering, max_position_embeddings=128),
        retriever_weight=1,
    )
    retriever.fit([unicodedata.normalize("NFD", separator.join(passage)) for passage in passages])
    assert (retriever.predict_spans(questions)["document"] == np.arange(100)).mean() > 0.9


def test_text_metrics_give_partial_credit_in_scripts_without_spaces():
    assert metrics.answer_f1_score(["北京大学"], ["在北京大学"]) == pytest.approx(8 / 9)
    assert metrics.answer_f1_score(["北京"], ["北京。"]) == metrics.exact_match_score(["北京"], ["北京。"]) == 1
    assert metrics.exact_match_score(["caf\xe9", "दिल्ली"], ["cafe\u0301", "दिल्ली।"]) == 1
    assert 0.7 < metrics.rouge_score(["ฉันชอบกินข้าวมาก"], ["ฉันชอบกินข้าว"]) < 1


ENGLISH = st.text(st.sampled_from([*"abthe .,-'1é", "\u2013", "\u201c", "\u2019", "£", "°"]), max_size=12)


@given(ENGLISH, ENGLISH)
def test_english_answer_scores_equal_squad_reference(true, predicted):
    expected = squad({"prediction_text": predicted, "id": "1"}, {"answers": {"text": [true]}, "id": "1"})
    assert metrics.answer_f1_score([true], [predicted]) == pytest.approx(expected["f1"].item() / 100, abs=1e-6)
