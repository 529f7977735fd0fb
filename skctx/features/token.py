"""TokenVectorizer: a vector for every word in its context."""

from dataclasses import dataclass
from typing import Any

from skctx._utils.validation import check_choice
from skctx.engine.extractors import WordExtractor
from skctx.features.base import Vectorizer
from skctx.features.outputs import Output, Settings, WordOutput
from skctx.text.inputs import read_sentences


@dataclass(eq=False, repr=False, kw_only=True)
class TokenVectorizer(Vectorizer):
    """A vector for every word of every sentence, from any layers of a pretrained encoder.

    X holds n sentences, each a list of words or a string for `split_words`. The output is a 1-D object array of n
    arrays of shape (n_words, n_features), or (n_words, n_layers, dim) when stacked. A word that the tokenizer erases
    is read as the unknown token, so it has its row too.

    Parameters
    ----------
    model : str or path, default="google-bert/bert-base-cased"
        As for `ContextualVectorizer`.
    subwords : {"first", "mean", "last", "keep"}, default="first"
        Which of a word's subwords give its vector. ``"keep"`` gives a row per subword.
    long_text : {"window", "truncate", "error"}, default="window"
        Windows overlap by half, and each word is read where it has most context. Under ``"truncate"`` the words past
        the first window get rows of zeros.
    layers, combine, max_length, handle_missing, precision, device, revision, cache, cache_size, verbose
        As for `ContextualVectorizer`.

    Examples
    --------
    >>> from skctx import TokenVectorizer
    >>> vec = TokenVectorizer("sentence-transformers/all-MiniLM-L6-v2")
    >>> [words.shape for words in vec.transform([["Ada", "Lovelace"], "She wrote it."])]
    [(2, 384), (4, 384)]
    """

    subwords: str = "first"

    def _read_rows(self, X: Any) -> list[Any]:
        return read_sentences(X, "spaced" if self._has_format1_features else "default")

    def _create_output(self, settings: Settings, rows: list[Any]) -> Output:
        check_choice("subwords", self.subwords, ("first", "mean", "last", "keep"))
        extractor = WordExtractor(settings.rule)
        return WordOutput(settings, extractor, extractor.all_parts, rows, subwords=self.subwords)
