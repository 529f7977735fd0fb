"""the three values of window_pooling, for a linear head on frozen MiniLM vectors of 24 windows per text"""

from functools import partial

import numpy as np
import pandas as pd
import torch

from benchmarks.harness import report_over_seeds
from benchmarks.models import MINILM
from skctx import ContextualVectorizer
from skctx.datasets import load_sample

ROW_COUNT, WINDOW_COUNT, TOPIC_COUNT, STEP_COUNT = 1000, 24, 4, 400
REVIEW = TOPIC_COUNT  # the source of the review sentences, after the topics of AG News
POOLINGS = {"mean": torch.mean, "max": torch.amax, "logsumexp": torch.logsumexp}
# Task -> how many windows of a text follow its label. The others are headlines on random topics.
TASKS = {"one topic": WINDOW_COUNT, "one window decides": 1, "half off topic": WINDOW_COUNT // 2}


def generate_texts(vectors_by_source, task, rng):
    """(rows, windows, dim) and the labels. Where one window decides, a positive text holds one review sentence."""
    labels = rng.integers(2 if TASKS[task] == 1 else TOPIC_COUNT, size=ROW_COUNT)
    sources = rng.integers(TOPIC_COUNT, size=(ROW_COUNT, WINDOW_COUNT))
    if TASKS[task] == 1:
        sources[labels == 1, 0] = REVIEW
    else:
        sources[:, : TASKS[task]] = labels[:, None]
    windows = np.empty((*sources.shape, vectors_by_source[0].shape[1]), dtype=np.float32)
    for source, vectors in enumerate(vectors_by_source):
        windows[sources == source] = rng.choice(vectors, (sources == source).sum())
    return torch.from_numpy(windows), torch.from_numpy(labels)


def score_tasks(vectors_by_source, pool, seed):
    """Training and evaluation draw from different halves of the sentences."""
    rng, scores = np.random.default_rng(seed), {}
    torch.manual_seed(seed)
    for task in TASKS:
        (X, y), (X_dev, y_dev) = (generate_texts([rows[i::2] for rows in vectors_by_source], task, rng) for i in (0, 1))
        head = torch.nn.Linear(X.shape[2], int(y.max()) + 1)
        optimizer = torch.optim.AdamW(head.parameters(), 0.02)
        for batch in torch.randint(ROW_COUNT, (STEP_COUNT, 32)):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(pool(head(X[batch]), 1), y[batch]).backward()
            optimizer.step()
        scores[task] = (pool(head(X_dev), 1).argmax(1) == y_dev).float().mean().item()
    return scores


def main(options):
    news = pd.read_csv(options.data / "ag_news" / "test.csv", names=["topic", "title", "body"])[:4000]
    vectorizer = ContextualVectorizer(MINILM, normalize=False, device=options.device)
    sources = [*(rows["title"] for _, rows in news.groupby("topic")), load_sample()["text"]]
    vectors_by_source = [vectorizer.transform(texts) for texts in sources]
    for name, pool in POOLINGS.items():
        report_over_seeds(name, partial(score_tasks, vectors_by_source, pool), options)
