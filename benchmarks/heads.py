"""LayerMixer and RNNClassifier with their defaults over frozen BERT-base, on three-way SST dev"""

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.harness import report_over_seeds, time_implementations
from benchmarks.models import BERT
from skctx import ContextualVectorizer, LayerMixer, RNNClassifier, TokenVectorizer
from skctx.datasets import load_sst


def main(options):
    train, dev = (load_sst(options.data / "sst", split, n_classes=3) for split in ("train", "dev"))

    def fit_score(model, X, X_dev):
        predicted = model.fit(X, train["label"]).predict(X_dev)
        return {
            "accuracy": accuracy_score(dev["label"], predicted),
            "macro-F1": f1_score(dev["label"], predicted, average="macro"),
        }

    shared = {"device": options.device, "cache": options.cache}
    vectorizer = ContextualVectorizer(BERT, layers="all", combine="stack", **shared)
    X, X_dev = vectorizer.transform(train["text"]), vectorizer.transform(dev["text"])
    by_layer = {
        (layer, alpha): fit_score(
            make_pipeline(StandardScaler(), LogisticRegression(alpha=alpha, max_iter=1000)),
            X[:, layer],
            X_dev[:, layer],
        )["accuracy"]
        for layer, alpha in ((layer, alpha) for layer in range(13) for alpha in (1000, 100))
    }
    print(f"Best (layer, alpha), chosen on dev: {max(by_layer, key=by_layer.get)}, {np.max([*by_layer.values()]):.3f}")
    flat, flat_dev = X.reshape(len(X), -1), X_dev.reshape(len(X_dev), -1)
    seconds, scores = time_implementations(
        {
            "LayerMixer": lambda: fit_score(LayerMixer(device=options.device), X, X_dev),
            "LogisticRegression on all layers": lambda: fit_score(LogisticRegression(), flat, flat_dev),
        },
        options.repeats,
    )
    for name, times in seconds.items():
        print(f"{name}: {', '.join(f'{k} {v:.3f}' for k, v in scores[name].items())}; {np.median(times):.2f} s")

    X, X_dev = (TokenVectorizer(BERT, **shared).transform(data["text"].str.split(" ")) for data in (train, dev))
    for class_weight in (None, "balanced"):
        rnn = RNNClassifier(class_weight=class_weight, device=options.device)
        report_over_seeds(
            repr(rnn), lambda seed, rnn=rnn: fit_score(rnn.set_params(random_state=seed), X, X_dev), options
        )
