import pytest
import transformers as tf

from tests.tiny import build_checkpoint
from tests.training.cases import NO_DROPOUT


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A directory of models with dropout, and of the same without it under no_dropout/."""
    directory = tmp_path_factory.mktemp("models")
    for family, auto in (("bert", tf.AutoModelForPreTraining), ("bart", tf.AutoModelForSeq2SeqLM)):
        build_checkpoint(family, directory / family, auto=auto)
        build_checkpoint(family, directory / "no_dropout" / family, auto=auto, **NO_DROPOUT[family])
    return directory
