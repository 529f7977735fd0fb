"""Every layer and pooling, against transformers one text at a time."""

import numpy as np
import pytest
import torch
import transformers as tf

from skctx import ContextualVectorizer
from skctx.engine.backends import onednn
from skctx.engine.backends.bert import BertBlock
from skctx.engine.encoder import load_encoder
from skctx.models.architectures import ARCHITECTURES
from skctx.models.checkpoint import resolve_checkpoint
from skctx.models.loading import find_blocks
from tests import oracle
from tests.tiny import DEPTH, FAMILIES, SENTENCES, SLIDING, build_checkpoint

ALL_FEATURES = {"layers": "all", "combine": "stack", "pooling": "mean+max+cls+last", "cache": False}
TEXTS = [*SENTENCES[:24], "Good.", "Dull.", "Crème brûlée, 12 €", " two  spaces "]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def test_every_listed_architecture_is_tested():
    assert {family for family in ARCHITECTURES if family in tf.CONFIG_MAPPING} < set(FAMILIES)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_texts(tiny, family, device):
    expected = oracle.compute_pooled(tiny(family), TEXTS)
    vectorizer = ContextualVectorizer(tiny(family), device=device, **ALL_FEATURES)
    oracle.assert_close(vectorizer.transform(TEXTS), expected)
    for layer in range(DEPTH + 1):  # with a single layer, the forward pass stops early
        oracle.assert_close(vectorizer.set_params(layers=layer).transform(TEXTS), expected[:, [layer]])
    oracle.assert_close(vectorizer.set_params(layers=[2, 0]).transform(TEXTS), expected[:, [2, 0]])


@pytest.mark.parametrize("family", FAMILIES)
def test_pairs(tiny, family):
    pairs = [("A fine film.", "Not at all."), ("Good", "It was not the best book"), ("The room", "The view")]
    actual = ContextualVectorizer(tiny(family), pairs="joint", **ALL_FEATURES).transform(pairs)
    oracle.assert_close(actual, oracle.compute_pooled(tiny(family), pairs))


@pytest.mark.parametrize("family", [family for family in FAMILIES if family in ARCHITECTURES])
def test_forward_pass_stops_at_the_requested_layer(tiny, family):
    finished = []
    blocks = find_blocks(load_encoder(resolve_checkpoint(tiny(family)), "cpu", "float32").model)
    hooks = [block.register_forward_hook(lambda *_: finished.append(1)) for block in blocks]
    ContextualVectorizer(tiny(family), layers=1, cache=False, device="cpu").transform(["Good."])
    for hook in hooks:
        hook.remove()
    assert len(finished) == 1


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("use_onednn", [True, False])
@pytest.mark.parametrize("family", ["bert", "gpt2", "t5"])
def test_with_and_without_onednn(tmp_path, monkeypatch, family, use_onednn):
    monkeypatch.setattr(onednn, "is_faster", lambda *_, is_frozen: use_onednn)
    directory = build_checkpoint(family, tmp_path, seed=100 + use_onednn)
    actual = ContextualVectorizer(directory, device="cpu", **ALL_FEATURES).transform(TEXTS)
    oracle.assert_close(actual, oracle.compute_pooled(directory, TEXTS))
    modules = load_encoder(resolve_checkpoint(directory), "cpu", "float32").model.modules()
    assert any(isinstance(module, onednn.FrozenLinear) for module in modules) == use_onednn


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
def test_frozen_linear_is_exact_before_and_after_weight_reordering(monkeypatch, capability):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    reference, x = torch.nn.Linear(40, 24).requires_grad_(False), torch.randn(1, 300, 40)
    frozen = onednn.FrozenLinear(reference.weight, reference.bias)
    assert frozen.small_batch_weight.is_mkldnn == (capability == "AVX512")
    for n in [300, *range(1, 40), 300]:
        torch.testing.assert_close(frozen(x[:, :n]), reference(x[:, :n]))
    assert frozen.small_batch_weight.is_mkldnn


@pytest.mark.parametrize(
    ("family", "options", "is_fused"),
    [
        *((family, {}, True) for family, architecture in ARCHITECTURES.items() if architecture.block_paths),
        ("bert", {"hidden_act": "relu"}, False),
        ("distilbert", {"activation": "relu"}, False),
        ("roberta", {"is_decoder": True}, False),
        ("mpnet", {"hidden_act": "relu"}, False),
    ],
)
def test_only_standard_bert_blocks_are_fused(tmp_path, family, options, is_fused):
    directory = build_checkpoint(family, tmp_path, **options)
    actual = ContextualVectorizer(directory, device="cpu", **ALL_FEATURES | {"pooling": "mean+max"}).transform(TEXTS)
    oracle.assert_close(actual, oracle.compute_pooled(directory, TEXTS)[:, :, : actual.shape[2]])
    modules = load_encoder(resolve_checkpoint(directory), "cpu", "float32").model.modules()
    assert sum(isinstance(module, BertBlock) for module in modules) == DEPTH * is_fused


LONG_ROPE = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("qwen3", SLIDING | {"use_sliding_window": True}),
        (
            "qwen3",
            {"rope_parameters": LONG_ROPE | {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 4.0}},
        ),
        ("mpnet", {"max_position_embeddings": 300}),  # longer than the radius of its position bias
    ],
)
def test_attention_variants(tmp_path, family, options, device):
    directory = build_checkpoint(family, tmp_path, **options)
    texts = [*TEXTS[-8:], " ".join(SENTENCES[:8]) if family == "mpnet" else SENTENCES[0]]
    actual = ContextualVectorizer(directory, device=device, **ALL_FEATURES).transform(texts)
    oracle.assert_close(actual, oracle.compute_pooled(directory, texts))


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "distilbert/distilbert-base-uncased",
        "FacebookAI/roberta-base",
        "albert/albert-base-v2",
        "answerdotai/ModernBERT-base",
        "distilbert/distilgpt2",
        "google-t5/t5-small",
    ],
)
def test_real_checkpoints(name):
    texts = [*TEXTS[-8:], " ".join(SENTENCES[:14])]  # the last is longer than ModernBERT's sliding window
    oracle.assert_close(ContextualVectorizer(name, **ALL_FEATURES).transform(texts), oracle.compute_pooled(name, texts))


@pytest.mark.parametrize("family", ["bert", "gpt2", "xlnet", "t5"])
def test_a_tokenizer_saved_with_left_padding_and_truncation(tmp_path, family):
    directory = build_checkpoint(family, tmp_path)
    expected = oracle.compute_pooled(directory, TEXTS)
    tokenizer = tf.AutoTokenizer.from_pretrained(directory, padding_side="left")
    tokenizer.backend_tokenizer.enable_padding(direction="left", length=40)
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.save_pretrained(directory)
    oracle.assert_close(ContextualVectorizer(directory, **ALL_FEATURES).transform(TEXTS), expected)


def test_cls_needs_no_pooler(tmp_path):
    directory = build_checkpoint("bert", tmp_path, auto=tf.AutoModelForMaskedLM)
    actual = ContextualVectorizer(directory, pooling="cls").transform(["Good."])
    oracle.assert_close(actual[0], oracle.compute_hidden_states(directory, "Good.")[-1, 0])


def test_float16_weights_are_computed_in_float32(tmp_path):
    directory = build_checkpoint("bert", tmp_path)
    tf.AutoModel.from_pretrained(directory, disable_mmap=True).half().save_pretrained(directory)
    oracle.assert_close(
        ContextualVectorizer(directory, **ALL_FEATURES).transform(TEXTS), oracle.compute_pooled(directory, TEXTS), 1e-5
    )


def compute_cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("family", ["bert", "gpt2", "modernbert", "mpnet", "t5"])
def test_lower_precision_is_close(tiny, family, precision, device):
    expected = ContextualVectorizer(tiny(family)).transform(TEXTS)
    actual = ContextualVectorizer(tiny(family), precision=precision, device=device).transform(TEXTS)
    assert actual.dtype == np.float32
    assert not np.array_equal(actual, expected)
    assert compute_cosines(actual, expected).min() > 0.99


@pytest.mark.parametrize("family", ["bert", "t5"])
def test_a_row_that_overflows_float16_is_recomputed(tmp_path, family):
    directory = build_checkpoint(family, tmp_path)
    model = tf.AutoModel.from_pretrained(directory, disable_mmap=True)
    word = tf.AutoTokenizer.from_pretrained(directory)("film", add_special_tokens=False)["input_ids"][0]
    model.get_input_embeddings().weight.data[word] *= 1e6
    model.save_pretrained(directory)
    texts = ["the book", "the film", "a room"]
    actual = ContextualVectorizer(directory, precision="float16").transform(texts)
    expected = ContextualVectorizer(directory).transform(texts)
    assert compute_cosines(actual, expected).min() > 0.999
    oracle.assert_close(actual[1], expected[1], 1e-5)


@pytest.mark.hub
def test_real_t5_in_float16():
    vectorizer = ContextualVectorizer("google-t5/t5-small", layers="all")
    expected = vectorizer.transform(TEXTS[:4])
    assert compute_cosines(vectorizer.set_params(precision="float16").transform(TEXTS[:4]), expected).min() > 0.999


@pytest.mark.parametrize("family", FAMILIES)
def test_special_tokens_in_input_are_tokenized_as_text(tiny, family):
    pretrained = tf.AutoTokenizer.from_pretrained(tiny(family))
    specials = list(pretrained.all_special_tokens)
    tokenizer = load_encoder(resolve_checkpoint(tiny(family)), "cpu", "float32").tokenizer
    for ids in tokenizer.encode([*specials, *(f"a {token} b" for token in specials)]):
        assert len(ids) > 1
        assert not set(ids) & set(pretrained.all_special_ids)


@pytest.mark.hub
def test_real_t5_tokenizes_special_tokens_as_text():
    tokenizer = load_encoder(resolve_checkpoint("google-t5/t5-small"), "cpu", "float32").tokenizer
    (ids,) = tokenizer.encode(["yes </s> no <extra_id_0>"])
    assert not {1, 32099} & set(ids)
