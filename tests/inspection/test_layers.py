import matplotlib.pyplot as plt
import numpy as np
import pytest
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import Pipeline, make_pipeline

from skctx import ContextualVectorizer, LayerMixer, TokenTagger, TokenVectorizer
from skctx.datasets import load_sample
from skctx.inspection import LayerScoresDisplay, LayerWeightsDisplay, layer_scores
from tests.tiny import DEPTH

X, Y = load_sample()["text"][:60], load_sample()["label"][:60]
WORDS = X.str.split()
TAGS = WORDS.map(lambda words: ["B-X" if len(word) > 4 else "O" for word in words])


@pytest.mark.parametrize("tagging", [False, True])
def test_layer_scores_match_cross_val_score_in_one_pass(bert, tmp_path, encoded, tagging):
    cls, parameter, estimator, *data = [
        (ContextualVectorizer, "pooling", RidgeClassifier(), X, Y),
        (TokenVectorizer, "subwords", TokenTagger(RidgeClassifier()), WORDS, TAGS),
    ][tagging]
    scores = layer_scores(cls(bert, cache=tmp_path), *data, estimator, poolings=["mean", "last"], cv=3)
    assert len(encoded) == len(X)
    assert list(scores.columns) == ["layer", "pooling", "fold", "score"]
    assert len(scores) == (DEPTH + 1) * 2 * 3
    assert scores["score"].nunique() > 3
    for (layer, pooling), group in scores.groupby(["layer", "pooling"]):
        pipeline = make_pipeline(cls(bert, layers=layer, cache=False, **{parameter: pooling}), estimator)
        np.testing.assert_allclose(group["score"], cross_val_score(pipeline, *data, cv=3))


def test_unseeded_splits_are_the_same_for_every_layer(bert):
    options = {"cv": KFold(3, shuffle=True), "scoring": lambda estimator, X, y: sum(y.index)}
    scores = layer_scores(ContextualVectorizer(bert), iter(X), Y, **options)
    assert (scores.groupby("fold")["score"].nunique() == 1).all()


def test_default_estimators(bert):
    has_the = X.str.contains("the ").to_numpy()
    for y in (has_the + 0.5, np.c_[has_the, Y[0] == Y]):
        assert layer_scores(ContextualVectorizer(bert), X, y, cv=2)["score"].notna().all()
    assert layer_scores(TokenVectorizer(bert), WORDS, TAGS, cv=2)["pooling"].unique().tolist() == ["first"]
    with pytest.raises(TypeError, match=r"ContextualVectorizer\(model\)"):
        layer_scores(bert, X, Y)


def test_curves_show_mean_scores(bert):
    _, ax = plt.subplots()
    display = LayerScoresDisplay.from_estimator(ContextualVectorizer(bert), X, Y, poolings=["max", "cls"], ax=ax)
    means = display.data.pivot_table("score", "layer", "pooling")
    assert display.ax_ is ax
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], means[["max", "cls"]].T)


def test_from_search_plots_best_score_per_layer(bert):
    pipeline = Pipeline([("vec", ContextualVectorizer(bert)), ("clf", RidgeClassifier())])
    grid = {"vec__layers": ["last2", -1, (0, 1), 0], "clf__alpha": [1e-3, 1e3]}
    search = GridSearchCV(pipeline, grid, cv=2, scoring=["accuracy", "roc_auc"], refit=False).fit(X, Y)
    display = LayerScoresDisplay.from_search(search, metric="roc_auc")
    labels = [label.get_text() for label in display.ax_.get_xticklabels()]
    best = search.cv_results_["mean_test_roc_auc"].reshape(2, 4).max(0)
    assert labels[:2] == ["0", "-1"]
    assert dict(zip(labels, display.lines_[0].get_ydata(), strict=True)) == pytest.approx(
        dict(zip(map(str, grid["vec__layers"]), best, strict=True))
    )
    with pytest.raises(ValueError, match=r"scorers: \['accuracy', 'roc_auc'\]"):
        LayerScoresDisplay.from_search(search)
    with pytest.raises(ValueError, match="no scores by layer"):
        LayerScoresDisplay.from_search(GridSearchCV(pipeline, {"clf__alpha": [1]}).fit(X, Y))


def test_centres_of_gravity(bert):
    vectorizer = ContextualVectorizer(bert, layers="last2", combine="stack")
    pipeline = make_pipeline(vectorizer, LayerMixer(weights=[1, 3])).fit(X)
    display = LayerWeightsDisplay.from_estimator({"_$\\x$": pipeline, "alone": pipeline[-1]})
    assert display.centres.to_dict() == pytest.approx({"_$\\x$": DEPTH - 0.25, "alone": 0.75})
    assert [bar.get_height() for bar in display.ax_.patches] == pytest.approx([0.25, 0.75] * 2)
    assert display.ax_.get_legend().get_texts()[0].get_text().startswith("_$\\x$: centre")
    display.figure_.draw_without_rendering()  # as mathtext, the name would not parse
    with pytest.raises(TypeError, match="learns no mix"):
        LayerWeightsDisplay.from_estimator(vectorizer)
