import json
import os
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as tf
from huggingface_hub import HfApi

from skctx import ContextualVectorizer
from skctx.engine import encoder
from skctx.models import hub
from skctx.models.checkpoint import resolve_checkpoint
from tests import oracle
from tests.helpers import intercept_batches, serve_http
from tests.tiny import build_checkpoint

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture
def set_hub_endpoint(monkeypatch):
    return lambda url: monkeypatch.setattr("huggingface_hub.HfApi", lambda: HfApi(endpoint=url, token=False))


@pytest.fixture
def simulate_hub_timeout(set_hub_endpoint, monkeypatch):
    """A function that sets the hub endpoint to a server that accepts connections and never responds."""
    monkeypatch.setattr(hub, "TIMEOUT", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        yield lambda: set_hub_endpoint(f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}")


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [(401, "RepoNotFound", "Check the spelling"), (404, "RevisionNotFound", "has no revision 'v9'")],
)
def test_unknown_name_or_revision_raises(set_hub_endpoint, status, code, message):
    with serve_http(lambda path: (status, {"X-Error-Code": code}, b"")) as (url, _):
        set_hub_endpoint(url)
        with pytest.raises(OSError, match=message) as raised:
            ContextualVectorizer("nobody/nothing", revision="v9").fit()
    assert raised.value.__suppress_context__


def test_hub_timeout_raises(simulate_hub_timeout):
    simulate_hub_timeout()
    with pytest.raises(OSError, match=r"could not be downloaded.*save_pretrained"):
        ContextualVectorizer("nobody/nothing").fit()


@pytest.mark.hub
def test_cached_model_resolves_after_hub_timeout(simulate_hub_timeout):
    directory = resolve_checkpoint(MINILM).source
    simulate_hub_timeout()
    assert hub.download_snapshot(MINILM, None) == directory


@pytest.mark.hub
def test_exported_hub_model_has_the_same_digest(tmp_path):
    vectorizer = ContextualVectorizer(MINILM).fit()
    vectorizer.save_pretrained(tmp_path)
    assert resolve_checkpoint(tmp_path).digest == vectorizer.model_digest_
    assert resolve_checkpoint(MINILM, vectorizer.revision_).digest == vectorizer.model_digest_


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda f: shutil.rmtree(f), "is not a directory"),
        (lambda f: (f / "config.json").unlink(), r"no config\.json"),
        (lambda f: (f / "config.json").write_text("{"), "not valid JSON"),
        (lambda f: (f / "config.json").write_text('{"model_type": "mine", "auto_map": {}}'), "never runs"),
        (lambda f: (f / "model.safetensors").rename(f / "weights.pickle"), r"no model\.safetensors or pytorch"),
        (lambda f: os.truncate(f / "model.safetensors", 5000), "damaged"),
        (lambda f: (f / "tokenizer.json").unlink(), "has no tokenizer"),
        (lambda f: edit_config(f, num_hidden_layers=4), "would be random"),
        (lambda f: edit_config(f, intermediate_size=8), "would be random"),
    ],
)
def test_corrupt_directory_raises(tmp_path, bert, corrupt, message):
    corrupt(Path(shutil.copytree(bert, tmp_path / "model")))
    with pytest.raises((OSError, ValueError), match=message):
        ContextualVectorizer(tmp_path / "model").transform(["a"])


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_sharded_weights(tmp_path, bert):
    tf.AutoModel.from_pretrained(bert).save_pretrained(tmp_path, max_shard_size="20kB")
    tf.AutoTokenizer.from_pretrained(bert).save_pretrained(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    oracle.assert_close(ContextualVectorizer(tmp_path).transform(["a"]), ContextualVectorizer(bert).transform(["a"]))


def test_model_loads_once_without_output_or_global_state_changes(tmp_path, monkeypatch, capfd):
    directory = build_checkpoint(
        "bert", tmp_path, seed=7, auto=tf.AutoModelForMaskedLM
    )  # its pooler draws random numbers
    capfd.readouterr()
    loads = []
    load = encoder.load_model
    monkeypatch.setattr(encoder, "load_model", lambda *args: loads.append(1) or load(*args))

    def get_process_state():
        rng_state = torch.get_rng_state().tolist()
        return rng_state, torch.get_num_threads(), tf.logging.get_verbosity(), torch.is_grad_enabled()

    before = get_process_state()
    for layer in range(3):
        ContextualVectorizer(directory, layers=layer, cache=False).fit_transform(["a"])
    assert len(loads) == 1
    assert get_process_state() == before
    assert capfd.readouterr() == ("", "")


def test_caller_autocast_does_not_change_the_result(bert, texts):
    vectorizer = ContextualVectorizer(bert, cache=False)
    with torch.autocast("cpu"):
        inside = vectorizer.transform(texts)
    np.testing.assert_array_equal(inside, vectorizer.transform(texts))


@pytest.mark.parametrize(
    ("device", "message"), [("cuda:99", "is not available"), ("gpu", "is not known"), ([], "known")]
)
def test_unavailable_device_raises(bert, device, message):
    with pytest.raises(ValueError, match=f'{message}.*"auto"'):
        ContextualVectorizer(bert, device=device).fit()


def test_multiple_devices_equal_a_single_device(bert, texts, monkeypatch):
    monkeypatch.setattr("skctx.engine.extraction._CHUNK_CHARACTERS", {"cpu": 500})
    vectorizer = ContextualVectorizer(bert, cache=False)
    expected = vectorizer.transform(texts)
    oracle.assert_close(vectorizer.set_params(device=["cpu", torch.device("cpu"), "cpu"]).transform(texts), expected)


def test_out_of_memory_halves_the_batch(bert, texts, monkeypatch):
    vectorizer = ContextualVectorizer(bert, cache=False)
    expected = vectorizer.transform(texts)
    sizes = []

    def limit_memory(batch, layers):
        sizes.append(len(batch.token_ids))
        if sizes[-1] > capacity:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    intercept_batches(limit_memory, monkeypatch.setattr)
    capacity = 200
    oracle.assert_close(vectorizer.transform(texts), expected)
    assert capacity < sizes[0]
    assert sum(size > capacity for size in sizes) <= 3
    capacity = 5
    with pytest.raises(MemoryError, match="Lower max_length"):
        vectorizer.transform(texts)
