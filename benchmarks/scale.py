"""time and memory by depth, text count and cache size; and import time"""

import multiprocessing
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.harness import format_ratio, name_parts, select_parts, time_implementations
from benchmarks.models import BERT, MINILM, get_model
from skctx import ContextualVectorizer
from skctx.datasets import load_sst


def measure_depth(texts, build, options):
    runs = {layer: partial(build(BERT, layers=layer).transform, texts[:300]) for layer in (6, 12)}
    runs[6]()
    seconds, _ = time_implementations(runs, options.repeats)
    print(f"BERT-base, layers=6: {format_ratio(seconds[6], seconds[12])} the time of the last layer")


def measure_size(texts, build, options):
    """Both sizes are random samples of one set."""
    vectorizer = build(MINILM)
    vectorizer.transform(texts[:800])
    seconds, _ = time_implementations(
        {n: partial(vectorizer.transform, texts[:n]) for n in (800, 8000)}, options.repeats
    )
    print(f"MiniLM, 8,000 texts: {format_ratio(seconds[8000], seconds[800])} the time of 800")


def measure_memory(texts, build, options):
    """Peak RSS of a new process, minus the output. Layers need equal memory, so one is measured."""
    phrases = load_sst(options.data / "sst", "train", phrases=True)["text"].sample(frac=1, random_state=0).tolist()
    for n in (800, 8000, 80_000):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            megabytes = process.submit(_measure_peak, build(MINILM, layers=1), phrases[:n]).result()
        print(f"MiniLM, {n:,} phrases: a peak of {megabytes:.0f} MB beside the output")


def _measure_peak(vectorizer, texts):
    output = vectorizer.transform(texts).nbytes
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())  # getrusage counts the parent's too
    return (int(peak[1]) * 1024 - output) / 2**20


def measure_overfull(texts, build, options):
    with tempfile.TemporaryDirectory() as root:
        megabytes = 2000 * 384 * 4 / 2**20 / 10

        def run_small():
            return build(MINILM, cache=tempfile.mkdtemp(dir=root), cache_size=megabytes).fit_transform(texts[:2000])

        seconds, _ = time_implementations(
            {"small": run_small, "off": partial(build(MINILM).fit_transform, texts[:2000])}, options.repeats
        )
    print(
        f"MiniLM, output ten times cache_size: {format_ratio(seconds['small'], seconds['off'])} the time of cache=False"
    )


def measure_importing(texts, build, options):
    names = ("skctx", "sklearn.base")
    runs = {name: partial(subprocess.run, [sys.executable, "-c", f"import {name}"], check=True) for name in names}
    seconds, _ = time_implementations(runs, 3 * options.repeats)
    print(f"import skctx: {format_ratio(*seconds.values())} the time of import sklearn.base")


def main(options):
    texts = load_sst(options.data / "sst", "train")["text"].drop_duplicates().sample(frac=1, random_state=0).tolist()

    def build(name, **settings):
        defaults = {"cache": False, "device": options.device, "verbose": False}
        return ContextualVectorizer(get_model(name, options), **defaults | settings)

    parts = name_parts(measure_size, measure_memory, measure_overfull, measure_depth, measure_importing)
    for run in select_parts(parts, options).values():
        run(texts, build, options)
