"""LayerSearchCV against one uncached pass and GridSearchCV: BERT-base, 13 layers x 3 poolings x 4 alphas x 5 folds"""

import resource
from functools import partial

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

from benchmarks.harness import clear_default_cache, format_ratio, select_parts, time_implementations
from benchmarks.models import BERT, MINILM, get_model
from skctx import ContextualVectorizer, LayerSearchCV, TokenVectorizer
from skctx.datasets import load_conll, load_sst

CPU_ROW_COUNT = 3000


def fit_uncached(search, X, y):
    clear_default_cache()
    return search.fit(X, y)


def compare_with_grid_search(data, options):
    X, y = data.sample(CPU_ROW_COUNT if options.device == "cpu" else len(data), random_state=0).to_numpy().T
    vectorizer = ContextualVectorizer(get_model(BERT, options), device=options.device, verbose=False)
    uncached, search = clone(vectorizer).set_params(cache=False), LayerSearchCV(vectorizer, verbose=False)
    pipeline = clone(clone(search).set_params(layers=[1], cv=2).fit(X[:500], y[:500]).best_estimator_)  # warms up
    alphas = [factor * len(X) for factor in (0.001, 0.01, 0.1, 1)]
    grid = {"vec__layers": range(13), "vec__pooling": ["mean", "cls", "max"], "clf__alpha": alphas}
    search.set_params(alphas=alphas)
    runs = {"pass": partial(uncached.transform, X), "LayerSearchCV": partial(fit_uncached, search, X, y)}
    for n_jobs in options.n_jobs:
        runs[f"GridSearchCV(n_jobs={n_jobs})"] = partial(
            fit_uncached, GridSearchCV(pipeline, grid, n_jobs=n_jobs, error_score="raise"), X, y
        )
    seconds, results = time_implementations(runs, options.repeats)
    elapsed = seconds["LayerSearchCV"]
    print(f"  One pass: {np.median(seconds['pass']):.1f} s")
    print(f"  LayerSearchCV: {np.median(elapsed):.1f} s, {format_ratio(elapsed, seconds['pass'])} one pass")
    print(f"  Best: {search.best_params_}, {search.best_score_:.4f}")
    for name in list(runs)[2:]:
        assert results[name].cv_results_["params"] == search.cv_results_["params"]
        differences = np.abs(results[name].cv_results_["mean_test_score"] - search.cv_results_["mean_test_score"])
        print(
            f"  {name}: {np.median(seconds[name]):.1f} s, {format_ratio(seconds[name], elapsed)} LayerSearchCV. "
            f"Mean scores differ by {differences.mean():.4f} on average and {differences.max():.4f} at most",
            flush=True,
        )


def measure_sst(options):
    compare_with_grid_search(load_sst(options.data / "sst"), options)


def measure_banking77(options):
    compare_with_grid_search(pd.read_csv(options.data / "banking77" / "train.csv"), options)


def measure_scaling(options):
    """MiniLM, where the solver's fraction of the time is largest."""
    data = load_sst(options.data / "sst").sample(8000, random_state=0)
    vectorizer = ContextualVectorizer(get_model(MINILM, options), device=options.device, verbose=False)
    vectorizer.transform(["Load the model."])
    search = LayerSearchCV(vectorizer, verbose=False)
    runs = {n: partial(fit_uncached, search, data["text"][:n], data["label"][:n]) for n in (800, 8000)}
    seconds, _ = time_implementations(runs, options.repeats)
    print(
        f"  8,000 rows: {np.median(seconds[8000]):.1f} s, {format_ratio(seconds[8000], seconds[800])} the time of 800"
    )


def measure_wnut(options):
    """Run it alone: the peak is that of the whole process."""
    data = pd.concat([load_conll(path) for path in sorted((options.data / "wnut17").iterdir())])
    vectorizer = TokenVectorizer(get_model(BERT, options), device=options.device, verbose=False)
    search = LayerSearchCV(vectorizer, task="tagging", verbose=False)
    seconds, _ = time_implementations({"search": partial(fit_uncached, search, data["words"], data["tags"])}, 1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"  {data['words'].str.len().sum():,} words: {seconds['search'][0]:.0f} s, peak memory {peak / 1e9:.1f} GB")
    print(f"  Best: {search.best_params_}, {search.best_score_:.3f}")


PARTS = {"sst": measure_sst, "banking77": measure_banking77, "scaling": measure_scaling, "wnut": measure_wnut}


def main(options):
    for name in select_parts(PARTS, options):
        print(f"{name}:", flush=True)
        PARTS[name](options)
