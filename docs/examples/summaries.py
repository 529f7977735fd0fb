"""Fine-tune T5 on a SciTLDR file to summarize an abstract in one line."""

import argparse

import pandas as pd
from sklearn.model_selection import train_test_split

from skctx import Seq2SeqFineTuner

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("jsonl", help="lines with a source (a list of sentences) and a target (a list of summaries)")
parser.add_argument("--model", default="google-t5/t5-small")
args = parser.parse_args()

papers = pd.read_json(args.jsonl, lines=True)
papers["abstract"] = papers["source"].str.join(" ")
train, test = train_test_split(papers, test_size=0.1, random_state=0)

summarizer = Seq2SeqFineTuner(args.model, prefix="summarize: ", epochs=1, learning_rate=5e-4, long_text="truncate")
summarizer.fit(train["abstract"], train["target"].str[0])
print(f"ROUGE-L: {summarizer.score(test['abstract'], test['target']):.3f}")
print(summarizer.predict(test["abstract"][:1])[0])
