"""Search every layer and pooling of a small model, on the bundled sample, an SST directory or a CSV file."""

import argparse
import sys
import time
from pathlib import Path

import pandas as pd
from labelled_csv import read_labelled_csv
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import make_pipeline

from skctx import ContextualVectorizer, LayerSearchCV
from skctx.datasets import load_sample, load_sst
from skctx.inspection import LayerScoresDisplay


def load_data(args):
    if args.data is None:
        return load_sample()
    path = Path(args.data).expanduser()
    if path.is_dir():
        return load_sst(path, "train", n_classes=2)
    return read_labelled_csv(path, args.text, args.label, args.encoding)


def split_rows(data):
    """Return (train, held_out), where held_out has 20% of the rows of each label."""
    shuffled = data.sample(frac=1, random_state=0)
    is_held_out = shuffled.groupby("label").cumcount() % 5 == 2
    return shuffled[~is_held_out], shuffled[is_held_out]


def fit_baseline(train, folds):
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]", sublinear_tf=True)
    pipeline = make_pipeline(vectorizer, LogisticRegression(max_iter=1000))
    search = GridSearchCV(pipeline, {"logisticregression__alpha": [0.01, 0.1, 1]}, cv=folds)
    return search.fit(train["text"], train["label"])


def main(args):
    data = load_data(args)
    label_counts = data["label"].value_counts()
    if len(label_counts) < 2 or label_counts.min() < 2 or label_counts.max() < 3:
        raise ValueError(
            "A search needs two labels or more, with two rows each, and a third row to hold out. "
            f"The rarest label has {label_counts.tail(1).to_dict()}."
        )
    print(f"{len(data):,} texts and {len(label_counts)} labels, such as {data['label'][0]!r}: {data['text'][0]!r:.70}")
    train, held_out = split_rows(data)
    folds = StratifiedKFold(min(5, train["label"].value_counts().min()))

    vectorizer = ContextualVectorizer(args.model).fit()  # downloads the model, if needed
    start_time = time.perf_counter()
    search = LayerSearchCV(vectorizer, cv=folds).fit(train["text"], train["label"])
    elapsed_seconds = time.perf_counter() - start_time

    results = pd.DataFrame(search.cv_results_).rename(columns=lambda name: name.removeprefix("param_vec__"))
    print(f"\n{args.model}: {len(results) * search.n_splits_} fits on {len(train):,} rows in {elapsed_seconds:.0f} s")
    print("Cross-validated accuracy, at the best alpha:\n")
    print(results.pivot_table("mean_test_score", "layers", "pooling", aggfunc="max").round(3))
    print(f"\nBest: {search.best_params_}")
    print(f"\nAccuracy on {len(held_out):,} held-out rows:")
    for name, model in (("Best setting", search), ("TF-IDF", fit_baseline(train, folds))):
        print(f"  {name:14}{model.score(held_out['text'], held_out['label']):.3f}")
    LayerScoresDisplay.from_search(search).figure_.savefig("layer_scores.png")
    print("\nThe plot is in layer_scores.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="an SST directory, or a CSV file with a header")
    parser.add_argument("--text", help="the CSV's text column")
    parser.add_argument("--label", help="the CSV's label column")
    parser.add_argument("--encoding", default="utf-8-sig")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    try:
        main(parser.parse_args())
    except (OSError, ValueError) as error:
        sys.exit(str(error))
