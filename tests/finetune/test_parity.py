"""Loss and gradients against transformers' padded models, and checkpoint import and export."""

import numpy as np
import pytest
import torch
import transformers as tf

import skctx
from skctx.engine.backends import onednn
from skctx.finetune.head_types import has_stock_head
from skctx.models.checkpoint import resolve_checkpoint
from skctx.pretrain import masking
from tests.tiny import FAMILIES, SENTENCES, build_checkpoint

TEXTS = [text[:60] for text in SENTENCES[:6]]
WORDS = [text.split() for text in TEXTS]
TAGS = [["B-X" if len(word) > 4 else "O" for word in words] for words in WORDS]
CHOICES = [(text[:30], "good", "not the best", "a book") for text in TEXTS]
LABELS = np.array([0, 1, 2, 1, 0, 2])
CASES = {
    "classes": (skctx.BertFineTuneClassifier, "SequenceClassification", TEXTS, LABELS),
    "pairs": (skctx.BertFineTuneClassifier, "SequenceClassification", [row[:2] for row in CHOICES], LABELS),
    "multilabel": (
        skctx.BertFineTuneClassifier,
        "SequenceClassification",
        TEXTS,
        np.eye(3)[LABELS] + np.eye(3)[LABELS - 1],
    ),
    "numbers": (skctx.BertFineTuneRegressor, "SequenceClassification", TEXTS, np.array([1.0, -1] * 3)),
    "tags": (skctx.BertFineTuneTagger, "TokenClassification", WORDS, TAGS),
    "choices": (skctx.BertFineTuneMultipleChoice, "MultipleChoice", CHOICES, LABELS),
}


def load_tokenizer(directory, **options):
    tokenizer = tf.AutoTokenizer.from_pretrained(directory, padding_side="right", **options)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def build_padded_batch(directory, case):
    """transformers' inputs and labels."""
    _, _, X, y = CASES[case]
    options = {"padding": True, "return_tensors": "pt"}
    if case == "tags":
        batch = load_tokenizer(directory, add_prefix_space=True)(X, is_split_into_words=True, **options)
        labels = torch.full_like(batch["input_ids"], -100)
        for row, tags in enumerate(y):
            for word, tag in enumerate(tags):
                first = batch.word_to_tokens(row, word).start
                labels[row, first + (batch.tokens(row)[first] in "Ġ▁")] = tag == "O"
        return dict(batch), labels
    if case == "choices":
        batch = load_tokenizer(directory)([[row[0], choice] for row in X for choice in row[1:]], **options)
        return {name: tensor.view(6, 3, -1) for name, tensor in batch.items()}, torch.tensor(y)
    labels = torch.tensor(y)
    return dict(load_tokenizer(directory)(X, **options)), labels.float() if labels.is_floating_point() else labels


def prepare_training(estimator, X, y, device="cpu"):
    """The network without dropout, the task and the dataset that `fit` would train on."""
    task, data = estimator._read_training_rows(X, y, None, False)
    network = estimator._load_trainable(resolve_checkpoint(estimator.model), task, data.rows, device, False)[0].eval()
    return network, task, estimator._build_dataset(network, data)


def assert_same_gradients(model, reference, total, weight, reference_loss):
    (total / weight).backward()
    reference_loss.backward()
    torch.testing.assert_close(total / weight, reference_loss)
    for (name, a), b in zip(model.named_parameters(), reference.parameters(), strict=True):
        a, b = (torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in (a, b))
        torch.testing.assert_close(a, b, atol=2e-5, rtol=1e-3, msg=name)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients(tiny, tmp_path, family, case):
    cls, head_type, X, y = CASES[case]
    checkpoint = resolve_checkpoint(tiny(family))
    if not has_stock_head(checkpoint, head_type) or (family == "convbert" and case != "classes"):
        pytest.skip("transformers has no such class, or it reads its padding")
    estimator = cls(checkpoint, **{} if case == "choices" else {"probe": False})
    network, task, data = prepare_training(estimator, X, y)
    network.export(estimator._describe_task(task)).save(tmp_path)
    reference = getattr(tf, f"AutoModelFor{head_type}").from_pretrained(tmp_path)
    inputs, labels = build_padded_batch(tmp_path, case)

    if family == "convbert":  # one row, with no padding
        data, labels = data.take(np.arange(1)), labels[:1]
        inputs = dict(load_tokenizer(tmp_path)(X[:1], return_tensors="pt"))
    if family == "xlnet" and case != "tags":  # its head reads the last position, so it pads on the left
        order = inputs["attention_mask"].argsort(dim=-1, stable=True)
        inputs = {name: tensor.gather(-1, order) for name, tensor in inputs.items()}
    max_tokens = 40 if case == "choices" else 1000  # 40 triggers activation recomputation
    total, weight = estimator._compute_loss(network, task, data, max_tokens)
    assert_same_gradients(network.model, reference, total, weight, reference(**inputs, labels=labels).loss)


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "albert", "modernbert", "mpnet", "gpt2", "llama"])
def test_language_model_loss_and_gradients(tmp_path, monkeypatch, family):
    auto = tf.AutoModelForCausalLM if family in ("gpt2", "llama") else tf.AutoModelForMaskedLM
    checkpoint = resolve_checkpoint(build_checkpoint(family, tmp_path, auto=auto))
    estimator = skctx.DomainAdapter(checkpoint)
    estimator._live_sampler = None
    network, task, data = prepare_training(estimator, TEXTS, None)
    results, mask_tokens = [], masking.mask_tokens
    monkeypatch.setattr(masking, "mask_tokens", lambda *args: results.append(mask_tokens(*args)) or results[-1])
    total, weight = estimator._compute_loss(network, task, data, 1000)

    inputs = dict(load_tokenizer(tmp_path)(TEXTS, padding=True, return_tensors="pt"))
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    for masked, _ in results:
        for row, (tokens, output_indices) in enumerate(zip(masked.tokens, masked.output_indices, strict=True)):
            inputs["input_ids"][row, : len(tokens)] = torch.tensor(tokens)
            labels[row, [i for i in range(labels.shape[1]) if i not in output_indices]] = -100
    reference = auto.from_pretrained(tmp_path)
    assert_same_gradients(network.model, reference, total, weight, reference(**inputs, labels=labels).loss)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_the_onednn_linear_layer_has_torchs_gradients():
    reference, onednn_linear = torch.nn.Linear(5, 3), onednn.TrainableLinear(5, 3)
    onednn_linear.load_state_dict(reference.state_dict())
    x = torch.randn(2, 5, 4, requires_grad=True)
    results = [torch.autograd.grad(f(x.mT).square().sum(), [x, *f.parameters()]) for f in (reference, onednn_linear)]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_transformers_predicts_the_same_from_the_saved_model(tiny, tmp_path, family, case):
    cls, task, X, y = CASES[case]
    estimator = cls(tiny(family), epochs=2, learning_rate=0.01, random_state=0)
    estimator.fit(X, 1000 * y + 5000 if case == "numbers" else y).save_pretrained(tmp_path)
    inputs, labels = build_padded_batch(tmp_path, case)
    logits = getattr(tf, f"AutoModelFor{task}").from_pretrained(tmp_path)(**inputs).logits.detach()
    for fitted in (estimator, cls.from_pretrained(tmp_path)):
        if case == "numbers":
            np.testing.assert_allclose(fitted.predict(X), logits[:, 0], rtol=1e-5)
        elif case == "tags":
            np.testing.assert_allclose(
                np.concatenate(fitted.predict_proba(X)), logits[labels >= 0].softmax(1), atol=1e-5
            )
        else:
            expected = logits.sigmoid() if case == "multilabel" else logits.softmax(1)
            np.testing.assert_allclose(fitted.predict_proba(X), expected, atol=1e-5)
            assert fitted.predict(X).dtype == np.int64


def test_checkpoint_labels_are_sorted(tmp_path):
    directory = build_checkpoint(
        "bert", tmp_path, auto=tf.AutoModelForSequenceClassification, id2label={0: "z", 1: "a", 2: "m"}
    )
    classifier = skctx.BertFineTuneClassifier.from_pretrained(directory)
    logits = tf.AutoModelForSequenceClassification.from_pretrained(directory)(
        **build_padded_batch(directory, "classes")[0]
    ).logits
    assert classifier.classes_.tolist() == ["a", "m", "z"]
    np.testing.assert_allclose(classifier.decision_function(TEXTS), logits.detach()[:, [1, 2, 0]], atol=1e-5)
    for cls, message in [
        (skctx.BertFineTuneRegressor, "predicts classes"),
        (skctx.BertFineTuneTagger, "no trained head"),
    ]:
        with pytest.raises(ValueError, match=message):
            cls.from_pretrained(directory)


@pytest.mark.hub
def test_the_real_sst2_classifier():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    classifier = skctx.BertFineTuneClassifier.from_pretrained(name)
    expected = tf.pipeline("text-classification", name, device="cpu")(SENTENCES[:30])
    assert classifier.predict(SENTENCES[:30]).tolist() == [row["label"] for row in expected]
    np.testing.assert_allclose(
        classifier.predict_proba(SENTENCES[:30]).max(1), [r["score"] for r in expected], atol=1e-5
    )


@pytest.mark.hub
def test_the_real_ner_tagger():
    name, words = "dslim/bert-base-NER", ["Wolfgang", "Kowalczyk", "left", "Siemens", "for", "New", "York", "."]
    model, batch = tf.AutoModelForTokenClassification.from_pretrained(name), load_tokenizer(name)
    batch = batch(words, is_split_into_words=True, return_tensors="pt")
    best = model(**batch).logits[0, [batch.word_to_tokens(i).start for i in range(len(words))]].softmax(1).max(1)
    tagger = skctx.BertFineTuneTagger.from_pretrained(name)
    assert tagger.predict([words])[0] == [model.config.id2label[i] for i in best.indices.tolist()]
    np.testing.assert_allclose(tagger.predict_proba([words])[0].max(1), best.values.detach(), atol=1e-5)
