import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, cross_val_score
from torchmetrics.functional.text import squad

from skctx import BertFineTuneReader, ContextualVectorizer, RetrieverReader
from skctx.datasets import load_squad
from skctx.metrics import answer_f1_score, exact_match_score, exact_match_scorer
from skctx.text.answers import locate_answers, read_answers
from tests.finetune.test_parity import assert_same_gradients, load_tokenizer, prepare_training
from tests.tiny import SENTENCES, WORDS

SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
TRAINING_OPTIONS = {"learning_rate": 0.01, "epochs": 20, "random_state": 0}
KEYS = WORDS[20:23]


def generate_examples(n, length, seed):
    """Each context has one word of KEYS, the answer, among random words. Every fourth context has no answer."""
    rng = np.random.default_rng(seed)
    y = [KEYS[i % 3] if i % 4 else "" for i in range(n)]
    contexts = [rng.permutation([answer, *rng.choice(WORDS[:8], length)]) for answer in y]
    return [("which", " ".join(words)) for words in contexts], y


@pytest.fixture(scope="module")
def reader(bert):
    return BertFineTuneReader(bert, max_length=16, **TRAINING_OPTIONS).fit(*generate_examples(64, 20, 0))


def test_reader_learns_answers_and_abstention_across_windows(reader, tmp_path):
    X, y = generate_examples(40, 100, 1)
    spans = reader.predict_spans(pd.DataFrame(X, index=range(40, 0, -1)))
    assert exact_match_score(y, spans["answer"]) > 0.9
    assert spans.index[0] == 40
    assert [c[a:b] for (_, c), a, b in zip(X, spans["start"], spans["end"], strict=True)] == spans["answer"].tolist()
    reader.save_pretrained(tmp_path)
    for copy in pickle.loads(pickle.dumps(reader)), BertFineTuneReader.from_pretrained(tmp_path):
        assert copy.set_params(max_length=16).predict(X).tolist() == spans["answer"].tolist()
    assert all(copy.set_params(abstain=False).predict(X))


@given(st.lists(st.tuples(st.text(max_size=4), st.text(max_size=60)), max_size=4))
def test_answer_is_a_context_substring_independent_of_the_batch(reader, X):
    X = [("which", question + context) for question, context in X]
    spans = reader.predict_spans(X)
    for row, (answer, start, end, score) in zip(X, spans.to_numpy(), strict=True):
        assert answer == row[1][start:end]
        assert reader.predict_spans([row])["score"][0] == pytest.approx(score, abs=1e-3)


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "modernbert", "mpnet", "gpt2", "xlnet", "bart"])
def test_loss_and_gradients(tiny, tmp_path, family):
    """Against transformers' logits, with the softmax over the context and "no answer" alone."""
    X, y = [("who was it", "the staff was kind"), ("why", "it was not the best book")], [("staff", 4), ""]
    estimator = BertFineTuneReader(tiny(family))
    network, span_task, data = prepare_training(estimator, X, y)
    network.export({}).save(tmp_path)
    reference, losses = tf.AutoModelForQuestionAnswering.from_pretrained(tmp_path), []
    for pair, answer in zip(X, y, strict=True):
        inputs = load_tokenizer(tmp_path)(*pair, return_tensors="pt")
        null_index = len(inputs.tokens()) - 1 if family == "xlnet" else 0
        is_masked = torch.tensor([text != 1 and i != null_index for i, text in enumerate(inputs.sequence_ids())])
        output = reference(**inputs)
        for logits, character in (output.start_logits, 4), (output.end_logits, 8):
            target_index = inputs.char_to_token(0, character, 1) if answer else null_index
            losses.append(-logits[0].masked_fill(is_masked, -torch.inf).log_softmax(0)[target_index])
    total, weight = estimator._compute_loss(network, span_task, data, 1000)
    assert_same_gradients(network.model, reference, total, weight, torch.stack(losses).mean())


def test_elmo_and_model_selection(elmo):
    scores = cross_val_score(
        BertFineTuneReader(elmo, **TRAINING_OPTIONS), *generate_examples(32, 3, 0), cv=2, scoring=exact_match_scorer
    )
    assert scores.min() > 0.8


@pytest.mark.parametrize(
    ("answer", "expected_spans"),
    [
        ("art", [(8, 11), (16, 19)]),
        ("tar", [(1, 4)]),
        ((" art", 15), [(16, 19)]),
        ({"text": "art", "answer_start": 8}, [(8, 11)]),
        ({"text": ["art", "of"], "answer_start": [8, 5]}, [(8, 11), (5, 7)]),
        (["of", ("art", 8)], [(5, 7), (8, 11)]),
        ([], []),
        (" ", []),
    ],
)
def test_answer_formats(answer, expected_spans):
    assert locate_answers(read_answers([answer], 1)[0], "star of art and art", "y[0]") == expected_spans


@pytest.mark.parametrize(
    ("answer", "message"), [("Film", "not in its context"), (("film", 0), "not at offset 0"), (np.nan, "fillna")]
)
def test_invalid_answer_error_includes_the_row_index(bert, answer, message):
    with pytest.raises(ValueError, match=rf"y\[1\].*{message}"):
        BertFineTuneReader(bert).fit([("what", "a film")] * 2, ["film", answer])


def test_invalid_questions_raise(reader):
    with pytest.raises(ValueError, match="question first"):
        reader.predict(pd.DataFrame({"context": ["a"], "question": ["b"]}))
    with pytest.raises(ValueError, match=r"X\[1\] has a question of 30 tokens"):
        reader.predict([("a", "b"), ("a " * 30, "b")])


PHRASES = st.lists(st.sampled_from(["The", "a", "mill", "Mill,", "é", "-", "an.d", "x"]), max_size=4).map(" ".join)


@given(st.lists(PHRASES, max_size=3), PHRASES)
def test_metrics_equal_squad_reference(answers, predicted):
    references = [answer for answer in answers if set(answer.split()) - {"The", "a", "-"}] or [""]  # as SQuAD 2.0 does
    expected = squad({"prediction_text": predicted, "id": "0"}, {"answers": {"text": references}, "id": "0"})
    for metric, name in (answer_f1_score, "f1"), (exact_match_score, "exact_match"):
        assert 100 * metric([answers], [predicted]) == pytest.approx(expected[name].item())


def test_load_squad(tmp_path):
    questions = [
        {"id": "1", "question": "Where?", "answers": [{"text": "Köln", "answer_start": offset} for offset in (3, "3")]},
        {"id": "2", "question": "Who?", "answers": [], "is_impossible": True, "plausible_answers": [{"text": "In"}]},
    ]
    content = {"version": "v2.0", "data": [{"title": "T", "paragraphs": [{"context": "In Köln.", "qas": questions}]}]}
    path = tmp_path / "a.json"
    path.write_text(json.dumps(content, ensure_ascii=False, indent=1), "utf-8-sig", newline="\r\n")
    assert load_squad(path).to_numpy().tolist() == [
        ["1", "T", "Where?", "In Köln.", [("Köln", 3)]],
        ["2", "T", "Who?", "In Köln.", []],
    ]
    for text, message in ('{"data":\n[', "line 2: it is not valid JSON"), ("[]", "not in SQuAD's format"):
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            load_squad(path)


@pytest.mark.hub
def test_the_real_reader_finds_an_answer_after_3000_words():
    filler = " ".join(SENTENCES + SENTENCES[:50])
    context = f"{filler} The lighthouse at Skerry Point was designed by Alan Stevenson in 1838."
    assert len(filler.split()) > 3000
    reader = BertFineTuneReader.from_pretrained(SQUAD)
    assert reader.predict([("Who designed the lighthouse?", context)]).tolist() == ["Alan Stevenson"]


DOCUMENTS = [
    f"{WORDS[100]} the {KEYS[0]}",
    "",
    f"the the\r\n \r\n{WORDS[101]} {KEYS[1]} the",
    f"{WORDS[102]} {KEYS[2]}",
]


def test_answer_includes_document_index_and_offsets(reader):
    model = RetrieverReader(reader, n_passages=1).fit(iter(DOCUMENTS))
    assert model.passages_["document"].tolist() == [0, 2, 2, 3]
    for copy in model, pickle.loads(pickle.dumps(model)):
        spans = copy.predict_spans(pd.Series([WORDS[102].upper(), WORDS[101]], index=["a", "b"]))
        assert spans["answer"].to_dict() == {"a": KEYS[2], "b": KEYS[1]}
        assert [DOCUMENTS[d][a:b] for d, a, b in spans[["document", "start", "end"]].to_numpy()] == [KEYS[2], KEYS[1]]
    assert b"bm25s" not in pickle.dumps(model)
    assert [len(model.set_params(n_passages=9).predict(X)) for X in ([], ["", "?", "zzz"])] == [0, 3]


def test_a_vectorizer_retrieves_by_cosine(reader, bert):
    model = RetrieverReader(reader.encoder_, retriever=ContextualVectorizer(bert), n_passages=1).fit(DOCUMENTS)
    spans = model.predict_spans([DOCUMENTS[3], DOCUMENTS[0]])
    assert spans["document"].tolist() == [3, 0]
    np.testing.assert_allclose(spans["retriever_score"], 20, rtol=1e-5)
    np.testing.assert_allclose(spans["score"], 10 + spans["reader_score"] / 2, rtol=1e-5)


@given(st.integers(1, 12), st.integers(1, 60))
def test_passages_cover_every_word(reader, size, n_words):
    passages = RetrieverReader(reader, passage_words=size).fit([" ".join(map(str, range(n_words)))]).passages_
    words = passages["passage"].str.split()
    assert set(words.explode()) == set(map(str, range(n_words)))
    assert words.str.len().max() <= size


def test_retriever_weight_search_runs_the_reader_once_per_fold(reader, monkeypatch):
    calls, read = [], BertFineTuneReader.predict_spans
    monkeypatch.setattr(BertFineTuneReader, "predict_spans", lambda self, X: calls.append(X) or read(self, X))
    model = RetrieverReader(FrozenEstimator(reader), documents=DOCUMENTS, n_passages=4)
    search = GridSearchCV(model, {"retriever_weight": [0, 1]}, cv=3, error_score="raise").fit(WORDS[100:103], KEYS)
    assert (search.best_params_, search.best_score_, len(calls)) == ({"retriever_weight": 1}, 1, 3)
    with pytest.raises(ValueError, match="FrozenEstimator"):
        clone(RetrieverReader(reader)).fit(DOCUMENTS)
    with pytest.raises(ValueError, match="set documents"):
        RetrieverReader(reader).fit(WORDS[100:103], KEYS)
