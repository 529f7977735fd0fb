import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

from skctx import split_words
from skctx.text.segmentation import find_phrase


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("See https://a.org/x?y=1, or mail a.b@c.org.", "See https://a.org/x?y=1 , or mail a.b@c.org ."),
        ("O'Neill\u2019s U.S. trip... #fun", "O'Neill \u2019s U.S. trip ... #fun"),
        ("can't, 1,000.5 at 10:30", "ca n't , 1,000.5 at 10:30"),
        ("नमस्ते दुनिया", "नमस्ते दुनिया"),
        ("在Paris見", "在 Paris 見"),
        ("hi👩‍🔧🇫🇷\xa0cafe\u0301", "hi 👩‍🔧 🇫🇷 cafe\u0301"),
    ],
)
def test_split_words(text, words):
    assert split_words(text) == words.split(" ")


@given(st.text(st.sampled_from("an't s.-@#1,\n/:") | st.characters()))
def test_only_white_space_and_invisible_characters_are_dropped(text):
    words = split_words(text)
    assert all(words)
    invisible = regex.compile(r"[\s\x1c-\x1f\p{Cf}]")
    assert invisible.sub("", "".join(words)) == invisible.sub("", text)


def test_find_phrase_in_unspaced_script():
    assert list(find_phrase("我在银行工作", "银行")) == [(2, 4)]
