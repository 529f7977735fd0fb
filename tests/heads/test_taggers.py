import pickle
import re

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline

from skctx import SequenceTagger, TokenTagger, TokenVectorizer, split_words
from skctx.inspection import predict_entities
from skctx.metrics import entity_f1_score, entity_f1_scorer

TAGGERS = {
    "bilstm-crf": lambda: SequenceTagger(hidden_size=16, learning_rate=0.02, epochs=15, dropout=0.1, random_state=0),
    "linear": lambda: SequenceTagger(
        hidden_size=0, crf=False, learning_rate=0.05, epochs=25, dropout=0, random_state=0
    ),
    "per word": lambda: TokenTagger(LogisticRegression()),
}
ENTITY_TAGS = {  # an entity of one word and one of three
    "BIO": (["B-X"], ["B-Y", "I-Y", "I-Y"]),
    "BIOES": (["S-X"], ["B-Y", "I-Y", "E-Y"]),
    "IOB1": (["I-X"], ["I-Y", "I-Y", "I-Y"]),
}


def make_corpus(n, scheme="BIO", seed=0):
    rng = np.random.default_rng(seed)
    chunks = [["O"], *([*entity, "O"] for entity in ENTITY_TAGS[scheme])]
    y = [[tag for k in rng.integers(3, size=rng.integers(1, 5)) for tag in chunks[k]] for _ in range(n)]
    codes = {tag: i for i, tag in enumerate(sorted({tag for chunk in chunks for tag in chunk}))}
    return [np.eye(6)[[codes[tag] for tag in tags]] + 0.1 * rng.normal(size=(len(tags), 6)) for tags in y], y


@pytest.mark.parametrize("scheme", ENTITY_TAGS)
@pytest.mark.parametrize("name", TAGGERS)
def test_learns_each_scheme(name, scheme):
    tagger = pickle.loads(pickle.dumps(TAGGERS[name]().fit(*make_corpus(80, scheme))))
    X, y = make_corpus(40, scheme, seed=1)
    X, y = [*X, np.empty((0, 6))], [*y, []]
    predicted, probabilities = tagger.predict(X), tagger.predict_proba(X)
    assert (predicted.shape, type(predicted[0]), predicted[-1]) == ((41,), list, [])
    assert tagger.score(X, y) == entity_f1_score(y, predicted) > 0.9
    np.testing.assert_allclose(np.concatenate(probabilities).sum(1), 1)
    assert np.mean(tagger.classes_[np.concatenate(probabilities).argmax(1)] == np.concatenate(y[:-1])) > 0.97
    np.testing.assert_allclose(tagger.predict_proba(X[3:4])[0], probabilities[3], atol=1e-5)
    assert tagger.predict([]).shape == (0,)


def test_defaults_learn_from_100_sentences():
    assert SequenceTagger(random_state=0).fit(*make_corpus(100)).score(*make_corpus(40, seed=1)) > 0.9


@pytest.mark.parametrize("scheme", ["BIO", "BIOES"])
def test_the_crf_emits_only_valid_sequences(scheme):
    valid = {"BIO": r"(O|B-X|B-Y(I-Y)*)*", "BIOES": r"(O|S-X|B-Y(I-Y)*E-Y)*"}[scheme]
    noise = list(100 * np.random.default_rng(0).normal(size=(200, 7, 6)))

    def compute_valid_rate(crf):
        tagger = SequenceTagger(hidden_size=0, crf=crf, epochs=2, random_state=0).fit(*make_corpus(50, scheme))
        return np.mean([bool(re.fullmatch(valid, "".join(tags))) for tags in tagger.predict(noise)])

    assert compute_valid_rate(crf=True) == 1
    assert compute_valid_rate(crf=False) < 0.9


def test_bilstm_is_bidirectional_and_learns_weights():
    X = np.random.default_rng(0).normal(size=(300, 5, 3, 2))
    sign = np.pad(X[:, :, 1, 0] > 0, ((0, 0), (1, 1)))
    y = (2 * sign[:, :-2] + sign[:, 2:]).tolist()  # each word's tag encodes its two neighbours
    tagger = TAGGERS["bilstm-crf"]().fit(X, y)
    assert tagger.score(X, y) > 0.85  # accuracy, as these are not entity tags
    assert tagger.weights_[1] > 0.7


@pytest.mark.parametrize(
    ("options", "expected_shape"),
    [({}, (12, 6)), ({"projection_size": 5}, (5, 6)), ({"projection_size": 0}, ()), ({"hidden_size": 0}, ())],
)
def test_the_size_of_the_projection(options, expected_shape):
    tagger = SequenceTagger(**{"hidden_size": 4, "epochs": 1} | options).fit(*make_corpus(5))
    assert np.shape(tagger._weights.get("projection.weight")) == expected_shape


def test_the_projection_feeds_the_bilstm_and_the_output():
    X, y = make_corpus(20)
    tagger = SequenceTagger(hidden_size=4, crf=False, epochs=2, random_state=0).fit(X, y)
    state = {name: torch.tensor(array) for name, array in tagger._weights.items()}
    lstm = torch.nn.LSTM(12, 4, bidirectional=True)
    for name, parameter in lstm.named_parameters():
        direction = "leftward" if name.endswith("_reverse") else "rightward"
        parameter.data = state[f"lstm.{direction}.{name.removesuffix('_reverse')}"]
    inputs = (torch.tensor(X[0]).float() - state["mix.means"]) / state["mix.scales"] / state["mix.spread"]
    projected = torch.nn.functional.gelu(inputs @ state["projection.weight"].T + state["projection.bias"])
    logits = torch.cat([lstm(projected)[0], projected], 1) @ state["output.weight"].T + state["output.bias"]
    np.testing.assert_allclose(tagger.predict_proba(X)[0], logits.softmax(1).detach(), atol=1e-5)


@pytest.mark.parametrize("name", TAGGERS)
def test_model_selection_with_ragged_y(name):
    X, y = make_corpus(60)
    y = pd.Series(y, index=range(60, 0, -1))
    tagger = TAGGERS[name]()
    assert not is_classifier(tagger)
    predicted = cross_val_predict(tagger, X, y, cv=2)
    scores = cross_val_score(tagger, X, y, cv=2)
    assert scores[0] == entity_f1_score(y[:30], predicted[:30])
    assert GridSearchCV(tagger, {}, cv=2, scoring=entity_f1_scorer).fit(X, y).best_score_ == scores.mean()


@pytest.mark.parametrize("name", TAGGERS)
def test_predict_entities_on_raw_text(name, tiny):
    names = ["room", "book", "food"]
    texts = [f"{start} {word} {end}" for start in ("the", "a") for word in names for end in ("is good.", "was, too")]
    y = [["B-THING" if word in names else "O" for word in split_words(text)] for text in texts]
    pipeline = make_pipeline(TokenVectorizer(tiny("t5"), layers=0), TAGGERS[name]()).fit(texts * 5, y * 5)
    entities = predict_entities(pipeline, pd.Series(["", "the  book is good.", "a room was, too"], index=[5, 6, 7]))
    assert entities.drop(columns="score").to_numpy().tolist() == [
        [1, 5, 9, "book", "THING", 6],
        [2, 2, 6, "room", "THING", 7],
    ]
    assert entities["score"].between(0.3, 1).all()
    columns = ["row", "start", "end", "text", "type", "score", "index"]
    assert list(predict_entities(pipeline, [])) == list(entities) == columns
    assert [len(tags) for tags in pipeline.predict([["the"] * 700, ["", " ", "\u200b", "New York"]])] == [700, 4]


@pytest.mark.parametrize("name", TAGGERS)
def test_tag_count_mismatch_raises(name):
    X, y = make_corpus(5)
    with pytest.raises(ValueError, match=r"y\[4\] has \d+ tags for \d+ words"):
        TAGGERS[name]().fit(X, [*y[:4], [*y[4], "O"]])
    with pytest.raises(ValueError, match="ectorizer before this step"):
        TAGGERS[name]().fit(["raw text"], [["O", "O"]])


def test_token_tagger_takes_dicts_sparse_rows_stacks_and_weights():
    y = [["B-X", "O"], ["O"]]
    dicts = [[{"title": 1}, {"lower": 1}], [{"lower": 1}]]
    classic = TokenTagger(make_pipeline(DictVectorizer(), LogisticRegression(alpha=0.01)))
    assert classic.fit(dicts, y).predict(dicts).tolist() == y
    arrays = [np.eye(2), np.eye(2)[1:]]
    for X in ([sparse.csr_array(a) for a in arrays], [np.stack([a, a], axis=1) for a in arrays]):
        assert TokenTagger(LogisticRegression(alpha=0.01)).fit(X, y).predict(X).tolist() == y
    identical = [np.ones((1, 2))] * 2
    assert TokenTagger(LogisticRegression()).fit(identical, [["A"], ["B"]], [1, 9]).predict(identical)[0] == ["B"]
