"""LoRA and gradient checkpointing."""

import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers as tf
from sklearn.base import clone

import skctx
from skctx.finetune.network import Network
from tests.finetune.test_parity import LABELS, TEXTS, build_padded_batch, prepare_training
from tests.tiny import build_checkpoint

OPTIONS = {"epochs": 3, "learning_rate": 0.003, "random_state": 0, "device": "cpu"}


def compare_weights(before, after):
    """The change of each tensor that both directories have, by its name without the base model's prefix."""
    old, new = (safetensors.torch.load_file(f"{path}/model.safetensors") for path in (before, after))
    new |= {name.partition(".")[2]: weight for name, weight in new.items()}
    return {name: new[name] - weight for name, weight in old.items() if name in new}


@pytest.mark.parametrize("family", ["bert", "distilbert", "mpnet", "albert", "modernbert", "gpt2", "qwen3", "bart"])
def test_lora_is_merged_into_a_model_that_loads_without_peft(tiny, tmp_path, monkeypatch, family):
    networks, export = [], Network.export
    monkeypatch.setattr(Network, "export", lambda self, config: networks.append(self) or export(self, config))
    estimator = skctx.BertFineTuneClassifier(tiny(family), lora_rank=2, **OPTIONS).fit(TEXTS, LABELS)
    examples = prepare_training(skctx.BertFineTuneClassifier(tiny(family)), TEXTS, LABELS)[2].examples
    unmerged = estimator._predict_logits(networks[0].eval(), examples, None)

    monkeypatch.setitem(sys.modules, "peft", None)
    estimator.save_pretrained(tmp_path)
    model, report = tf.AutoModelForSequenceClassification.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    np.testing.assert_allclose(model(**build_padded_batch(tmp_path, "classes")[0]).logits.detach(), unmerged, atol=2e-4)
    np.testing.assert_allclose(estimator.decision_function(TEXTS), unmerged, atol=2e-4)
    changes = {
        name: c for name, c in compare_weights(tiny(family), tmp_path).items() if c.any() and "pooler" not in name
    }
    assert len(changes) >= 4
    assert {int(torch.linalg.matrix_rank(change, atol=1e-6)) for change in changes.values()} <= {1, 2}


@pytest.mark.parametrize(("family", "auto"), [("t5", tf.AutoModelForSeq2SeqLM), ("llama", tf.AutoModelForCausalLM)])
def test_lora_trains_only_the_blocks_of_a_language_model(tmp_path, family, auto):
    model = build_checkpoint(family, tmp_path / "base", auto=auto)
    cls = skctx.Seq2SeqFineTuner if family == "t5" else skctx.DomainAdapter
    cls(model, lora_rank=2, **OPTIONS).fit(TEXTS, TEXTS).save_pretrained(tmp_path / "tuned")
    changed = [name for name, change in compare_weights(model, tmp_path / "tuned").items() if change.any()]
    assert any(name.startswith("decoder" if family == "t5" else "model.layers") for name in changed)
    assert not any(part in name for name in changed for part in ("shared", "embed", "lm_head", "norm"))


def test_invalid_lora_options(bert, elmo, monkeypatch):
    for model, rank, message in [(elmo, 2, "needs a transformer"), (bert, 0, "lora_rank=0")]:
        with pytest.raises(ValueError, match=message):
            skctx.BertFineTuneClassifier(model, lora_rank=rank).fit(TEXTS, LABELS)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ImportError, match=r"\[lora\] extra"):
        skctx.BertFineTuneClassifier(bert, lora_rank=2).fit(TEXTS, LABELS)


def fit_and_count_activations(estimator, X, y):
    """The fitted model, and the bytes that autograd saved outside recomputed blocks."""
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
        return estimator.fit(X, y).encoder_, sum(sizes)


@pytest.mark.parametrize("family", ["bert", "mpnet", "albert", "gpt2", "t5", "deberta-v2", "convbert", "elmo"])
def test_gradient_checkpointing_gives_the_same_model_with_fewer_activations(tiny, elmo, family):
    estimator = skctx.BertFineTuneClassifier(elmo if family == "elmo" else tiny(family), probe=False, **OPTIONS)
    expected, full_size = fit_and_count_activations(clone(estimator), TEXTS, LABELS)
    actual, size = fit_and_count_activations(estimator.set_params(gradient_checkpointing=True), TEXTS, LABELS)
    assert actual == expected
    assert size < 0.7 * full_size


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gradient_checkpointing_with_lora_on_a_long_text(bert, device):
    """Its windows are recomputed too, so the recomputations nest."""
    X, options = [" ".join(TEXTS * 40), *TEXTS[1:]], OPTIONS | {"device": device, "precision": "float32"}
    estimator = skctx.BertFineTuneClassifier(bert, lora_rank=2, probe=False, **options)
    expected = clone(estimator).fit(X, LABELS).predict_proba(X)
    actual = estimator.set_params(gradient_checkpointing=True).fit(X, LABELS).predict_proba(X)
    np.testing.assert_allclose(actual, expected, atol=0 if device == "cpu" else 1e-3)
