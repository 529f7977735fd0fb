"""the benchmarks of the ELMo and BERT papers, with default parameters and one seed each; --only selects parts"""

import csv
from functools import partial

import numpy as np
import pandas as pd
import transformers as tf
from sklearn.metrics import accuracy_score, f1_score, matthews_corrcoef
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

import skctx
from benchmarks import plain
from benchmarks.conll import load_conll2003
from benchmarks.harness import get_fit_settings, report_parts
from benchmarks.models import BERT, BERT_CASED, ROBERTA
from skctx.datasets import load_sst

read_table = partial(pd.read_csv, sep="\t", quoting=csv.QUOTE_NONE, keep_default_na=False)


def score_conll(tagger, options, unit):
    train, dev = load_conll2003(options.data, unit)
    tagger.fit(train["words"], train["tags"])
    return f"CoNLL-2003 dev, by {unit}s: entity F1 {tagger.score(dev['words'], dev['tags']):.4f}"


def run_frozen_conll(options, unit):
    vectorizer = skctx.TokenVectorizer(BERT_CASED, layers="last4", device=options.device, cache=options.cache)
    tagger = skctx.SequenceTagger(random_state=0, device=options.device)
    return score_conll(make_pipeline(vectorizer, tagger), options, unit)


def run_tuned_conll(options):
    return score_conll(skctx.BertFineTuneTagger(BERT_CASED, **get_fit_settings(options)), options, "document")


def run_sst5(options):
    """On whole sentences. The dev set selects the epoch, and `--split dev` leaves the test set unread."""
    train, dev, scored = (load_sst(options.data / "sst", split) for split in ("train", "dev", options.split))
    model = skctx.BertFineTuneClassifier(ROBERTA, **get_fit_settings(options))
    model.fit(train["text"], train["label"], X_val=dev["text"], y_val=dev["label"])
    accuracy, by_epoch = model.score(scored["text"], scored["label"]), model.history_["validation_score"].round(3)
    return f"RoBERTa-base, SST-5 {options.split}: accuracy {accuracy:.3f}; dev by epoch {by_epoch.tolist()}"


def run_glue(options, file_pattern, columns, label, metric, header=0):
    """A collapsed run predicts one class for every row."""
    paths = (options.data / "glue" / file_pattern.format(split) for split in ("train", "dev"))
    train, dev = (read_table(path, header=header) for path in paths)
    model = skctx.BertFineTuneClassifier(BERT, **get_fit_settings(options)).fit(train[columns], train[label])
    predicted = model.predict(dev[columns])
    share = pd.Series(predicted).value_counts(normalize=True).max()
    return f"{metric.__name__} {metric(dev[label], predicted):.3f} on dev; {share:.0%} predicted as one class"


def split_codah(options):
    """CODAH has no official split, so a fifth is held out."""
    table = read_table(options.data / "codah" / "full_data.tsv", header=None)
    X, y = table.iloc[:, 1:6].to_numpy().tolist(), table[6].tolist()
    return train_test_split(X, y, test_size=0.2, random_state=0)


def run_codah(options):
    X, X_test, y, y_test = split_codah(options)
    model = skctx.BertFineTuneMultipleChoice(BERT, **get_fit_settings(options)).fit(X, y)
    return f"accuracy {model.score(X_test, y_test):.3f} after {len(model.history_)} epochs"


def run_plain_codah(options, epochs=3):
    """The BERT paper's recipe: shuffled batches of 32, and a rate of 5e-5 with a linear warm-up and decay."""
    X, X_test, y, y_test = split_codah(options)
    tf.set_seed(0)
    order = np.concatenate([np.random.default_rng(epoch).permutation(len(X)) for epoch in range(epochs)])
    model = plain.FineTuner(BERT, "MultipleChoice", plain.collate_choices, options.device)
    model.fit([X[i] for i in order], [y[i] for i in order], has_schedule=True)
    return f"accuracy {accuracy_score(y_test, model.predict_classes(X_test, y_test)):.3f} after {epochs} epochs"


RUNS = {
    "conll_sentences": partial(run_frozen_conll, unit="sentence"),
    "conll_documents": partial(run_frozen_conll, unit="document"),
    "conll_tuned": run_tuned_conll,
    "sst5": run_sst5,
    "mrpc": lambda options: run_glue(options, "mrpc/{}.tsv", ["#1 String", "#2 String"], "Quality", f1_score),
    "rte": lambda options: run_glue(options, "rte/{}.tsv", ["sentence1", "sentence2"], "label", accuracy_score),
    "cola": lambda options: run_glue(options, "cola/in_domain_{}.tsv", 3, 1, matthews_corrcoef, header=None),
    "codah": run_codah,
    "plain_codah": run_plain_codah,
}


def main(options):
    report_parts(RUNS, options, options)
