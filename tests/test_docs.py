"""Every code block of the manual and every docstring's example runs."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest

import skctx

pytestmark = pytest.mark.hub
BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [page for page in sorted((Path(__file__).parents[1] / "docs").glob("*.md")) if BLOCK.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(BLOCK.findall(page.read_text())), page.name, "exec"), {})


def test_docstrings():
    modules = [
        importlib.import_module(module_info.name) for module_info in pkgutil.walk_packages(skctx.__path__, "skctx.")
    ]
    results = [doctest.testmod(module, optionflags=doctest.NORMALIZE_WHITESPACE) for module in modules]
    assert sum(result.attempted for result in results) > 20
    assert not any(result.failed for result in results)
