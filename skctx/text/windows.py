"""Splitting texts and pairs into windows that fit the model, so that no token is dropped."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from skctx._utils.ragged import Ragged, expand_ranges, join_columns
from skctx.text.batch import TokenBatch, Tokenizer

# The tokens that pooling excludes: none; as many as the prefix has alone, as sentence-transformers counts them; or
# only those of the prefix that have not merged with the text, as in format 1.
Unpooled = Literal["nothing", "prefix", "unmerged"]


class RowError(ValueError):
    """An error in one row of X."""

    def __init__(self, row_index: int | np.integer, problem: str) -> None:
        super().__init__(row_index, problem)
        self.row_index, self.problem = int(row_index), problem

    def __str__(self) -> str:
        return f"X[{self.row_index}] {self.problem}"


@contextmanager
def renumber_row_errors(get_index: Callable[[int], Any]) -> Iterator[None]:
    """For a caller that has selected or reordered the rows: `get_index` gives a row's index in the caller's input."""
    try:
        yield
    except RowError as error:
        raise RowError(get_index(error.row_index), error.problem) from None


@dataclass(frozen=True)
class LengthRule:
    max_length: int
    long_text: str = "window"

    def get_capacity(self, reserved_count: int, required_count: int = 1) -> int:
        """The number of text tokens that fit in a window with `reserved_count` other tokens."""
        if self.max_length - reserved_count < required_count:
            raise ValueError(
                f"max_length={self.max_length} leaves no tokens for text after {reserved_count} special and prefix "
                f"tokens. Set it to at least {reserved_count + required_count}."
            )
        return self.max_length - reserved_count

    def check_lengths(self, lengths: np.ndarray) -> None:
        if self.long_text == "error" and (too_long := np.flatnonzero(lengths > self.max_length)).size:
            raise RowError(
                too_long[0],
                f"has {lengths[too_long[0]]:,} tokens, and max_length is {self.max_length:,}. "
                'Shorten it, or set long_text="window" to read all of it or "truncate" to read its start.',
            )


def build_text_windows(
    tokenizer: Tokenizer,
    rows: Sequence[Any],
    rule: LengthRule,
    prefix: str = "",
    unpooled: Unpooled = "nothing",
    *,
    overlap: bool = False,
) -> TokenBatch:
    """Windows that cover each text or pair, in the order of the rows. Every window begins with `prefix`.

    With `overlap`, consecutive windows of a long text share three quarters of their tokens.
    """
    firsts, *seconds = [rows] if isinstance(rows[0], str) else zip(*rows, strict=True)
    texts = [tokenizer.encode(column) for column in ([prefix + text for text in firsts], *seconds)]
    template, row_indices = tokenizer.pair if seconds else tokenizer.single, np.arange(len(rows))
    if template.is_pooled and not prefix and 0 < len(template) <= rule.max_length - sum(len(t.values) for t in texts):
        return template.fill(texts, row_indices)  # all rows together would fit one window, as in most small calls
    lengths = np.array([text.lengths for text in texts])  # (texts per row, rows)
    total_lengths = len(template) + lengths.sum(0)
    rule.check_lengths(total_lengths)
    # The last token of the prefix may have merged with the text, and then counts as text.
    prefix_ids = tokenizer.encode([prefix]).values if prefix else ()
    prefix_lengths, is_first = _count_matching_prefix(texts[0], prefix_ids), np.ones(len(rows), dtype=bool)

    if (is_long := total_lengths > rule.max_length).any():
        rule.get_capacity(len(template) + prefix_lengths[is_long].max(), len(texts))
        lengths[0] -= prefix_lengths
        sizes = np.where(is_long, _divide_capacity(lengths, rule.max_length - len(template) - prefix_lengths), lengths)
        row_indices, starts, stops = split_texts(lengths, sizes, rule.long_text == "truncate", overlap)
        prefix_lengths, is_first = prefix_lengths[row_indices], np.diff(row_indices, prepend=-1) > 0
        prefixes = texts[0].slice_rows(row_indices, 0, prefix_lengths)
        starts[0] += prefix_lengths
        stops[0] += prefix_lengths
        texts = [text.slice_rows(row_indices, *bounds) for text, *bounds in zip(texts, starts, stops, strict=True)]
        texts[0] = join_columns([prefixes, texts[0]]) if prefix else texts[0]
    if not (len(template) and template.is_pooled):  # pooling needs at least one token
        texts[0] = texts[0].fill_empty(tokenizer.unknown_id, texts[-1].lengths == 0)

    windows = template.fill(texts, row_indices)
    before, after = len(template.specials[0]), len(template.specials[-1])
    starts, stops = windows.starts + before * (not template.is_pooled), windows.stops - after * (not template.is_pooled)
    if unpooled != "nothing":
        skipped_counts = np.where(is_first & (unpooled == "prefix"), len(prefix_ids), prefix_lengths)
        starts = np.where(skipped_counts > 0, before + skipped_counts, starts)
    return replace(windows, starts=np.minimum(starts, stops - 1), stops=stops)


def _count_matching_prefix(texts: Ragged, prefix_ids: Any) -> np.ndarray:
    counts, candidates = np.zeros(len(texts), dtype=np.int64), np.arange(len(texts))
    for index, token_id in enumerate(prefix_ids):
        candidates = candidates[texts.lengths[candidates] > index]
        candidates = candidates[texts.values[texts.offsets[candidates] + index] == token_id]
        counts[candidates] += 1
    return counts


def _divide_capacity(lengths: np.ndarray, capacities: np.ndarray) -> np.ndarray:
    """The most tokens of each text in one window. The shorter text of a pair gets up to half of the capacity."""
    if len(lengths) == 1:
        return capacities[None]
    shorter = np.minimum(lengths.min(0), capacities // 2)
    sizes = np.array([shorter, capacities - shorter])
    return np.where(lengths[0] <= lengths[1], sizes, sizes[::-1])


def split_texts(
    lengths: np.ndarray, sizes: np.ndarray, truncate: bool = False, overlap: bool = False
) -> tuple[np.ndarray, ...]:
    """Each window's row index, and its (texts per row, windows) starts and stops. Parts have at most `sizes` tokens.

    Without overlap, the parts are nearly equal, so that each has context. With it, every token lies in the first
    quarter of some part, since cross-encoders miss what comes late in a window. The parts of a pair's shorter text
    are spread over those of the longer one, so the window count is linear in the length.
    """
    strides = np.maximum(1, sizes // 4 if overlap else sizes)
    part_counts = np.where((lengths > sizes) & (not truncate), -(-lengths // strides), 1)
    window_counts = part_counts.max(0)
    row_indices = np.arange(len(window_counts)).repeat(window_counts)
    lengths, sizes, strides, part_counts = (array[:, row_indices] for array in (lengths, sizes, strides, part_counts))
    parts = expand_ranges(0, window_counts) * part_counts // window_counts[row_indices]
    if truncate or overlap:
        return row_indices, parts * strides, np.minimum(parts * strides + sizes, lengths)
    return row_indices, parts * lengths // part_counts, (parts + 1) * lengths // part_counts


def space_windows(token_count: int, capacity: int, overlap: int) -> list[int]:
    """The starts of the fewest evenly spaced windows of `capacity` tokens that overlap by at least `overlap`."""
    if token_count <= capacity:
        return [0]
    step_count = -(-(token_count - capacity) // max(1, capacity - overlap))
    return [i * (token_count - capacity) // step_count for i in range(step_count + 1)]
