"""ELMo at the original's size, with random weights, on SST dev; needs the allennlp extra"""

import importlib.util
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import check_agreement, format_ratio, time_implementations
from skctx import TokenVectorizer
from skctx.datasets import load_sst
from tests.tiny import build_elmo

FILTERS = list(enumerate([32, 32, 64, 128, 256, 512, 1024], start=1))


def main(options):
    if not importlib.util.find_spec("allennlp_light"):
        print("skipped: allennlp-light is not installed")
        return
    from tests.allennlp_elmo import AllenElmo

    # Sorted by length, so that the baseline's batches of 64 have little padding.
    sentences = sorted(load_sst(options.data / "sst", "dev")["text"].str.split(" "), key=len)
    with tempfile.TemporaryDirectory() as directory:
        build_elmo(Path(directory), cell=4096, projection=512, filters=FILTERS)
        vectorizer = TokenVectorizer(directory, layers="all", combine="stack", cache=False, device="cpu", verbose=False)
        baseline = AllenElmo(directory)
        vectorizer.transform(sentences[:8]), baseline(sentences[:8])
        runs = {
            "skctx": lambda: vectorizer.transform(sentences),
            "baseline": lambda: [x for i in range(0, len(sentences), 64) for x in baseline(sentences[i : i + 64])],
        }
        seconds, rows = time_implementations(runs, options.repeats)
    check_agreement(np.concatenate(rows["skctx"]), np.concatenate(rows["baseline"]))
    rate = len(sentences) / np.median(seconds["skctx"])
    print(f"{rate:.0f} sentences/s, {format_ratio(seconds['baseline'], seconds['skctx'])} allennlp-light's modules")
