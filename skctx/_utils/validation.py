"""Parameter validation."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np


def is_integer(value: Any) -> bool:
    """Whether `value` is a Python or NumPy integer, and not a boolean."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if not ((value is None or isinstance(value, str | Integral | np.bool_)) and value in choices):
        raise ValueError(f"{name}={value!r} is not known. Use one of {', '.join(map(repr, choices))}.")


def check_number(name: str, value: Any, low: float, high: float = math.inf, *, integer: bool = False) -> None:
    """Raise unless `value` is a number from `low` to `high`, inclusive."""
    is_number = isinstance(value, Integral if integer else Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name}={value!r} must be {'an integer' if integer else 'a number'} {bounds}.")
