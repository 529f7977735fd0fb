"""The CRF against a sum over every path."""

from itertools import pairwise, product

import torch

from skctx.tasks import crf


def test_likelihood_marginals_and_best_path():
    torch.manual_seed(0)
    model = crf.CRF(3).double()
    transitions = model.transitions.data.normal_()
    lengths = [4, 1, 3]
    mask = torch.arange(4) < torch.tensor(lengths)[:, None]
    emissions, gold = torch.randn(3, 4, 3).double(), torch.randint(3, (3, 4))
    likelihoods = model.compute_log_likelihood(emissions, gold, mask)
    with torch.inference_mode():
        marginals, best = (
            crf.compute_marginals(emissions, mask, transitions),
            crf.decode_viterbi(emissions, mask, transitions),
        )

    for i, n in enumerate(lengths):
        paths = list(product(range(3), repeat=n))
        scores = [emissions[i, range(n), p].sum() + sum(transitions[m] for m in pairwise([3, *p, 3])) for p in paths]
        probabilities = torch.stack(scores).softmax(0)
        torch.testing.assert_close(likelihoods[i].exp(), probabilities[paths.index(tuple(gold[i, :n].tolist()))])
        assert tuple(best[i, :n].tolist()) == paths[probabilities.argmax()]
        one_hot = torch.eye(3).double()[torch.tensor(paths)]
        torch.testing.assert_close(marginals[i, :n], torch.einsum("p,ptk->tk", probabilities, one_hot))
