"""LSTMLanguageModel from scratch on the Penn Treebank; --only selects parts, of which speed needs allennlp-light"""

import importlib.util
import time
from functools import cache
from itertools import product

import numpy as np
from sklearn.pipeline import make_pipeline

import skctx
from benchmarks.conll import load_conll2003
from benchmarks.harness import format_ratio, name_parts, select_parts, time_implementations

SENTENCE_COUNTS = (32, 1024)
TAGGER_PARAMETERS = ({}, {"hidden_size": 0})


def load_sentences(data, split):
    return [line.split() for line in (data / "ptb" / f"ptb.{split}.txt").read_text(encoding="utf-8").splitlines()]


def create_model(device):
    """The files already hold <unk> for rare words, so every word that they have is in the vocabulary."""
    return skctx.LSTMLanguageModel(objective="forward", min_count=1, random_state=0, device=device)


@cache
def train_model(data, device, checkpoint_directory):
    model = create_model(device).set_params(checkpoint_directory=checkpoint_directory)
    return model.fit(load_sentences(data, "train"), X_val=load_sentences(data, "valid"))


def measure_perplexity(options):
    """Each sentence starts from a zero state, and its end is predicted too."""
    model = train_model(options.data, options.device, options.checkpoint_directory)
    print(model.history_.round(3).to_string(index=False))
    sentences = load_sentences(options.data, "test" if options.split == "test" else "valid")
    print(f"Forward perplexity on the {options.split} file: {model.perplexity(sentences):.1f}", flush=True)


def measure_tagging(options):
    """The Penn Treebank's files are in lower case, so the words are lowercased too."""
    encoder = train_model(options.data, options.device, options.checkpoint_directory).encoder_
    train, dev = load_conll2003(options.data)
    X, X_dev = ([[word.lower() for word in words] for words in data["words"]] for data in (train, dev))
    for (name, layers), parameters in product({"layer 0": 0, "the learned mix": "all"}.items(), TAGGER_PARAMETERS):
        start_time, common = time.perf_counter(), {"device": options.device}
        vectorizer = skctx.TokenVectorizer(encoder, layers=layers, combine="stack", **common)
        tagger = make_pipeline(vectorizer, skctx.SequenceTagger(random_state=0, **common | parameters))
        score = tagger.fit(X, train["tags"]).score(X_dev, dev["tags"])
        result = f"F1 {score:.3f}, weights {tagger[-1].weights_.round(2)} ({time.perf_counter() - start_time:.0f} s)"
        print(f"CoNLL-2003 dev, from {name}, with {parameters or 'the defaults'}: {result}", flush=True)


def measure_speed(options):
    """One epoch, from the lists of words to the trained network. Both sort the sentences by length."""
    if not importlib.util.find_spec("allennlp_light"):
        print("speed is skipped: allennlp-light is not installed")
        return
    from benchmarks.allennlp_language_model import train_language_model

    model = create_model(options.device).set_params(epochs=1, early_stopping=False, verbose=False)
    for count in SENTENCE_COUNTS:
        sentences = load_sentences(options.data, "train")[-count:]
        runs = {
            "skctx": lambda sentences=sentences: model.fit(sentences).history_["loss"].item(),
            "baseline": lambda sentences=sentences: train_language_model(model, sentences),
        }
        if count == SENTENCE_COUNTS[0]:
            time_implementations(runs, 1)  # imports and kernel loading
        seconds, losses = time_implementations(runs, options.repeats)
        rate = sum(len(words) + 1 for words in sentences) / np.median(seconds["skctx"])
        ratio = format_ratio(seconds["baseline"], seconds["skctx"])
        print(f"{count} sentences: {rate:.0f} tokens/s, {ratio} allennlp-light's modules; losses {losses}", flush=True)


def main(options):
    for run in select_parts(name_parts(measure_speed, measure_perplexity, measure_tagging), options).values():
        run(options)
