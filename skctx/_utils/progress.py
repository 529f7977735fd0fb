"""Progress bars that by default are hidden in non-interactive output and for short jobs."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

from tqdm.auto import tqdm

DISPLAY_DELAY = 3.0  # seconds of work before verbose="auto" shows a bar
_HIDDEN_BAR = SimpleNamespace(**dict.fromkeys(("update", "set_postfix_str"), lambda *args, **kwargs: None))


def get_bar_options(verbose: bool | str) -> dict[str, Any]:
    """The arguments of tqdm that implement `verbose`."""
    if verbose != "auto":
        return {"disable": not verbose}
    is_interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return {"disable": not is_interactive, "delay": DISPLAY_DELAY, "leave": False}


def create_progress_bar(verbose: bool | str, total: float, description: str) -> Any:
    """A bar that accepts fractional updates, one per window of a long text."""
    if (options := get_bar_options(verbose))["disable"]:  # even a disabled tqdm takes 1% of a call for one text
        return nullcontext(_HIDDEN_BAR)
    bar_format = "{l_bar}{bar}| {n:.0f}/{total:.0f} [{elapsed}<{remaining}{postfix}]"
    return tqdm(total=total, desc=description, bar_format=bar_format, **options)
