"""Series of small batches on ONNX Runtime, against transformers."""

import os

import pytest
import torch

import skctx
from skctx import ContextualVectorizer
from skctx.engine.backends import onnx_graph, onnx_runtime
from skctx.engine.backends.bert import BertBackend
from skctx.models.architectures import ARCHITECTURES
from tests import oracle
from tests.engine.emulation import forget_models
from tests.engine.test_parity import ALL_FEATURES, TEXTS, compute_cosines
from tests.helpers import run_python
from tests.tiny import DEPTH, SENTENCES, build_checkpoint

OPTIONS = ALL_FEATURES | {"device": "cpu"}


@pytest.fixture
def torch_batches(monkeypatch):
    """The token count of each batch that PyTorch encodes."""
    forget_models(monkeypatch)
    monkeypatch.setattr(onnx_runtime, "_MIN_DIM", 0)
    token_counts, iter_states = [], BertBackend.iter_packed_states

    def iter_counted_states(self, table, *args):
        token_counts.append(table.shape[1])
        return iter_states(self, table, *args)

    monkeypatch.setattr(BertBackend, "iter_packed_states", iter_counted_states)
    return token_counts


def start_session(vectorizer):
    for _ in range(onnx_runtime._BATCHES_BEFORE_SESSION):
        vectorizer.transform(["Good."])
    return vectorizer


@pytest.mark.parametrize("family", [family for family, entry in ARCHITECTURES.items() if entry.block_paths])
def test_layers_pairs_and_words(tiny, family, torch_batches):
    directory, texts, words = tiny(family), TEXTS[-5:], SENTENCES[0].split()
    vectorizer, expected = (
        start_session(ContextualVectorizer(directory, **OPTIONS)),
        oracle.compute_pooled(directory, texts),
    )
    batch_count = len(torch_batches)
    oracle.assert_close(vectorizer.transform(texts), expected)
    for layer in range(DEPTH + 1):
        oracle.assert_close(vectorizer.set_params(layers=layer).transform(texts[:1]), expected[:1, [layer]])
    pairs = [("A fine film.", "Not at all."), ("Good", "The room")]
    oracle.assert_close(
        ContextualVectorizer(directory, pairs="joint", **OPTIONS).transform(pairs),
        oracle.compute_pooled(directory, pairs),
    )
    (vectors,) = skctx.TokenVectorizer(directory, subwords="first", cache=False, device="cpu").transform([words])
    oracle.assert_close(vectors, oracle.compute_word_vectors(directory, words, "first")[:, -1])
    assert len(torch_batches) == batch_count > 0


def test_a_fine_tuner_predicts_the_same(bert, torch_batches):
    classifier = skctx.BertFineTuneClassifier(bert, epochs=1, device="cpu").fit(TEXTS[:4], [0, 1] * 2)
    first, *_ = (classifier.predict_proba(TEXTS[-3:]) for _ in range(onnx_runtime._BATCHES_BEFORE_SESSION))
    batch_count = len(torch_batches)
    oracle.assert_close(classifier.predict_proba(TEXTS[-3:]), first, 1e-5)
    assert len(torch_batches) == batch_count


def test_int8_is_as_close_as_on_pytorch(bert, torch_batches):
    vectorizer, texts = ContextualVectorizer(bert, precision="int8", cache=False), ["", *TEXTS[-5:]]
    expected = ContextualVectorizer(bert, cache=False).transform(texts)
    on_torch = vectorizer.transform(texts)
    start_session(vectorizer)
    batch_count = len(torch_batches)
    actual = vectorizer.transform(texts)
    assert len(torch_batches) == batch_count
    assert compute_cosines(actual, on_torch).min() > 0.9999
    assert compute_cosines(actual, expected).min() > 0.999


def test_large_batches_stay_on_pytorch_and_start_no_session(bert, torch_batches, monkeypatch):
    monkeypatch.setattr(onnx_graph, "create_session", None)  # calling it would warn, which is an error here
    vectorizer = ContextualVectorizer(bert, **OPTIONS)
    for _ in range(20):
        vectorizer.transform(SENTENCES[:40])
        vectorizer.transform(["Good."])
    assert sum(count > onnx_runtime._MAX_TOKENS for count in torch_batches) == 20


def test_a_change_of_the_thread_count_is_respected(bert, torch_batches, monkeypatch):
    vectorizer = start_session(ContextualVectorizer(bert, **OPTIONS))
    batch_count = len(torch_batches)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    vectorizer.transform(["Good."])
    assert len(torch_batches) == batch_count + 1


def test_a_wrong_session_is_not_used(bert, torch_batches, monkeypatch):
    monkeypatch.setattr(onnx_graph._GraphBuilder, "add_norm", lambda self, norm, x: self.add_node("Identity", x))
    with pytest.warns(UserWarning, match="The fast backend on ONNX Runtime .* differ") as warnings:
        vectorizer = start_session(start_session(ContextualVectorizer(bert, **OPTIONS)))
    assert len(warnings) == 1
    oracle.assert_close(vectorizer.transform(TEXTS[:2]), oracle.compute_pooled(bert, TEXTS[:2]))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_telemetry_is_off_and_a_forked_child_encodes_and_exits(tmp_path, monkeypatch):
    code = """
        import gc, os, sys, torch, skctx
        from skctx._utils import sharing

        class ImportCheck:
            def find_spec(self, name, *args):
                if name == "onnxruntime.capi" and os.environ.get("ORT_DISABLE_TELEMETRY") != "1":
                    os._exit(3)

        sys.meta_path.insert(0, ImportCheck())
        torch.set_num_threads(2)
        vectorizer = skctx.ContextualVectorizer(sys.argv[1], device="cpu")
        expected = [vectorizer.transform(["Good."]) for _ in range(20)][-1]
        assert "onnxruntime.capi" in sys.modules
        if not (pid := os.fork()):
            is_close = abs(vectorizer.transform(["Good."]) - expected).max() < 1e-5
            sharing._models.clear(), gc.collect()
            sys.exit(not is_close)
        print(os.waitpid(pid, 0)[1])
    """
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    assert run_python(code, build_checkpoint("bert", tmp_path, noise=0.02, hidden_size=64)).stdout.split() == ["0"]
