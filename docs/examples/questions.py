"""Answer the questions of a SQuAD-format file: given the correct paragraph, and by retrieval from all paragraphs."""

import argparse

from skctx import BertFineTuneReader, RetrieverReader
from skctx.datasets import load_squad
from skctx.metrics import answer_f1_score

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("squad", help="a JSON file")
parser.add_argument("--model", default="distilbert/distilbert-base-cased-distilled-squad")
args = parser.parse_args()

data = load_squad(args.squad)
sample = data.sample(min(50, len(data)), random_state=0)

reader = BertFineTuneReader.from_pretrained(args.model)
reader_f1 = reader.score(sample[["question", "context"]], sample["answers"])
print(f"F1 from the right paragraph: {reader_f1:.3f}")

predictions = RetrieverReader(reader).fit(data["context"].unique()).predict_spans(sample["question"])
print(f"F1 from the collection: {answer_f1_score(sample['answers'], predictions['answer']):.3f}")
print(sample[["question"]].join(predictions[["answer", "document"]]).head())
