"""Detection of the word and tag columns of a CoNLL file."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from skctx._utils.validation import is_integer
from skctx.text.tags import parse_tag

CONLLU_WIDTH = 10
NON_WORD_ID = re.compile(r"[0-9]+[-.][0-9]+")  # CoNLL-U multiword tokens and empty nodes
_CONLLU_UPOS_COLUMN = 3
_MIN_LINES = 20  # to classify a column by its cardinality
_NUMBER = re.compile(r"[0-9]{1,9}")

Column = tuple[str, ...]


class Layout(NamedTuple):
    width: int  # the most frequent number of columns
    is_numbered: bool  # whether column 0 holds word indices
    word: int
    tag: int
    sentence_id: int | None  # a column whose change also starts a new sentence


def detect_layout(path: Path, sentences: Sequence[Sequence[list[str]]], word: int | None, tag: int | None) -> Layout:
    """`sentences` holds the cells of each non-comment line. `word` and `tag` override the detection."""
    rows = [cells for sentence in sentences for cells in sentence]
    widths = Counter(map(len, rows))
    width = widths.most_common(1)[0][0]
    for name, index in (("word_column", word), ("tag_column", tag)):
        if index is not None and not (is_integer(index) and -width <= index < max(widths)):
            raise ValueError(f"{name}={index!r} is not a column of {path}, which has columns 0 to {max(widths) - 1}.")
    columns: list[Column] = list(zip(*(cells for cells in rows if len(cells) == width), strict=True))

    has_ids = width > 2 and word != 0 and _is_sentence_id(columns[0], sentences)
    first = int(has_ids)
    is_numbered = width > first + 1 and _are_word_indices(columns[first])
    first += is_numbered
    entity_columns = [i for i in range(first, width) if _are_entity_tags(columns[i])]
    if word is None:
        is_tag_first = first in entity_columns if tag is None else tag % width == first
        word = first + is_tag_first
        tag = first if is_tag_first and tag is None and width == first + 2 else tag
        if word >= width or (is_tag_first and tag is None):
            raise _build_ambiguity_error(path)
    if tag is None:
        tag = _select_tag_column(path, columns, word % width, entity_columns, is_numbered)
    return Layout(width, is_numbered and not has_ids, word, tag, 0 if has_ids else None)


def _select_tag_column(path: Path, columns: list[Column], word: int, entities: list[int], is_numbered: bool) -> int:
    width = len(columns)
    if entities := [i for i in entities if i != word]:
        # CoNLL-2003 has chunks before its entities. Numbered layouts have other layers after them.
        return entities[0 if is_numbered else -1]
    if is_numbered and width >= CONLLU_WIDTH:
        return _CONLLU_UPOS_COLUMN
    has_too_many_tags = len(columns[0]) >= _MIN_LINES and len(set(columns[-1])) > 2 * len(set(columns[word]))
    if word == width - 1 or (is_numbered and word < width - 2) or has_too_many_tags:
        raise _build_ambiguity_error(path)
    return width - 1


def _build_ambiguity_error(path: Path) -> ValueError:
    return ValueError(f"{path}: no column is plainly the tags. Give word_column and tag_column.")


def _are_entity_tags(cells: Column) -> bool:
    """A type suffix is required: S, E and B are also part-of-speech tags in several treebanks."""
    parsed = [parse_tag(cell) for cell in cells]
    is_entity = [tag is not None and (tag[0] == "O" or bool(tag[1])) for tag in parsed]
    return _compute_mean(is_entity) > 0.5


def _is_sentence_id(cells: Column, sentences: Sequence[Sequence[list[str]]]) -> bool:
    """Whether column 0 is constant within sentences, unlike words and word indices."""
    repeats = [a[0] == b[0] for sentence in sentences for a, b in pairwise(sentence)]
    return _compute_mean(repeats) > 0.5 and any(map(str.isdigit, cells[0]))


def _are_word_indices(cells: Column) -> bool:
    cells = tuple(cell for cell in cells if not NON_WORD_ID.fullmatch(cell))
    numbers = [int(cell) if _NUMBER.fullmatch(cell) else -2 for cell in cells]
    return _compute_mean([number in (0, 1, previous + 1) for previous, number in pairwise([-9, *numbers])]) > 0.5


def _compute_mean(flags: list[bool]) -> float:
    return sum(flags) / (len(flags) or 1)
