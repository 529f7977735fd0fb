"""Fault injection: SIGKILL, interrupts, full disks and concurrent processes give correct results or clear errors."""

import os
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.exceptions import NotFittedError

from skctx import BertFineTuneClassifier, ContextualVectorizer, LayerMixer
from skctx._utils import download
from skctx.engine import extraction
from skctx.training.loop import TrainingLoop
from skctx.training.updater import Updater
from tests import oracle
from tests.helpers import run_python, serve_http
from tests.tiny import SENTENCES

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses signals and resource limits")


@pytest.fixture(scope="module")
def expected(bert):
    return ContextualVectorizer(bert, cache=False).transform(SENTENCES)


def test_sigkill_during_cache_write_and_checkpoint_load(bert, tmp_path, encoded, expected):
    code = """
        import os, pathlib, sys
        from skctx import ContextualVectorizer, datasets
        from skctx.models.checkpoint import Checkpoint
        from skctx.engine import extraction

        def kill_during_second_write(path, target, replace=pathlib.Path.replace, writes=[]):
            writes += [path] * str(target).endswith(".segment")
            if len(writes) == 2:
                os.truncate(path, path.stat().st_size // 2)
                os.kill(os.getpid(), 9)
            replace(path, target)

        pathlib.Path.replace = kill_during_second_write
        extraction._CHUNK_CHARACTERS["cpu"] = 12_000
        with Checkpoint.from_contents("tuned", {"config.json": b"{}"}).open_directory():
            ContextualVectorizer(sys.argv[1], cache=sys.argv[2], device="cpu").transform(datasets.load_sample()["text"])
    """
    (tmp_path / "tmp").mkdir()
    assert run_python(code, bert, tmp_path / "cache", check=False, TMPDIR=str(tmp_path / "tmp")).returncode == -9
    assert list(tmp_path.glob("cache/*.part"))
    assert list(tmp_path.glob("tmp/skctx-*"))
    encoded.clear()
    oracle.assert_close(ContextualVectorizer(bert, cache=tmp_path / "cache").transform(SENTENCES), expected)
    assert 0 < len(encoded) < len(SENTENCES)
    run_python("import skctx", TMPDIR=str(tmp_path / "tmp"))
    assert not list(tmp_path.glob("tmp/skctx-*"))


def test_the_cache_is_deleted_during_a_run(bert, tmp_path, monkeypatch, expected):
    load = extraction.load_encoder
    monkeypatch.setitem(extraction._CHUNK_CHARACTERS, "cpu", 20_000)
    monkeypatch.setattr(extraction, "load_encoder", lambda *args: shutil.rmtree(tmp_path / "c", True) or load(*args))
    oracle.assert_close(ContextualVectorizer(bert, cache=tmp_path / "c").fit_transform(SENTENCES), expected)


def test_four_processes_on_one_cache_one_of_them_on_a_full_disk(bert, tmp_path, encoded, expected):
    code = """
        import multiprocessing, resource, sys
        import numpy as np
        from skctx import ContextualVectorizer, datasets

        texts = datasets.load_sample()["text"]
        ContextualVectorizer(sys.argv[1], cache=False, device="cpu").transform(["Load it before the fork."])

        def run_worker(i):
            if i == 0:
                resource.setrlimit(resource.RLIMIT_FSIZE, (70_000, 70_000))
            return ContextualVectorizer(sys.argv[1], cache=sys.argv[2], device="cpu").fit_transform(texts)

        with multiprocessing.get_context("fork").Pool(4) as pool:
            np.save(sys.argv[2] + "/rows.npy", pool.map(run_worker, range(4), 1))
    """
    run_python(code, bert, tmp_path)
    for rows in [*np.load(tmp_path / "rows.npy"), ContextualVectorizer(bert, cache=tmp_path).transform(SENTENCES)]:
        oracle.assert_close(rows, expected)


def test_sigint_in_a_search_removes_temporary_files(bert, tmp_path):
    code = """
        import signal, sys
        from sklearn.dummy import DummyClassifier
        from sklearn.model_selection import GridSearchCV
        from sklearn.pipeline import Pipeline
        from skctx import ContextualVectorizer

        signal.signal(signal.SIGINT, signal.default_int_handler)
        pipeline = Pipeline([("vec", ContextualVectorizer(sys.argv[1])), ("clf", DummyClassifier())])
        search = GridSearchCV(pipeline, {"vec__layers": [0, 1]}, scoring=lambda *_: signal.raise_signal(signal.SIGINT))
        search.fit(list("abcdefghij"), [0, 1] * 5)
    """
    assert "KeyboardInterrupt" in run_python(code, bert, check=False, TMPDIR=str(tmp_path)).stderr
    assert not list(tmp_path.glob("skctx-*"))


@pytest.mark.parametrize("kind", ["fine-tuner", "head"])
def test_interrupted_fit_keeps_the_previous_model(bert, monkeypatch, kind):
    X, y = SENTENCES[:8], [0, 1] * 4
    model = BertFineTuneClassifier(bert) if kind == "fine-tuner" else LayerMixer()
    if kind == "head":
        X = ContextualVectorizer(bert, layers="all", combine="stack").transform(X)
    step = Updater.run_step

    def run_interrupted_fit():
        def interrupt_after_step(*args):
            step(*args)
            raise KeyboardInterrupt

        rng_state = torch.get_rng_state()
        with monkeypatch.context() as patch:
            patch.setattr(Updater, "run_step", interrupt_after_step)
            with pytest.raises(KeyboardInterrupt):
                model.fit(X, y)
        assert torch.equal(rng_state, torch.get_rng_state())

    model.set_params(epochs=2, warm_start=True, learning_rate=0.1)
    run_interrupted_fit()
    with pytest.raises(NotFittedError):
        model.predict(X)
    with ThreadPoolExecutor(1) as executor:  # a second thread blocks if a lock was not released
        before = executor.submit(model.fit, X, y).result(60).predict_proba(X)
    run_interrupted_fit()
    np.testing.assert_array_equal(model.predict_proba(X), before)


def test_a_full_disk_stops_a_fine_tuner_before_it_trains(bert, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: SimpleNamespace(free=1000))
    monkeypatch.setattr(TrainingLoop, "run", None)
    with pytest.raises(OSError, match="set TMPDIR"):
        BertFineTuneClassifier(bert).fit(["a", "b"], [0, 1])


@pytest.mark.parametrize("model", ["bert", "elmo"])
def test_partial_export_can_be_retried(request, model, tmp_path, monkeypatch):
    vectorizer, write = ContextualVectorizer(request.getfixturevalue(model)).fit(), Path.write_bytes

    def write_to_full_disk(path, data):
        write(path, data[:5000])
        if len(data) > 5000:
            raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_to_full_disk)
        with pytest.raises(OSError, match="No space"):
            vectorizer.save_pretrained(tmp_path)
    vectorizer.save_pretrained(tmp_path)
    assert ContextualVectorizer(tmp_path).fit().model_digest_ == vectorizer.model_digest_


def test_stalled_download_times_out_and_killed_download_is_retried(tmp_path, monkeypatch):
    path, start_time = tmp_path / "file", time.monotonic()
    with monkeypatch.context() as patch, socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        patch.setattr(download, "TIMEOUT", 0.2)
        with pytest.raises(OSError, match=r"Could not download.*timed out"):
            download.download_file(f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}", path, Path.exists)
    assert time.monotonic() - start_time < download.TIMEOUT

    code = """
        import os, pathlib, sys
        from skctx._utils.download import download_file
        download_file(sys.argv[1], pathlib.Path(sys.argv[2]), lambda _: os.kill(os.getpid(), 9))
    """
    with serve_http(lambda _: (200, {}, b"whole")) as (url, _):
        assert run_python(code, url, path, check=False).returncode == -9
        assert not path.exists()
        assert download.download_file(url, path, Path.exists).read_bytes() == b"whole"
    assert not list(tmp_path.glob("*.part"))
