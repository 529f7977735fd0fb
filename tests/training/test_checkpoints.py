"""An interrupted fit resumes to the same model, and only from its own state."""

import os
import shutil
import signal

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

from skctx.training import checkpoints
from skctx.training.updater import Updater
from tests.helpers import run_python
from tests.tiny import build_checkpoint
from tests.training.cases import CASES, StopAfter, create_case


class Steps(list):
    """The steps that ran. It raises KeyboardInterrupt before the step `interrupted`."""

    interrupted = None


@pytest.fixture
def steps(monkeypatch):
    steps, run_step = Steps(), Updater.run_step

    def record_step(updater, compute_loss, parts, step):
        if step == steps.interrupted:
            steps.interrupted = None
            raise KeyboardInterrupt
        steps.append(step)
        run_step(updater, compute_loss, parts, step)

    monkeypatch.setattr(Updater, "run_step", record_step)
    return steps


def run_interrupted_fit(estimator, X, y, steps, step, **fit_options):
    steps.interrupted = step
    with pytest.raises(KeyboardInterrupt):
        clone(estimator).fit(X, y, **fit_options)
    steps.clear()


def assert_same_fit(actual, expected):
    assert actual.encoder_ == expected.encoder_
    assert actual.history_.drop(columns="seconds").equals(expected.history_.drop(columns="seconds"))


@pytest.mark.parametrize("name", CASES)
def test_every_fine_tuner_resumes_within_an_epoch(models, tmp_path, steps, monkeypatch, name):
    monkeypatch.setattr(checkpoints, "SAVE_SECONDS", 0)
    estimator, X, y = create_case(name, models)
    expected, step_count = clone(estimator).fit(X, y), len(steps)
    run_interrupted_fit(estimator.set_params(checkpoint_directory=tmp_path), X, y, steps, 5)
    assert_same_fit(estimator.fit(X, y), expected)
    assert steps == list(range(5, step_count))


def test_early_stopping_resumes_after_an_epoch(models, tmp_path, steps):
    estimator, X, y = create_case("classifier", models, epochs=30, learning_rate=0.01)
    validation = {"X_val": X, "y_val": np.roll(y, 1)}
    expected = clone(estimator).fit(X, y, **validation)
    assert 5 < len(expected.history_) < 30
    run_interrupted_fit(estimator.set_params(checkpoint_directory=tmp_path), X, y, steps, len(steps) - 4, **validation)
    assert_same_fit(estimator.fit(X, y, **validation), expected)
    assert len(steps) == 6


def test_a_fit_resumes_after_sigkill_at_each_stage_of_a_write(models, tmp_path):
    code = """
        import os, pathlib, signal, sys, torch
        from skctx.training import checkpoints
        from tests.training.cases import create_case

        checkpoints.SAVE_SECONDS, save, replace = 0, torch.save, pathlib.Path.replace

        def run_killed_fit(stage, kill_at):
            calls = []

            def check_kill(current_stage):
                calls.append(current_stage)
                if calls.count(stage) == kill_at:
                    os.kill(os.getpid(), signal.SIGKILL)

            def save_in_halves(state, file):
                save(state, file)
                size = file.tell()
                if stage == "write" and calls.count(stage) + 1 == kill_at:
                    file.truncate(size // 2)
                check_kill("write")

            torch.save = save_in_halves
            pathlib.Path.replace = lambda *args: (check_kill("before"), replace(*args), check_kill("after"))
            estimator, X, y = create_case("probe", sys.argv[1], checkpoint_directory=sys.argv[2])
            estimator.fit(X, y)

        for stage, kill_at in [("write", 1), ("write", 2), ("before", 2), ("after", 2), ("write", 3)]:
            if not (process_id := os.fork()):
                run_killed_fit(stage, kill_at)
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]), flush=True)
    """
    assert run_python(code, models, tmp_path).stdout.split() == [str(-signal.SIGKILL)] * 5
    (path,) = tmp_path.glob("*.pt")
    assert torch.load(path)["progress"]["step"] == 5
    assert list(tmp_path.glob("*.part"))
    estimator, X, y = create_case("probe", models)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a forked process
    try:
        assert_same_fit(clone(estimator).set_params(checkpoint_directory=tmp_path).fit(X, y), estimator.fit(X, y))
    finally:
        torch.set_num_threads(thread_count)
    assert not list(tmp_path.glob("*.part"))
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("change", ["X", "y", "sample_weight", "X_val", "learning_rate", "random_state", "weights"])
def test_changed_inputs_never_resume(models, tmp_path, steps, change):
    estimator, X, y = create_case("classifier", models, checkpoint_directory=tmp_path / "state")
    estimator.model = shutil.copytree(estimator.model, tmp_path / "model")
    run_interrupted_fit(estimator, X, y, steps, 4)
    arguments = {"X": X, "y": y} | {
        "X": {"X": [*X[:-1], X[-1] + "!"]},
        "y": {"y": [*y[:-1], 0]},
        "sample_weight": {"sample_weight": [2, *[1] * 22]},
        "X_val": {"X_val": X, "y_val": y},
    }.get(change, {})
    if change == "weights":
        build_checkpoint("bert", estimator.model, seed=1)
    estimator.set_params(**{change: 1} if change in ("learning_rate", "random_state") else {}).fit(**arguments)
    assert steps == list(range(6))


def test_a_warm_start_does_not_resume_the_fit_before_it(models, tmp_path, steps):
    estimator, X, y = create_case("classifier", models, checkpoint_directory=tmp_path, warm_start=True)
    estimator.fit(X, y).fit(X, y)
    assert steps == [*range(6)] * 2
    assert estimator.history_["epoch"].tolist() == [1, 2, 3, 4]


def test_an_unseeded_fit_resumes_with_its_seed(models, tmp_path, steps):
    estimator, X, y = create_case("classifier", models, checkpoint_directory=tmp_path / "a", random_state=None)
    run_interrupted_fit(estimator, X, y, steps, 4)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    moved = clone(estimator).set_params(checkpoint_directory=tmp_path / "b", gradient_checkpointing=True, verbose=False)
    assert_same_fit(estimator.fit(X, y), moved.fit(X, y))
    assert steps == [3, 4, 5] * 2


def test_a_search_shares_a_directory_and_repeats_no_finished_fit(models, tmp_path, steps):
    estimator, X, y = create_case("classifier", models, checkpoint_directory=tmp_path, epochs=1)
    search = GridSearchCV(estimator, {"learning_rate": [1e-3, 1e-2]}, cv=2, scoring="neg_log_loss")
    expected = search.fit(X, y).cv_results_["mean_test_score"]
    assert len(list(tmp_path.glob("*.pt"))) == 5
    assert steps
    steps.clear()
    np.testing.assert_array_equal(search.fit(X, y).cv_results_["mean_test_score"], expected)
    assert not steps


def test_a_fit_that_a_callback_stopped_continues(models, tmp_path):
    estimator, X, y = create_case("classifier", models, epochs=3)
    expected, callback = clone(estimator).fit(X, y), StopAfter(3)
    assert len(estimator.set_params(checkpoint_directory=tmp_path).set_callbacks(StopAfter(1)).fit(X, y).history_) == 1
    assert_same_fit(estimator.set_callbacks(callback).fit(X, y), expected)
    assert callback.epoch_indices == [1, 2]


@pytest.mark.parametrize("damage", ["truncated", "garbled"])
def test_a_damaged_state_is_not_used(models, tmp_path, steps, damage):
    estimator, X, y = create_case("classifier", models)
    expected = clone(estimator).fit(X, y)
    run_interrupted_fit(estimator.set_params(checkpoint_directory=tmp_path), X, y, steps, 4)
    (path,) = tmp_path.glob("*.pt")
    start, end = path.read_bytes()[:30_000], path.read_bytes()[30_004:]
    path.write_bytes(start + (b"junk" + end if damage == "garbled" else b""))
    with pytest.warns(UserWarning, match="is damaged"):
        assert_same_fit(estimator.fit(X, y), expected)


def test_a_full_disk_does_not_end_the_fit(models, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    estimator, X, y = create_case("classifier", models, checkpoint_directory=tmp_path)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.warns(UserWarning, match="No space left"):
        assert len(estimator.fit(X, y).history_) == 2
    assert not list(tmp_path.glob("*.p*t"))


def test_an_invalid_directory_is_an_error_before_training(models, tmp_path, steps):
    (tmp_path / "file").touch()
    for directory, message in [(tmp_path / "file", "must be a writable directory"), (True, "must be a path")]:
        estimator, X, y = create_case("classifier", models, checkpoint_directory=directory)
        with pytest.raises((OSError, ValueError), match=message):
            estimator.fit(X, y)
    assert not steps
