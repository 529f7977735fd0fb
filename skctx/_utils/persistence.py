"""Pickle support for every estimator: a format version, plain data, and a fallback for an unavailable device."""

import warnings
from typing import Any

import pandas as pd

from skctx._utils.devices import resolve_devices
from skctx._utils.migrations import FORMAT, upgrade_state


class PickleMixin:
    """Must precede BaseEstimator in the MRO, because its pickles depend on the scikit-learn version."""

    def __getstate__(self) -> dict[str, Any]:
        """Attributes with the prefix `_live` are process-local and are not pickled."""
        state = {name: value for name, value in self.__dict__.items() if not name.startswith("_live")}
        if "history_" in state:
            state["history_"] = state["history_"].to_dict("list")
        return state | {"_format": FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgrade_state(type(self), state)
        self.__dict__.update(state)
        if "history_" in state:
            self.history_ = pd.DataFrame(state["history_"])
        # An unfitted estimator is a clone sent to a worker, where an unavailable device must raise.
        is_fitted = any(name.endswith("_") for name in state)
        if is_fitted and state.get("device", "auto") not in ("auto", "cpu"):
            try:
                resolve_devices(state["device"])
            except ValueError:
                warnings.warn(f'The saved device={state["device"]!r} is unavailable. Using "auto".', stacklevel=2)
                self.device: Any = "auto"
