"""The data sets and samples of the benchmarks with few labels."""

from functools import cache
from typing import NamedTuple

import pandas as pd

from skctx.datasets import load_sst

DATASETS = ("banking77", "ag_news", "sst5")
_EVALUATION_ROWS = 1500
_AG_NEWS_TOPICS = {1: "world", 2: "sports", 3: "business", 4: "science and technology"}


class Splits(NamedTuple):
    """Each has the columns text and label. A label is the name of its class."""

    train: pd.DataFrame
    dev: pd.DataFrame
    test: pd.DataFrame


@cache
def load_splits(data, name):
    """The dev set has 500 rows. The test set is a fixed sample of at most 1,500."""
    if name == "banking77":
        train, test = (pd.read_csv(data / name / f"{split}.csv") for split in ("train", "test"))
        train, test = (table.assign(label=table["category"].str.replace("_", " ")) for table in (train, test))
        dev = train.sample(500, random_state=0)
        train = train.drop(dev.index)
    elif name == "ag_news":
        table = pd.read_csv(data / name / "test.csv", names=["topic", "title", "body"]).sample(frac=1, random_state=0)
        texts = (table["title"] + ". " + table["body"]).str.replace("\\", " ")
        table = table.assign(text=texts, label=table["topic"].map(_AG_NEWS_TOPICS))
        dev, test, train = table[:500], table[500:2000], table[2000:]
    else:
        class_count = int(name.removeprefix("sst"))
        train, dev, test = (load_sst(data / "sst", split, n_classes=class_count) for split in ("train", "dev", "test"))
        dev = dev.sample(500, random_state=0)
    test = test.sample(min(len(test), _EVALUATION_ROWS), random_state=0)
    return Splits(*(table[["text", "label"]] for table in (train, dev, test)))


def sample_classes(table, rows_per_class, seed):
    """The texts and the labels of `rows_per_class` rows of each class, or of all its rows if it has fewer."""
    sample = table.sample(frac=1, random_state=seed).groupby("label").head(rows_per_class)
    return sample["text"].tolist(), sample["label"].to_numpy(str)
