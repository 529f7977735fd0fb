"""one pass against each peer at its best batch size: on sentences, on abstracts and on one text at a time"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import flops, peers
from benchmarks.harness import check_agreement, clear_default_cache, format_ratio, time_implementations
from benchmarks.models import BERT, MINILM, QWEN3, get_model
from skctx import ContextualVectorizer
from skctx.datasets import load_sst
from skctx.models.checkpoint import resolve_checkpoint
from skctx.models.spec import read_spec

REFERENCE = "sentence-transformers"
BATCH_SIZES = {
    "cpu": {"sentences": (8, 16, 32), "abstracts": (1, 2, 4), "single": (1,)},
    "gpu": {"sentences": (128, 256, 512, 1024, 2048), "abstracts": (32, 64, 128, 256), "single": (1,)},
}


def load_inputs(options, divisor=1):
    """Each input as a list of calls."""
    on_cpu = options.device == "cpu"
    sentences = (
        load_sst(options.data / "sst", "train")["text"].drop_duplicates().sample(frac=1, random_state=0).tolist()
    )
    abstracts = pd.read_json(options.data / "scitldr" / "train.jsonl", lines=True)["source"].str.join(" ").tolist()
    return {
        "sentences": [sentences[: 480 // divisor if on_cpu else None]],
        "abstracts": [abstracts[: 24 // divisor if on_cpu else None]],
        "single": [[text] for text in sentences[-(60 if on_cpu else 200) // divisor :]],
    }


def build_skctx(model, precision, device):
    """Functions of a list of calls. The second begins with fit_transform, so all its calls use the cache."""
    # The peers truncate long texts, so skctx does too.
    vectorizer = ContextualVectorizer(model, precision=precision, device=device, long_text="truncate", verbose=False)

    def encode(calls, is_fitting):
        clear_default_cache()
        first = (vectorizer.fit_transform if is_fitting else vectorizer.transform)(calls[0])
        return [first, *map(vectorizer.transform, calls[1:])]

    vectorizer.fit()
    return {"skctx": partial(encode, is_fitting=False), "skctx, fit_transform": partial(encode, is_fitting=True)}


def load_peers(name, model, precision, directory, device):
    """Functions of texts and a batch size."""
    max_length = read_spec(resolve_checkpoint(model)).max_length
    if precision == "int8":
        return {"CTranslate2": peers.load_ctranslate2(model, directory, precision, max_length)}
    loaded = {REFERENCE: peers.load_sentence_transformer(model, device, precision)}
    if device == "cpu" and name in (BERT, MINILM):
        loaded["CTranslate2"] = peers.load_ctranslate2(model, directory, precision, max_length)
        loaded["ONNX Runtime"] = peers.load_onnx_runtime(model, directory, max_length)
    if precision == "float16" and peers.has_flash_attention():
        loaded[f"{REFERENCE}, unpadded"] = peers.load_sentence_transformer(model, device, precision, unpadded=True)
    return loaded


def select_batch_size(label, encode, calls, batch_sizes):
    """The peer's label and its function of a list of calls, at the batch size that is fastest on `calls`."""

    def encode_calls(calls, batch_size):
        return [encode(texts, batch_size) for texts in calls]

    seconds, _ = time_implementations({size: partial(encode_calls, calls, size) for size in batch_sizes}, 1)
    best = min(seconds, key=lambda size: seconds[size][0])
    return f"{label}, batches of {best}", partial(encode_calls, batch_size=best)


def normalize_rows(blocks):
    rows = np.concatenate(blocks, dtype=np.float32)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def compare_encoders(model, precision, part, calls, encoders, options):
    seconds, results = time_implementations({k: partial(run, calls) for k, run in encoders.items()}, options.repeats)
    texts, rows = [text for call in calls for text in call], {k: normalize_rows(v) for k, v in results.items()}
    token_count, flop_count = flops.count_work(model, texts)
    for label, times in seconds.items():
        rate = f"{token_count / np.median(times):10,.0f} tokens/s"
        line = f"{1000 * np.median(times) / len(texts):7.2f} ms" if part == "single" else rate
        if label.startswith("skctx"):
            peer_times = (value for name, value in seconds.items() if not name.startswith("skctx"))
            fastest_peer = min(peer_times, key=lambda value: np.median(value / seconds["skctx"]))
            line += f", {format_ratio(fastest_peer, times)} the fastest peer"
        else:
            line += f", skctx is {format_ratio(times, seconds['skctx'])}"
        if precision == "float32":
            check_agreement(rows[label], rows["skctx"])
        elif label != "skctx":
            line += f", least cosine to skctx {(rows[label] * rows['skctx']).sum(1).min():.4f}"
        print(f"  {label:42}{line}", flush=True)
    if part != "single" and precision != "int8":
        library, limit = flops.measure_best_rate(options.device, precision)
        share = flop_count / np.median(seconds["skctx"]) / limit
        print(f"  skctx runs at {share:.0%} of the {limit / 1e9:,.0f} GFLOPS of {library}", flush=True)


def report_int8_quality(model, options):
    """Cosines to float32, and a cross-validated logistic regression, on three-way SST dev."""
    texts, labels = load_sst(options.data / "sst", "dev", n_classes=3).drop_duplicates("text").to_numpy().T
    rows = {p: ContextualVectorizer(model, precision=p, cache=False).transform(texts) for p in ("float32", "int8")}
    cosines = np.multiply(*(normalize_rows([block]) for block in rows.values())).sum(1)
    classifier = make_pipeline(StandardScaler(), LogisticRegression(alpha=1000))
    splits = RepeatedStratifiedKFold(n_repeats=4, random_state=0)
    accuracies = {p: f"{cross_val_score(classifier, X, labels, cv=splits).mean():.3f}" for p, X in rows.items()}
    print(f"  int8's cosine: {cosines.mean():.4f}, at worst {cosines.min():.4f}; accuracy {accuracies}")


def main(options):
    on_cpu = options.device == "cpu"
    for name in options.models or (BERT, MINILM):
        model, inputs = get_model(name, options), load_inputs(options, 4 if name == QWEN3 else 1)
        lower_precisions = ["float16"] if not on_cpu else ["int8"] if name in (BERT, MINILM) else []
        for precision in ("float32", *lower_precisions):
            with tempfile.TemporaryDirectory() as directory:
                loaded_peers = load_peers(name, model, precision, Path(directory), options.device)
            for part, calls in inputs.items():
                if options.only and part not in options.only:
                    continue
                encoders, batch_sizes = (
                    build_skctx(model, precision, options.device),
                    BATCH_SIZES["cpu" if on_cpu else "gpu"],
                )
                for encode in encoders.values():  # loads the model, and whatever a series of small calls sets up
                    encode(calls if part == "single" or not on_cpu else [["Load the model."]])
                for encode in loaded_peers.values():
                    encode(calls[0][: 2 if on_cpu else None], batch_sizes[part][-1])
                encoders |= dict(select_batch_size(*peer, calls, batch_sizes[part]) for peer in loaded_peers.items())
                print(f"{name}, {precision}, {part}:")
                compare_encoders(model, precision, part, calls, encoders, options)
        if "int8" in lower_precisions and "quality" in (options.only or ["quality"]):
            report_int8_quality(model, options)
