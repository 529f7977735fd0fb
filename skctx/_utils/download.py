"""Downloading a file once into the user's data directory."""

import os
from collections.abc import Callable
from pathlib import Path

from skctx._utils.paths import make_absolute
from skctx._utils.progress import get_bar_options

TIMEOUT = 30.0  # seconds without a byte
_LOCK_TIMEOUT = 3600.0  # seconds


def get_data_directory(directory: str | os.PathLike[str] | None = None) -> Path:
    """`directory`, else $SKCTX_HOME, else the platform's user data directory."""
    import platformdirs

    return make_absolute(directory or os.environ.get("SKCTX_HOME") or platformdirs.user_data_dir("skctx"))


def download_file(url: str, path: Path, is_valid: Callable[[Path], bool]) -> Path:
    """Fetch `url` unless `path` exists. `path` is created atomically, after validation."""
    if path.exists():
        return path
    import filelock
    import pooch
    from tqdm import tqdm  # a notebook widget would ignore the total that pooch sets

    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.part")  # a retry overwrites a killed download
    with filelock.FileLock(path.with_name(f"{path.name}.lock"), timeout=_LOCK_TIMEOUT):
        if path.exists():
            return path
        try:
            # pooch ignores a falsy bar, hence total=1. Its final reset() would draw the bar despite `delay`.
            with tqdm(total=1, desc=path.name, unit="B", unit_scale=True, **get_bar_options("auto")) as bar:
                bar.reset = bar.close  # type: ignore[method-assign, assignment]
                headers = {"Accept-Encoding": "identity"}  # so that Content-Length is the file size
                pooch.HTTPDownloader(bar, 2**16, timeout=TIMEOUT, headers=headers)(url, partial, None)
            if partial.stat().st_size < (bar.total or 0):  # urllib3 1.x accepts truncated responses
                raise OSError(f"received {partial.stat().st_size:,} of {bar.total:,} bytes")
            if not is_valid(partial):
                raise OSError("invalid file content")
            partial.replace(path)
        except (OSError, ValueError) as error:
            raise OSError(
                f"Could not download {url} ({error}). Try again, or download it yourself and save it as {path}."
            ) from None
        finally:
            partial.unlink(missing_ok=True)
    return path
