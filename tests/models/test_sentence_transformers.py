"""Parity with sentence-transformers under default parameters."""

import json

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from skctx import ContextualVectorizer
from tests import oracle
from tests.tiny import DIM


@pytest.mark.hub
@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "all-mpnet-base-v2"])
def test_real_checkpoints(name, texts):
    name = f"sentence-transformers/{name}"
    oracle.assert_close(ContextualVectorizer(name).transform(texts), SentenceTransformer(name).encode(texts))


def save_sentence_transformer(directory, base, *stages, lower=False, **options):
    model = SentenceTransformer(modules=[modules.Transformer(base, do_lower_case=lower), *stages], **options)
    model.save(str(directory), create_model_card=False)
    return str(directory)


CASES = {
    "cls": lambda: ([modules.Pooling(DIM, "cls")], {}),
    "two poolings": lambda: ([modules.Pooling(DIM, ("max", "lasttoken")), modules.Normalize()], {}),
    "dense": lambda: ([modules.Pooling(DIM, "cls"), modules.Dense(DIM, 5), modules.Normalize()], {}),
    "prompt": lambda: ([modules.Pooling(DIM)], {"prompts": {"q": "the book: "}, "default_prompt_name": "q"}),
    "unpooled prompt": lambda: (
        [modules.Pooling(DIM, include_prompt=False)],
        {"prompts": {"q": "the book:"}, "default_prompt_name": "q"},
    ),
    "lower case": lambda: ([modules.Pooling(DIM)], {"lower": True}),
    "truncated": lambda: ([modules.Pooling(DIM), modules.Normalize()], {"truncate_dim": 6}),
}


@pytest.mark.parametrize("family", ["roberta", "t5"])
@pytest.mark.parametrize("case", CASES)
def test_declared_modules_are_applied(tmp_path, tiny, texts, case, family):
    stages, options = CASES[case]()
    directory = save_sentence_transformer(tmp_path, tiny(family), *stages, **options)
    vectorizer = ContextualVectorizer(directory)
    expected = SentenceTransformer(directory).encode(texts[:8])
    oracle.assert_close(vectorizer.fit_transform(texts[:8]), expected)
    oracle.assert_close(vectorizer.transform(texts[:8]), expected)  # from the cache
    assert len(vectorizer.get_feature_names_out()) == expected.shape[1]


def test_older_pooling_flags_and_length(tmp_path, bert):
    directory = save_sentence_transformer(tmp_path, bert, modules.Pooling(DIM))
    flags = {"word_embedding_dimension": DIM, "pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(flags))
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 6}')
    texts = ["the film is not as good as the book"]
    actual = ContextualVectorizer(directory, long_text="truncate").transform(texts)
    oracle.assert_close(actual, SentenceTransformer(directory).encode(texts))


@pytest.mark.parametrize("options", [{"pooling": "cls"}, {"normalize": False}, {"layers": -2}])
def test_dense_modules_run_only_under_the_defaults(tmp_path, bert, options):
    directory = save_sentence_transformer(tmp_path, bert, *CASES["dense"]()[0])
    actual = ContextualVectorizer(directory, **options).transform(["Good."])
    expected = oracle.compute_hidden_states(bert, "Good.")[options.get("layers", -1), 0]
    oracle.assert_close(actual[0], expected / (1 if "normalize" in options else np.linalg.norm(expected)))


def test_unsupported_modules_raise(tmp_path, bert):
    with pytest.raises(ValueError, match=r"weightedmean.*pooling=\"mean\""):
        ContextualVectorizer(
            save_sentence_transformer(tmp_path / "a", bert, modules.Pooling(DIM, "weightedmean"))
        ).fit()
    with pytest.raises(ValueError, match="LayerNorm module"):
        ContextualVectorizer(
            save_sentence_transformer(tmp_path / "b", bert, modules.Pooling(DIM), modules.LayerNorm(DIM))
        ).fit()
