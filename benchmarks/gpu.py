"""the GPU's parity tests, and then each of its speed-ups, offline and on random weights"""

import copy
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import encode, layer_search, trainer
from benchmarks.harness import select_parts

TEST_DIRECTORIES = ["tests/engine", "tests/training"]


def run_parity_tests(options):
    command = [sys.executable, "-m", "pytest", "-q", "-n", str(min(8, os.cpu_count())), "-m", "gpu and not hub"]
    if subprocess.run([*command, "--tb=short", *TEST_DIRECTORIES], cwd=Path(__file__).parents[1]).returncode:
        raise SystemExit("The parity tests failed, so the times would mean nothing.")


# name -> (function, the options that keep the whole within ten minutes)
PARTS = {
    "tests": (run_parity_tests, {}),
    "encode": (encode.main, {}),
    "trainer": (trainer.main, {"repeats": 2}),
    "search": (layer_search.main, {"repeats": 1, "only": ["sst"]}),
}


def main(options):
    device = "cuda" if options.device == "cpu" else options.device
    for name in select_parts(PARTS, options):
        function, changes = PARTS[name]
        part_options, started = copy.copy(options), time.perf_counter()
        vars(part_options).update({"device": device, "random_weights": True, "only": None} | changes)
        function(part_options)
        print(f"({name}: {time.perf_counter() - started:.0f} s)\n", flush=True)
