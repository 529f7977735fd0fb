"""accuracy on SST-2's test set by the number of labels per class; it writes learning_curve.png"""

import numpy as np
from matplotlib.figure import Figure

import skctx
from benchmarks.few_label_data import load_splits, sample_classes
from benchmarks.few_labels import create_frozen_pipeline
from benchmarks.models import MINILM
from skctx.datasets import load_sst

SIZES = (8, 100, 10_000)
MAX_FEW_ROWS = 100  # per class. Larger sizes have one sample, and no FewShotClassifier.
TEMPLATE = "This film review is {}."


def measure_accuracy(create_estimator, size, options):
    """The mean over the samples. SST has 3,300 sentences per class, so a larger size samples its labelled phrases."""
    splits, scores = load_splits(options.data, "sst2"), []
    has_sentences = size <= splits.train["label"].value_counts().min()
    train = splits.train if has_sentences else load_sst(options.data / "sst", n_classes=2, phrases=True)
    for seed in range(options.repeats if size <= MAX_FEW_ROWS else 1):
        estimator = create_estimator(seed).fit(*sample_classes(train, size, seed))
        scores.append(estimator.score(splits.test["text"], splits.test["label"]))
    return np.mean(scores)


def plot_curves(curves, path):
    """`curves` maps an estimator's name to its accuracy by size."""
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for (name, scores), marker in zip(curves.items(), "Do^s", strict=True):
        axes.plot(list(scores), list(scores.values()), marker=marker, label=name)
    axes.set_xscale("symlog", linthresh=4, linscale=0.5)
    axes.set_xticks([0, *SIZES], [f"{size:,}" for size in (0, *SIZES)])
    axes.set(xlabel="Labels per class", ylabel="Accuracy", title="Two-class sentiment (SST-2) with MiniLM")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main(options):
    test, device = load_splits(options.data, "sst2").test, options.device
    zero_shot = skctx.ZeroShotClassifier(MINILM, ["negative", "positive"], template=TEMPLATE, device=device)
    curves = {"ZeroShotClassifier": {0: zero_shot.score(test["text"], test["label"])}}
    print(curves, flush=True)
    factories = {
        "Frozen features and LogisticRegression": lambda seed: create_frozen_pipeline(MINILM, options),
        "FewShotClassifier": lambda seed: skctx.FewShotClassifier(MINILM, random_state=seed, device=device),
        "BertFineTuneClassifier": lambda seed: skctx.BertFineTuneClassifier(MINILM, random_state=seed, device=device),
    }
    for name, create_estimator in factories.items():
        sizes = [size for size in SIZES if size <= MAX_FEW_ROWS or name != "FewShotClassifier"]
        curves[name] = {size: measure_accuracy(create_estimator, size, options) for size in sizes}
        print(f"{name}: " + ", ".join(f"{size:,}: {score:.3f}" for size, score in curves[name].items()), flush=True)
    plot_curves(curves, "learning_curve.png")
