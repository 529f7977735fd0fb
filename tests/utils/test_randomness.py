import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from skctx._utils.randomness import PrivateRandomState, apply_dropout


@pytest.mark.parametrize("p", [0, 0.1, 0.5, 0.99, 1])
def test_dropout_drops_values_independently_and_keeps_the_mean(p):
    x = torch.ones(20_001, 7, requires_grad=True)
    y = apply_dropout(x, p, torch.Generator().manual_seed(0))
    dropped = (y == 0).flatten().float()
    for index in range(4):  # each quarter of a 64-bit random number
        assert dropped[index::4].mean() == pytest.approx(p, abs=0.01)
    assert (dropped[1:] * dropped[:-1]).mean() == pytest.approx(p * p, abs=0.01)
    assert p == 1 or y.max().item() == pytest.approx(1 / (1 - p), rel=1e-3)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y.detach())
    with PrivateRandomState():
        assert torch.equal(torch.nn.functional.dropout(x, p, training=False), x)


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True}, {"scale": 0.1}, {"attn_mask": torch.arange(5)[None] < 3}, {"attn_mask": torch.eye(5)}],
)
@pytest.mark.parametrize("key_heads", [4, 2])
def test_attention_with_private_dropout_matches_torch(options, key_heads):
    query, key, value = torch.randn(3, 2, 4, 5, 8, generator=torch.Generator().manual_seed(0))
    inputs, options = (query, key[:, :key_heads], value[:, :key_heads]), options | {"enable_gqa": key_heads < 4}
    global_state = torch.get_rng_state()
    with PrivateRandomState():
        without_dropout, with_dropout = (
            scaled_dot_product_attention(*inputs, dropout_p=p, **options) for p in (1e-9, 0.5)
        )
    torch.testing.assert_close(without_dropout, scaled_dot_product_attention(*inputs, **options))
    assert not torch.allclose(with_dropout, without_dropout)
    assert torch.equal(global_state, torch.get_rng_state())
