"""The GPU attention implementations, run on the CPU."""

import numpy as np
import pytest
import torch

from skctx import ContextualVectorizer
from skctx.engine.backends import attention
from skctx.engine.pooling import Segments
from skctx.models.architectures import ARCHITECTURES
from tests import oracle
from tests.engine.emulation import emulate_flash_attention
from tests.engine.test_parity import ALL_FEATURES, TEXTS
from tests.finetune import test_parity as training
from tests.tiny import FAMILIES

PACKED = [family for family, entry in ARCHITECTURES.items() if entry.layout == "packed" and family in FAMILIES]


@pytest.fixture
def padded_groups(monkeypatch):
    monkeypatch.setitem(attention._MAX_LENGTH_RATIO, "cpu", attention._MAX_LENGTH_RATIO["gpu"])


def test_padding_at_most_doubles_window_length(padded_groups):
    groups = attention.Packing(np.array([64, 40, 32, 31, 16, 3, 3, 5]), torch.device("cpu")).groups
    assert [group.shape for group in groups] == [(3, 64), (2, 31), (2, 3), (1, 5)]


@pytest.mark.parametrize("family", PACKED)
def test_padded_groups(tiny, family, padded_groups):
    actual = ContextualVectorizer(tiny(family), device="cpu", **ALL_FEATURES).transform(TEXTS)
    oracle.assert_close(actual, oracle.compute_pooled(tiny(family), TEXTS))


@pytest.mark.parametrize("family", ["bert", "gemma3_text", "modernbert", "mpnet"])
def test_gradients_through_padded_groups(tiny, tmp_path, family, padded_groups):
    training.test_loss_and_gradients(tiny, tmp_path, family, "tags")


@pytest.mark.parametrize("family", ["bert", "gemma3_text", "modernbert"])
def test_flash_attention_arguments(tiny, tmp_path, family, monkeypatch):
    calls = emulate_flash_attention(monkeypatch)
    training.test_loss_and_gradients(tiny, tmp_path, family, "tags")
    assert calls


def test_the_max_pooling_of_cuda_equals_that_of_the_cpu(monkeypatch):
    states = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
    states[9, 2] = torch.nan  # an overflow must stay visible
    segments = Segments(np.array([1, 4, 8]), np.array([3, 1, 4]), 0, torch.device("cpu"))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    expected = torch.stack([states[1:4].amax(0), states[4], states[8:].amax(0)])
    torch.testing.assert_close(segments.pool(states, "max"), expected, equal_nan=True)
