"""Input at each documented limit is accepted and larger input raises, under CPU time and memory limits."""

import sys

import pytest

from skctx.engine.encoder import load_encoder
from skctx.models.checkpoint import resolve_checkpoint
from skctx.text import subwords
from tests.helpers import run_python
from tests.tiny import SENTENCES, build_checkpoint

# The resource limits are far above the cost of a linear algorithm, and far below that of a quadratic one.
LIMITS_SCRIPT = r"""
    import pathlib, re, resource, sys, time
    import pytest
    from skctx import ContextualVectorizer, SpanVectorizer, split_words
    from skctx.datasets import load_sample, load_sst
    from skctx.inspection import attention_weights, word_importance, word_occurrences

    def read_peak_memory():  # in kB. getrusage inherits the parent's peak, which can exceed this process's.
        return int(re.search(r"VmHWM:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1])

    model, directory, N = sys.argv[1], pathlib.Path(sys.argv[2]), 10_000_000
    prose = (" ".join(load_sample()["text"]) * 1000)[:N]
    vectorizer = ContextualVectorizer(model, layers=0, device="cpu")
    spans = SpanVectorizer(model, layers=0, device="cpu")
    vectorizer.transform(["Load it."])
    before = read_peak_memory()
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 120,) * 2)

    assert vectorizer.transform(["Good.", prose]).shape == (2, 16)
    assert len(word_occurrences(spans, [prose], "hours")) == len(re.findall(r"(?i)\bhours\b", prose)) > 1000
    for text, n_words in ("a-" * (N // 2), N // 100), ("\U0001f1f3\U0001f1f4" * 200_000, 200_000), ("\u0301" * N, 1):
        assert len(split_words(text)) == n_words
    (directory / "train.txt").write_text("(2 (2 a) " * 999 + "(2 a)" + ")" * 999)
    assert len(load_sst(directory, phrases=True)) == 1000
    (directory / "train.txt").write_text("(2 " * (N // 4))

    for message, call in [
        ("limit is 10,000,000", lambda: vectorizer.transform([prose + "."])),
        ("does not occur", lambda: spans.transform([("a" * N, "a" * 100_000)])),
        ("more than once", lambda: spans.transform([(["a"] * (N // 10), "a " * 10_000)])),
        ("does not occur", lambda: spans.transform([(["a"] * (N // 10), "a " * 10_000 + "b")])),
        ("a window holds", lambda: spans.transform([(prose, 0, 100_000)])),
        ("limit is 12,800", lambda: attention_weights(model, prose)),
        ("limit is 100,000", lambda: word_importance(None, prose)),
        ("1,000 levels", lambda: load_sst(directory)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    print((read_peak_memory() - before) // 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's resource limits")
def test_documented_limits(tmp_path):
    model = build_checkpoint("bert", tmp_path / "model", max_position_embeddings=512)
    assert int(run_python(LIMITS_SCRIPT, model, tmp_path, OMP_NUM_THREADS="1").stdout) < 700  # MB


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "gpt2", "t5"])
def test_chunked_tokenization_gives_the_same_tokens(tiny, family, monkeypatch):
    tokenizer, texts = (
        load_encoder(resolve_checkpoint(tiny(family)), "cpu", "float32").tokenizer,
        [" ".join(SENTENCES[:30]), ""],
    )

    def tokenize_texts():
        results = tokenizer.encode(texts), *tokenizer.encode_with_offsets(texts)
        return [[row.tolist() for row in result] for result in results]

    expected = tokenize_texts()
    monkeypatch.setattr(subwords, "_BATCH_CHARACTERS", 50)
    assert tokenize_texts() == expected
