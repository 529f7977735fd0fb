"""Train a named-entity tagger on a frozen encoder, from two CoNLL files, and apply it to raw text."""

import argparse

from sklearn.pipeline import make_pipeline

from skctx import SequenceTagger, TokenVectorizer
from skctx.datasets import load_conll
from skctx.inspection import LayerWeightsDisplay, predict_entities
from skctx.metrics import entity_report

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train")
parser.add_argument("dev")
parser.add_argument("--model", default="google-bert/bert-base-cased")
args = parser.parse_args()

train, dev = load_conll(args.train), load_conll(args.dev)
tagger = make_pipeline(TokenVectorizer(args.model, layers="all", combine="stack"), SequenceTagger(random_state=0))
tagger.fit(train["words"], train["tags"])

print(entity_report(dev["tags"], tagger.predict(dev["words"])).round(3))
print(predict_entities(tagger, ["Marie Curie left Warsaw for Paris in 1891."]))
LayerWeightsDisplay.from_estimator({"NER": tagger}).figure_.savefig("layer_weights.png")
print("The learned mix is in layer_weights.png")
