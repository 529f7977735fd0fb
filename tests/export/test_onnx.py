"""save_onnx, served by the manual's script. An export takes seconds, so each test covers several parameters."""

import json
import logging
import pickle
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import tokenizers
import torch
import transformers as tf
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sklearn.exceptions import NotFittedError

from skctx import BertFineTuneClassifier, BertFineTuneRegressor, BertFineTuneTagger, ContextualVectorizer
from skctx.features.onnx_export import VectorizerGraph
from skctx.finetune import network
from skctx.text.subwords import SubwordTokenizer
from tests import oracle
from tests.helpers import run_python
from tests.models.test_sentence_transformers import save_sentence_transformer
from tests.test_docs import BLOCK
from tests.tiny import DIM, FAMILIES, build_checkpoint

MANUAL = (Path(__file__).parents[2] / "docs/saving.md").read_text(encoding="utf-8")
(SCRIPT,) = (block.partition("\nfeatures = ")[0] for block in BLOCK.findall(MANUAL) if "class OnnxModel" in block)
TEXTS = ["The FILM is not as good as the book.", "", "a [SEP] </s> <|endoftext|>", "Dull", " na\xefve \u6771\u4eac "]
PAIRS = list(zip(TEXTS, ["so", "the book", "", "Why not?", "it is"], strict=True))
LONG_TEXT = "the film is good " * 30
TRAINING = {"epochs": 1, "learning_rate": 0.01, "random_state": 0}


def export_model(estimator, directory):
    estimator.save_onnx(directory / "model.onnx")
    exec(SCRIPT, namespace := {})
    return namespace["OnnxModel"](directory / "model.onnx")


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def read_global_state():
    loggers = logging.root, logging.getLogger("torch.onnx"), logging.getLogger("transformers")
    return (
        [logging.root.manager.disable, *((logger.level, list(logger.handlers)) for logger in loggers)],
        [torch.get_rng_state().tolist(), torch.is_grad_enabled(), torch.get_num_threads(), list(warnings.filters)],
    )


@pytest.mark.hub
def test_a_real_model_is_served_without_torch(tmp_path):
    vectorizer = ContextualVectorizer("sentence-transformers/all-MiniLM-L6-v2")
    vectorizer.save_onnx(tmp_path / "model.onnx")
    texts = [*TEXTS, LONG_TEXT * 2]
    request = """
import sys
features = OnnxModel(sys.argv[1]).run_rows(json.loads(sys.argv[2]))["features"]
print(json.dumps([features.tolist(), list(sys.modules)]))
"""
    features, imported = json.loads(run_python(SCRIPT + request, tmp_path / "model.onnx", json.dumps(texts)).stdout)
    assert "onnxruntime" in imported
    assert not {"torch", "transformers", "skctx", "onnx"} & set(imported)
    assert_close(np.array(features), vectorizer.transform(texts))


def test_layers_and_poolings_match_transformers_and_long_rows_raise(tmp_path, bert):
    parameters = {"layers": [2, 0], "combine": "stack", "pooling": "mean+max+cls+last", "pairs": "joint"}
    model = export_model(ContextualVectorizer(bert, max_length=40, precision="int8", **parameters), tmp_path)
    pairs = [PAIRS[0], PAIRS[3]]
    assert_close(model.run_rows(pairs)["features"], oracle.compute_pooled(bert, pairs)[:, [2, 0]])
    assert_close(model.run_rows(PAIRS)["features"], ContextualVectorizer(bert, **parameters).transform(PAIRS))

    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    weight_names = " ".join(tensor.name for tensor in onnx.load(tmp_path / "model.onnx").graph.initializer)
    assert "layer.1." in weight_names
    assert "layer.2." not in weight_names
    assert torch.__path__[0].encode() not in (tmp_path / "model.onnx").read_bytes()

    with pytest.raises(ValueError, match="A row has 214 tokens, and max_length is 40"):
        model.run_rows([(LONG_TEXT, "so")])
    with pytest.raises(InvalidArgument, match="more than max_length=40 tokens"):
        model.session.run(None, {node.name: np.ones((1, 41), np.int64) for node in model.session.get_inputs()})


def test_separate_pairs_of_a_causal_model_and_no_side_effects(tmp_path, tiny, capfd):
    parameters = {"layers": "last2", "combine": "mean", "pooling": "cls+mean", "normalize": True, "pairs": "separate"}
    vectorizer = ContextualVectorizer(tiny("gpt2"), long_text="truncate", cache=False, **parameters).fit()
    pairs = [*PAIRS, (LONG_TEXT, "")]
    expected, pickled = vectorizer.transform(pairs), pickle.dumps(vectorizer)
    capfd.readouterr()
    state = read_global_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        model = export_model(vectorizer, tmp_path / "new directory")
    assert read_global_state() == state
    assert capfd.readouterr() == ("", "")
    assert pickle.dumps(vectorizer) == pickled
    np.testing.assert_array_equal(vectorizer.transform(pairs), expected)

    assert_close(model.run_rows(pairs)["features"], expected)
    assert_close(model.run_rows([("", "")])["features"], vectorizer.transform([("", "")]))  # a batch with no tokens


def test_sentence_transformers_modules_and_an_unpooled_prompt(tmp_path, tiny):
    stages = modules.Pooling(DIM, ("mean", "max"), include_prompt=False), modules.Dense(2 * DIM, 8), modules.Normalize()
    options = {"prompts": {"q": "the book: "}, "default_prompt_name": "q", "truncate_dim": 6}
    directory = save_sentence_transformer(tmp_path / "source", tiny("xlm-roberta"), *stages, lower=True, **options)
    vectorizer = ContextualVectorizer(directory).fit()
    features = export_model(vectorizer, tmp_path).run_rows(TEXTS)["features"]
    assert_close(features, vectorizer.transform(TEXTS))
    assert_close(features[:1], SentenceTransformer(directory).encode(TEXTS[:1]))

    vectorizer._has_format1_features = True
    with pytest.raises(ValueError, match=r"format 1.*Call fit again"):
        vectorizer.save_onnx(tmp_path / "old.onnx")


def test_a_pretrained_classifier_reads_texts_and_truncated_pairs(tmp_path):
    labels = {0: "positive", 1: "negative", 2: "neutral"}
    directory = build_checkpoint(
        "bert", tmp_path / "source", auto=tf.AutoModelForSequenceClassification, id2label=labels
    )
    classifier = BertFineTuneClassifier.from_pretrained(directory).set_params(max_length=20, long_text="truncate")
    model = export_model(classifier, tmp_path)
    assert model.settings["classes"] == ["negative", "neutral", "positive"]
    for rows in TEXTS, [*PAIRS, (LONG_TEXT, "so"), ("so", LONG_TEXT), (LONG_TEXT, LONG_TEXT), (LONG_TEXT, TEXTS[0])]:
        outputs = model.run_rows(rows)
        assert_close(outputs["logits"], classifier.decision_function(rows))
        assert_close(outputs["probabilities"], classifier.predict_proba(rows))


def test_a_multilabel_classifier_with_a_linear_head(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(network, "has_stock_head", lambda checkpoint, head_type: False)
    X = pd.DataFrame(PAIRS, columns=["first", "second"])
    classifier = BertFineTuneClassifier(tiny("distilbert"), **TRAINING).fit(X, np.eye(5, 3, dtype=int))
    assert classifier._linear
    model = export_model(classifier, tmp_path)
    assert (model.settings["task"], model.settings["classes"]) == ("multilabel", [0, 1, 2])
    assert_close(model.run_rows(PAIRS)["probabilities"], classifier.predict_proba(X))


def test_a_causal_regressor_predicts_in_the_units_of_y(tmp_path, tiny):
    regressor = BertFineTuneRegressor(tiny("gpt2"), **TRAINING).fit(TEXTS, 1e9 + np.arange(5))
    assert_close(export_model(regressor, tmp_path).run_rows(TEXTS)["predictions"], regressor.predict(TEXTS))


def test_a_tagger_maps_tokens_to_words(tmp_path, tiny):
    """XLNet has leading space tokens, words without tokens, and segment ids for a single text."""
    words = ["The", "film", "", "Zq", "<sep>", "\u6771\u4eac", "book", "."]
    tagger = BertFineTuneTagger(tiny("xlnet"), **TRAINING).fit([words], [["O", "B-X", "I-X", "O"] * 2])
    model = export_model(tagger, tmp_path)
    outputs = model.run_words(words)
    assert_close(outputs["probabilities"], tagger.predict_proba([words])[0])
    sentences = [words[start:] + words[:start] for start in range(len(words))] + [[]]
    assert [model.predict_tags(sentence) for sentence in sentences] == tagger.predict(sentences).tolist()


@pytest.mark.parametrize("family", ["bert", "roberta", "t5", "gpt2"])
def test_the_saved_tokenizer_reads_special_tokens_as_text(family):
    pretrained = FAMILIES[family][0]()
    pretrained.add_special_tokens({"extra_special_tokens": ["<special>"]})
    pretrained.add_tokens(["<ordinary>"])
    texts = [*TEXTS, "<special> <ordinary>", *pretrained.all_special_tokens]
    tokenizer = SubwordTokenizer(pretrained, has_segments=False)
    restored = tokenizers.Tokenizer.from_str(tokenizer.serialize(0, None))
    expected = tokenizer.single.fill([tokenizer.encode(texts)], np.arange(len(texts))).tokens
    assert [restored.encode(text).ids for text in texts] == [list(row) for row in expected]
    assert pretrained.convert_tokens_to_ids("<ordinary>") in restored.encode("<ordinary>").ids


@pytest.mark.parametrize(
    ("modify_states", "message"),
    [
        (lambda states, mask: states + (1 - mask).sum(), "if rows are padded, the traced graph differs"),
        (lambda states, mask: states if states.shape[1] <= 30 else -states, "differently beyond 30 tokens"),
        (lambda states, mask: states if states.sum() > 0 else -states, "torch.onnx cannot trace it"),
    ],
    ids=["padding", "length branch", "data branch"],
)
def test_a_failed_export_keeps_the_previous_file(tmp_path, bert, monkeypatch, capfd, modify_states, message):
    def compute_hidden_states(self, inputs):
        states = self.model.embeddings(inputs["input_ids"])
        return [modify_states(states, inputs["attention_mask"])]

    monkeypatch.setattr(VectorizerGraph, "compute_hidden_states", compute_hidden_states)
    (path := tmp_path / "model.onnx").write_text("previous")
    with pytest.raises(ValueError, match=rf"\(bert\) cannot be exported.*{message}"):
        ContextualVectorizer(bert, layers=0).save_onnx(path)
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "previous")]
    assert capfd.readouterr() == ("", "")


def test_errors_name_their_cause(tmp_path, bert, elmo, monkeypatch):
    path = tmp_path / "model.onnx"
    with pytest.raises(ValueError, match="is ELMo"):
        ContextualVectorizer(elmo).save_onnx(path)
    with pytest.raises(NotFittedError):
        BertFineTuneClassifier(bert).save_onnx(path)
    with pytest.raises(ValueError, match="long_text='cut'"):
        ContextualVectorizer(bert, long_text="cut").save_onnx(path)
    with pytest.raises(IsADirectoryError, match="Give a file name"):
        ContextualVectorizer(bert).save_onnx(tmp_path)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match=r"onnxscript.*\[onnx\] extra"):
        ContextualVectorizer(bert).save_onnx(path)
    assert not list(tmp_path.iterdir())
