"""The script that each rank of test_distributed.py runs: python -m tests.training.rank SCENARIO MODELS OUTPUT"""

import os
import pickle
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from skctx.training.updater import Updater
from tests.training.cases import CASES, StopAfter, create_case


def record_gradients(name, models, **options):
    """The summed gradient of each batch before clipping, and the loss of each epoch."""
    gradients, get_total_norm = [], torch.nn.utils.get_total_norm

    def record_gradient(tensors):
        gradients.append(torch.cat([tensor.flatten() for tensor in tensors]).cpu().numpy())
        return get_total_norm(tensors)

    # Adam amplifies the rounding errors of a gradient that is nearly 0, so the weights are kept fixed.
    estimator, X, y = create_case(name, Path(models) / "no_dropout", learning_rate=0, **options)
    with patch.object(torch.nn.utils, "get_total_norm", record_gradient):
        estimator.fit(X, y)
    return gradients, estimator.history_["loss"].tolist()


def get_error(estimator, X, y):
    try:
        estimator.fit(X, y)
    except (ValueError, RuntimeError) as error:
        return str(error)


def run_fits(rank, models, output_directory):
    results = {"gradients": {name: record_gradients(name, models) for name in CASES}, "digests": {}}
    results["gradients"]["empty shard"] = record_gradients("classifier", models, batch_size=2, epochs=1)
    for name in CASES:
        estimator, X, y = create_case(name, models, random_state=None, epochs=1)
        results["digests"][name] = estimator.fit(X, y).encoder_.digest
        estimator.save_pretrained(Path(output_directory) / name)  # both ranks at once

    estimator, X, y = create_case("classifier", models, epochs=30, learning_rate=0.01)
    results["early stopping"] = (
        len(estimator.fit(X, y, X_val=X, y_val=np.roll(y, 1)).history_),
        estimator.encoder_.digest,
    )
    results["different data"] = get_error(estimator, X[rank:], y[rank:])
    results["error on one rank"] = get_error(estimator, [None if rank else "", *X[1:]], y)

    estimator, X, y = create_case("classifier", models, epochs=3)
    expected = estimator.fit(X, y).encoder_
    estimator.set_params(checkpoint_directory=Path(output_directory) / f"state{rank}")  # no shared file system
    stopped_epochs = len(estimator.set_callbacks(StopAfter(1 if rank else 3)).fit(X, y).history_)
    estimator.set_callbacks(callback := StopAfter(4)).fit(X, y)
    results["resumed"] = stopped_epochs, callback.epoch_indices, estimator.encoder_ == expected
    return results


def run_killed_fit(rank, models, output_directory):
    run_step = Updater.run_step

    def kill_or_run_step(updater, compute_loss, parts, step):
        if rank == 1 and step == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        run_step(updater, compute_loss, parts, step)

    Updater.run_step = kill_or_run_step
    estimator, X, y = create_case("classifier", models)
    estimator.fit(X, y)


def run_gpu_fits(rank, models, output_directory):
    gradients = record_gradients("classifier", models, device="auto", precision="float32")
    estimator, X, y = create_case("classifier", models, device="auto", epochs=4)
    return gradients, estimator.fit(X, y).encoder_.digest


if __name__ == "__main__":
    scenario, *directories = sys.argv[1:]
    result = globals()[scenario](int(os.environ["RANK"]), *directories)
    (Path(directories[1]) / f"{os.environ['RANK']}.pickle").write_bytes(pickle.dumps(result))
