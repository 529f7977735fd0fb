"""two-way SST in batches of 32 against Trainer: a DistilBERT epoch on a CPU, three of BERT-base in bfloat16 on a GPU"""

import tempfile
from functools import partial
from unittest.mock import patch

import numpy as np
import transformers as tf

from benchmarks.harness import format_ratio, time_implementations
from benchmarks.models import BERT, DISTILBERT, get_model
from skctx import BertFineTuneClassifier
from skctx.datasets import load_sst

CPU_ROW_COUNT = 1920


def main(options):
    train, on_cpu = load_sst(options.data / "sst", "train", n_classes=2), options.device == "cpu"
    train = train.sample(CPU_ROW_COUNT if on_cpu else len(train), random_state=0)
    base, epochs = get_model(DISTILBERT if on_cpu else BERT, options), 1 if on_cpu else 3

    def fit_skctx(data, seed):
        settings = {"epochs": epochs, "batch_size": 32, "early_stopping": False, "verbose": False, "random_state": seed}
        model = BertFineTuneClassifier(base, probe=False, device=options.device, **settings)
        model.fit(data["text"], data["label"])
        return model.history_["loss"].tolist()

    def fit_trainer(sampling, data, seed):
        tf.set_seed(seed)
        arguments = tf.TrainingArguments(
            directory,
            per_device_train_batch_size=32,
            num_train_epochs=epochs,
            warmup_steps=0.1,
            weight_decay=0.01,
            seed=seed,
            train_sampling_strategy=sampling,
            logging_strategy="epoch",
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=on_cpu,
            bf16=not on_cpu,
            dataloader_pin_memory=not on_cpu,
        )
        tokenizer, labels = tf.AutoTokenizer.from_pretrained(base), (data["label"] == "positive").astype(int).tolist()
        token_ids = tokenizer(data["text"].tolist())["input_ids"]
        examples = [{"input_ids": ids, "label": label} for ids, label in zip(token_ids, labels, strict=True)]
        model = tf.AutoModelForSequenceClassification.from_pretrained(base)
        trainer = tf.Trainer(model, arguments, train_dataset=examples, processing_class=tokenizer)
        trainer.remove_callback(tf.PrinterCallback)
        trainer.train()
        return [record["loss"] for record in trainer.state.log_history if "loss" in record]

    def run_round(name):
        losses[name].append(fits[name](train, seed=len(losses[name])))

    fits = {"skctx": fit_skctx, "Trainer": partial(fit_trainer, "random")}
    if on_cpu:
        fits["Trainer, grouped by length"] = partial(fit_trainer, "group_by_length")
    else:
        disable_graphs = patch("skctx.finetune.network.create_training_graphs", lambda encoder: None)
        fits["skctx without CUDA graphs"] = disable_graphs(fit_skctx)
    losses = {name: [] for name in fits}
    with tempfile.TemporaryDirectory() as directory:
        for fit in fits.values():  # imports and GPU kernel loading
            fit(train[:64], seed=0)
        seconds, _ = time_implementations({name: partial(run_round, name) for name in fits}, options.repeats)
    for name, times in seconds.items():
        ratio = "" if name == "skctx" else f", skctx is {format_ratio(times, seconds['skctx'])}"
        print(f"{name}: {np.median(times):.1f} s with loading{ratio}")
        print(f"  the loss of each seed and epoch: {np.round(losses[name], 3).tolist()}", flush=True)
