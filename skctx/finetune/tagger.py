"""BertFineTuneTagger: a tag per word."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from skctx._utils.ragged import Ragged, compute_offsets, expand_ranges
from skctx.finetune import labels
from skctx.finetune.base import EPOCH_RULE, FineTuner
from skctx.finetune.examples import Examples
from skctx.finetune.network import Network
from skctx.finetune.onnx_export import OnnxExportMixin
from skctx.finetune.probe import ProbeMixin
from skctx.models.checkpoint import Checkpoint
from skctx.tasks.tagging import Tagging
from skctx.text.inputs import read_sentences
from skctx.text.windows import LengthRule
from skctx.text.word_windows import build_word_windows, tokenize_sentences


@dataclass(eq=False, repr=False)
class BertFineTuneTagger(ProbeMixin, OnnxExportMixin, FineTuner):
    """Fine-tune a pretrained model to tag every word, from the word's first subword.

    X holds n sentences, each a list of words or a string for `split_words`. y has a list of tags per sentence. Long
    sentences go through overlapping windows. Under ``long_text="truncate"``, the words past the first get ``"O"``.
    If the training tags follow IOB1, BIO, BIOES or BILOU, `predict` returns the most probable sequence that does too.

    The parameters and attributes are those of `BertFineTuneClassifier`, less `pooling` and `window_pooling`.
    ``epochs="auto"`` makes at least 250 updates from a probe too.

    Parameters
    ----------
    model : str, path or encoder_, default="google-bert/bert-base-cased"
    batch_size : int or "auto", default="auto"
        Rows per update. ``"auto"`` is 32, or fewer for long rows, so that a batch has about 768 words.
    class_weight : "balanced" or dict, optional
        The weight of each tag's words. A dict's keys are tags, or entity types such as ``"PER"``.
    """

    _task_class, _default_head_type = Tagging, "TokenClassification"
    _probe_epoch_rule = EPOCH_RULE  # its score keeps rising long after the probe

    model: Any = "google-bert/bert-base-cased"
    _: KW_ONLY
    batch_size: int | str = "auto"
    class_weight: Any = None

    def predict(self, X: Any) -> np.ndarray:
        """A 1-D object array that holds a list of tags per sentence."""
        return np.concatenate(self._map_logits(X, partial(self._get_task().decode, in_scheme=True)))

    def predict_proba(self, X: Any) -> np.ndarray:
        """A 1-D object array of (n_words, n_classes) arrays: each word's softmax, whatever the tagging scheme."""
        return self._predict(X, probabilities=True)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Entity F1 if the tags are BIO-style, and otherwise accuracy."""
        return self._get_task().score(y, self.predict(X), sample_weight)

    def _predict_posteriors(self, X: Any) -> np.ndarray:
        return np.concatenate(self._map_logits(X, partial(self._get_task().compute_posteriors, in_scheme=True)))

    def _decode(self, task: Tagging, logits: np.ndarray, examples: Examples) -> np.ndarray:
        return task.decode(logits, examples.unit_counts, in_scheme=True)

    def _read_rows(self, X: Any) -> list[Any]:
        return read_sentences(X, getattr(self, "_word_rules", "default"))  # a tagger of format 1 has its own rules

    def _read_declared_task(self, checkpoint: Checkpoint) -> Tagging:
        config = labels.read_head_config(checkpoint, self._default_head_type)
        return Tagging(labels.read_classes(config), config.get("skctx_scheme"))

    def _describe_task(self, task: Tagging) -> dict[str, Any]:
        return labels.describe_classes(task.classes) | {"skctx_scheme": task.scheme}

    def _build_examples(self, network: Network, rows: list[Any], rule: LengthRule) -> Examples:
        """A window predicts the words whose first subword counts in it."""
        tokens, words = sentences = tokenize_sentences(network.encoder.tokenizer, rows)
        windows = build_word_windows(network.encoder.tokenizer, sentences, rule)
        token_counts, leads = words.values.T
        first_tokens = compute_offsets(token_counts)[:-1] + leads  # of each word, among the tokens of all rows
        shifts = tokens.offsets[windows.row_indices] + windows.positions - windows.starts  # from window to all tokens
        first_words = first_tokens.searchsorted(windows.starts + shifts)
        word_counts = first_tokens.searchsorted(windows.stops + shifts) - first_words
        indices = first_tokens[expand_ranges(first_words, word_counts)] - shifts.repeat(word_counts)
        windows = replace(windows, row_indices=first_words, output_indices=Ragged.from_lengths(indices, word_counts))
        return Examples.from_unit_windows(windows.take(np.flatnonzero(word_counts)), words.lengths)
