"""What the benchmarks share: selecting parts, timing and reporting."""

import os
import platform
import shutil
import time
from importlib.metadata import version

import numpy as np
import torch

from skctx._utils.temporary import get_temporary_cache_directory


def name_parts(*functions):
    """Each function by its name without the leading verb."""
    return {function.__name__.partition("_")[2]: function for function in functions}


def select_parts(parts, options):
    """The entries of the dict `parts` that --only names, or all."""
    if unknown_names := set(options.only or ()) - set(parts):
        raise SystemExit(f"--only has {sorted(unknown_names)}, but the parts are {list(parts)}.")
    return {name: parts[name] for name in options.only or parts}


def report_parts(parts, options, *arguments):
    """Print the result and the seconds of each selected part, which is called with `arguments`."""
    for name, run in select_parts(parts, options).items():
        start_time = time.perf_counter()
        result = run(*arguments)
        print(f"{name}: {result} ({time.perf_counter() - start_time:.0f} s)", flush=True)


def get_fit_settings(options):
    """The parameters of a fine-tuner that the command line sets."""
    return {"random_state": 0} | {name: vars(options)[name] for name in ("device", "precision", "checkpoint_directory")}


def time_implementations(implementations, repeats):
    """Each implementation's seconds per round, and its last result. Interleaving spreads machine load over all."""
    seconds, results = {name: [] for name in implementations}, {}
    for round_ in range(repeats):
        for name in list(implementations)[:: -1 if round_ % 2 else 1]:
            started = time.perf_counter()
            results[name] = implementations[name]()
            seconds[name].append(time.perf_counter() - started)
    return {name: np.array(times) for name, times in seconds.items()}, results


def format_ratio(numerators, denominators):
    """The median ratio of paired rounds, with its range."""
    ratios = numerators / denominators
    return f"{np.median(ratios):.2f}x ({ratios.min():.2f} to {ratios.max():.2f})"


def clear_default_cache():
    if directory := get_temporary_cache_directory(create=False):
        shutil.rmtree(directory)


def check_agreement(actual, expected, tolerance=1e-4):
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    if not error <= tolerance:
        raise SystemExit(f"The outputs differ by {error:.1e} of their scale, so their times cannot be compared.")


def describe_machine(device):
    hardware = f"{os.cpu_count()} cores, {platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    if device.startswith("cuda"):
        hardware += f", {torch.cuda.get_device_name(device)}"
    return f"{hardware}; " + ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "scikit-learn"))


def report_over_seeds(name, run, options):
    """Print the mean and range of each score from run(seed)."""
    started = time.perf_counter()
    runs = [run(seed) for seed in range(options.repeats)]
    columns = {score: [scores[score] for scores in runs] for score in runs[0]}
    summary = ", ".join(f"{k} {np.mean(v):.3f} ({min(v):.3f} to {max(v):.3f})" for k, v in columns.items())
    print(f"{name}: {summary}; {(time.perf_counter() - started) / len(runs):.0f} s each", flush=True)
