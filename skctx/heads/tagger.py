"""SequenceTagger: a tag per word, from a BiLSTM or a linear model, with a CRF."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from skctx._utils.validation import check_choice, check_number
from skctx.heads.base import Head


@dataclass(eq=False, repr=False, kw_only=True)
class SequenceTagger(Head):
    """A tag for every word, from the words' vectors.

    X is a `TokenVectorizer`'s output: an array of shape (n_words, dim) per sentence, or (n_words, n_layers, dim), in
    which case the mix of layers is learned too. y has a list of tags per sentence.

    Parameters
    ----------
    hidden_size : int, default=128
        Of each direction of the BiLSTM. 0 gives a linear model.
    projection_size : int or "auto", default="auto"
        Of a GELU layer before the BiLSTM, which the output layer reads too. ``"auto"`` is three times `hidden_size`.
        0 gives none, and a linear model never has one.
    crf : bool, default=True
        Score whole sequences. If the training tags follow IOB1, BIO, BIOES or BILOU, every prediction does too.
    dropout : float, default=0.2
        On the input, and after the projection and the BiLSTM.
    class_weight : "balanced" or dict, optional
        The weight of each tag's words. A dict's keys are tags, or entity types such as ``"PER"``.
    batch_size : int or "auto", default="auto"
        Rows per update. ``"auto"`` is 32, or fewer for long rows, so that a batch has about 768 words.
    penalty, epochs, learning_rate, weight_decay, early_stopping, validation_fraction, warm_start, \
random_state, device, verbose
        As for `LayerMixer`.

    Attributes
    ----------
    classes_, history_, weights_, gamma_, scales_
        As for `LayerMixer`.

    Examples
    --------
    >>> import numpy as np
    >>> from skctx import SequenceTagger
    >>> X = [np.eye(3), np.eye(3)[[2, 0]]]
    >>> tagger = SequenceTagger(random_state=0).fit(X, [["B-PER", "I-PER", "O"], ["O", "B-PER"]])
    >>> tagger.predict(X)[1]
    ['O', 'B-PER']
    """

    task = "tagging"

    hidden_size: int = 128
    projection_size: int | str = "auto"
    crf: bool = True
    dropout: float = 0.2
    class_weight: Any = None
    learning_rate: float = 0.002
    batch_size: int | str = "auto"

    def predict_proba(self, X: Any) -> np.ndarray:
        """A 1-D object array of (n_words, n_classes) arrays. Under the CRF they sum over every valid sequence."""
        return self._predict(X, "compute_probabilities")

    def _get_architecture(self) -> dict[str, Any]:
        check_number("hidden_size", self.hidden_size, 0, integer=True)
        size = 3 * self.hidden_size if self.projection_size == "auto" else self.projection_size
        check_number("projection_size", size, 0, integer=True)
        check_choice("crf", self.crf, (True, False))
        projection_size = int(size) if self.hidden_size else 0
        return {"hidden_size": int(self.hidden_size), "crf": bool(self.crf), "projection_size": projection_size}
