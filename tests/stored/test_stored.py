"""Estimators and caches saved in each format still load and give the same results."""

import inspect
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import transformers as tf
from sklearn.base import clone

import skctx
from skctx._utils import persistence
from tests.stored.make import ENTITIES, LABELS, TAGS, flatten_output
from tests.tiny import build_checkpoint, build_elmo


@pytest.fixture(params=range(1, persistence.FORMAT + 1))
def format_version(request, tmp_path, monkeypatch):
    """A format version, whose archive is extracted into the working directory."""
    with zipfile.ZipFile(Path(__file__).with_name(f"format{request.param}.zip")) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    return request.param


def load_cases():
    return pickle.loads(Path("estimators.pickle").read_bytes())


def test_stored_estimators_and_cache_give_stored_results(format_version, encoded):
    stored = load_cases()
    for model, method, X, expected in stored:
        encoded.clear()
        outputs = [flatten_output(getattr(model, method)(X))]
        if getattr(model, "cache", None):
            assert not encoded
            outputs.append(flatten_output(model.set_params(cache=False).transform(X)))
            assert len(encoded) == len(X)  # verifies that `encoded` records forward passes
        for actual in outputs:
            assert actual.tolist() == (
                pytest.approx(expected.tolist(), abs=1e-4) if actual.dtype.kind == "f" else expected.tolist()
            )
    assert not list(Path("cache").glob("*.sqlite"))

    # A TokenTagger holds only a scikit-learn estimator, whose pickle compatibility depends on scikit-learn.
    estimators = {name for name in skctx.__all__ if name[0].isupper()} - {"TokenTagger"}
    assert format_version < persistence.FORMAT or {type(case[0]).__name__ for case in stored} == estimators


def test_a_stored_tagger_continues_with_its_own_architecture(format_version):
    ((tagger, _, X, _),) = (case for case in load_cases() if isinstance(case[0], skctx.SequenceTagger))
    shapes = {name: array.shape for name, array in tagger._weights.items()}
    tagger.set_params(warm_start=True).fit(X, TAGS)
    assert {name: array.shape for name, array in tagger._weights.items()} == shapes


def add_parameter(cls, monkeypatch):
    original, signature = cls.__init__, inspect.signature(cls.__init__)

    def __init__(self, *args, added="default", **kwargs):
        original(self, *args, **kwargs)
        self.added = added

    parameter = inspect.Parameter("added", inspect.Parameter.KEYWORD_ONLY, default="default")
    __init__.__signature__ = signature.replace(parameters=[*signature.parameters.values(), parameter])
    monkeypatch.setattr(cls, "__init__", __init__)


def test_stored_estimators_load_after_a_parameter_is_added(format_version, monkeypatch):
    for cls in {type(case[0]) for case in load_cases()}:
        add_parameter(cls, monkeypatch)
    build_checkpoint("bart", Path("bart"), auto=tf.AutoModelForSeq2SeqLM, encoder_layers=1)
    Path("elmo").mkdir()
    build_elmo(Path("elmo"))
    targets = {"Tagger": TAGS, "Regressor": [1, 2, 3, 4], "Choice": [0, 1, 0, 1], "Reader": ["room", "book"] * 2}
    targets |= {"Retriever": None, "Recognizer": ENTITIES}
    for model, method, X, _ in load_cases():
        name = type(model).__name__
        assert repr(model).startswith(name)
        copy = clone(model)
        assert model.get_params()["added"] == copy.added == "default"
        y = next((y for suffix, y in targets.items() if name.endswith(suffix)), LABELS)
        if name == "RetrieverReader":
            copy.set_params(reader=model.reader)  # clone discards the fitted reader
            y = None
        np.testing.assert_array_equal(
            *(flatten_output(getattr(estimator.fit(X, y), method)(X)) for estimator in (model, copy))
        )


@pytest.mark.parametrize(
    "path",
    [
        "skctx.encoders.checkpoint.Checkpoint",
        "skctx.finetune.adapter.DomainAdapter",
        "skctx.heads.token_tagger.TokenTagger",
        "skctx.inspection.scores.LayerScoresDisplay",
        "skctx.metrics.tagging.entity_f1_score",  # in the scorer of a saved search
        "skctx.metrics.texts.answer_f1_score",
        "skctx.retrieval.RetrieverReader",
        "skctx.words.split_words",  # as the tokenizer of a saved CountVectorizer
    ],
)
def test_the_paths_in_format_1_pickles_resolve(path):
    module, _, name = path.rpartition(".")
    assert pickle.loads(f"c{module}\n{name}\n.".encode()).__name__ == name
