"""the CRF's loss with its gradient, and decoding, with 13 tags; needs the allennlp extra"""

import importlib.util

import torch

from benchmarks.harness import format_ratio, time_implementations
from skctx.tasks import crf


def compare_crfs(n_sentences, repeats):
    from allennlp_light.modules import ConditionalRandomField

    model, baseline = crf.CRF(13), ConditionalRandomField(13)
    mask = torch.arange(40) < torch.randint(20, 41, (n_sentences, 1))
    emissions, tags = torch.randn(n_sentences, 40, 13, requires_grad=True), torch.randint(13, (n_sentences, 40))
    runs = {
        "loss": lambda: model.compute_log_likelihood(emissions, tags, mask).sum().backward(),
        "baseline loss": lambda: baseline(emissions, tags, mask).backward(),
        "paths": lambda: crf.decode_viterbi(emissions.detach().double(), mask, model.transitions.detach().double()),
        "baseline paths": lambda: baseline.viterbi_tags(emissions, mask),
    }
    seconds, _ = time_implementations(runs, 5 * repeats)
    return ", ".join(f"{name} {format_ratio(seconds[f'baseline {name}'], seconds[name])}" for name in ("loss", "paths"))


def main(options):
    if not importlib.util.find_spec("allennlp_light"):
        print("skipped: allennlp-light is not installed")
        return
    for n in (8, 256):
        print(f"{n} sentences, against allennlp-light: {compare_crfs(n, options.repeats)}")
