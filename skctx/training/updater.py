"""One update of the weights: gradient accumulation, the sum over ranks, clipping and AdamW."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skctx.training.distributed import ProcessGroup
from skctx.training.schedules import create_scheduler
from skctx.training.settings import ParameterGroup, Settings

# (indices, step) -> (the sum of the examples' losses, their total weight). To resume exactly, any random numbers that
# it draws must be a function of its arguments.
LossFunction = Callable[[np.ndarray, int], tuple[Tensor, float]]

_OUTLIER_FACTOR, _PEAK_DECAY = 3.0, 0.99  # an outlier gradient has three times the largest recent norm


class Updater:
    """The optimizer and its running statistics, which stay on the device so that a step needs no synchronization."""

    def __init__(
        self, groups: Sequence[ParameterGroup], settings: Settings, step_count: int, process_group: ProcessGroup
    ) -> None:
        self._process_group = process_group
        self.parameters = [parameter for group in groups for parameter in group.parameters]
        self._settings, self._device = settings, self.parameters[0].device
        self._delayed_groups, self._step_count = [group for group in groups if group.frozen_fraction], step_count
        options: list[dict[str, Any]] = [
            {"params": parameters, "lr": settings.learning_rate * group.rate_factor, "weight_decay": weight_decay}
            for group in groups
            for is_matrix, weight_decay in ((True, settings.weight_decay), (False, 0))
            if (parameters := [parameter for parameter in group.parameters if (parameter.ndim > 1) == is_matrix])
        ]
        self._optimizer = torch.optim.AdamW(options, fused=True)
        self._scheduler = create_scheduler(self._optimizer, settings.schedule, step_count, settings.warmup)
        self._scaler = torch.amp.GradScaler(self._device.type, 2.0**10, enabled=settings.precision == torch.float16)
        self._loss_sum, self._norm_sum = torch.zeros(2, dtype=torch.float32, device=self._device)
        self._weight_sum = 0.0
        self._peak_norm = torch.full_like(self._loss_sum, math.inf) if settings.is_weighted else None

    def run_step(self, compute_loss: LossFunction, parts: Sequence[np.ndarray], step: int) -> None:
        """One update, by the gradient of the mean loss over the `parts` of a batch that all ranks have."""
        for group in self._delayed_groups:
            for parameter in group.parameters:
                parameter.requires_grad_(self._scheduler.last_epoch >= group.frozen_fraction * self._step_count)
        loss_sum, batch_weight = self._accumulate_gradients(compute_loss, parts, step)
        batch_weight = self._process_group.sum_gradients(self.parameters, loss_sum, batch_weight)
        if not batch_weight:
            return
        self._loss_sum += loss_sum
        self._weight_sum += batch_weight
        if gradients := [parameter.grad for parameter in self.parameters if parameter.grad is not None]:
            self._apply_gradients(gradients, batch_weight)
        else:
            self._optimizer.step()  # it changes nothing, but the scheduler warns if it steps first
        self._scheduler.step()
        self._optimizer.zero_grad(set_to_none=False)

    def read_mean_loss(self, *, reset: bool = False) -> float:
        """The mean loss since the last reset. This synchronizes with the device."""
        mean_loss = self._loss_sum.item() / (self._weight_sum or 1)
        if not math.isfinite(mean_loss + self._norm_sum.item()):
            raise FloatingPointError(
                f"The loss or its gradient turned NaN or infinite with learning_rate={self._settings.learning_rate}. "
                "Lower learning_rate, and check X and y for extreme values."
            )
        if reset:
            self._loss_sum.zero_()
            self._weight_sum = 0.0
        return mean_loss

    def get_state(self) -> dict[str, Any]:
        return {
            "optimizer": self._optimizer.state_dict(),
            "scheduler": self._scheduler.state_dict(),
            "scaler": self._scaler.state_dict(),
            "statistics": (self._loss_sum.item(), self._norm_sum.item(), self._weight_sum),
            "peak_norm": self._peak_norm,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        self._scheduler.load_state_dict(state["scheduler"])
        if state["scaler"]:  # empty unless it trained in float16
            self._scaler.load_state_dict(state["scaler"])
        loss_sum, norm_sum, self._weight_sum = state["statistics"]
        self._loss_sum.fill_(loss_sum)
        self._norm_sum.fill_(norm_sum)
        if self._peak_norm is not None:
            self._peak_norm.copy_(state["peak_norm"])
        for parameter in self.parameters:  # AdamW updates a parameter with a zero gradient, but skips one with None
            if parameter in self._optimizer.state:
                parameter.grad = torch.zeros_like(parameter)

    def _accumulate_gradients(
        self, compute_loss: LossFunction, parts: Sequence[np.ndarray], step: int
    ) -> tuple[Tensor, float]:
        """Add the gradients of `parts` to `grad`, and return their summed loss and weight."""
        # Scaling initializes the scaler, also on a rank that has no parts.
        loss_sum, weight_sum = self._scaler.scale(torch.zeros_like(self._loss_sum)), 0.0
        precision = self._settings.precision
        for indices in parts:
            with torch.autocast(self._device.type, precision, enabled=precision != torch.float32):
                loss, weight = compute_loss(indices, step)
            if weight:  # 0 if the part has nothing to predict
                if loss.requires_grad:  # a loss that reads no head has no gradient while the encoder is frozen
                    self._scaler.scale(loss).backward()
                loss_sum += loss.detach()
                weight_sum += float(weight)
        for parameter in self.parameters:
            if parameter.grad is not None:
                # An embedding's sparse gradient is made dense once. Later ones are added into that buffer.
                parameter.grad = parameter.grad.to_dense()
        return loss_sum, weight_sum

    def _apply_gradients(self, gradients: list[Tensor], batch_weight: float) -> None:
        """Divide the summed `gradients` by `batch_weight`, clip them, and update the weights."""
        self._scaler.unscale_(self._optimizer)
        norm = nn.utils.get_total_norm(gradients) / batch_weight
        if not self._scaler.is_enabled():  # the scaler skips an update that overflows, and lowers its scale
            self._norm_sum += norm
        torch._foreach_mul_(gradients, (self._update_norm_limit(norm) / norm).clamp_(max=1).div_(batch_weight))
        self._scaler.step(self._optimizer)
        self._scaler.update()

    def _update_norm_limit(self, norm: Tensor) -> Tensor | float:
        """The norm to which this gradient is clipped.

        Clipping most gradients to a fixed norm weights all batches equally, however large their error, which shifts the
        optimum of a weighted loss toward the heavier class. So with weights, only outliers are clipped.
        """
        if (peak := self._peak_norm) is None:
            return self._settings.max_norm
        limit = (_OUTLIER_FACTOR * peak).clamp(min=self._settings.max_norm)
        updated_peak = norm.where(peak.isinf(), (_PEAK_DECAY * peak).maximum(norm.minimum(limit)))
        self._peak_norm = updated_peak.where(norm.isfinite(), peak)
        return limit
