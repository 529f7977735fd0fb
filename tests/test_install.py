"""Installation from a wheel or a git URL, outside the checkout."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from uv import find_uv_bin

pytestmark = pytest.mark.hub
CHECKOUT = Path(__file__).parents[1]


def run_command(*command, cwd):
    result = subprocess.run([str(part) for part in command], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(("source", "version"), [("wheel", "3.15"), ("git", "3.14")])
def test_the_readme_example_runs_once_installed(tmp_path, elmo, source, version):
    clone, uv = tmp_path / "clone", find_uv_bin()
    shutil.copytree(CHECKOUT, clone, ignore=shutil.ignore_patterns(".*", "__pycache__", "build"))
    if source == "wheel":
        run_command(uv, "build", cwd=clone)
        url = next(clone.glob("dist/*.whl")).as_uri()
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m test"):
            run_command("git", *command.split(), cwd=clone)
        url = f"git+{clone.as_uri()}"
    run_command(uv, "venv", "--python", version, "environment", cwd=tmp_path)
    run_command(uv, "pip", "install", "--python", "environment", f"skctx[plot] @ {url}", cwd=tmp_path)

    example = "".join(re.findall(r"```python\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.DOTALL))
    report = f"""
import skctx
try:
    elmo = skctx.ContextualVectorizer({elmo!r}).transform(["a"]).shape
except ImportError as error:
    elmo = error
print(search.best_score_, skctx.__file__, elmo, sep="\\n")
"""
    output = run_command(tmp_path / "environment/bin/python", "-c", example + report, cwd=tmp_path)
    shutil.rmtree(tmp_path / "environment")
    score, location, elmo_result = output.splitlines()[-3:]
    assert Path(location).is_relative_to(tmp_path / "environment")
    assert float(score) > 0.85
    assert ("pip install h5py" if version == "3.15" else "(1, 16)") in elmo_result
