import pytest
import torch

from tests.engine import emulation


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def cuda_device(request, monkeypatch):
    """The name of a device on which the CUDA backend runs."""
    pytest.importorskip("triton")
    emulation.forget_models(monkeypatch)
    if request.param == "cuda":
        return "cuda"
    if torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")
    emulation.emulate_cuda(monkeypatch)
    return "cpu"
