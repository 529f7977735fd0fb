"""BERT-base on SST-2 for one epoch: the accuracy and the memory of full tuning, LoRA and gradient checkpointing"""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import skctx
from benchmarks.harness import select_parts
from benchmarks.models import BERT
from skctx.datasets import load_sst

VARIANTS = {"full": {}, "lora": {"lora_rank": 8}, "gradient_checkpointing": {"gradient_checkpointing": True}}


def read_megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def run_variant(name, data):
    """The memory is the peak resident size during fit, less the size before it. The accuracy is on the dev set."""
    train, dev = (load_sst(data / "sst", split, n_classes=2) for split in ("train", "dev"))
    model = skctx.BertFineTuneClassifier(BERT, epochs=1, early_stopping=False, random_state=0, device="cpu")
    initial_size, start_time = read_megabytes("VmRSS"), time.perf_counter()
    model.set_params(**VARIANTS[name]).fit(train["text"], train["label"])
    cost = f"{read_megabytes('VmHWM') - initial_size:,.0f} MB, {time.perf_counter() - start_time:.0f} s"
    return f"{name}: {cost}, accuracy {model.score(dev['text'], dev['label']):.3f}"


def main(options):
    for name in select_parts(VARIANTS, options):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            print(executor.submit(run_variant, name, options.data).result(), flush=True)
