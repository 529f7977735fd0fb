"""The temporary cache directory and worker processes, tested in subprocesses."""

import os
import tempfile

import pytest

from skctx._utils import temporary
from tests.helpers import run_python

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses fork, signals and file modes")


def list_temporary_directories(directory):
    return list(directory.glob("skctx-*"))


def test_workers_share_one_pass_and_the_parent_removes_the_directory(bert, tmp_path):
    code = """
        import sys
        from sklearn.dummy import DummyClassifier
        from sklearn.model_selection import GridSearchCV
        from sklearn.pipeline import Pipeline
        from skctx import ContextualVectorizer, datasets

        log = sys.argv[2]

        class LoggedVectorizer(ContextualVectorizer):
            def _transform(self, X, *, is_fitting):
                import pytest
                from tests.helpers import intercept_batches

                with pytest.MonkeyPatch.context() as patch, open(log, "a") as file:
                    intercept_batches(lambda batch, layers: file.write("." * len(batch)), patch.setattr)
                    return super()._transform(X, is_fitting=is_fitting)

        pipeline = Pipeline([("vec", LoggedVectorizer(sys.argv[1], long_text="truncate")), ("clf", DummyClassifier())])
        grid = {"vec__layers": [0, 1, 2, 3], "vec__pooling": ["mean", "cls"]}
        sample = datasets.load_sample()
        GridSearchCV(pipeline, grid, n_jobs=2, refit=False, error_score="raise").fit(sample["text"], sample["label"])
    """
    run_python(code, bert, tmp_path / "log", TMPDIR=str(tmp_path))
    assert 320 <= (tmp_path / "log").stat().st_size <= 1.5 * 320
    assert list_temporary_directories(tmp_path) == []


def test_forked_and_spawned_workers_after_the_parent_has_encoded(bert, tmp_path):
    code = """
        import multiprocessing, sys
        import numpy as np
        from skctx import ContextualVectorizer, datasets
        from skctx._utils.temporary import get_temporary_cache_directory

        texts = datasets.load_sample()["text"].tolist()
        vectorizer = ContextualVectorizer(sys.argv[1], device="cpu")
        expected = ContextualVectorizer(sys.argv[1], device="cpu", cache=False).fit_transform(texts)
        vectorizer.transform(texts)
        assert get_temporary_cache_directory(create=False) is None, "predicting alone writes nothing"
        with multiprocessing.get_context("fork").Pool(2) as pool:
            for rows in pool.map_async(vectorizer.fit_transform, [texts, texts]).get(60):
                np.testing.assert_allclose(rows, expected, atol=1e-4)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            directory = pool.apply(get_temporary_cache_directory, [False])
            pool.close()
            pool.join()
        assert directory == get_temporary_cache_directory(create=False)
        assert directory.stat().st_mode & 0o777 == 0o700 and list(directory.glob("*.segment"))
    """
    run_python(code, bert, TMPDIR=str(tmp_path))
    assert list_temporary_directories(tmp_path) == []


def test_stale_directory_is_removed_and_active_directory_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    active_directory = temporary.get_temporary_cache_directory(create=True)
    code = "import os, skctx._utils.temporary as p; p.get_temporary_cache_directory(True); os.kill(os.getpid(), 9)"
    run_python(code, check=False, TMPDIR=str(tmp_path))
    assert len(list_temporary_directories(tmp_path)) == 2
    run_python("import skctx", TMPDIR=str(tmp_path))
    assert list_temporary_directories(tmp_path) == [active_directory]


def test_a_directory_that_is_not_private_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    directory = temporary.get_temporary_cache_directory(create=True)
    directory.chmod(0o777)
    assert temporary.get_temporary_cache_directory(create=True) is None
    directory.chmod(0o700)
    directory.symlink_to(directory.rename(tmp_path / "elsewhere"))
    assert temporary.get_temporary_cache_directory(create=True) is None
