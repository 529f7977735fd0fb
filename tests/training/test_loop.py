from dataclasses import replace

import numpy as np
import pytest
import torch

from skctx.training.loop import FitContext, TrainingLoop
from skctx.training.sampling import Sampler
from skctx.training.settings import ParameterGroup, Settings

X = torch.linspace(-1, 2, 24).view(12, 2)
Y = X.sum(1) * 9
WEIGHTS = torch.arange(1.0, 13)
SETTINGS = Settings(epochs=5, learning_rate=0.1, batch_size=12, weight_decay=0.3, seed=0, max_tokens=1000)


def fit_linear_model(settings, y=Y):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)

    def compute_loss(indices, step):
        return (model(X[indices])[:, 0] - y[indices]).square() @ WEIGHTS[indices], float(WEIGHTS[indices].sum())

    groups = [ParameterGroup(list(model.parameters()))]
    TrainingLoop(model, compute_loss, Sampler(np.full(12, 10)), settings, groups, None, FitContext()).run()
    return model.state_dict()


@pytest.mark.parametrize("max_tokens", [1000, 30, 1])
def test_training_equals_reference_loop_for_any_micro_batch_size(max_tokens):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.AdamW(
        [{"params": model.weight}, {"params": model.bias, "weight_decay": 0}], 0.1, weight_decay=0.3
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 5)
    for _ in range(5):
        optimizer.zero_grad()
        ((model(X)[:, 0] - Y).square() @ WEIGHTS / WEIGHTS.sum()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(fit_linear_model(replace(SETTINGS, max_tokens=max_tokens)), model.state_dict())


def test_nan_loss_stops_training():
    with pytest.raises(FloatingPointError, match="Lower learning_rate"):
        fit_linear_model(SETTINGS, Y * torch.inf)
