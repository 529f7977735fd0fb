"""Sharing of cores and GPUs among threads and workers. "cpu:0" simulates a GPU, as does any name but "cpu"."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from skctx import BertFineTuneClassifier, ContextualVectorizer
from skctx._utils import sharing
from skctx.engine import extraction
from skctx.features import base
from skctx.models.checkpoint import resolve_checkpoint
from tests import oracle
from tests.helpers import intercept_batches, run_python
from tests.tiny import SENTENCES


@pytest.fixture
def concurrency(monkeypatch):
    """For each batch, the number of batches running at its start, including itself."""
    running, counts = set(), []

    def delay_batch(batch, layers):
        running.add(threading.get_ident())
        counts.append(len(running))
        time.sleep(0.05)
        running.remove(threading.get_ident())

    intercept_batches(delay_batch, monkeypatch.setattr)
    return counts


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(("device", "worker_count"), [("cpu", 1), ("cpu:0", 2), (["cpu:0", "cpu:1"], 4)])
def test_each_gpu_has_two_worker_threads(bert, tmp_path, monkeypatch, concurrency, device, worker_count, cached):
    monkeypatch.setattr(base, "resolve_devices", lambda *_: tuple(device) if isinstance(device, list) else (device,))
    monkeypatch.setattr(extraction, "_CHUNK_CHARACTERS", {"cpu": 1000, "gpu": 1000})
    actual = ContextualVectorizer(bert, cache=cached and tmp_path).fit_transform(SENTENCES[:100])
    assert max(concurrency) == worker_count
    oracle.assert_close(actual, oracle.compute_pooled(bert, SENTENCES[:100])[:, -1, :16])


def test_an_error_in_a_worker_thread_names_its_row(bert, monkeypatch):
    monkeypatch.setattr(extraction, "_CHUNK_CHARACTERS", {"cpu": 500})
    with pytest.raises(ValueError, match=r"X\[30\] has"):
        ContextualVectorizer(bert, device=["cpu", "cpu"], long_text="error").transform([*SENTENCES[:30], "a " * 99])


def test_least_recently_used_models_are_evicted():
    loads = []
    for key in "abcdaeab":
        sharing.get_shared_model("meta", key, lambda key=key: loads.append(key))
    assert "".join(loads) == "abcdeb"


def test_workers_share_the_cores_and_hold_the_gpu_lock_exclusively(bert, tmp_path):
    code = """
        import sys, time
        from joblib import Parallel, cpu_count, delayed
        import skctx

        def run_worker(model, log):
            import os, torch
            from skctx._utils import sharing
            from tests.helpers import intercept_batches
            from skctx.features import base

            def log_batch(batch, layers):
                for mark in "()":
                    with open(log, "a") as file:
                        file.write(mark)
                    time.sleep(0.3)

            intercept_batches(log_batch)
            base.resolve_devices = lambda *_: ("cpu:0",)
            open(f"{log}-{os.getpid()}", "w").close()
            while len(os.listdir(os.path.dirname(log))) < 2:  # both are ready
                time.sleep(0.01)
            skctx.ContextualVectorizer(model, cache=False).fit_transform(["Good."])
            return torch.get_num_threads(), len(sharing._models)

        results = Parallel(2)(delayed(run_worker)(*sys.argv[1:]) for _ in range(2))
        assert all(threads <= max(1, cpu_count() // 2) and not loaded for threads, loaded in results), results
    """
    run_python(code, bert, tmp_path / "log")
    assert (tmp_path / "log").read_text() == "()()"


@pytest.mark.gpu
def test_fit_releases_gpu_memory(bert):
    def fit_and_measure_memory():
        BertFineTuneClassifier(bert, device="cuda", epochs=1).fit(SENTENCES[:64], [0, 1] * 32)
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    first = fit_and_measure_memory()  # cuBLAS keeps a workspace
    assert fit_and_measure_memory() == first
    assert first[1] < torch.cuda.max_memory_reserved()


def test_one_thread_at_a_time_uses_mps(bert, monkeypatch, concurrency):
    on_cpu = extraction.load_encoder(resolve_checkpoint(bert), "cpu", "float32")
    monkeypatch.setattr(base, "resolve_devices", lambda *_: ("mps",))
    monkeypatch.setattr(extraction, "_CHUNK_CHARACTERS", {"gpu": 1000})
    monkeypatch.setattr(extraction, "load_encoder", lambda *_: on_cpu)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(ContextualVectorizer(bert, cache=False).transform, [SENTENCES[:50]] * 2))
    assert max(concurrency) == 1 < len(concurrency)
