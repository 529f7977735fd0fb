"""class_weight on taggers. Every word is the same, so the best model predicts the weighted frequencies of the tags."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import skctx

TAGS = [["O"]] * 75 + [["B-PER"]] * 10 + [["I-PER"]] * 10 + [["B-LOC"]] * 5  # in no scheme, so the CRF forbids none
HEAD_OPTIONS = {"epochs": 200, "learning_rate": 0.05, "dropout": 0, "batch_size": 100, "random_state": 0}
TAGGERS = {
    "probe": lambda bert: skctx.BertFineTuneTagger(bert, epochs=1, random_state=0),
    "fine-tuner": lambda bert: skctx.BertFineTuneTagger(
        bert, probe=False, freeze="all", epochs=40, learning_rate=0.004, random_state=0
    ),
    "softmax": lambda bert: skctx.SequenceTagger(hidden_size=0, crf=False, **HEAD_OPTIONS),
    "crf": lambda bert: skctx.SequenceTagger(hidden_size=0, **HEAD_OPTIONS),
    "mixer": lambda bert: skctx.LayerMixer("tagging"),
    "token": lambda bert: skctx.TokenTagger(make_pipeline(StandardScaler(), LogisticRegression())),
    "search": lambda bert: skctx.LayerSearchCV(
        skctx.TokenVectorizer(bert), layers=[1], task="tagging", cv=[(np.arange(100),) * 2]
    ),
}


def build_rows(name):
    return [["the"]] * 100 if name in ("probe", "fine-tuner", "search") else [np.ones((1, 2, 3))] * 100


@pytest.mark.parametrize("name", TAGGERS)
@pytest.mark.parametrize(
    ("class_weight", "expected"),
    [("balanced", [1, 1, 1, 1]), ({"PER": 4, "I-PER": 8, "O": 0.5}, [5, 40, 80, 37.5])],
    ids=["balanced", "dict"],
)
def test_probabilities_follow_the_weighted_frequencies(bert, name, class_weight, expected):
    tagger, X = TAGGERS[name](bert), build_rows(name)
    tagger.set_params(class_weight=class_weight).fit(X, TAGS)
    np.testing.assert_allclose(tagger.predict_proba(X[:1])[0][0], np.divide(expected, sum(expected)), atol=0.04)


@pytest.mark.parametrize("name", TAGGERS)
def test_an_unknown_key_is_an_error(bert, name):
    with pytest.raises(ValueError, match="has the key 'PERSON'"):
        TAGGERS[name](bert).set_params(class_weight={"PERSON": 2}).fit(build_rows(name), TAGS)
