import os
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests import tiny as tiny_models
from tests.helpers import intercept_batches

settings.register_profile(
    "deterministic",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("deterministic")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores
    torch.set_num_threads(1)
if not torch.cuda.is_available():  # Triton reads it when it is imported
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("bert") is the directory of a tiny random BERT."""
    return cache(lambda family: tiny_models.build_checkpoint(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def bert(tiny):
    return tiny("bert")


@pytest.fixture(scope="session")
def elmo(tmp_path_factory):
    return tiny_models.build_elmo(tmp_path_factory.mktemp("elmo"))


@pytest.fixture
def texts():
    return tiny_models.SENTENCES[:40]


@pytest.fixture(scope="session")
def data():
    if "SKCTX_DATA" not in os.environ:
        pytest.skip("needs SKCTX_DATA")
    return Path(os.environ["SKCTX_DATA"])


@pytest.fixture
def encoded(monkeypatch):
    """For every window that a vectorizer encodes, the deepest layer requested."""
    depths = []
    intercept_batches(lambda batch, layers: depths.extend([max(layers)] * len(batch)), monkeypatch.setattr)
    return depths
