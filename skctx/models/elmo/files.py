"""Locating and downloading ELMo's options and weights files."""

import json
from pathlib import Path
from types import ModuleType

from skctx._utils.download import download_file, get_data_directory

URL = "https://s3-us-west-2.amazonaws.com/allennlp/models/elmo"
RELEASES = {
    "elmo-small": "2x1024_128_2048cnn_1xhighway",
    "elmo-medium": "2x2048_256_2048cnn_1xhighway",
    "elmo-original": "2x4096_512_2048cnn_2xhighway",
    "elmo-5.5B": "2x4096_512_2048cnn_2xhighway_5.5B",
}


def import_h5py() -> ModuleType:
    """h5py is a dependency only on the Python versions that it has a build for."""
    try:
        import h5py
    except ImportError as error:
        raise ImportError(
            "ELMo's HDF5 weights need h5py. Run `pip install h5py`. If h5py has no build for "
            "this version of Python, use Python 3.14."
        ) from error
    return h5py


def find_files(directory: Path) -> tuple[str, ...]:
    """The options and weights file names, or () unless there is exactly one of each."""
    files = []
    for role, suffixes in (("options", (".json",)), ("weights", (".hdf5", ".h5"))):
        names = [path.name for path in directory.glob("[!.]*") if path.suffix in suffixes]
        names = [name for name in names if role in name] or names
        if len(names) != 1:
            return ()
        files += names
    return tuple(files)


def fetch_release(name: str) -> Path:
    """The directory of a release, downloaded once."""
    h5py = import_h5py()
    release, directory = RELEASES[name], get_data_directory() / name
    for suffix, is_valid in (("options.json", _is_json), ("weights.hdf5", h5py.is_hdf5)):
        file = f"elmo_{release}_{suffix}"
        download_file(f"{URL}/{release}/{file}", directory / file, is_valid)
    return directory


def _is_json(path: Path) -> bool:
    try:
        return isinstance(json.loads(path.read_bytes()), dict)
    except ValueError:
        return False
