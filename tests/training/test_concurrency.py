"""Training shares no lock and no random state with other threads, and does not wait for the device in each step."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import skctx
from skctx.engine.backends.cuda import graphs
from skctx.models.checkpoint import resolve_checkpoint
from skctx.text.windows import LengthRule
from skctx.training.updater import Updater
from tests.tiny import SENTENCES

TEXTS, LABELS = SENTENCES[:16], [0, 1] * 8
WORDS = [text.split() for text in TEXTS]
TAGS = [["B-X" if len(word) > 4 else "O" for word in words] for words in WORDS]
VECTORS = [np.random.default_rng(len(words)).normal(size=(len(words), 4)) for words in WORDS]
OPTIONS = {"epochs": 2, "batch_size": 4, "random_state": 0}


@pytest.mark.parametrize("family", ["bert", "gpt2", "bart", "llama", None])
def test_fits_in_two_threads_overlap_and_equal_a_single_fit(tiny, monkeypatch, family):
    def fit_and_predict(_):
        if family is None:
            return skctx.RNNClassifier(device="cpu", **OPTIONS).fit(VECTORS, LABELS).predict_proba(VECTORS)
        return (
            skctx.BertFineTuneClassifier(tiny(family), device="cpu", **OPTIONS).fit(TEXTS, LABELS).predict_proba(TEXTS)
        )

    expected, barrier, run_step = fit_and_predict(None), threading.Barrier(2), Updater.run_step
    monkeypatch.setattr(Updater, "run_step", lambda *args: (barrier.wait(30), run_step(*args)))
    global_state = torch.get_rng_state()
    with ThreadPoolExecutor(2) as executor:
        for actual in executor.map(fit_and_predict, range(2)):
            np.testing.assert_array_equal(actual, expected)
    assert torch.equal(global_state, torch.get_rng_state())


@pytest.mark.gpu
def test_a_seeded_fit_on_cuda_is_reproducible_and_keeps_the_global_state(bert):
    classifier, global_state = skctx.BertFineTuneClassifier(bert, device="cuda", **OPTIONS), torch.cuda.get_rng_state()
    first, second = (classifier.fit(TEXTS, LABELS).decision_function(TEXTS) for _ in range(2))
    np.testing.assert_allclose(first, second, atol=1e-4)
    assert torch.equal(global_state, torch.cuda.get_rng_state())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_recomputed_activations_have_the_same_dropout(bert, device):
    classifier = skctx.BertFineTuneClassifier(bert)
    task = classifier._task_class.from_targets(np.array(LABELS))
    network = classifier._load_trainable(resolve_checkpoint(bert), task, [], device, False)[0]
    windows = classifier._build_examples(network, TEXTS, LengthRule(64)).windows

    def compute_gradient(seed, recompute):
        network.train().set_seed(seed, 0, 0)
        logits = network.run_seeded(network, windows, recompute=recompute)
        return torch.autograd.grad(logits.square().sum(), network.model.bert.embeddings.LayerNorm.weight)[0]

    torch.testing.assert_close(compute_gradient(0, True), compute_gradient(0, False))
    assert not torch.allclose(compute_gradient(1, False), compute_gradient(0, False))


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["classifier", "float16", "weighted", "tagger", "reader", "adapter", "rnn", "crf"])
def test_a_step_does_not_synchronize_with_the_device(bert, monkeypatch, case):
    estimator, X, y = {
        "classifier": (skctx.BertFineTuneClassifier(bert), TEXTS, LABELS),
        "float16": (skctx.BertFineTuneClassifier(bert, precision="float16"), TEXTS, LABELS),
        "weighted": (skctx.BertFineTuneClassifier(bert, class_weight={0: 3}), TEXTS, LABELS),
        "tagger": (skctx.BertFineTuneTagger(bert), WORDS, TAGS),
        "reader": (skctx.BertFineTuneReader(bert), [("what", text) for text in TEXTS], [words[0] for words in WORDS]),
        "adapter": (skctx.DomainAdapter(bert), TEXTS, None),
        "rnn": (skctx.RNNClassifier(), VECTORS, LABELS),
        "crf": (skctx.SequenceTagger(), VECTORS, TAGS),
    }[case]
    monkeypatch.setattr(graphs, "check_replay", lambda *_: None)  # it reads a result, once for each graph
    run_step, steps = Updater.run_step, []

    def run_checked_step(*args):
        torch.cuda.set_sync_debug_mode(
            "error" if steps else "default"
        )  # the first step allocates the optimizer's state
        try:
            steps.append(run_step(*args))
            if len(steps) == 2:
                with pytest.raises(RuntimeError, match="synchronizing"):  # verifies the debug mode
                    torch.ones(1, device="cuda").item()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Updater, "run_step", run_checked_step)
    estimator.set_params(device="cuda", **OPTIONS).fit(X, y)
    assert len(steps) == 8
