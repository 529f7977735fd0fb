"""Compare TF-IDF, frozen features and fine-tuning, on three-class SST or on the bundled sample."""

import argparse
import time

import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skctx import BertFineTuneClassifier, ContextualVectorizer, LayerMixer
from skctx.datasets import load_sample, load_sst

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sst", nargs="?", help="a directory with train.txt and dev.txt")
parser.add_argument("--model", default="google-bert/bert-base-uncased")
args = parser.parse_args()

if args.sst:
    train, dev = (load_sst(args.sst, split, n_classes=3) for split in ("train", "dev"))
else:
    train, dev = train_test_split(load_sample(), random_state=0)


def build_frozen_pipeline(layer):
    vectorizer = ContextualVectorizer(args.model, layers=layer, pooling="mean")
    return make_pipeline(vectorizer, StandardScaler(), LogisticRegression(alpha=1000, max_iter=1000))


stacking_vectorizer = ContextualVectorizer(args.model, layers="all", combine="stack", pooling="mean")
models = {
    "TF-IDF": make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), LogisticRegression(alpha=0.1, max_iter=1000)),
    "static vectors (layer 0)": build_frozen_pipeline(0),
    "frozen (last layer)": build_frozen_pipeline(-1),
    "learned mix of layers": make_pipeline(stacking_vectorizer, LayerMixer(random_state=0)),
    "fine-tuned": BertFineTuneClassifier(args.model, epochs=2, random_state=0),
}

results = {}
for name, model in models.items():
    start_time = time.perf_counter()
    predicted = model.fit(train["text"], train["label"]).predict(dev["text"])
    results[name] = {
        "accuracy": accuracy_score(dev["label"], predicted),
        "macro-F1": f1_score(dev["label"], predicted, average="macro"),
        "seconds": round(time.perf_counter() - start_time),  # the three frozen models share one encoder pass
    }
print(pd.DataFrame.from_dict(results, orient="index").round(3))
