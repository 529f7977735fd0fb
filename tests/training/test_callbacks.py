"""scikit-learn's callbacks, the default progress bar, and the history of a warm start."""

import pickle

import numpy as np
import pytest
from sklearn import config_context
from sklearn.base import clone
from sklearn.callback import ProgressBar, ScoringMonitor
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV

import skctx
from tests.training.cases import LABELS, WORDS, StopAfter, create_case


@pytest.fixture(params=["probe", "lora", "few_shot", "rnn", "mixer"])
def case(request, models):
    if request.param not in ("rnn", "mixer"):
        return create_case(request.param, models, epochs=3)
    X = skctx.TokenVectorizer(models / "bert", layers="all", combine="stack").transform(WORDS)
    cls = skctx.RNNClassifier if request.param == "rnn" else skctx.LayerMixer
    return cls(epochs=3, random_state=0), X, LABELS


def test_scoring_monitor_sees_each_epochs_model_and_changes_nothing(case):
    estimator, X, y = case
    expected = clone(estimator).fit(X, y).predict_proba(X)
    first_epoch = clone(estimator).set_callbacks(StopAfter(1)).fit(X, y)
    monitor = ScoringMonitor(scoring_train="neg_log_loss")
    np.testing.assert_array_equal(estimator.set_callbacks(monitor).fit(iter(X), iter(y)).predict_proba(X), expected)
    scores = monitor.get_logs().train_scores_as_pandas.query("task_name == 'epoch'")["neg_log_loss"].tolist()
    assert len(first_epoch.history_) == 1
    assert len(set(scores)) == 3
    assert scores[::2] == pytest.approx([-log_loss(y, first_epoch.predict_proba(X)), -log_loss(y, expected)])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(estimator)).predict_proba(X), expected)


def test_a_warm_start_extends_the_history(case):
    estimator, X, y = case
    first = estimator.set_params(warm_start=True).fit(X, y).history_.copy()
    assert estimator.fit(X, y).history_["epoch"].tolist() == [1, 2, 3, 4, 5, 6]
    assert estimator.history_[:3].equals(first)
    assert len(estimator.set_params(warm_start=False).fit(X, y).history_) == 3


def test_scoring_monitor_receives_validation_rows_and_weights(models):
    estimator, X, y = create_case("classifier", models)
    weights, monitor = np.arange(1.0, 24) ** 2, ScoringMonitor(scoring_train="accuracy")
    estimator.set_callbacks(monitor).fit(X, y, sample_weight=weights)
    assert monitor.get_logs().train_scores[0]["accuracy"] == estimator.score(X, y, weights) != estimator.score(X, y)
    with config_context(enable_metadata_routing=True):
        monitor = ScoringMonitor(scoring_val="accuracy").set_on_fit_task_end_request(X_val=True, y_val=True)
        estimator.set_callbacks(monitor).fit(X, y, X_val=X[:7], y_val=y[:7])
    scores = monitor.get_logs().val_scores_as_pandas.query("task_name == 'epoch'")["accuracy"]
    assert scores.tolist() == estimator.history_["validation_score"].tolist()


def test_a_progress_bar_propagates_from_a_search(models, capsys):
    estimator, X, y = create_case("classifier", models)
    GridSearchCV(estimator, {"epochs": [1]}, cv=2).set_callbacks(ProgressBar(max_propagation_depth=None)).fit(X, y)
    assert "BertFineTune" in capsys.readouterr().out


def test_the_default_bar_shows_the_loss_and_the_validation_score(models, capsys):
    estimator, X, y = create_case("classifier", models, verbose=True)
    last = estimator.fit(X, y, X_val=X, y_val=y).history_.iloc[-1]
    assert f"loss {last['loss']:.3f}, validation score {last['validation_score']:.3f}" in capsys.readouterr().err
