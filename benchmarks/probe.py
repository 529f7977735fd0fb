"""the default fine-tuners on few rows of other tasks, against frozen features and a random head; MiniLM, dev sets"""

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import skctx
from benchmarks.conll import load_conll2003
from benchmarks.harness import report_over_seeds, select_parts
from benchmarks.models import MINILM
from skctx.datasets import load_sst

SENTIMENTS = ["very negative", "negative", "neutral", "positive", "very positive"]


def load_regression(data):
    """Each loader gives the training row count, the train and dev (X, y), the frozen Pipeline and the fine-tuner."""
    tables = (load_sst(data / "sst", split) for split in ("train", "dev"))
    splits = [(table["text"], table["label"].map(SENTIMENTS.index)) for table in tables]
    frozen = make_pipeline(skctx.ContextualVectorizer(MINILM), StandardScaler(), RidgeCV(np.logspace(0, 5, 11)))
    return 100, splits, frozen, skctx.BertFineTuneRegressor(MINILM)


def load_tagging(data):
    splits = [(table["words"], table["tags"]) for table in load_conll2003(data)]
    tagger = skctx.TokenTagger(make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)))
    return 100, splits, make_pipeline(skctx.TokenVectorizer(MINILM), tagger), skctx.BertFineTuneTagger(MINILM)


def load_pairs(data):
    tables = (pd.read_csv(data / "sick" / f"SICK_{name}.txt", sep="\t") for name in ("train", "trial"))
    splits = [(table[["sentence_A", "sentence_B"]], table["entailment_judgment"]) for table in tables]
    vectorizer = skctx.ContextualVectorizer(MINILM, pairs="joint")
    frozen = make_pipeline(vectorizer, StandardScaler(), LogisticRegression(max_iter=1000))
    return 300, splits, frozen, skctx.BertFineTuneClassifier(MINILM)


TASKS = {"regression": load_regression, "tagging": load_tagging, "pairs": load_pairs}


def run_task(name, options):
    row_count, ((X, y), dev), frozen, tuned = TASKS[name](options.data)

    def run_sample(seed):
        indices = np.random.default_rng(seed).permutation(len(X))[:row_count]
        scores = {"frozen": frozen.fit(X.iloc[indices], y.iloc[indices]).score(*dev)}
        for label, probe in (("default", "auto"), ("probe=False", False)):
            tuned.set_params(probe=probe, random_state=seed, device=options.device)
            scores[label] = tuned.fit(X.iloc[indices], y.iloc[indices]).score(*dev)
        return scores

    report_over_seeds(f"{name}, {row_count} rows", run_sample, options)


def main(options):
    for name in select_parts(TASKS, options):
        run_task(name, options)
