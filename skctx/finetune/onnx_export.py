"""The fine-tuned classifier, regressor and tagger as ONNX graphs."""

import copy
import os
from typing import Any

import torch
from torch import Tensor, nn

from skctx.engine.batches import ProgressCallback
from skctx.export.graph import Graph, pool_padded_states
from skctx.export.writer import CHECK_PAIRS, CHECK_TEXTS, REFERENCE_PARAMETERS, check_export, isolate_export, write_onnx
from skctx.finetune.examples import Examples
from skctx.finetune.labels import describe_classes
from skctx.finetune.network import EncoderBypass, Network
from skctx.models.architectures import ARCHITECTURES
from skctx.models.averaging import compute_averaged_states
from skctx.models.loading import replace_submodule
from skctx.models.spec import resolve_length_rule
from skctx.text.tags import get_allowed_transitions


class NetworkGraph(Graph):
    """Computes the logits of `network`, for each row or for a tagger each token, and decodes them as `task` does."""

    def __init__(self, network: Network, task: Any, max_length: int, *, has_pairs: bool) -> None:
        padding_id = getattr(network.model.config, "pad_token_id", None)  # Network sets one if the head needs it
        super().__init__(
            network.encoder.checkpoint,
            max_length,
            has_pairs=has_pairs,
            auto_class=f"AutoModelFor{network.head_type}" if network.is_stock else None,
            config_changes={"num_labels": task.output_count, "pad_token_id": padding_id},
        )
        self.task, self.linear, self.is_averaged = task, copy.deepcopy(network.linear), network.is_averaged
        self.pooling = None if task.name == "tagging" else network.pooling
        self.output_names = ("predictions" if task.name == "regression" else "probabilities", "logits")

    def compute_outputs(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        logits = self._compute_logits(inputs)
        if self.task.name == "regression":  # in float64, because float32 cannot hold a large mean exactly
            predictions = logits.double() * torch.tensor(self.task.scale) + torch.tensor(self.task.mean)
            return predictions.reshape(-1, *self.task.mean.shape), logits
        return logits.sigmoid() if self.task.name == "multilabel" else logits.softmax(-1), logits

    def _compute_logits(self, inputs: dict[str, Tensor]) -> Tensor:
        config = self.model.config
        is_opaque = config.is_encoder_decoder or config.model_type not in ARCHITECTURES
        if not (self.linear or self.is_averaged) and (is_opaque or self.pooling != "last"):
            return self.model(**inputs).logits
        states = self.compute_hidden_states(inputs)[-1]
        vectors = pool_padded_states(states, inputs["attention_mask"], self.pooling) if self.pooling else states
        vectors = compute_averaged_states(states[:, 0], vectors) if self.is_averaged else vectors
        if self.linear:
            return self.linear(nn.functional.pad(vectors, (0, self.linear.in_features - vectors.shape[-1])))
        # As in Network. A stock head would search for the last token by its id, or expect padding on the left.
        head = replace_submodule(self.model, self.model.base_model_prefix, EncoderBypass(self.model.base_model))
        token_ids = torch.full((vectors.shape[0], 1), self.padding_id + 1)
        return head(input_ids=token_ids, inputs_embeds=vectors[:, None]).logits


class OnnxExportMixin:
    def save_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write the tuned model and its tokenizer to one ONNX file, for serving without PyTorch.

        The graph computes in float32, on rows that fit one window. Its outputs are ``probabilities`` (for a
        regressor ``predictions``) and ``logits``; a tagger's are per token. It needs ``skctx[onnx]``. The manual's
        page on saving models has a serving script.

        Parameters
        ----------
        path : str or path
            The file to write. It is replaced only if the graph reproduces this estimator on a few rows.
        """
        _save_fine_tuner(self, path)


@isolate_export()
def _save_fine_tuner(estimator: Any, path: str | os.PathLike[str]) -> None:
    task = estimator._get_task()
    check_export(estimator.encoder_, path)
    rule = resolve_length_rule(estimator.encoder_, estimator.max_length, estimator.long_text)
    reference = copy.copy(estimator).set_params(**REFERENCE_PARAMETERS)
    has_pairs = task.name != "tagging" and estimator._is_paired is not False  # None accepts either kind of row
    rows: list[Any] = CHECK_PAIRS if has_pairs else CHECK_TEXTS
    if task.name == "tagging":  # with windows, every word has logits
        reference.long_text, rows = "window", [text.split() for text in CHECK_TEXTS if text]

    def compute_expected(network: Network, examples: Examples, progress: ProgressCallback) -> tuple[Any, ...]:
        return network, examples.windows, reference._predict_logits(network, examples, progress)

    ((network, windows, expected),) = reference._map_chunks(rows, compute_expected)
    graph = NetworkGraph(network, task, rule.max_length, has_pairs=has_pairs)
    settings = {"task": task.name, "prefix": "", "truncates": rule.long_text == "truncate"}
    settings["input"] = {True: "joint pairs", False: "texts", None: "texts or joint pairs"}[estimator._is_paired]
    if hasattr(task, "classes"):
        description = describe_classes(task.classes)
        settings["classes"] = description["skctx_labels"] or list(description["id2label"].values())
    if task.name == "tagging":
        tokenizer = graph.tokenizer
        settings |= {"input": "words", "prefix": tokenizer.word_prefix, "truncates": False}
        settings |= {"unknown_id": tokenizer.unknown_id, "space_id": tokenizer.space_id}
        settings["transitions"] = get_allowed_transitions(task.scheme, task.classes.tolist()).tolist()
        settings["start_ids"], settings["end_ids"] = tokenizer.single.specials
    write_onnx(path, graph, settings, windows, expected)
