"""The Stanford Sentiment Treebank (Socher et al. 2013)."""

import os
import re
import zipfile
from pathlib import Path
from typing import Any

import pandas as pd

from skctx._utils.download import download_file, get_data_directory
from skctx._utils.validation import check_choice
from skctx.datasets.lines import build_line_error, read_numbered_lines
from skctx.text.inputs import MAX_CHARACTERS

URL = "https://nlp.stanford.edu/sentiment/trainDevTestTrees_PTB.zip"
MAX_DEPTH = 1000

_LABELS = {
    2: ("negative", "negative", None, "positive", "positive"),
    3: ("negative", "negative", "neutral", "positive", "positive"),
    5: ("very negative", "negative", "neutral", "positive", "very positive"),
}
_TOKEN = re.compile(r"[()]|[^() \t]+")  # a no-break space belongs to its word
_ESCAPES = {"-LRB-": "(", "-RRB-": ")", "\\/": "/", "\\*": "*"}
_ESCAPE = re.compile("|".join(map(re.escape, _ESCAPES)))


def load_sst(
    path: str | os.PathLike[str], split: str = "train", n_classes: int = 5, phrases: bool = False
) -> pd.DataFrame:
    """Read a split of the Stanford Sentiment Treebank.

    Parameters
    ----------
    path : path
        The directory that holds ``train.txt``, ``dev.txt`` and ``test.txt`` (or ``trees/`` with those), or Stanford's
        zip archive.
    split : {"train", "dev", "test"}, default="train"
    n_classes : {2, 3, 5}, default=5
        Five is ``"very negative"``, ``"negative"``, ``"neutral"``, ``"positive"`` and ``"very positive"``. Three
        drops the "very", and two also drops the neutral rows.
    phrases : bool, default=False
        Return every distinct labelled phrase, including the sentences. Phrases of one
        sentence overlap, so do not cross-validate over them.

    Returns
    -------
    DataFrame with the columns ``text`` (words joined by spaces, with brackets and slashes restored) and ``label``.
    """
    _check_arguments(split, n_classes)
    labels = _LABELS[n_classes]
    file = _find_file(Path(path).expanduser(), f"{split}.txt")
    rows = []
    for number, line in read_numbered_lines(file):
        if line.strip():
            try:
                words, nodes = _parse_tree(line)
            except ValueError as error:
                raise build_line_error(file, number, f"{error}. Expected one tree, as (3 (2 A) (4 gem))") from None
            for score, start, stop in nodes if phrases else nodes[-1:]:
                if labels[score]:
                    rows.append((" ".join(words[start:stop]), labels[score]))
    if not rows:
        raise ValueError(f"{file} holds no trees for {n_classes=}. If it is empty, download it again.")
    return pd.DataFrame(list(dict.fromkeys(rows)) if phrases else rows, columns=["text", "label"])


def fetch_sst(
    split: str = "train",
    n_classes: int = 5,
    phrases: bool = False,
    *,
    data_home: str | os.PathLike[str] | None = None,
) -> pd.DataFrame:
    """As `load_sst`, after downloading Stanford's archive once.

    It is cached in `data_home`, else in ``$SKCTX_HOME``, else in the user's data directory
    (``~/.local/share/skctx`` on Linux).
    """
    _check_arguments(split, n_classes)
    archive = download_file(URL, get_data_directory(data_home) / "sst" / URL.rpartition("/")[2], zipfile.is_zipfile)
    return load_sst(archive, split, n_classes, phrases)


def _check_arguments(split: str, n_classes: int) -> None:
    check_choice("split", split, ("train", "dev", "test"))
    check_choice("n_classes", n_classes, tuple(_LABELS))


def _find_file(path: Path, name: str) -> Any:
    root = zipfile.Path(path) if zipfile.is_zipfile(path) else path
    for file in (root / name, root / "trees" / name):
        if file.is_file():
            return file
    raise FileNotFoundError(f"{path} has no {name}. Pass the SST directory, or call fetch_sst.")


def _parse_tree(line: str) -> tuple[list[str], list[tuple[int, int, int]]]:
    """A tree's words, and each node's (score, start, stop) with the root last."""
    if len(line) > MAX_CHARACTERS:
        raise ValueError(f"more than {MAX_CHARACTERS:,} characters")
    words: list[str] = []
    nodes: list[tuple[int, int, int]] = []
    stack: list[tuple[int, int]] = []
    tokens = iter(_TOKEN.findall(line.strip()))
    for token in tokens:
        if not stack and (nodes or token != "("):
            raise ValueError(f"{token!r:.40} is outside the tree")
        if token == "(":
            if (score := next(tokens, "")) not in ("0", "1", "2", "3", "4"):
                raise ValueError(f"{score!r:.40} is not a score from 0 to 4")
            stack.append((int(score), len(words)))
            if len(stack) > MAX_DEPTH:
                raise ValueError(f"the tree has more than {MAX_DEPTH:,} levels")
        elif token == ")":
            if stack[-1][1] == len(words):
                raise ValueError("a node has no words")
            nodes.append((*stack.pop(), len(words)))
        else:
            words.append(_ESCAPE.sub(lambda match: _ESCAPES[match[0]], token))
    if stack:
        raise ValueError("a bracket is never closed")
    return words, nodes
