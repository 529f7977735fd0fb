import argparse
import importlib
import os
from pathlib import Path

import transformers

from benchmarks.harness import describe_machine

NAMES = [
    "encode",
    "cache",
    "overhead",
    "search",
    "layer_search",
    "scale",
    "estimators",
    "sst",
    "heads",
    "ner",
    "entities",
    "multilabel",
    "retrieval",
    "wic",
    "elmo",
    "crf",
    "trainer",
    "finetune",
    "papers",
    "few_labels",
    "probe",
    "learning_curve",
    "zero_shot",
    "lora",
    "windows",
    "answers",
    "language_model",
    "gpu",
]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Benchmark skctx against baselines.")
parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(NAMES)}; by default all but gpu")
parser.add_argument("--data", type=Path, default=os.environ.get("SKCTX_DATA"), help="default: $SKCTX_DATA")
parser.add_argument("--device", default="cpu")
parser.add_argument("--cache", default=True, help="feature cache directory of the quality benchmarks")
parser.add_argument("--checkpoint-directory", help="from which long fits resume")
parser.add_argument("--precision", default="auto", help="of the fine-tuners in finetune, papers and answers")
parser.add_argument("--only", nargs="+", help="parts of a benchmark that has several")
parser.add_argument("--random-weights", action="store_true", help="for the speed benchmarks, with no network")
parser.add_argument("--models", nargs="+", help="of encode and few_labels: hub names, or for encode qwen3")
parser.add_argument("--datasets", nargs="+", help="of few_labels")
parser.add_argument(
    "--split",
    choices=["dev", "test"],
    default="test",
    help="that few_labels, multilabel, language_model and SST-5 in papers score",
)
parser.add_argument("--n-jobs", nargs="*", type=int, default=[-1], help="of GridSearchCV, in layer_search")
parser.add_argument("--repeats", type=int, default=3)

if __name__ == "__main__":
    options = parser.parse_args()
    if options.data is None or not set(options.names) <= set(NAMES):
        parser.error("give --data or set SKCTX_DATA" if options.data is None else f"the names are {NAMES}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(describe_machine("cuda" if "gpu" in options.names else options.device))
    for name in options.names or NAMES[:-1]:
        module = importlib.import_module(f"benchmarks.{name}")
        print(f"\n## {name}: {module.__doc__}\n", flush=True)
        module.main(options)
