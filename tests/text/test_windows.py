import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skctx import ContextualVectorizer
from skctx._utils.ragged import Ragged
from skctx.models.checkpoint import resolve_checkpoint
from skctx.models.spec import read_spec
from skctx.text.batch import Template
from skctx.text.windows import LengthRule, build_text_windows
from tests import oracle
from tests.tiny import POSITIONS, WORDS

ALL_FEATURES = {"layers": "all", "combine": "stack", "pooling": "mean+max+cls+last"}


class WhitespaceTokenizer:
    single = Template((["<"], [">"]))
    pair = Template((["<"], ["|"], [">"]))
    unknown_id = "?"

    def encode(self, texts):
        return Ragged.from_rows([text.split() for text in texts], object)


def list_windows(*args):
    return [window.tolist() for window in build_text_windows(WhitespaceTokenizer(), *args).tokens]


def generate_tokens(letter, n):
    return [f"{letter}{i}" for i in range(n)]


@given(st.integers(0, 200), st.integers(4, 40))
def test_windows_contain_each_token_once_and_repeat_the_prefix(n, max_length):
    windows = list_windows([" ".join(generate_tokens("a", n))], LengthRule(max_length), "query ")
    assert [token for window in windows for token in window[2:-1]] == generate_tokens("a", n)
    assert all(len(window) <= max_length and window[:2] == ["<", "query"] for window in windows)
    assert len(windows) == max(1, -(-n // (max_length - 3)))


@given(st.integers(0, 120), st.integers(0, 120), st.integers(5, 40))
def test_pair_windows_cover_both_texts_with_linear_window_count(n, m, max_length):
    a, b = generate_tokens("a", n), generate_tokens("b", m)
    windows = list_windows([(" ".join(a), " ".join(b))], LengthRule(max_length))
    assert {token for window in windows for token in window} == {*a, *b, "<", "|", ">"}
    assert all(len(window) <= max_length for window in windows)
    assert len(windows) <= 1 + max(n, m) / ((max_length - 3) // 2)
    if min(n, m) <= (max_length - 3) // 2:
        assert all(set(min(a, b, key=len)) <= set(window) for window in windows)


def test_windows_merge_by_token_count(bert):
    words = [word for word in WORDS if len(word) > 1][:20]
    parts = oracle.compute_pooled(bert, [" ".join(words[a:b]) for a, b in [(0, 6), (6, 13), (13, 20)]])
    expected = np.average(parts, axis=0, weights=[8, 9, 9])
    expected[:, 16:32] = parts[:, :, 16:32].max(0)
    actual = ContextualVectorizer(bert, max_length=10, **ALL_FEATURES).transform(["short", " ".join(words)])
    oracle.assert_close(actual[1:], expected[None].astype(np.float32))


@pytest.mark.parametrize("lengths", [(30,), (30, 3), (3, 30), (30, 20), (20, 30), (20, 20)])
def test_truncation_equals_transformers(bert, lengths):
    row = tuple(" ".join(WORDS[n : 2 * n]) for n in lengths)
    pairs, X = ("joint", [row]) if len(row) == 2 else (None, list(row))
    actual = ContextualVectorizer(bert, max_length=16, long_text="truncate", pairs=pairs, **ALL_FEATURES).transform(X)
    oracle.assert_close(actual, oracle.compute_pooled(bert, X, truncation=True, max_length=16))


@pytest.mark.parametrize("pairs", [None, "joint", "separate"])
def test_long_text_error_names_the_row(bert, pairs):
    X = ["a", "a", "b", "the " * 100]
    with pytest.raises(ValueError, match=r"X\[3\] has 10\d tokens, and max_length is 64"):
        ContextualVectorizer(bert, long_text="error", pairs=pairs).fit_transform([("a", x) for x in X] if pairs else X)


def test_the_ending_of_a_long_text_can_be_learned(bert):
    body = " ".join(np.random.default_rng(0).choice(WORDS[:30], 3000))
    X = [f"{body} {filler}. It was {verdict}." for filler in WORDS[:10] for verdict in ("good", "nothing")]
    y = [0, 1] * 10
    model = make_pipeline(ContextualVectorizer(bert, layers=0), StandardScaler(), LogisticRegression())
    assert model.fit(X[:14], y[:14]).score(X[14:], y[14:]) == 1


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "mpnet", "gpt2", "bart"])
def test_position_limit_is_used_when_the_tokenizer_declares_none(tiny, family):
    assert oracle.load_model(tiny(family))[0].model_max_length > 1e20
    assert read_spec(resolve_checkpoint(tiny(family))).max_length == POSITIONS
    X = [" ".join(["the"] * n) for n in range(POSITIONS - 4, POSITIONS + 3)]
    assert np.isfinite(ContextualVectorizer(tiny(family)).transform(X)).all()
    with pytest.raises(ValueError, match=f"more than the {POSITIONS} tokens"):
        ContextualVectorizer(tiny(family), max_length=POSITIONS + 1).fit()


def test_max_length_defaults_to_512_without_a_position_limit(tiny):
    assert read_spec(resolve_checkpoint(tiny("xlnet"))).max_length == 512


@pytest.mark.hub
def test_real_roberta_around_its_limit():
    name = "FacebookAI/roberta-base"
    X = [" the" * (n - 2) for n in (512, 513, 514)]
    actual = ContextualVectorizer(name, layers=1).transform(X)
    oracle.assert_close(actual[0], oracle.compute_hidden_states(name, X[0])[1].mean(0))
    oracle.assert_close(actual[2], oracle.compute_hidden_states(name, " the" * 256)[1].mean(0))
    assert np.isfinite(actual).all()


def test_max_length_without_capacity_for_text_raises(bert):
    with pytest.raises(ValueError, match="at least 3"):
        ContextualVectorizer(bert, max_length=2).transform(["the film"])
