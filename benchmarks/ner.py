"""entity F1 on WNUT-17 dev with frozen bert-base-cased and SequenceTagger's defaults (the BERT paper's Table 7)"""

import re
from functools import partial

from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.harness import report_over_seeds
from skctx import SequenceTagger, TokenTagger, TokenVectorizer
from skctx.datasets import load_conll

FEATURES = {
    "embeddings": {"layers": 0},
    "last layer": {"layers": -1},
    "second-to-last": {"layers": -2},
    "last four summed": {"layers": "last4", "combine": "sum"},
    "last four concatenated": {"layers": "last4"},
    "learned mix": {"layers": "all", "combine": "stack"},
}


def extract_word_features(words):
    """The word, its affixes and its shape, and those of its neighbours."""
    rows = []
    for word in ["<s>", *words, "</s>"]:
        shape = re.sub(r"(.)\1+", r"\1", re.sub("[a-z]", "x", re.sub("[A-Z]", "X", re.sub(r"\d", "0", word))))
        rows.append({"word": word.lower(), "shape": shape, "start": word[:3].lower(), "end": word[-3:].lower()})
    return [
        {f"{key}{d}": value for d in (-1, 0, 1) for key, value in rows[i + d].items()} for i in range(1, len(rows) - 1)
    ]


def main(options):
    train, dev = (load_conll(options.data / "wnut17" / name) for name in ("wnut17train.conll", "emerging.dev.conll"))

    def score_tagger(tagger, X, X_dev):
        return tagger.fit(X, train["tags"]).score(X_dev, dev["tags"])

    def encode_splits(**settings):
        vectorizer = TokenVectorizer(device=options.device, cache=options.cache, **settings)
        return vectorizer.fit_transform(train["words"]), vectorizer.fit_transform(dev["words"])

    def run_seed(X, seed):
        return {"F1": score_tagger(SequenceTagger(random_state=seed, device=options.device), *X)}

    classic = TokenTagger(make_pipeline(DictVectorizer(), LogisticRegression(alpha=1 / 30, max_iter=300)))
    shapes = [data["words"].map(extract_word_features) for data in (train, dev)]
    print(f"word shapes, logistic regression: F1 {score_tagger(classic, *shapes):.3f}")
    linear = TokenTagger(make_pipeline(StandardScaler(), LogisticRegression(alpha=100, max_iter=300)))
    print(f"layer 8, logistic regression: F1 {score_tagger(linear, *encode_splits(layers=8)):.3f}", flush=True)
    for name, settings in FEATURES.items():
        report_over_seeds(name, partial(run_seed, encode_splits(**settings)), options)
