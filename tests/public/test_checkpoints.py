"""Checkpoints as they are published: every one gives its own library's features, or an error that names the cause."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import sentencepiece
import torch
import transformers as tf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from skctx import BertFineTuneClassifier, ContextualVectorizer, TokenVectorizer
from tests import oracle, tiny
from tests.helpers import run_python
from tests.models.test_sentence_transformers import save_sentence_transformer
from tests.tiny import DIM, SENTENCES, build_checkpoint

TEXTS = SENTENCES[:8]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def update_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


@pytest.fixture
def model_directory(bert, tmp_path):
    return Path(shutil.copytree(bert, tmp_path / "copy"))


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/LaBSE",
        "intfloat/e5-small-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_real_checkpoints_equal_sentence_transformers(name):
    texts, expected = [*TEXTS, "", "Grüße aus Köln", "北京大学"], SentenceTransformer(name, device="cpu")
    oracle.assert_close(ContextualVectorizer(name).transform(texts), expected.encode(texts))
    actual = ContextualVectorizer(name, normalize=True).transform(texts)
    oracle.assert_close(actual, expected.encode(texts, normalize_embeddings=True))


@pytest.mark.parametrize("truncate_dim", [None, 3])
def test_normalize_keeps_the_dense_module_and_the_truncation(tmp_path, bert, truncate_dim):
    directory = save_sentence_transformer(
        tmp_path, bert, modules.Pooling(DIM), modules.Dense(DIM, 5), truncate_dim=truncate_dim
    )
    expected = SentenceTransformer(directory).encode(TEXTS, normalize_embeddings=True)
    oracle.assert_close(ContextualVectorizer(directory, normalize=True).transform(TEXTS), expected)


@pytest.mark.parametrize("options", [{"layers": 1}, {"pooling": "max"}, {"layers": "all", "combine": "stack"}])
def test_a_checkpoint_that_normalizes_does_so_at_every_layer(tmp_path, bert, options):
    directory = save_sentence_transformer(tmp_path, bert, modules.Pooling(DIM), modules.Normalize())
    raw = ContextualVectorizer(bert, **options).transform(TEXTS)
    expected = raw / np.linalg.norm(raw, axis=-1, keepdims=True)
    oracle.assert_close(ContextualVectorizer(directory, **options).transform(TEXTS), expected)


def load_as_format1(estimator):
    state = estimator.__getstate__() | {"_format": 1}
    restored = type(estimator).__new__(type(estimator))
    restored.__setstate__(state)
    return pickle.loads(pickle.dumps(restored))


@pytest.mark.parametrize("options", [{"layers": 1, "pooling": "mean"}, {"normalize": True}])
def test_vectorizers_of_format_1_keep_their_features_until_refitted(tmp_path, bert, options):
    directory = save_sentence_transformer(
        tmp_path, bert, modules.Pooling(DIM), modules.Dense(DIM, 5), modules.Normalize()
    )
    current = ContextualVectorizer(directory, **options).fit()
    restored = load_as_format1(current)
    oracle.assert_close(restored.transform(TEXTS), ContextualVectorizer(bert, **options).transform(TEXTS))
    oracle.assert_close(restored.fit().transform(TEXTS), current.transform(TEXTS))


def test_a_token_vectorizer_of_format_1_keeps_its_words(bert):
    vectorizer, texts = TokenVectorizer(bert).fit(), ["メアリーは Nor\xadway"]
    assert [len(estimator.transform(texts)[0]) for estimator in (load_as_format1(vectorizer), vectorizer)] == [4, 6]


@pytest.mark.hub
def test_offline_partly_cached_model_raises_and_fully_cached_model_loads(tmp_path):
    code = """
        import sys, numpy as np, transformers as tf, skctx
        if sys.argv[2] == "transformers":
            tf.AutoModel.from_pretrained(sys.argv[1]), tf.AutoTokenizer.from_pretrained(sys.argv[1])
        else:
            print(np.linalg.norm(skctx.ContextualVectorizer(sys.argv[1]).transform(["a"])))
    """
    online, offline = {"HF_HUB_CACHE": str(tmp_path)}, {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    run_python(code, MINILM, "transformers", **online)
    assert "modules.json is not cached" in run_python(code, MINILM, "skctx", check=False, **offline).stderr
    for environment in (online, offline):
        assert float(run_python(code, MINILM, "skctx", **environment).stdout) == pytest.approx(1)


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json"])
def test_checkpoint_with_custom_code_raises(model_directory, file):
    update_json(model_directory / file, auto_map={"AutoModel": "modeling.CustomModel"})
    for estimator in (ContextualVectorizer(model_directory), BertFineTuneClassifier(model_directory)):
        with pytest.raises(ValueError, match=f"auto_map of {file}"):
            estimator.fit(["a", "b"], [0, 1])


FORWARD = {"method": "forward", "method_output_name": "last_hidden_state"}


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("sentence_bert_config.json", {"modality_config": {"text": FORWARD, "message": FORWARD}}, "chat template"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 4}}}, "processing_kwargs"),
        ("sentence_bert_config.json", {"tokenizer_args": {"do_lower_case": False}}, "tokenizer_args"),
        (
            "sentence_bert_config.json",
            {"modality_config": {"text": FORWARD | {"method_output_name": "x"}}},
            "output_name",
        ),
        ("sentence_bert_config.json", {"future_setting": 1}, "future_setting"),
        ("1_Pooling/config.json", {"future_setting": False}, "future_setting"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("config_sentence_transformers.json", {"prompts": {"q": "a [SEP] "}, "default_prompt_name": "q"}, r"\[SEP\]"),
    ],
)
def test_unsupported_setting_is_named_in_the_error(tmp_path, bert, file, changes, message):
    directory = save_sentence_transformer(tmp_path, bert, modules.Pooling(DIM), modules.Dense(DIM, DIM))
    update_json(tmp_path / file, **changes)
    with pytest.raises(ValueError, match=message):
        ContextualVectorizer(directory).transform(TEXTS)
    actual = ContextualVectorizer(directory, pooling="mean", prefix=" ").transform(TEXTS)
    oracle.assert_close(actual, ContextualVectorizer(bert).transform(TEXTS))


def test_an_unpooled_prompt_whose_space_merges_with_the_text(tmp_path):
    prompt = {"prompts": {"q": "the book: "}, "default_prompt_name": "q"}
    directory = save_sentence_transformer(
        tmp_path / "st",
        build_checkpoint("roberta", tmp_path / "a"),
        modules.Pooling(DIM, include_prompt=False),
        **prompt,
    )
    texts = ["the film was good", "a room"]
    oracle.assert_close(ContextualVectorizer(directory).transform(texts), SentenceTransformer(directory).encode(texts))


GEMMA = tiny.SIZES | {"num_key_value_heads": 1, "head_dim": 8, "vocab_size": 700, "pad_token_id": 0}
MODELS = {
    "bidirectional gpt2": lambda: tf.GPT2Model(
        tf.GPT2Config(vocab_size=700, is_causal=False, **tiny.FAMILIES["gpt2"][1])
    ),
    "bidirectional gemma": lambda: tf.Gemma3TextModel(tf.Gemma3TextConfig(use_bidirectional_attention=True, **GEMMA)),
    "dpr question": lambda: tf.DPRQuestionEncoder(tf.DPRConfig(vocab_size=700, **tiny.SIZES)),
    "dpr context": lambda: tf.DPRContextEncoder(tf.DPRConfig(vocab_size=700, **tiny.SIZES)),
    "t5gemma": lambda: tf.T5GemmaModel(tf.T5GemmaConfig(encoder=GEMMA, decoder=GEMMA, vocab_size=700)),
    "nested": lambda: tf.Gemma3Model(
        tf.Gemma3Config(
            text_config=GEMMA,
            vision_config={"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8},
        )
    ),
    "opt": lambda: tf.OPTModel(tf.OPTConfig(vocab_size=700, word_embed_proj_dim=8, ffn_dim=8, **tiny.SIZES)),
}


@pytest.mark.parametrize("name", MODELS)
def test_other_architectures_give_the_states_of_transformers(tmp_path, name):
    torch.manual_seed(0)
    model, tokenizer = MODELS[name]().eval(), tiny.build_wordpiece(tf.BertTokenizer)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    encoder, cls_index = model.encoder if name == "t5gemma" else model, -1 if name in ("nested", "opt") else 0
    expected = []
    for text in TEXTS:
        with torch.no_grad():
            states = encoder(
                input_ids=torch.tensor([tokenizer(text)["input_ids"]]), output_hidden_states=True
            ).hidden_states
        expected.append(np.hstack([part for layer in states for part in (layer[0].mean(0), layer[0, cls_index])]))
    vectorizer = ContextualVectorizer(tmp_path, layers="all", pooling="mean+cls")
    oracle.assert_close(vectorizer.transform(TEXTS), np.array(expected))
    assert len(vectorizer.get_feature_names_out()) == len(expected[0])
    assert TokenVectorizer(tmp_path).transform(["a b"])[0].shape == (2, states[-1].shape[-1])
    classifier = BertFineTuneClassifier(tmp_path, epochs=1).fit(TEXTS, [0, 1] * 4)
    assert classifier.predict_proba(TEXTS).shape == (8, 2)


def test_shards_are_found_through_their_index(model_directory, tmp_path):
    shard = "model.safetensors-00001-of-00001.safetensors"
    weights = safetensors.torch.load((model_directory / "model.safetensors").read_bytes())
    (model_directory / "model.safetensors").rename(model_directory / shard)
    update_json(model_directory / "model.safetensors.index.json", metadata={}, weight_map=dict.fromkeys(weights, shard))
    before = ContextualVectorizer(model_directory).fit_transform(TEXTS)
    safetensors.torch.save_file(
        {name: 2 * tensor for name, tensor in weights.items()}, model_directory / shard, {"format": "pt"}
    )
    vectorizer = ContextualVectorizer(model_directory)
    after = vectorizer.fit_transform(TEXTS)
    assert np.abs(after - before).max() > 0.1
    vectorizer.save_pretrained(tmp_path / "saved")
    oracle.assert_close(ContextualVectorizer(tmp_path / "saved", cache=False).transform(TEXTS), after)


class CreatesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pytorch_weights_load_without_a_full_unpickler(model_directory, bert, tmp_path):
    weights = safetensors.torch.load((model_directory / "model.safetensors").read_bytes())
    (model_directory / "model.safetensors").unlink()
    torch.save(weights, model_directory / "pytorch_model.bin")
    oracle.assert_close(
        ContextualVectorizer(model_directory).transform(TEXTS), ContextualVectorizer(bert).transform(TEXTS)
    )
    BertFineTuneClassifier(model_directory, epochs=1).fit(TEXTS, [0, 1] * 4).save_pretrained(tmp_path / "tuned")
    assert not list((tmp_path / "tuned").glob("*.bin"))
    torch.save(weights | {"extra": CreatesFile(tmp_path / "marker")}, model_directory / "pytorch_model.bin")
    with pytest.raises(ValueError, match="never unpickles"):
        ContextualVectorizer(model_directory).transform(TEXTS)
    assert not (tmp_path / "marker").exists()


def test_a_tokenizer_that_is_only_a_sentencepiece_model(tmp_path):
    build_checkpoint("t5", tmp_path)
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES), model_prefix=str(tmp_path / "spiece"), vocab_size=200, minloglevel=2, **ids
    )
    processor = sentencepiece.SentencePieceProcessor(str(tmp_path / "spiece.model"))
    expected = oracle.run_model(str(tmp_path), {"input_ids": [*processor.encode(TEXTS[0]), 1]})[-1].mean(0)
    oracle.assert_close(ContextualVectorizer(tmp_path).transform(TEXTS[:1])[0], expected)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("modules.json", [{"type": "sentence_transformers.models.Router", "path": ""}], "Router"),
        (
            "modules.json",
            [{"type": "sentence_transformers.models.StaticEmbedding", "path": "0_Static"}],
            "StaticEmbedding",
        ),
        (
            "modules.json",
            [{"type": "sentence_transformers.models.Transformer", "path": "0_Transformer"}],
            "0_Transformer/",
        ),
        ("adapter_config.json", {"peft_type": "LORA"}, "PEFT adapter"),
    ],
)
def test_unsupported_layout_is_named_in_the_error(tmp_path, file, content, message):
    (tmp_path / file).write_text(json.dumps(content))
    with pytest.raises(ValueError, match=message):
        ContextualVectorizer(tmp_path).fit()


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json", "vocab.txt"])
def test_saving_does_not_overwrite_files_of_another_model(bert, tmp_path, file):
    (tmp_path / file).write_text("another model's")
    for estimator in (ContextualVectorizer(bert), BertFineTuneClassifier(bert, epochs=1).fit(TEXTS, [0, 1] * 4)):
        with pytest.raises(FileExistsError, match=file):
            estimator.save_pretrained(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["another model's"]
