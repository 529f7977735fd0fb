"""Memory, threads, workers, devices and file modes."""

import os
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as tf

from skctx import BertFineTuneClassifier, ContextualVectorizer
from tests.helpers import run_python
from tests.tiny import SENTENCES, build_checkpoint

MEASURE = """
    import re, sys, numpy as np, skctx

    def read_megabytes(name):
        return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024

    def print_growth(function, *args):
        open("/proc/self/clear_refs", "w").write("5")  # resets the peak
        before = read_megabytes("VmRSS")
        function(*args)
        print(read_megabytes("VmHWM") - before)
"""


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="reads the peak memory from /proc")
def test_memory_is_the_output_plus_a_constant(bert):
    code = """
    rng = np.random.default_rng(0)
    words = [f"w{i % 997}" for i in range(40_000)]
    spans = skctx.SpanVectorizer(sys.argv[1], layers=0, cache=False)
    spans.transform([(words, 0)])
    print_growth(spans.transform, [(words, i) for i in range(0, len(words), 5)])

    X, y = rng.normal(size=(300, 1, 4)), np.arange(300)[:, None].tolist()
    tagger = skctx.SequenceTagger(hidden_size=0, epochs=1).fit(X, y)
    print_growth(tagger.predict_proba, rng.normal(size=(160, 20, 4)))
    print_growth(tagger.predict_proba, rng.normal(size=(1, 3200, 4)))
    print_growth(tagger.predict, rng.normal(size=(1600, 2, 4)))

    mixer = skctx.LayerMixer(epochs=1, learning_rate=0, early_stopping=False)
    mixer.fit(rng.normal(size=(10_000, 2, 4)), np.arange(10_000) // 2)
    print_growth(mixer.predict, rng.normal(size=(50_000, 2, 4)))
    """
    growths = list(map(float, run_python(MEASURE + code, bert).stdout.split()))
    assert len(growths) == 5
    assert max(growths) < 400, growths


def test_first_predict_is_not_blocked_by_a_fit_and_does_not_affect_it(bert, tmp_path):
    X, y = SENTENCES[:8], [0, 1] * 4
    fitted, training = (BertFineTuneClassifier(bert, epochs=2, random_state=seed) for seed in (123, 0))
    fitted.fit(X, y)
    vectorizer = ContextualVectorizer(build_checkpoint("bert", tmp_path, seed=5, auto=tf.AutoModelForMaskedLM))
    expected, predictions, fit_thread = training.fit(X, y).encoder_, [], threading.get_ident()

    def predict_during_fit(module, args, output):
        if threading.get_ident() == fit_thread and not predictions:
            predictions.append(threads.submit(fitted.predict, X).result(timeout=20))
            predictions.append(threads.submit(vectorizer.transform, X).result(timeout=20))

    with ThreadPoolExecutor(1) as threads, torch.nn.modules.module.register_module_forward_hook(predict_during_fit):
        assert training.fit(X, y).encoder_ == expected
    assert [len(prediction) for prediction in predictions] == [8, 8]


def test_reused_workers_use_the_parent_working_directory(tmp_path):
    for seed, name in enumerate("ab"):
        build_checkpoint("bert", tmp_path / name / "model", seed=seed)
    code = """
        import os, sys, joblib, numpy as np, skctx
        for name in "ab":
            os.chdir(os.path.join(sys.argv[1], name))
            vectorizer = skctx.ContextualVectorizer("model", cache="cache")
            results = joblib.Parallel(2)(joblib.delayed(vectorizer.fit_transform)(["a"]) for _ in range(2))
            assert any(name.endswith("locks") for name in os.listdir("cache"))
            np.testing.assert_allclose(results, [vectorizer.set_params(cache=False).transform(["a"])] * 2, atol=1e-5)
    """
    run_python(code, tmp_path)


def test_auto_is_the_cpu_if_the_driver_is_too_old(bert, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    expected = ContextualVectorizer(bert, device="cpu", cache=False).transform(["a"])
    np.testing.assert_array_equal(ContextualVectorizer(bert, cache=False).transform(["a"]), expected)


@pytest.mark.skipif(os.name != "posix", reason="uses file modes")
def test_cache_files_are_private_in_any_directory(bert, tmp_path):
    tmp_path.chmod(0o755)
    ContextualVectorizer(bert, cache=f"/{tmp_path}").fit_transform(["a"])  # two slashes, as a UNC path begins
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir() if path.is_file()} == {0o600}


def test_bm25_does_not_import_jax(tmp_path):
    """JAX would reserve most of a GPU's memory. The stand-in prints when it is imported."""
    (tmp_path / "jax.py").write_text("print('imported')")
    code = """
        import sys, skctx
        skctx.RetrieverReader(sys.argv[1]).fit(["a film"])
        print("fitted")
        import jax
    """
    reader = build_checkpoint("bert", tmp_path / "reader", auto=tf.AutoModelForQuestionAnswering)
    output = run_python(f"import sys; sys.path.append({str(tmp_path)!r})\n" + textwrap.dedent(code), reader).stdout
    assert output.split() == ["fitted", "imported"]
