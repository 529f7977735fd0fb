import numpy as np
import pytest

from skctx import BertFineTuneTagger, SequenceTagger
from skctx.training.updater import Updater


@pytest.mark.parametrize("is_frozen", [True, False])
@pytest.mark.parametrize(
    ("word_count", "options", "expected"),
    [(2, {}, [32, 32]), (24, {}, [32, 32]), (48, {}, [16] * 4), (48, {"batch_size": 32}, [32, 32])],
)
def test_tagger_takes_fewer_long_rows_per_update(models, monkeypatch, is_frozen, word_count, options, expected):
    row_counts = []
    monkeypatch.setattr(Updater, "run_step", lambda self, loss, parts, step: row_counts.append(sum(map(len, parts))))
    y = [["B-X", "O"] * (word_count // 2)] * 64
    if is_frozen:
        SequenceTagger(epochs=1, **options).fit([np.ones((word_count, 3))] * 64, y)
    else:
        BertFineTuneTagger(str(models / "bert"), epochs=1, probe=False, **options).fit([["a"] * word_count] * 64, y)
    assert row_counts == expected


def test_auto_epochs_count_the_updates_of_the_auto_batch_size():
    """A row of 768 words is a batch, so 10 rows reach 300 updates in 30 epochs."""
    tagger = SequenceTagger(hidden_size=0, crf=False).fit([np.ones((768, 2))] * 10, [["B-X", "O"] * 384] * 10)
    assert len(tagger.history_) == 30


def test_unknown_batch_size_is_refused():
    with pytest.raises(ValueError, match="batch_size"):
        SequenceTagger(batch_size="large").fit([np.ones((2, 2))], [["B-X", "O"]])
