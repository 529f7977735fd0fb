"""The `window_pooling` parameter of the fine-tuners that predict once per text or pair."""

from dataclasses import dataclass
from typing import Any, ClassVar

from skctx._utils.validation import check_choice
from skctx.finetune.examples import WINDOW_POOLINGS, Examples
from skctx.finetune.network import Network
from skctx.text.inputs import read_texts_or_pairs
from skctx.text.windows import LengthRule, build_text_windows


@dataclass(eq=False, repr=False, kw_only=True)
class WindowPoolingMixin:
    _default_window_poolings: ClassVar[tuple[str, str]]  # for single texts and for pairs

    window_pooling: str = "auto"

    def _read_rows(self, X: Any) -> list[Any]:
        return read_texts_or_pairs(X)

    def _build_examples(self, network: Network, rows: list[Any], rule: LengthRule, unit_counts: Any = None) -> Examples:
        """`rows` has a text or pair per unit. By default each is an example with one unit."""
        check_choice("window_pooling", self.window_pooling, ("auto", *WINDOW_POOLINGS))
        is_paired = not isinstance(rows[0], str)
        pooling = self._default_window_poolings[is_paired] if self.window_pooling == "auto" else self.window_pooling
        # If one window of a pair determines the result, each passage must be complete in some window.
        windows = build_text_windows(network.encoder.tokenizer, rows, rule, overlap=is_paired and pooling == "max")
        return Examples.from_unit_windows(windows, unit_counts, pooling)
