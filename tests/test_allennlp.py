"""Parity with allennlp-light, which requires a separate virtual environment."""

import numpy as np
import pytest
import torch

from skctx import LayerMixer, LSTMLanguageModel, TokenVectorizer, split_words
from skctx.tasks import crf
from skctx.text.tags import get_allowed_transitions
from tests.tiny import SENTENCES, build_elmo

modules = pytest.importorskip("allennlp_light.modules")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation": "tanh"},
        {"cell_clip": 0.2},
        {"proj_clip": 0.1},
        {"cell_clip": None, "proj_clip": None},
        {"use_skip_connections": False},
        {"highways": 1},
        {"max_characters_per_token": 6},
    ],
    ids=str,
)
def test_elmo(tmp_path, options):
    from tests.allennlp_elmo import AllenElmo

    directory = build_elmo(tmp_path, **options)
    sentences = [*map(split_words, SENTENCES[:12]), ["é" * 40, "<S>"], ["one"]]
    actual = TokenVectorizer(directory, layers="all", combine="stack").transform(sentences)
    np.testing.assert_allclose(np.concatenate(actual), np.concatenate(AllenElmo(directory)(sentences)), atol=2e-5)


def test_a_trained_language_model_gives_the_same_layers(tmp_path):
    from tests.allennlp_elmo import AllenElmo

    model = LSTMLanguageModel(hidden_size=16, projection_size=8, epochs=3, learning_rate=0.02, random_state=0)
    model.fit(sentences := list(map(split_words, SENTENCES[:40]))).save_pretrained(tmp_path)
    actual = TokenVectorizer(model.encoder_, layers="all", combine="stack").transform(sentences)
    np.testing.assert_allclose(np.concatenate(actual), np.concatenate(AllenElmo(tmp_path)(sentences)), atol=2e-5)


def test_scalar_mix_export_and_import():
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(200, 4, 6)) * [[1], [10], [0.1], [3]]).astype(np.float32)
    mixer = LayerMixer(random_state=0, epochs=5).fit(X, X[:, 2, 0] > 0)
    reference = mixer.to_allennlp()
    expected = reference(list(torch.from_numpy(X).unbind(1))).detach().numpy()
    np.testing.assert_allclose(mixer.transform(X), expected, atol=1e-5)
    np.testing.assert_allclose(LayerMixer.from_allennlp(reference).fit(X[:3]).transform(X), expected, atol=1e-5)
    with pytest.raises(ValueError, match="depends on the batch"):
        LayerMixer.from_allennlp(modules.ScalarMix(4, do_layer_norm=True))


@pytest.mark.parametrize(("scheme", "name", "prefixes"), [("BIO", "BIO", "BI"), ("BIOES", "BIOUL", "BILU")])
def test_crf(scheme, name, prefixes):
    from allennlp_light.modules.conditional_random_field.conditional_random_field import (
        allowed_transitions as get_reference_transitions,
    )

    torch.manual_seed(0)
    tags = ["O", *(f"{prefix}-{kind}" for prefix in prefixes for kind in "XY")]
    reference = modules.ConditionalRandomField(len(tags), get_reference_transitions(name, dict(enumerate(tags))))
    model = crf.CRF(len(tags))
    model.transitions.data[:-1, :-1] = reference.transitions.data
    model.transitions.data[-1, :-1] = reference.start_transitions.data
    model.transitions.data[:-1, -1] = reference.end_transitions.data
    is_token = torch.arange(9) < torch.randint(1, 10, (30, 1))
    emissions, tag_indices = torch.randn(30, 9, len(tags)), torch.randint(len(tags), (30, 9))

    torch.testing.assert_close(
        model.compute_log_likelihood(emissions, tag_indices, is_token).sum(),
        reference(emissions, tag_indices, is_token),
    )
    paths = crf.decode_viterbi(
        emissions.double(), is_token, model.constrain_transitions(get_allowed_transitions(scheme, tags))
    )
    assert [path[mask].tolist() for path, mask in zip(paths, is_token, strict=True)] == [
        path for path, _ in reference.viterbi_tags(emissions, is_token)
    ]
