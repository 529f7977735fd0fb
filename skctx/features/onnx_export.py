"""ContextualVectorizer as an ONNX graph."""

import copy
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from skctx.export.graph import Graph, pool_padded_states
from skctx.export.writer import CHECK_PAIRS, CHECK_TEXTS, REFERENCE_PARAMETERS, check_export, isolate_export, write_onnx
from skctx.models.sentence_modules import Step
from skctx.models.spec import resolve_length_rule
from skctx.text.windows import build_text_windows


class VectorizerGraph(Graph):
    """Computes what `output` does for rows of one window."""

    output_names = ("features",)

    def __init__(self, output: Any, steps: Sequence[Step], *, has_pairs: bool) -> None:
        self.settings, self.parts, self.steps = output.settings, output.parts, steps
        super().__init__(self.settings.checkpoint, self.settings.rule.max_length, has_pairs=has_pairs)
        self.rows_per_sample, self.skipped_count = output.rows_per_sample, 0
        prefix_length = len(self.tokenizer.encode([output.extractor.prefix]).values)
        if output.extractor.unpooled == "prefix" and prefix_length:
            template = self.tokenizer.pair if has_pairs else self.tokenizer.single
            self.skipped_count = len(template.specials[0]) + prefix_length

    def compute_outputs(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        states, mask, combine = self.compute_hidden_states(inputs), inputs["attention_mask"], self.settings.combine
        layers = [
            torch.cat([pool_padded_states(states[layer], mask, part, self.skipped_count) for part in self.parts], 1)
            for layer in self.settings.layers
        ]
        vectors = torch.cat(layers, 1) if combine == "concat" else torch.stack(layers, 1)
        if combine in ("mean", "sum"):
            vectors = vectors.mean(1) if combine == "mean" else vectors.sum(1)
        for step in self.steps:
            vectors = step(vectors)
        if self.rows_per_sample == 2:
            u, v = vectors.reshape(-1, 2, *vectors.shape[1:]).unbind(1)
            vectors = torch.cat([u, v, (u - v).abs(), u * v], -1)
        return (vectors,)


@isolate_export()
def save_vectorizer(vectorizer: Any, path: str | os.PathLike[str]) -> None:
    checkpoint = vectorizer._get_checkpoint()
    check_export(checkpoint, path)
    rule = resolve_length_rule(checkpoint, vectorizer.max_length, vectorizer.long_text)
    reference = copy.copy(vectorizer).set_params(**REFERENCE_PARAMETERS, cache=False)
    settings, is_joint = reference._resolve_settings(), vectorizer.pairs == "joint"
    output = reference._create_output(settings, CHECK_PAIRS if vectorizer.pairs else CHECK_TEXTS)
    prefix = output.extractor.prefix
    if output.extractor.unpooled == "unmerged":
        raise ValueError(
            "This vectorizer was pickled in format 1, whose rule for excluding the prompt from pooling cannot be "
            "exported. Call fit again, on the later steps of its pipeline too."
        )
    (expected,) = reference._fill_outputs([output], is_fitting=False)
    graph = VectorizerGraph(output, reference._load_steps(settings), has_pairs=is_joint)
    metadata = {
        "input": f"{vectorizer.pairs} pairs" if vectorizer.pairs else "texts",
        "prefix": prefix,
        # The tokenizer would count the prefix as part of a pair's first text, and so cut the pair at other tokens.
        "truncates": rule.long_text == "truncate" and not (is_joint and prefix),
    }
    write_onnx(path, graph, metadata, build_text_windows(graph.tokenizer, output.rows, settings.rule, prefix), expected)
