"""GridSearchCV over 13 choices of layers x 4 poolings x 5 folds with a DummyClassifier, against one encoder pass"""

import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline

from benchmarks.harness import clear_default_cache, format_ratio, select_parts, time_implementations
from benchmarks.models import BERT, MINILM, get_model
from skctx import ContextualVectorizer
from skctx.datasets import load_sst
from skctx.engine.extractors import TextExtractor

# Each has 13 choices. MiniLM has 7 layers, so it repeats six by their negative index, or adds six concatenations.
GRIDS = {
    "bert": (BERT, list(range(13))),
    "minilm": (MINILM, [*range(7), *range(-6, 0)]),
    "concatenated": (MINILM, [*range(7), *(f"last{count}" for count in range(2, 8))]),
}


def run_search(vectorizer, layers, data, n_jobs=None):
    """From an empty default cache."""
    clear_default_cache()
    grid = {"vec__layers": layers, "vec__pooling": ["mean", "max", "cls", "last"]}
    pipeline = Pipeline([("vec", vectorizer), ("clf", DummyClassifier())])
    return GridSearchCV(pipeline, grid, n_jobs=n_jobs, error_score="raise").fit(data["text"], data["label"])


def create_counting_class(log):
    """A vectorizer class that appends a byte to `log` for each text that any process encodes."""

    class CountingVectorizer(ContextualVectorizer):
        def _transform(self, X, *, is_fitting):
            def extract(extractor, encoder, rows, *args, original=TextExtractor.extract):
                with log.open("a") as file:
                    file.write("." * len(rows))
                return original(extractor, encoder, rows, *args)

            with patch.object(TextExtractor, "extract", extract):
                return super()._transform(X, is_fitting=is_fitting)

    return CountingVectorizer


def time_search(name, data, options):
    model, layers = GRIDS[name]
    settings = {"model": get_model(model, options), "device": options.device, "verbose": False}
    uncached = ContextualVectorizer(cache=False, **settings)
    uncached.transform(data["text"][:64])
    implementations = {
        "pass": lambda: uncached.transform(data["text"]),
        "search": lambda: run_search(ContextualVectorizer(**settings), layers, data),
    }
    seconds, _ = time_implementations(implementations, options.repeats)
    ratio = format_ratio(seconds["search"], seconds["pass"])
    print(f"{name}, {len(data):,} rows: {np.median(seconds['search']):.1f} s, {ratio} one pass", flush=True)


def main(options):
    dev, train = (load_sst(options.data / "sst", split, n_classes=3) for split in ("dev", "train"))
    for name in select_parts(GRIDS, options):
        for data in (dev, train.sample(4000, random_state=0)):
            time_search(name, data, options)

    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory) / "log"
        vectorizer = create_counting_class(log)(get_model(MINILM, options), device=options.device, verbose=False)
        run_search(vectorizer, GRIDS["minilm"][1], dev, n_jobs=2)
        print(f"n_jobs=2: {log.stat().st_size / dev['text'].nunique():.2f} encodings per text")
