"""Two gloo ranks on loopback, against one process."""

import os
import pickle
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.training.cases import CASES
from tests.training.rank import record_gradients

ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def run_torchrun(scenario, models, directory):
    """The result of each rank."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={find_free_port()}", "-m", "tests.training.rank", scenario, models, directory]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, env=os.environ | ENVIRONMENT)
    assert result.returncode == 0, result.stderr
    return [pickle.loads((directory / f"{rank}.pickle").read_bytes()) for rank in range(2)]


def assert_same_gradients(actual, expected, name):
    assert len(actual[0]) == len(expected[0]) > 0
    for gradient, expected_gradient in zip(actual[0], expected[0], strict=True):
        assert np.abs(gradient - expected_gradient).max() < 1e-5 * np.abs(expected_gradient).max(), name
    np.testing.assert_allclose(actual[1], expected[1], rtol=1e-5, err_msg=name)


def test_two_ranks_train_as_one_process(models, tmp_path):
    """One test, because starting the ranks takes longer than their fits."""
    first, second = run_torchrun("run_fits", models, tmp_path)
    expected = {name: record_gradients(name, models) for name in CASES}
    expected["empty shard"] = record_gradients("classifier", models, batch_size=2, epochs=1)
    for results in (first, second):
        for name in expected:
            assert_same_gradients(results["gradients"][name], expected[name], name)
        assert "different data or parameters" in results["different data"]
        assert results["resumed"] == (1, [1, 2], True)
    assert first["digests"] == second["digests"]
    assert first["early stopping"] == second["early stopping"]
    assert first["early stopping"][0] < 30
    assert "lost its connection" in first["error on one rank"]
    assert "X[0] is missing" in second["error on one rank"]


def test_a_killed_rank_ends_the_other_with_an_error(models, tmp_path):
    """Without torchrun, which would end the other rank itself."""
    environment = os.environ | ENVIRONMENT | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port()}
    command = [sys.executable, "-m", "tests.training.rank", "run_killed_fit", models, tmp_path]
    survivor, killed = (
        subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, env=environment | {"WORLD_SIZE": "2", "RANK": rank}
        )
        for rank in "01"
    )
    try:
        assert "Rank 0 of 2 lost its connection" in survivor.communicate(timeout=240)[1]
        killed.communicate(timeout=10)
    finally:
        survivor.kill()
        killed.kill()
    assert (survivor.returncode, killed.returncode) == (1, -signal.SIGKILL)


@pytest.mark.gpu
def test_two_ranks_on_gpus(models, tmp_path):
    (gradients, digest), (_, other_digest) = run_torchrun("run_gpu_fits", models, tmp_path)
    assert_same_gradients(gradients, record_gradients("classifier", models, device="cuda", precision="float32"), "gpu")
    assert digest == other_digest
