"""The learning rate over the course of training."""

import math
from collections.abc import Callable

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

# The completed fraction of the steps after the warm-up -> the fraction of the peak learning rate.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "slanted_triangular": lambda progress: 1 - progress,  # Howard and Ruder 2018; transformers calls it "linear"
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "constant": lambda progress: 1.0,
}


def create_scheduler(optimizer: Optimizer, schedule: str, step_count: int, warmup: float) -> LambdaLR:
    warmup_steps = warmup * step_count

    def compute_factor(step: int) -> float:
        if step < warmup_steps:
            return min(1.0, (step + 1) / warmup_steps)
        return SCHEDULES[schedule]((step - warmup_steps) / (step_count - warmup_steps or 1))

    return LambdaLR(optimizer, compute_factor)
