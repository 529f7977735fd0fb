"""Parsing answers and locating them in their context."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from skctx._utils.validation import is_integer
from skctx.text.inputs import is_missing, is_sequence, read_rows
from skctx.text.segmentation import find_phrase


class Answer(NamedTuple):
    text: str
    start: int | None = None  # character offset in the context


def read_answers(y: Any, row_count: int, name: str = "y") -> list[list[Answer]]:
    """Each row's acceptable answers. An empty list is "no answer"."""
    if y is None:
        raise ValueError(f"This estimator requires {name} to be passed, but the target {name} is None.")
    rows = read_rows(y, "answers")
    if len(rows) != row_count:
        raise ValueError(f"{name} has {len(rows)} rows, expected {row_count}: one per question.")
    return [[item for item in _parse_value(row, f"{name}[{i}]") if item.text.strip()] for i, row in enumerate(rows)]


def _parse_value(value: Any, name: str) -> list[Answer]:
    if isinstance(value, str):
        return [Answer(str(value))]
    if isinstance(value, Mapping) and "text" in value:
        text, start = value["text"], value.get("answer_start")
        if start is None:
            return _parse_value(text, name)
        pairs = list(zip(text, map(int, start), strict=True)) if is_sequence(text) else (text, int(start))
        return _parse_value(pairs, name)
    if is_sequence(value):
        if len(value) == 2 and isinstance(value[0], str) and is_integer(value[1]):
            return [Answer(str(value[0]), int(value[1]) if value[1] >= 0 else None)]  # -1 marks an unknown offset
        return [answer for item in value for answer in _parse_value(item, name)]
    if is_missing(value):
        raise ValueError(f'{name} is missing. For "no answer", use an empty string: y.fillna("").')
    raise TypeError(f"{name} holds {value!r:.40}. An answer is a string, (string, offset), or a list of those.")


def locate_answers(answers: list[Answer], context: str, name: str) -> list[tuple[int, int]]:
    """Every (start, end) of the answers in `context`. Without an offset, each occurrence counts, whole words first.

    An answer without an offset that is not in the context is skipped if another is.
    """
    spans = []
    present = [answer for answer in answers if answer.start is not None or answer.text.strip() in context]
    for text, start in present or answers:
        if start is not None and not context.startswith(text, start):
            raise ValueError(
                f"{name}: the answer {text!r:.60} is not at offset {start} of its context, which has "
                f"{context[start : start + len(text)]!r:.60}. Correct the offset, or omit it."
            )
        if text.strip() not in context:
            raise ValueError(f"{name}: the answer {text!r:.60} is not in its context. Pass an exact substring.")
        offset = context.index(text.strip(), start or 0)
        matches = list(find_phrase(context, text.strip())) if start is None else []
        spans += matches or [(offset, offset + len(text.strip()))]
    return list(dict.fromkeys(spans))
