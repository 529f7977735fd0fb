"""The task whose target is a tag per word."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from skctx._utils.ragged import compute_lengths, split_rows, to_object_array
from skctx._utils.validation import check_number
from skctx.metrics import tagging_score
from skctx.tasks import crf, targets
from skctx.tasks.classification import LabelTask
from skctx.text.tags import detect_scheme, get_allowed_transitions, parse_tag, read_tag_lists

_FORCED_LOGIT = 1e4  # above any model's logits, and far below the penalty of a forbidden transition


class TagPosterior(NamedTuple):
    """A sentence's predicted tags, and the distribution of its tag sequences.

    Without `transitions` the words are independent. Otherwise they form a Markov chain:
    p(word t has tag b | word t - 1 has tag a) = softmax_b(transitions[a, b] + backward_scores[t, b]).
    """

    tags: list[Any]
    marginals: np.ndarray | None  # (word_count, class_count); None if the tagger has no probabilities
    backward_scores: np.ndarray | None = None  # (word_count, class_count)
    transitions: np.ndarray | None = None  # (class_count, class_count)


@dataclass(frozen=True)
class Tagging(LabelTask):
    name = "tagging"
    has_target_per_unit = True
    scheme: str | None = None  # that the training tags follow, such as "BIO"
    tag_weights: np.ndarray | None = None  # (class_count,) in float32, with a mean of 1 over the training words

    @classmethod
    def read_targets(cls, y: Any, rows: Sequence[Any], name: str) -> np.ndarray:
        return to_object_array(read_tag_lists(y, name, [len(row) for row in rows]))

    @classmethod
    def from_targets(cls, y: Any) -> "Tagging":
        return cls(targets.find_classes(targets.flatten_tags(y)), detect_scheme(y))

    def update(self, y: Any) -> "Tagging":
        """A few rows may fit several schemes, so they only replace a known scheme that they contradict."""
        return replace(self, scheme=self.scheme and detect_scheme(y, preferred=self.scheme))

    def encode(self, y: Any, name: str) -> np.ndarray:
        return split_rows(targets.find_class_indices(self.classes, targets.flatten_tags(y), name), list(map(len, y)))

    def weight_units(self, class_weight: Any, y: np.ndarray, weights: np.ndarray) -> "Tagging":
        if class_weight is None:
            return replace(self, tag_weights=None)
        class_indices, word_weights = np.concatenate(self.encode(y, "y")), weights.repeat(compute_lengths(y))
        totals = np.bincount(class_indices, word_weights, self.output_count)
        factors = compute_tag_weights(class_weight, self.classes, totals)
        return replace(self, tag_weights=(factors * totals.sum() / (factors @ totals)).astype(np.float32))

    def get_output_weights(self) -> np.ndarray | None:
        return self.tag_weights

    def apply_class_weight(self, class_weight: Any, y: Any, encoded: Any, weights: np.ndarray) -> tuple[Any, Any]:
        return encoded, weights  # see weight_units

    def decode(self, logits: np.ndarray, unit_counts: np.ndarray, *, in_scheme: bool = False) -> np.ndarray:
        """Each word's best tag, or with `in_scheme` the most probable sequence that follows `scheme`.

        A truncated word, whose logits are all 0, gets the tag "O".
        """
        tags = self.classes.tolist()
        outside_index = next((i for i, tag in enumerate(tags) if parse_tag(tag) == ("O", "")), 0)
        logits = logits.copy()
        logits[~logits.any(1), outside_index] = _FORCED_LOGIT
        if not (in_scheme and self.scheme):
            return self.get_tag_lists(logits.argmax(1), unit_counts)
        allowed = get_allowed_transitions(self.scheme, tags)
        return self.get_tag_lists(crf.decode_allowed(logits, unit_counts, allowed), unit_counts)

    def get_tag_lists(self, class_indices: np.ndarray, unit_counts: np.ndarray) -> np.ndarray:
        return to_object_array(tags.tolist() for tags in split_rows(self.classes[class_indices], unit_counts))

    def compute_probabilities(self, logits: np.ndarray, unit_counts: np.ndarray) -> np.ndarray:
        return split_rows(softmax(logits, axis=1), unit_counts)

    def compute_posteriors(self, logits: np.ndarray, unit_counts: np.ndarray, *, in_scheme: bool = False) -> np.ndarray:
        """A TagPosterior per row."""
        tags = self.decode(logits, unit_counts, in_scheme=in_scheme)
        marginals = self.compute_probabilities(logits, unit_counts)
        return to_object_array(map(TagPosterior, tags, marginals))

    def score(self, y: Any, predicted: np.ndarray, sample_weight: Any = None) -> float:
        return tagging_score(y, predicted, sample_weight=sample_weight, tags=self.classes.tolist())


def resolve_tag_weights(class_weight: Any, classes: np.ndarray) -> Any:
    """`class_weight`, with a dict's entity types replaced by their tags. A tag's own entry precedes its type's."""
    targets.check_class_weight(class_weight)
    if not isinstance(class_weight, dict):
        return class_weight
    types = {tag: (parse_tag(tag) or ("", ""))[1] or tag for tag in classes.tolist()}
    for key, value in class_weight.items():
        if key not in types and key not in types.values():
            raise ValueError(f"class_weight has the key {key!r}, but no such tag or type is in {list(types)!r:.200}.")
        check_number(f"class_weight[{key!r}]", value, 0, 1e30)
    return {tag: class_weight.get(tag, class_weight.get(entity_type, 1.0)) for tag, entity_type in types.items()}


def compute_tag_weights(class_weight: Any, classes: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """The factor of each of `classes`, whose words have the summed weights `totals`. It is 1 for an absent class."""
    weighted = targets.apply_class_weight(resolve_tag_weights(class_weight, classes), classes, totals)
    if not weighted.any():
        raise ValueError(f"class_weight={class_weight!r} is 0 for all training words. Give a tag a positive weight.")
    return np.divide(weighted, totals, out=np.ones(len(classes)), where=totals > 0)
