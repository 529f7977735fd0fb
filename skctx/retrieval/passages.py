"""Splitting documents into passages."""

import re
import string
from collections.abc import Iterator

from skctx.text.segmentation import find_word_spans

_PARAGRAPH_BREAK = re.compile(r"\n[^\S\n]*\n")
_SPACES = " \t\r\n"
# Maps an ASCII letter to "a", white space to " ", and any other byte to "?".
_CHARACTER_CLASSES = bytes(
    ord("a" if c in string.ascii_letters else " " if c in _SPACES else "?") for c in map(chr, range(256))
)


def split_passages(text: str, size: int) -> Iterator[tuple[int, int]]:
    """The (start, end) in characters of each passage. A paragraph of over `size` words gives overlapping ones."""
    bounds = [0, *(match.end() for match in _PARAGRAPH_BREAK.finditer(text))]
    for start, end in zip(bounds, [*bounds[1:], len(text)], strict=True):
        paragraph = text[start:end]
        if _is_single_passage(stripped := paragraph.strip(_SPACES), size):
            start += paragraph.index(stripped[0])
            yield start, start + len(stripped)
            continue
        words = find_word_spans(paragraph)
        for first in range(0, max(len(words) - size // 4, min(len(words), 1)), size - size // 4):
            yield start + words[first][0], start + words[min(first + size, len(words)) - 1][1]


def _is_single_passage(text: str, size: int) -> bool:
    """Whether `text` is certain to start and end with a word and to have at most `size`, without segmenting it.

    A text has no more words than it has runs of ASCII letters plus other characters that are not spaces.
    """
    if not (text and "!" <= text[0] <= "~" and "!" <= text[-1] <= "~"):
        return False
    classes = b" " + text.encode("ascii", "replace").translate(_CHARACTER_CLASSES)
    return classes.count(b" a") + classes.count(b"?a") + classes.count(b"?") <= size
