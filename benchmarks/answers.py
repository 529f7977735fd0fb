"""question answering on English XQuAD, generation on SciTLDR and Multi30k, one seed each; --only selects parts"""

import gzip

import numpy as np
import pandas as pd

import skctx
from benchmarks import plain
from benchmarks.harness import get_fit_settings, name_parts, report_parts
from benchmarks.models import DISTILBERT, GPT2, SQUAD, T5
from skctx.datasets import load_squad
from skctx.metrics import answer_f1_score, exact_match_score, rouge_score

PAIR = ["question", "context"]


def measure_reader(data, settings):
    xquad = _load_xquad(data)
    predicted = skctx.BertFineTuneReader.from_pretrained(SQUAD).set_params(**settings).predict(xquad[PAIR])
    f1, exact = (score(xquad["answers"], predicted) for score in (answer_f1_score, exact_match_score))
    return f"DistilBERT trained on SQuAD, all of XQuAD: F1 {f1:.3f}, exact match {exact:.3f}"


def measure_plain_reader(data, settings):
    xquad, device = _load_xquad(data), settings["device"]
    predicted = plain.Reader(SQUAD, device).predict(xquad[PAIR].to_numpy().tolist())
    return f"The same checkpoint in a plain transformers loop: F1 {answer_f1_score(xquad['answers'], predicted):.3f}"


def measure_retrieval(data, settings):
    xquad, model = _load_xquad(data), skctx.BertFineTuneReader.from_pretrained(SQUAD).set_params(**settings)
    sample = xquad[::4]
    gold_f1 = model.score(sample[PAIR], sample["answers"])
    f1 = skctx.RetrieverReader(model).fit(xquad["context"].unique()).score(sample["question"], sample["answers"])
    return f"Every fourth question: F1 {f1:.3f} from 240 paragraphs, {gold_f1:.3f} from the gold one"


def measure_training(data, settings):
    """On 38 articles, with every fourth question also paired with another article's paragraph. 10 are held out."""
    xquad = _load_xquad(data)
    is_test = xquad["title"].isin(xquad["title"].unique()[::5])

    def shift_contexts(rows):
        return rows.assign(context=np.roll(rows["context"], len(rows) // 2), answers="")

    train, test = pd.concat([xquad[~is_test], shift_contexts(xquad[~is_test])[::4]]), xquad[is_test]
    model = skctx.BertFineTuneReader(DISTILBERT, early_stopping=False, **settings)
    model.set_params(epochs=1, learning_rate=0, abstain=False).fit(train[PAIR][:1], train["answers"][:1])
    before = model.score(test[PAIR], test["answers"])
    model.set_params(epochs=2, learning_rate=1e-4, abstain="auto").fit(train[PAIR], train["answers"])
    gold, shifted = model.predict(test[PAIR]), model.predict(shift_contexts(test)[PAIR])
    return (
        f"Plain DistilBERT, held-out articles: F1 {before:.3f} before, {answer_f1_score(test['answers'], gold):.3f} "
        f"after; no answer for {np.mean(shifted == ''):.0%} of wrong paragraphs, {np.mean(gold == ''):.0%} of right"
    )


def measure_summaries(data, settings):
    train, dev = (pd.read_json(data / "scitldr" / f"{name}.jsonl", lines=True) for name in ("train", "dev"))
    train, settings = train[::2], settings | {"prefix": "summarize: ", "long_text": "truncate", "max_new_tokens": 256}
    X, X_dev = train["source"].str.join(" "), dev["source"].str.join(" ")
    first = rouge_score(dev["target"], dev["source"].str[0])
    before = skctx.Seq2SeqFineTuner.from_pretrained(T5).set_params(**settings).score(X_dev, dev["target"])
    model = skctx.Seq2SeqFineTuner(T5, epochs=1, learning_rate=5e-4, **settings).fit(X, train["target"].str[0])
    after = model.score(X_dev, dev["target"])
    return f"t5-small, ROUGE-L on dev: {after:.3f} tuned, {before:.3f} untuned, {first:.3f} first sentence"


def measure_causal_summaries(data, settings):
    train, dev = (pd.read_json(data / "scitldr" / f"{name}.jsonl", lines=True) for name in ("train", "dev"))
    model = skctx.Seq2SeqFineTuner(
        GPT2, separator="\nTL;DR:", epochs=1, max_new_tokens=64, long_text="truncate", **settings
    )
    score = model.fit(train["source"].str.join(" "), train["target"].str[0]).score(
        dev["source"].str.join(" "), dev["target"]
    )
    return f"distilgpt2, ROUGE-L on dev: {score:.3f}"


def measure_translation(data, settings):
    """On the first 4,000 captions."""
    from torchmetrics.functional.text import chrf_score

    def read_captions(name):
        return gzip.decompress((data / "multi30k" / f"{name}.gz").read_bytes()).decode().splitlines()

    def compute_chrf(model):
        return chrf_score(model.predict(read_captions("val.en")).tolist(), read_captions("val.de"), n_word_order=0)

    settings = settings | {"prefix": "translate English to German: ", "max_new_tokens": 96}
    before = compute_chrf(skctx.Seq2SeqFineTuner.from_pretrained(T5).set_params(**settings))
    model = skctx.Seq2SeqFineTuner(T5, epochs=1, **settings).fit(
        *(read_captions(f"train.{x}")[:4000] for x in ("en", "de"))
    )
    return f"t5-small, chrF on Multi30k's validation set: {before:.3f} before, {compute_chrf(model):.3f} after"


def measure_denoising(data, settings):
    """On 400 abstracts, with 100 of the dev set held out."""
    train, dev = (
        pd.read_json(data / "scitldr" / f"{n}.jsonl", lines=True)["source"].str.join(" ") for n in ("train", "dev")
    )
    before = -skctx.DomainAdapter.from_pretrained(T5).set_params(**settings).score(dev[:100])
    after = -skctx.DomainAdapter(T5, epochs=1, batch_size=8, **settings).fit(train[:400]).score(dev[:100])
    return f"t5-small, span corruption: held-out loss {before:.3f} before, {after:.3f} after"


def _load_xquad(data):
    return load_squad(data / "xquad" / "xquad.en.json")


def main(options):
    readers = measure_reader, measure_plain_reader, measure_retrieval, measure_training
    generators = measure_summaries, measure_causal_summaries, measure_translation, measure_denoising
    report_parts(name_parts(*readers, *generators), options, options.data, get_fit_settings(options))
