import numpy as np
import pytest
import torch

from skctx import BertFineTuneClassifier, ContextualVectorizer, SpanVectorizer, TokenVectorizer
from skctx.engine.backends import int8
from tests.engine.test_parity import TEXTS, compute_cosines
from tests.tiny import FAMILIES, SENTENCES

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.mark.parametrize("family", [*FAMILIES, "elmo"])
def test_close_to_float32_and_independent_of_the_batch(tiny, elmo, family):
    vectorizer = ContextualVectorizer(elmo if family == "elmo" else tiny(family), cache=False)
    expected = vectorizer.transform(TEXTS)
    batched = vectorizer.set_params(precision="int8").transform(TEXTS)
    assert np.abs(batched - expected).max() > 1e-4 * np.abs(expected).max()
    assert compute_cosines(batched, expected).min() > 0.99
    assert compute_cosines(batched, np.vstack([vectorizer.transform([text]) for text in TEXTS])).min() > 0.999


@pytest.mark.parametrize("convolution", [False, True])
def test_inputs_outside_the_calibration_range_are_neither_clipped_nor_saturated(monkeypatch, convolution):
    """Inputs with the signs of the weights maximize the sums in the 16-bit accumulator."""
    monkeypatch.setattr(int8, "_prefers_convolution", lambda: convolution)
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(32, 64, generator=generator).sign()
    samples = torch.randn(4000, 64, generator=generator)
    layer = int8.Int8Linear(weight, None, int8.Quantizer(samples, [weight]))
    for scale in (1, 1e4):
        torch.testing.assert_close(layer(scale * weight), scale * weight @ weight.T, rtol=0, atol=scale * 0.64)


def test_torch_reports_the_cpu_capabilities_for_kernel_selection():
    features = torch.cpu.get_capabilities()
    assert features["architecture"] != "x86_64" or {"avx2", "avx_vnni", "avx512_f"} <= set(features)


def test_words_and_spans(bert):
    for cls, X in (TokenVectorizer, TEXTS), (SpanVectorizer, [(text, 0, 3) for text in TEXTS]):
        expected, actual = (np.vstack(cls(bert, precision=name).transform(X)) for name in ("float32", "int8"))
        assert 0.99 < compute_cosines(actual, expected).min() < 1 - 1e-6


def test_a_fine_tuner_trains_in_float32_and_predicts_in_int8(bert):
    classifier = BertFineTuneClassifier(bert, precision="int8", epochs=2, random_state=0, device="cpu")
    actual = classifier.fit(TEXTS, [0, 1] * 14).predict_proba(TEXTS)
    expected = classifier.set_params(precision="float32").fit(TEXTS, [0, 1] * 14).predict_proba(TEXTS)
    assert 1e-6 < np.abs(actual - expected).max() < 0.02


def test_int8_requires_the_cpu(bert, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert ContextualVectorizer(bert, precision="int8").transform(["Good."]).shape == (1, 16)
    with pytest.raises(ValueError, match="runs on the CPU"):
        ContextualVectorizer(bert, precision="int8", device="cuda").fit()


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"])
def test_real_checkpoints(name):
    texts = [*SENTENCES[:30], "", "\u200b ", ".", "!!!! ???? 0000", "東京は日本の首都です。", "x " * 100]
    vectorizer = ContextualVectorizer(name, cache=False)
    expected, actual = (
        vectorizer.set_params(precision=precision).transform(texts) for precision in ("float32", "int8")
    )
    assert compute_cosines(actual, expected).mean() > 0.997
    assert compute_cosines(actual, expected).min() > 0.98
    assert compute_cosines(actual[:10], np.vstack([vectorizer.transform([text]) for text in texts[:10]])).min() > 0.999
