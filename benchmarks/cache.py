"""the cache's cost on a first call, its hits against np.take, its writes against the disk, and many small calls"""

import os
import tempfile
import time
from itertools import cycle
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import check_agreement, format_ratio, select_parts, time_implementations
from benchmarks.models import BERT, MINILM, get_model
from skctx import ContextualVectorizer
from skctx.datasets import load_sst
from skctx.store import segment
from skctx.store.keys import hash_rows
from skctx.store.store import Store

CALL_COUNT = 200_000


def time_first_call(options, root):
    texts = load_sst(options.data / "sst", "dev")["text"].tolist()
    vectorizer = ContextualVectorizer(get_model(BERT, options), device=options.device, verbose=False)
    vectorizer.set_params(cache=False).transform(texts[:64])
    # Many short rounds, because the difference is smaller than the machine's drift over one whole pass.
    parts = [texts[i::4] for i in range(4)]
    off, empty = cycle(parts), cycle(parts)
    implementations = {
        "off": lambda: vectorizer.set_params(cache=False).fit_transform(next(off)),
        "empty": lambda: vectorizer.set_params(cache=tempfile.mkdtemp(dir=root)).fit_transform(next(empty)),
    }
    seconds, rows = time_implementations(implementations, 8 * options.repeats)
    check_agreement(rows["empty"], rows["off"])
    print(f"fit_transform, empty cache: {format_ratio(seconds['empty'], seconds['off'])} the time of cache=False")


def time_hits(options, root):
    texts = load_sst(options.data / "sst", "train")["text"].drop_duplicates()[:5000].to_numpy(dtype=object)
    vectorizer = ContextualVectorizer(get_model(MINILM, options), cache=root, device=options.device, verbose=False)
    array, indices = vectorizer.fit_transform(texts), np.random.default_rng(0).permutation(len(texts))[:4000]
    rows = texts[indices].tolist()
    implementations = {"skctx": lambda: vectorizer.fit_transform(rows), "take": lambda: np.take(array, indices, axis=0)}
    seconds, results = time_implementations(implementations, 30 * options.repeats)
    check_agreement(results["skctx"], results["take"])
    ratio = format_ratio(seconds["skctx"], seconds["take"])
    print(f"4,000 of 5,000 cached MiniLM rows: {1000 * np.median(seconds['skctx']):.1f} ms, {ratio} np.take")

    phrases = load_sst(options.data / "sst", "train", phrases=True)["text"].tolist()
    vectorizer.set_params(model=get_model(BERT, options), layers=0).fit()
    for count in (1, 1000, 100_000):
        vectorizer.transform(rows := phrases[:count])
        seconds, _ = time_implementations({"skctx": lambda rows=rows: vectorizer.transform(rows)}, 3 * options.repeats)
        print(f"{count:,} cached BERT-base rows: {count / np.median(seconds['skctx']):,.0f} rows/s")


def time_writes(options, root):
    """Eight chunks of BERT-base's 13 layers and 4 poolings. Neither writer calls fsync."""
    vectors, chunk_count = np.random.default_rng(0).random((13, 4, 800, 768), dtype=np.float32), 8
    features = {(layer, str(part)): vectors[layer, part] for layer in range(13) for part in range(4)}

    def write_store(directory):
        store = Store(directory, "0" * 32, 8192, 768)
        for chunk in range(chunk_count):
            store.write(hash_rows([f"{chunk} {row}" for row in range(800)]), features, ())

    def write_file(directory):
        with (directory / "file").open("wb") as file:
            file.writelines([vectors.data] * chunk_count)

    seconds, gigabytes = {"store": [], "file": []}, chunk_count * vectors.nbytes / 1e9
    for name, write in [("store", write_store), ("file", write_file)] * 2 * options.repeats:
        with tempfile.TemporaryDirectory(dir=root) as directory:
            start_time = time.perf_counter()
            write(Path(directory))
            seconds[name].append(time.perf_counter() - start_time)
            if sum(path.stat().st_size for path in Path(directory).iterdir()) < gigabytes * 1e9:
                raise SystemExit(f"{root} lacks the space for {gigabytes:.1f} GB.")
    rates = {name: gigabytes / np.median(times) for name, times in seconds.items()}
    print(f"all layers, {gigabytes:.2f} GB: {rates['store']:.2f} GB/s; a plain file {rates['file']:.2f} GB/s")


def time_small_calls(options, root):
    """Layer 0, so that the store and not the encoder takes the time."""
    vectorizer = ContextualVectorizer(get_model(MINILM, options), layers=0, cache=root, device=options.device)
    start_time = time.perf_counter()
    for call in range(1, CALL_COUNT + 1):
        vectorizer.transform([f"text number {call}"])
        if call % (CALL_COUNT // 5) == 0:
            milliseconds, start_time = (time.perf_counter() - start_time) * 5000 / CALL_COUNT, time.perf_counter()
            print(
                f"{call:,} one-text calls: {milliseconds:.1f} ms each, {len(os.listdir(root))} files, "  # noqa: PTH208
                f"{segment.memory_cache.currsize / 2**20:.0f} MB of arrays in memory, "
                f"{psutil.Process().memory_info().rss / 2**20:.0f} MB resident",
                flush=True,
            )


def main(options):
    parts = {"first": time_first_call, "hits": time_hits, "writes": time_writes, "calls": time_small_calls}
    for name in select_parts(parts, options):
        with tempfile.TemporaryDirectory() as root:
            parts[name](options, root)
