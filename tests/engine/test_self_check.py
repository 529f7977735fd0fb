"""A fast backend that differs from the reference is replaced by it."""

import pytest
import torch

from skctx import BertFineTuneClassifier, ContextualVectorizer
from skctx.engine import selection
from skctx.engine.backends import attention
from tests import oracle
from tests.engine.emulation import forget_models
from tests.engine.test_parity import ALL_FEATURES, TEXTS
from tests.tiny import build_checkpoint


def raise_compile_error(*args, **kwargs):
    raise RuntimeError("the kernel did not compile")


def return_query(query, *args, **kwargs):
    return 100 * query


@pytest.mark.parametrize(("kernel", "message"), [(raise_compile_error, "did not compile"), (return_query, "differ")])
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_faulty_backend_falls_back_with_one_warning(tmp_path, monkeypatch, family, kernel, message):
    monkeypatch.setattr(selection, "_check_results", {})
    monkeypatch.setattr(attention.Packing, "attend", staticmethod(kernel))
    first, second = (build_checkpoint(family, tmp_path / str(seed), seed=seed + len(message)) for seed in (700, 701))
    with pytest.warns(UserWarning, match=f"The fast backend for {family} .*{message}") as warnings:
        results = [
            ContextualVectorizer(directory, device="cpu", **ALL_FEATURES).transform(TEXTS)
            for directory in (first, second)
        ]
    assert len(warnings) == 1
    for directory, actual in zip((first, second), results, strict=True):
        oracle.assert_close(actual, oracle.compute_pooled(directory, TEXTS))
    with pytest.warns(UserWarning, match="The fast backend"):
        assert len(BertFineTuneClassifier(first, epochs=1, device="cpu").fit(TEXTS[:4], [0, 1] * 2).history_) == 1


def test_the_attention_kernel_of_mixed_precision_is_checked_too(bert, monkeypatch):
    forget_models(monkeypatch)
    monkeypatch.setattr(attention, "supports_flash", lambda device, dtype, head_dim: dtype == torch.bfloat16)
    monkeypatch.setattr(attention, "compute_flash_attention", return_query)
    with pytest.warns(UserWarning, match="The fast backend for bert .*differ"):
        BertFineTuneClassifier(bert, epochs=1, device="cpu").fit(TEXTS[:4], [0, 1] * 2)
