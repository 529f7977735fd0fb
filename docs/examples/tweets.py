"""Classify tweets from a CSV file with a text and a label column, and print the most important words."""

import argparse

from labelled_csv import read_labelled_csv
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import classification_report
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from skctx import ContextualVectorizer
from skctx.inspection import word_importance

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv")
parser.add_argument("--text", help="the text column")
parser.add_argument("--label", help="the label column")
parser.add_argument("--encoding", default="utf-8-sig")
parser.add_argument("--model", default="FacebookAI/roberta-base", help="RoBERTa reads emoji, which BERT drops")
args = parser.parse_args()

tweets = read_labelled_csv(args.csv, args.text, args.label, args.encoding)
tweets = tweets.drop_duplicates("text")  # a retweet in both train and test would inflate the score
train, test = train_test_split(tweets, stratify=tweets["label"], random_state=0)

classifier = LogisticRegression(alpha=100, class_weight="balanced", max_iter=1000)
pipeline = Pipeline([("vec", ContextualVectorizer(args.model)), ("scale", StandardScaler()), ("clf", classifier)])
search = GridSearchCV(pipeline, {"vec__layers": [-1, -2, -3, "last4"]}, scoring="f1_macro")
search.fit(train["text"], train["label"])

print(search.best_params_)
print(classification_report(test["label"], search.predict(test["text"])))
print(word_importance(search, test["text"].iloc[0]).nlargest(3, "importance"))
