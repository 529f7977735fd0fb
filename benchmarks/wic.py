"""word sense discrimination on WiC by the cosine of SpanVectorizer rows, with layer and threshold chosen on train"""

import numpy as np

from skctx import SpanVectorizer


def compute_cosines(options, split):
    """(pairs, layers), and whether each pair has the same sense."""
    directory = options.data / "wic"
    rows = [line.split("\t") for line in (directory / f"{split}.data.txt").read_text(encoding="utf-8").splitlines()]
    vectorizer = SpanVectorizer(layers="all", combine="stack", device=options.device, cache=options.cache)
    u, v = (vectorizer.transform([(r[3 + i].split(" "), int(r[2].split("-")[i])) for r in rows]) for i in (0, 1))
    same = np.array((directory / f"{split}.gold.txt").read_text().split()) == "T"
    return (u * v).sum(2) / np.linalg.norm(u, axis=2) / np.linalg.norm(v, axis=2), same


def main(options):
    (train, same), (dev, same_dev) = compute_cosines(options, "train"), compute_cosines(options, "dev")
    thresholds = np.linspace(0, 1, 101)
    accuracy = ((train[:, :, None] > thresholds) == same[:, None, None]).mean(0)  # (layers, thresholds)
    layer, best = np.unravel_index(accuracy.argmax(), accuracy.shape)
    score = np.mean((dev[:, layer] > thresholds[best]) == same_dev)
    print(
        f"layer {layer}, threshold {thresholds[best]:.2f}: accuracy {accuracy.max():.3f} on train, {score:.3f} on dev"
    )
