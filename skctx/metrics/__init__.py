"""Scores for tags, answers and generated texts, with scorers for scikit-learn's searches."""

from skctx.metrics.tagging import (
    entity_f1_score,
    entity_f1_scorer,
    entity_precision_score,
    entity_recall_score,
    entity_report,
    tagging_score,
)
from skctx.metrics.texts import answer_f1_score, answer_f1_scorer, exact_match_score, exact_match_scorer, rouge_score

__all__ = [
    "answer_f1_score",
    "answer_f1_scorer",
    "entity_f1_score",
    "entity_f1_scorer",
    "entity_precision_score",
    "entity_recall_score",
    "entity_report",
    "exact_match_score",
    "exact_match_scorer",
    "rouge_score",
    "tagging_score",
]
