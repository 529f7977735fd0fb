"""A small bundled data set for offline examples."""

from importlib import resources

import pandas as pd


def load_sample() -> pd.DataFrame:
    """Review sentences about films, books, food, travel and products, half of them positive.

    They are model-written and model-labelled: for examples, not benchmarks.

    Returns
    -------
    DataFrame with the columns ``text`` and ``label`` (``"negative"`` or ``"positive"``).

    Examples
    --------
    >>> from skctx.datasets import load_sample
    >>> load_sample().shape
    (320, 2)
    """
    with (resources.files(__package__) / "sample.tsv").open("rb") as file:
        return pd.read_csv(file, sep="\t")
