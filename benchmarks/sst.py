"""three-way SST with frozen BERT-base; settings are chosen by cross-validation on the training set"""

from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.models import BERT
from skctx import ContextualVectorizer
from skctx.datasets import load_sst


def print_scores(name, model, data):
    predicted = model.predict(data["text"])
    accuracy, f1 = accuracy_score(data["label"], predicted), f1_score(data["label"], predicted, average="macro")
    print(f"{name}: accuracy {accuracy:.3f}, macro-F1 {f1:.3f}", flush=True)


def main(options):
    train, dev = (load_sst(options.data / "sst", split, n_classes=3) for split in ("train", "dev"))
    classifier = LogisticRegression(class_weight="balanced", max_iter=1000)
    vectorizer = ContextualVectorizer(BERT, device=options.device, cache=options.cache)
    pipeline = Pipeline([("vec", vectorizer), ("scale", StandardScaler()), ("clf", classifier)])
    grid = {
        "vec__layers": [10, 11, 12, "last4"],
        "vec__pooling": ["mean", "mean+cls"],
        "clf__alpha": [1e4, 3e3, 1e3],
    }
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    search = GridSearchCV(pipeline, grid, scoring="f1_macro", cv=folds).fit(train["text"], train["label"])
    print_scores(f"{search.best_params_} on dev", search, dev)
