"""The task whose target is a span of the row's context.

Each window has its own units: one for "no answer", then one per context token. A unit has a start and an end logit.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from skctx._utils.devices import to_device
from skctx._utils.ragged import split_rows, to_object_array
from skctx.metrics import answer_f1_score
from skctx.tasks.base import Task
from skctx.text.answers import locate_answers, read_answers
from skctx.text.segmentation import expand_to_graphemes


class Context(NamedTuple):
    text: str
    token_offsets: np.ndarray  # (token_count, 2), in characters
    window_starts: np.ndarray  # (window_count,): the index of each window's first token
    unit_counts: np.ndarray  # (window_count,)


class Span(NamedTuple):
    answer: str
    start: int
    end: int
    score: float = 0.0


@dataclass(frozen=True)
class SpanExtraction(Task):
    name = "span_extraction"
    output_count = 2
    abstains: bool = False  # whether any training row has no answer

    @classmethod
    def read_targets(cls, y: Any, rows: Sequence[Any], name: str) -> np.ndarray:
        """A list of correct spans for each (question, context)."""
        return to_object_array(
            [Span(context[start:end], start, end) for start, end in locate_answers(answers, context, f"{name}[{i}]")]
            for i, (answers, (_, context)) in enumerate(zip(read_answers(y, len(rows), name), rows, strict=True))
        )

    @classmethod
    def from_targets(cls, y: np.ndarray) -> "SpanExtraction":
        return cls(not all(y))

    def update(self, y: np.ndarray) -> "SpanExtraction":
        return SpanExtraction(self.abstains or not all(y))

    def compute_losses(self, logits: Tensor, encoded: np.ndarray, unit_counts: np.ndarray) -> Tensor:
        """-log P(any correct span) / 2, averaged over a row's windows. `encoded` is from `align_spans`."""
        window_logits = iter(logits.split([unit_count for windows in encoded for unit_count, _ in windows]))

        def compute_window_loss(unit_indices: np.ndarray) -> Tensor:
            log_probabilities = next(window_logits).log_softmax(0).gather(0, to_device(unit_indices, logits.device))
            return -log_probabilities.sum(1).logsumexp(0) / 2

        return torch.stack([torch.stack([compute_window_loss(i) for _, i in windows]).mean() for windows in encoded])

    def score(self, y: Any, predicted: np.ndarray, sample_weight: Any = None) -> float:
        """Both hold spans."""
        answers = [[span.answer for span in spans] for spans in y]
        return answer_f1_score(answers, [span.answer for span in predicted], sample_weight=sample_weight)


def align_spans(spans: Sequence[Span], context: Context) -> list[tuple[int, np.ndarray]]:
    """For each window, its unit count and the (first, last) units of the spans in it, or else of "no answer"."""
    starts, ends = context.token_offsets.T
    token_ranges = {(ends.searchsorted(span.start, "right"), starts.searchsorted(span.end) - 1) for span in spans}
    windows = []
    for shift, unit_count in zip(context.window_starts - 1, context.unit_counts.tolist(), strict=True):
        pairs = sorted((a - shift, b - shift) for a, b in token_ranges if 0 < a - shift <= b - shift < unit_count)
        windows.append((unit_count, np.array(pairs or [(0, 0)])))
    return windows


def find_best_span(logits: np.ndarray, context: Context, max_tokens: int, *, abstain: bool) -> Span:
    """The best span of any window. "No answer" is returned only if it scores higher in every window."""
    text, offsets = context.text, context.token_offsets
    best, null_score = Span("", 0, 0, -np.inf), np.inf
    for window_start, window_logits in zip(context.window_starts, split_rows(logits, context.unit_counts), strict=True):
        null_score, (starts, ends) = min(null_score, float(window_logits[0].sum())), window_logits[1:].T
        if not (width := min(max_tokens, len(starts))):
            continue
        scores = starts[:, None] + sliding_window_view(np.pad(ends, (0, width - 1), constant_values=-np.inf), width)
        first, extra_count = np.unravel_index(scores.argmax(), scores.shape)
        if scores[first, extra_count] > best.score:
            start, end = int(offsets[window_start + first, 0]), int(offsets[window_start + first + extra_count, 1])
            answer = text[start:end].strip()  # a subword may include its leading space
            start = text.index(answer, start)
            start, end = expand_to_graphemes(text, start, start + len(answer))  # normalizers drop combining marks
            best = Span(text[start:end], start, end, float(scores[first, extra_count]))
    return Span("", 0, 0, null_score) if best.score == -np.inf or (abstain and null_score > best.score) else best
