"""The CoNLL-2003 files that several benchmarks read."""

from skctx.datasets import load_conll


def load_conll2003(data, unit="sentence"):
    """The training and dev sets."""
    return [load_conll(data / "conll2003" / name, unit=unit) for name in ("eng.train", "eng.testa")]
