"""ZeroShotClassifier against transformers' zero-shot pipeline: bart-large-mnli on 24 AG News texts and four classes"""

import numpy as np
import transformers

from benchmarks.few_label_data import load_splits
from benchmarks.harness import format_ratio, time_implementations
from benchmarks.models import BART_MNLI
from skctx import ZeroShotClassifier


def main(options):
    table = load_splits(options.data, "ag_news").test
    texts, classes = table["text"].tolist()[:24], sorted(table["label"].unique())
    classifier = ZeroShotClassifier(BART_MNLI, classes, device=options.device)
    pipeline = transformers.pipeline("zero-shot-classification", BART_MNLI, device=options.device)

    def run_pipeline(texts, batch_size):
        results = pipeline(texts, classes, batch_size=batch_size)
        return np.array([[result["scores"][result["labels"].index(label)] for label in classes] for result in results])

    classifier.predict(texts[:1]), run_pipeline(texts[:1], 1)  # loads the weights
    implementations = {
        "skctx": lambda: classifier.predict_proba(texts),
        "the pipeline, with its default batch size of 1": lambda: run_pipeline(texts, 1),
        "the pipeline, with a batch size of 8": lambda: run_pipeline(texts, 8),
    }
    seconds, results = time_implementations(implementations, options.repeats)
    print(f"skctx: {len(texts) / np.median(seconds['skctx']):.2f} texts per second")
    for name in list(implementations)[1:]:
        error = np.abs(results[name] - results["skctx"]).max()
        print(f"{format_ratio(seconds[name], seconds['skctx'])} {name}; the probabilities differ by {error:.1e}")
