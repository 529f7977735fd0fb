"""Scores of a text against its best-matching reference."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from sklearn.metrics import make_scorer

from skctx.text.answers import read_answers
from skctx.text.inputs import check_text, read_rows
from skctx.text.segmentation import extract_terms, has_unspaced_script

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")


def exact_match_score(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> float:
    """SQuAD's exact match rate, which ignores case, punctuation and English articles.

    `y_true` holds answers in any form that `BertFineTuneReader` takes, and `y_pred` holds strings.
    """
    return _average_max_score(lambda a, b: a == b, _tokenize_squad, y_true, y_pred, sample_weight)


def answer_f1_score(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> float:
    """SQuAD's F1: the overlap in words with the best acceptable answer. "No answer" matches only itself.

    In a script without spaces, each grapheme counts as a word.

    Examples
    --------
    >>> answer_f1_score([["the old mill", "a barn"], ""], ["Old mill, Dorset", ""])
    0.9
    """

    def compute_f1(true: list[str], predicted: list[str]) -> float:
        shared = (Counter(true) & Counter(predicted)).total()
        return 2 * shared / (len(true) + len(predicted)) if true or predicted else 1.0

    return _average_max_score(compute_f1, _tokenize_squad, y_true, y_pred, sample_weight)


exact_match_scorer = make_scorer(exact_match_score)
answer_f1_scorer = make_scorer(answer_f1_score)


def rouge_score(y_true: Any, y_pred: Any, *, kind: str = "rougeL", sample_weight: Any = None) -> float:
    """The mean F-measure of ROUGE against each row's best reference, from the rouge-score library.

    `kind` is ``"rougeL"``, ``"rouge1"``, ``"rouge2"`` and so on. Words are not stemmed, and every script counts.
    """
    try:
        from rouge_score.rouge_scorer import RougeScorer
    except ImportError as error:
        raise ImportError("ROUGE needs the rouge-score library. Install skctx with its [rouge] extra.") from error
    scorer = RougeScorer([kind], tokenizer=SimpleNamespace(tokenize=extract_terms))
    return _average_max_score(lambda a, b: scorer.score(a, b)[kind].fmeasure, str, y_true, y_pred, sample_weight)


def _tokenize_squad(text: str) -> list[str]:
    """SQuAD's normalization, extended only for characters that English does not use."""
    text = text.lower().translate(_NO_PUNCTUATION)
    if not text.isascii():
        text = "".join(" " if _is_non_latin_punctuation(c) else c for c in unicodedata.normalize("NFC", text))
    words = _ARTICLE.sub(" ", text).split()
    return [term for word in words for term in (extract_terms(word) if has_unspaced_script(word) else [word])]


def _is_non_latin_punctuation(character: str) -> bool:
    """Excludes the Latin-1 and General Punctuation blocks, whose dashes and quotes SQuAD keeps."""
    code = ord(character)
    return code > 0xFF and code not in range(0x2000, 0x2070) and unicodedata.category(character).startswith("P")


def _average_max_score(
    compare: Callable[[Any, Any], float], tokenize: Callable[[str], Any], y_true: Any, y_pred: Any, sample_weight: Any
) -> float:
    predicted = [tokenize(check_text(text, f"y_pred[{i}]")) for i, text in enumerate(read_rows(y_pred))]
    if not predicted:
        raise ValueError("y_pred has no rows to score.")
    scores = []
    for answers, prediction in zip(read_answers(y_true, len(predicted), "y_true"), predicted, strict=True):
        references = [reference for answer in answers if (reference := tokenize(answer.text))] or [tokenize("")]
        scores.append(max(compare(reference, prediction) for reference in references))
    return float(np.average(scores, weights=sample_weight))
