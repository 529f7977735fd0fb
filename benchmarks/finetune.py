"""the fine-tuners' quality, one seed each; --only selects parts"""

import numpy as np
import pandas as pd

import skctx
from benchmarks.harness import get_fit_settings, name_parts, report_parts
from benchmarks.models import BERT, DISTILBERT
from skctx.datasets import load_conll, load_sst


def run_sst2(data, settings):
    train, dev = (load_sst(data / "sst", split, n_classes=2) for split in ("train", "dev"))
    model = skctx.BertFineTuneClassifier(DISTILBERT, epochs=2, **settings).fit(train["text"], train["label"])
    return f"DistilBERT, two-way SST dev: accuracy {model.score(dev['text'], dev['label']):.3f}"


def run_sst5(data, settings):
    train, dev, test = (load_sst(data / "sst", split) for split in ("train", "dev", "test"))
    model = skctx.BertFineTuneClassifier(BERT, epochs=2, **settings)
    model.fit(train["text"], train["label"], X_val=dev["text"], y_val=dev["label"])
    by_epoch = model.history_["validation_score"].round(3).tolist()
    return f"BERT-base, five-way SST test: accuracy {model.score(test['text'], test['label']):.3f}; dev {by_epoch}"


def run_wnut(data, settings):
    train, dev = _load_wnut(data)
    model = skctx.BertFineTuneTagger(**settings).fit(train["words"], train["tags"])
    return f"bert-base-cased, WNUT-17 dev: entity F1 {model.score(dev['words'], dev['tags']):.3f}"


def run_entailment(data, settings):
    (X, train), (X_test, test) = _load_sick(data)
    model = skctx.BertFineTuneClassifier(DISTILBERT, **settings).fit(X, train["entailment_judgment"])
    return f"DistilBERT, SICK test: entailment accuracy {model.score(X_test, test['entailment_judgment']):.3f}"


def run_relatedness(data, settings):
    (X, train), (X_test, test) = _load_sick(data)
    model = skctx.BertFineTuneRegressor(DISTILBERT, **settings).fit(X, train["relatedness_score"])
    return f"DistilBERT, SICK test: Pearson {np.corrcoef(model.predict(X_test), test['relatedness_score'])[0, 1]:.3f}"


def run_choice(data, settings):
    """Which of three endings belongs to the first half of an SST sentence."""
    rng = np.random.default_rng(0)

    def build_questions(split):
        words = load_sst(data / "sst", split)["text"][:1100].str.split(" ")
        starts, ends = ([" ".join(w[part(len(w) // 2)]) for w in words] for part in (slice, lambda n: slice(n, None)))
        y = rng.integers(3, size=len(words))
        choices = [np.roll([ends[i], ends[i - 300], ends[i - 600]], y[i]).tolist() for i in range(len(words))]
        return [(start, *row) for start, row in zip(starts, choices, strict=True)], y

    model = skctx.BertFineTuneMultipleChoice(DISTILBERT, epochs=2, **settings).fit(*build_questions("train"))
    X, y = build_questions("dev")
    equal = np.mean(model.predict([(row[0], *row[:0:-1]) for row in X]) == 2 - model.predict(X))
    return f"DistilBERT, 1 of 3 endings: accuracy {model.score(X, y):.3f}; the same in reverse order for {equal:.1%}"


def run_adapt(data, settings):
    tweets = _load_wnut(data)[0]["words"].str.join(" ").sample(frac=1, random_state=0)
    train, held_out = tweets[500:], tweets[:500]
    before = skctx.DomainAdapter.from_pretrained(DISTILBERT).perplexity(held_out)
    after = skctx.DomainAdapter(DISTILBERT, epochs=1, **settings).fit(train).perplexity(held_out)
    return f"DistilBERT, one epoch on WNUT's tweets: held-out perplexity {before:.1f} before, {after:.1f} after"


def run_german(data, settings):
    english, test = (load_conll(data / "uner" / f"{name}.iob2") for name in ("en_ewt-ud-dev", "de_pud-ud-test"))
    model = skctx.BertFineTuneTagger("google-bert/bert-base-multilingual-cased", **settings)
    model.fit(english["words"], english["tags"])
    return f"multilingual BERT, English to German Universal NER: F1 {model.score(test['words'], test['tags']):.3f}"


def _load_wnut(data):
    return [load_conll(data / "wnut17" / name) for name in ("wnut17train.conll", "emerging.dev.conll")]


def _load_sick(data):
    tables = [pd.read_csv(data / "sick" / f"SICK_{name}.txt", sep="\t") for name in ("train", "test_annotated")]
    return [(table[["sentence_A", "sentence_B"]], table) for table in tables]


RUNS = name_parts(run_sst2, run_sst5, run_wnut, run_entailment, run_relatedness, run_choice, run_adapt, run_german)


def main(options):
    print(f"Precision: {options.precision}")
    report_parts(RUNS, options, options.data, get_fit_settings(options))
