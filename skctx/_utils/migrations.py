"""Upgrading the pickled state of an estimator from an earlier format to the current one.

A new constructor parameter needs no entry here if its default keeps the results of saved estimators. Any other change
to parameters or fitted attributes needs a step in `_MIGRATIONS`.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

FORMAT = 2

State = dict[str, Any]

# A module that pickles of format 1 name -> the class or function in it, and its current module.
_MOVED_MODULES = {
    "skctx.encoders.checkpoint": ("Checkpoint", "skctx.models.checkpoint"),
    "skctx.finetune.adapter": ("DomainAdapter", "skctx.pretrain.adapter"),
    "skctx.words": ("split_words", "skctx.text.segmentation"),
}


def register_moved_modules() -> None:
    """Let pickle import the modules in `_MOVED_MODULES`. The current modules are imported only when it does."""

    def get_attribute(moved_name: str, module_name: str, name: str) -> Any:
        if name != moved_name:
            raise AttributeError(name)
        return getattr(import_module(module_name), name)

    sys.modules["skctx.encoders"] = ModuleType("skctx.encoders")
    sys.modules["skctx.encoders"].__path__ = []
    for old_name, target in _MOVED_MODULES.items():
        sys.modules[old_name] = ModuleType(old_name)
        vars(sys.modules[old_name])["__getattr__"] = partial(get_attribute, *target)


def _upgrade_format1(estimator_class: type, state: State) -> State:
    """Keep the results that depend on a default or rule that format 2 changed."""
    names = {base.__name__ for base in estimator_class.__mro__}
    changes: State = {}
    if "Vectorizer" in names:  # the normalization, summary token, prompt mask and word splitting of format 1
        changes["_has_format1_features"] = True
    if "BertFineTuneTagger" in names:
        changes["_word_rules"] = "spaced"
    if "SequenceTagger" in names:
        changes["projection_size"] = 0
    if "_passages" in state:
        changes |= {"retriever_": _build_retriever(state), "_document_labels": None}
    if "window_pooling" in _get_parameter_defaults(estimator_class):
        changes["window_pooling"] = "mean"
    if "_state" in state:
        changes |= _upgrade_fine_tuner(state.pop("_state"))
    if keys := state.get("_task_fields"):
        changes["_task_name"] = "tagging" if "scheme" in keys else "regression" if "mean" in keys else "classification"
    return changes


def _build_retriever(state: State) -> Any:
    """Move the index of a RetrieverReader from its `state` into a Retriever."""
    retriever = import_module("skctx.retrieval").Retriever(state["retriever"])
    vectorizer, vectors = state.pop("_vectorizer"), state.pop("_vectors")
    index = {"word_rules": "spaced"} if vectorizer is None else {"vectorizer": vectorizer, "vectors": vectors}
    vars(retriever).update(_texts=[text for _, _, text in state["_passages"]], _labels=None, _index_fields=[index])
    retriever.reranker_ = None
    return retriever


def _upgrade_fine_tuner(old: State) -> State:
    name, fields = "language_modeling", {}
    if "classes" in old:
        name = "tagging" if "multilabel" not in old else "multilabel" if old["multilabel"] else "classification"
        fields = {"classes": old["classes"]}
    elif "mean" in old:  # its head already predicts in the units of y, less the offset
        shape = np.shape(old["mean"])
        name, fields = "regression", {"mean": np.asarray(np.zeros(shape) + old["offset"]), "scale": np.ones(shape)}
    elif "abstains" in old:
        name, fields = "span_extraction", {"abstains": old["abstains"]}
    name = {"MultipleChoice": "multiple_choice", "Seq2SeqLM": "generation"}.get(old["task"], name)
    return {"_head_type": old["task"], "_task_name": name, "_task_fields": fields, "_is_paired": old.get("paired")}


# Format n -> the function that returns the attributes to set for format n + 1, given the class and the state.
_MIGRATIONS: dict[int, Callable[[type, State], State]] = {1: _upgrade_format1}


def upgrade_state(estimator_class: type, state: State) -> State:
    """The attributes of an estimator in the current format, from a `state` that has its format under "_format"."""
    state = dict(state)
    saved_format = state.pop("_format")
    if saved_format > FORMAT:
        raise ValueError(
            f"This estimator was saved in format {saved_format}, and this skctx reads up to {FORMAT}. Upgrade skctx."
        )
    for number in range(saved_format, FORMAT):
        state |= _MIGRATIONS[number](estimator_class, state)
    return _get_parameter_defaults(estimator_class) | state


def _get_parameter_defaults(estimator_class: type) -> State:
    parameters = inspect.signature(estimator_class).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty}
