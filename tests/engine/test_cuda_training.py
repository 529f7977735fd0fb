"""Training steps that are replayed from CUDA graphs, against the same steps without them."""

import numpy as np
import pytest
import torch

import skctx
from skctx.engine.backends.cuda import graphs, training
from tests.engine.emulation import emulate_flash_attention
from tests.engine.test_attention import PACKED
from tests.finetune.test_parity import prepare_training
from tests.tiny import SENTENCES

TEXTS, LABELS = [text[:60] for text in SENTENCES[:24]], np.arange(24) % 3


@pytest.fixture
def replays(cuda_device, monkeypatch):
    """The token count of each replayed backward pass."""
    if cuda_device == "cpu":  # as on CUDA, no gradient is sparse
        emulate_flash_attention(monkeypatch)
        monkeypatch.setattr("skctx.engine.selection.supports_kernels", lambda device: False)
        monkeypatch.setattr(torch.nn.Embedding, "sparse", property(lambda _: False, lambda *_: None), raising=False)
    token_counts, backward = [], training._ReplayFunction.backward
    monkeypatch.setattr(
        training._ReplayFunction,
        "backward",
        staticmethod(lambda ctx, gradient: (token_counts.append(len(gradient)), backward(ctx, gradient))[1]),
    )
    return token_counts


@pytest.mark.parametrize("family", [family for family in PACKED if family != "mpnet"])
def test_accumulated_gradients_match_float32(tiny, family, cuda_device, replays):
    if cuda_device == "cpu" and family not in ("bert", "albert", "gemma3_text", "gpt2"):
        pytest.skip("the emulation is the same for each family")
    estimator = skctx.BertFineTuneClassifier(tiny(family))
    network, task, data = prepare_training(estimator, TEXTS, LABELS, device=cuda_device)

    def compute_gradient(is_half):
        network.zero_grad(set_to_none=False)
        for first in range(0, 24, 4):  # the second forward pass begins before the first one's backward pass
            with torch.autocast(cuda_device, torch.float16, enabled=is_half):
                parts = data.take(first + np.arange(2)), data.take(first + np.arange(2, 4))
                loss = sum(estimator._compute_loss(network, task, part, 1000)[0] for part in parts)
            loss.backward()
        # With balanced labels, the terms of the output bias's gradient cancel, which leaves their rounding errors.
        parameters = [p for p in network.parameters() if p.grad is not None and p is not network.output.bias]
        return torch.cat([parameter.grad.flatten() for parameter in parameters])

    for _ in range(2):
        expected, actual = compute_gradient(False), compute_gradient(True)
        assert (actual - expected).norm() < 0.02 * expected.norm()
        with torch.no_grad():  # a graph must read the current weights
            for parameter in network.parameters():
                parameter *= 0.8
    assert len(replays) >= 9


def test_a_wrong_backward_graph_is_not_used(bert, cuda_device, replays, monkeypatch):
    capture = graphs.GraphCache.capture
    monkeypatch.setattr(graphs.GraphCache, "capture", lambda *args: [capture(*args)[0], lambda: None])
    settings = {"epochs": 1, "batch_size": 4, "precision": "bfloat16", "device": cuda_device, "early_stopping": False}
    with pytest.warns(UserWarning, match="without CUDA graphs: A replay gave other values"):
        skctx.BertFineTuneClassifier(bert, **settings).fit([text[:20] for text in TEXTS], LABELS)
    assert not replays


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"gradual_unfreezing": True}, {"freeze": 2}, {"precision": "float16"}])
def test_a_fit_with_graphs_learns_as_one_without(bert, monkeypatch, options):
    def fit_losses():
        settings = {"epochs": 40, "batch_size": 6, "learning_rate": 3e-3, "early_stopping": False, "random_state": 0}
        return (
            skctx.BertFineTuneClassifier(bert, device="cuda", **settings | options).fit(TEXTS, LABELS).history_["loss"]
        )

    actual, repeated = fit_losses(), fit_losses()
    monkeypatch.setattr(training, "_MAX_GRAPH_TOKENS", 0)
    expected = fit_losses()
    np.testing.assert_allclose(actual, repeated, atol=0.02)
    assert not np.array_equal(actual, expected)
    assert actual[-5:].mean() < 0.8 * actual[:5].mean()
    assert abs(actual[-10:].mean() - expected[-10:].mean()) < 0.15


@pytest.mark.gpu
def test_each_replay_draws_new_dropout_from_the_seed(bert):
    estimator = skctx.BertFineTuneClassifier(bert)
    network, _, data = prepare_training(estimator, TEXTS, LABELS, device="cuda")
    network.model.bert.train()

    def compute_logits(seed):
        network.set_seed(seed, 0, 0)
        with torch.autocast("cuda", torch.float16):
            return network.run_seeded(network, data.examples.windows, True).detach()

    first, second, repeated = [compute_logits(seed) for seed in (0, 0, 0, 1, 2, 1)][3:]
    assert len(network._graphs._graphs._graphs) == 1
    assert torch.equal(first, repeated)
    assert not torch.allclose(first, second)
