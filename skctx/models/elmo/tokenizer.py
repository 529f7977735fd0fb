"""ELMo's tokenizer. A token is a word's spelling, as a byte string of fixed width."""

from collections.abc import Sequence

import numpy as np

from skctx._utils.ragged import Ragged
from skctx.text.batch import Template
from skctx.text.segmentation import find_words

# ELMo's special characters are 256 to 260. In a token they are these bytes, which UTF-8 never contains.
_SENTENCE_START, _SENTENCE_END, _WORD_START, _WORD_END, _PADDING = (bytes([code]) for code in range(0xF8, 0xFD))
_SPECIAL_ID_OFFSET = 256 - ord(_SENTENCE_START)
PADDING_ID = ord(_PADDING) + _SPECIAL_ID_OFFSET


class WordTokenizer:
    mask_id = space_id = None

    def __init__(self, word_length: int) -> None:
        self._word_length, self.unknown_id = word_length, _spell_word(b"", word_length)
        start, end = ([_spell_word(marker, word_length)] for marker in (_SENTENCE_START, _SENTENCE_END))
        self.single = Template((start, end), is_pooled=False)
        self.pair = Template((start, [], end), is_pooled=False)

    def encode(self, texts: Sequence[str]) -> Ragged:
        return self.encode_with_offsets(texts)[0]

    def encode_words(self, words: Sequence[str]) -> Ragged:
        spellings = [_spell_word(word.encode("utf-8", "ignore"), self._word_length) for word in words]
        return Ragged(np.array(spellings, dtype=f"S{self._word_length}"), np.arange(len(words) + 1))

    def encode_with_offsets(self, texts: Sequence[str]) -> tuple[Ragged, Ragged]:
        sentences = [find_words(text, "spaced") for text in texts]
        spellings = self.encode_words([word.text for words in sentences for word in words]).values
        offsets = np.array([word[1:] for words in sentences for word in words], dtype=np.int64).reshape(-1, 2)
        tokens = Ragged.from_lengths(spellings, list(map(len, sentences)))
        return tokens, Ragged(offsets, tokens.offsets)


def _spell_word(word: bytes, word_length: int) -> bytes:
    return (_WORD_START + word[: word_length - 2] + _WORD_END).ljust(word_length, _PADDING)


def to_character_ids(spellings: np.ndarray) -> np.ndarray:
    """(words,) tokens -> (words, word_length) indices into the character embedding."""
    codes = spellings.view(np.uint8).reshape(len(spellings), -1).astype(np.int64)
    return np.where(codes >= ord(_SENTENCE_START), codes + _SPECIAL_ID_OFFSET, codes)
