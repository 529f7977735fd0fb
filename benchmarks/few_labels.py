"""with few rows per class: the default fine-tuner against frozen features, and FewShotClassifier against SetFit"""

import tempfile
import time
from itertools import product

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import skctx
from benchmarks.few_label_data import DATASETS, load_splits, sample_classes
from benchmarks.harness import format_ratio, select_parts
from benchmarks.models import BERT, MINILM

SETFIT_MAX_STEPS = 200  # its default of all pairs would be 23,000 updates on Banking77. The other sets need under 100.


def create_frozen_pipeline(model, options):
    vectorizer = skctx.ContextualVectorizer(model, device=options.device, cache=options.cache)
    return make_pipeline(vectorizer, StandardScaler(), LogisticRegression(max_iter=1000))


def fit_setfit(model, X, y, seed, device):
    """With SetFit's defaults: one epoch over all pairs, then a logistic regression."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    classifier, pair_count = SetFitModel.from_pretrained(model, device=device), len(y) * (len(y) - np.sum(y == y[0]))
    max_steps = SETFIT_MAX_STEPS if pair_count > 16 * SETFIT_MAX_STEPS else -1
    with tempfile.TemporaryDirectory() as directory:
        arguments = TrainingArguments(
            directory, seed=seed, max_steps=max_steps, save_strategy="no", report_to="none", show_progress_bar=False
        )
        Trainer(classifier, arguments, Dataset.from_dict({"text": X, "label": y.tolist()})).train()
    return classifier


def compare_classifiers(fit_functions, model, name, rows_per_class, options):
    """Print the accuracy of each on the same samples, and return its seconds per fit."""
    splits = load_splits(options.data, name)
    held_out = getattr(splits, options.split)
    scores, seconds = ({label: [] for label in fit_functions} for _ in range(2))
    for seed, (label, fit) in product(range(options.repeats), fit_functions.items()):
        X, y = sample_classes(splits.train, rows_per_class, seed)
        start_time = time.perf_counter()
        classifier = fit(X, y, seed)
        seconds[label].append(time.perf_counter() - start_time)
        scores[label].append(np.mean(np.asarray(classifier.predict(held_out["text"].tolist())) == held_out["label"]))
    summary = "; ".join(f"{label} {np.mean(values):.3f} {np.round(values, 3)}" for label, values in scores.items())
    print(f"{name}, {model}, {rows_per_class} rows per class: {summary}", flush=True)
    return {label: np.array(values) for label, values in seconds.items()}


def run_probe(model, name, options):
    def fit_fine_tuner(X, y, seed):
        return skctx.BertFineTuneClassifier(model, random_state=seed, device=options.device).fit(X, y)

    functions = {"frozen": lambda X, y, seed: create_frozen_pipeline(model, options).fit(X, y), "tuned": fit_fine_tuner}
    for rows_per_class in (8,) if model == BERT else (8, 32):
        compare_classifiers(functions, model, name, rows_per_class, options)


def run_setfit(model, name, options):
    import setfit  # noqa: F401 - so that its import is not timed

    def fit_few_shot(X, y, seed):
        return skctx.FewShotClassifier(model, random_state=seed, device=options.device).fit(X, y)

    functions = {"SetFit": lambda *data: fit_setfit(model, *data, options.device), "FewShotClassifier": fit_few_shot}
    peer_seconds, seconds = compare_classifiers(functions, model, name, 8, options).values()
    print(f"  fit: {peer_seconds.mean():.0f} s and {seconds.mean():.0f} s, {format_ratio(peer_seconds, seconds)}")


def main(options):
    parts = {"probe": (run_probe, [MINILM, BERT]), "setfit": (run_setfit, [MINILM])}
    for run, models in select_parts(parts, options).values():
        for model, name in product(options.models or models, options.datasets or DATASETS):
            run(model, name, options)
