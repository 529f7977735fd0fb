"""L-BFGS with a backtracking line search (Nocedal and Wright 2006, algorithm 7.4).

Unlike SciPy's, it works in float32 and keeps its curvature pairs between calls, so a sequence of similar problems
takes a few evaluations each.
"""

from collections import deque
from collections.abc import Callable

import numpy as np

Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]  # a vector -> the loss and its gradient

_PAIR_COUNT = 10
_SUFFICIENT_DECREASE = 1e-4


class LBFGS:
    def __init__(self, initial_curvature: float, max_step: float = np.inf) -> None:
        """The first step is -gradient / `initial_curvature`. No step changes an element by more than `max_step`."""
        self._scale, self._max_step = 1 / initial_curvature, max_step
        self._pairs: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=_PAIR_COUNT)

    def minimize(self, objective: Objective, x: np.ndarray, tolerance: float, max_evaluations: int) -> np.ndarray:
        """The best vector found from `x`. It stops when the next step's predicted decrease is below `tolerance`."""
        loss, gradient = objective(x)
        step = self._compute_step(gradient)
        for _ in range(max_evaluations - 1):
            slope = float(step @ gradient)
            if not -slope > tolerance:
                break
            new_loss, new_gradient = objective(new_x := x + step)
            if new_loss <= loss + _SUFFICIENT_DECREASE * slope:
                self._add_pair(step, new_gradient - gradient)
                x, loss, gradient = new_x, new_loss, new_gradient
                step = self._compute_step(gradient)
            else:  # to the minimum of the parabola with this slope and both losses
                step *= max(0.1, slope / (2 * (loss + slope - new_loss)))
        return x

    def _add_pair(self, step: np.ndarray, gradient_change: np.ndarray) -> None:
        curvature = float(step @ gradient_change)
        if curvature > 1e-20:
            self._pairs.append((step, gradient_change, curvature))
            self._scale = curvature / float(gradient_change @ gradient_change)
        else:  # the objective is concave along `step`
            self._scale *= 2

    def _compute_step(self, gradient: np.ndarray) -> np.ndarray:
        """-Hessian^-1 @ gradient, by the two-loop recursion."""
        step, factors = -gradient, []
        for old_step, gradient_change, curvature in reversed(self._pairs):
            factors.append(float(old_step @ step) / curvature)
            step -= factors[-1] * gradient_change
        step *= self._scale
        for old_step, gradient_change, curvature in self._pairs:
            step += (factors.pop() - float(gradient_change @ step) / curvature) * old_step
        if (largest := float(np.abs(step).max())) > self._max_step:
            step *= self._max_step / largest
        return step
