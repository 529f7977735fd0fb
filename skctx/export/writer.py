"""Tracing a Graph, verifying the result in ONNX Runtime, and writing it atomically."""

import io
import json
import logging
import os
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from skctx._utils.optional import import_onnx_runtime
from skctx._utils.paths import make_absolute
from skctx._utils.sharing import get_loading_lock
from skctx.engine.backends.reference import build_padded_inputs
from skctx.export.graph import Graph
from skctx.models.checkpoint import Checkpoint
from skctx.text.batch import TokenBatch

# The rows on which an export is verified, from no tokens to more than a sliding attention window.
CHECK_TEXTS = ["No", "It is not so.", "Caf\xe9 [SEP] </s> <|endoftext|>", "", "Why is the film so long? " * 40]
CHECK_PAIRS = list(zip(CHECK_TEXTS, CHECK_TEXTS[1:] + CHECK_TEXTS[:1], strict=True))
# The parameters under which an estimator computes the expected outputs.
REFERENCE_PARAMETERS = {"precision": "float32", "device": "cpu", "verbose": False, "long_text": "truncate"}

_TOLERANCE = 1e-4  # relative to the largest expected value, if that exceeds 1
_TRACED_SHAPE = 6, 13  # (batch, sequence)
_OPSET_VERSION = 20
_FORMAT = 1  # of the inputs, the outputs and the settings
_export_lock = threading.Lock()


@contextmanager
def isolate_export() -> Iterator[None]:
    """Run one export at a time, without the caller's torch modes, and hide the libraries' logs and warnings."""
    with (
        _export_lock,
        warnings.catch_warnings(action="ignore"),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        disabled_level = logging.root.manager.disable
        logging.disable()
        try:
            yield
        finally:
            logging.disable(disabled_level)


def check_export(checkpoint: Checkpoint, path: str | os.PathLike[str]) -> None:
    """Raise the errors that are known before any model is loaded."""
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if find_spec(name) is None]:
        raise ImportError(f"save_onnx needs {missing[0]}. Install skctx with its [onnx] extra.")
    import_onnx_runtime()  # before the exporter imports it
    if checkpoint.is_elmo:
        raise ValueError(
            f"model={checkpoint.name!r} is ELMo, whose character input the tokenizers library cannot produce. "
            "save_onnx needs a transformer."
        )
    if make_absolute(path).is_dir():
        raise IsADirectoryError(f'path={os.fspath(path)!r} is a directory. Give a file name, such as "model.onnx".')


def write_onnx(
    path: str | os.PathLike[str], graph: Graph, settings: dict[str, Any], windows: TokenBatch, expected: np.ndarray
) -> None:
    """Write `graph`, with its tokenizer and `settings` as metadata, if its last output on `windows` is `expected`."""
    target = make_absolute(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    truncation_length = graph.max_length if settings["truncates"] else None
    metadata = {
        "tokenizer": graph.tokenizer.serialize(graph.padding_id, truncation_length),
        "skctx": json.dumps({"format": _FORMAT, "max_length": graph.max_length} | settings),
    }
    with tempfile.TemporaryDirectory(prefix=".skctx-onnx-", dir=target.parent) as directory:
        staged = Path(directory, target.name)
        with get_loading_lock(), redirect_stderr(io.StringIO()):  # a failed trace prints the partial graph
            program = _trace_graph(graph)
        program.model.metadata_props.update(metadata)
        program.save(staged)  # weights beyond protobuf's size limit go to a second file
        del program
        _verify_file(staged, graph, windows, expected)
        for file in sorted(staged.parent.iterdir(), key=lambda file: file == staged):
            file.replace(target.with_name(file.name))


def _trace_graph(graph: Graph) -> Any:
    shape = _TRACED_SHAPE[0], min(_TRACED_SHAPE[1], graph.max_length)
    inputs = tuple(torch.ones(shape, dtype=torch.int64, device="cpu") for _ in graph.input_names)
    try:
        program: Any = torch.onnx.export(
            graph.eval(),
            inputs,
            input_names=graph.input_names,
            output_names=graph.output_names,
            dynamic_shapes=[{0: "batch", 1: "sequence"}] * len(inputs),
            opset_version=_OPSET_VERSION,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise _build_error(graph, f"torch.onnx cannot trace it ({cause:.200})") from error
    # A branch on the sequence length is traced as a bound, which the ONNX graph would not enforce.
    exported = program.exported_program
    input_ids = exported.graph.find_nodes(op="placeholder", target="input_ids")[0].meta["val"]
    for symbol, bounds in exported.range_constraints.items():
        if str(symbol) == str(input_ids.shape[1]) and bounds.upper < graph.max_length:
            problem = f"it computes differently beyond {bounds.upper} tokens, and max_length is {graph.max_length}"
            raise _build_error(graph, problem)
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, which contain local paths
        if any(value is not None and value.name == graph.LENGTH_GUARD for value in node.inputs):
            node.name = f"a row has more than max_length={graph.max_length} tokens"  # shown in the runtime's error
    return program


def _verify_file(path: Path, graph: Graph, windows: TokenBatch, expected: np.ndarray) -> None:
    """Run each sample alone, and then all in one padded batch."""
    onnxruntime = import_onnx_runtime()
    options, indices = onnxruntime.SessionOptions(), np.arange(len(windows))
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()  # 4 logs only fatal errors
    cases = {"on single rows": indices.reshape(-1, graph.rows_per_sample), "if rows are padded": indices[None]}
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        results = {
            case: np.concatenate([_run_session(session, graph, windows.take(batch)) for batch in batches])
            for case, batches in cases.items()
        }
    except Exception as error:  # ONNX Runtime's errors have no other common base
        raise _build_error(graph, f"ONNX Runtime cannot run the traced graph ({error!s:.300})") from error
    for case, actual in results.items():
        difference = np.abs(actual - expected).max() if actual.shape == expected.shape else np.inf
        if not difference <= _TOLERANCE * max(1, np.abs(expected).max()):
            raise _build_error(graph, f"{case}, the traced graph differs from the estimator by {difference:.2g}")


def _run_session(session: Any, graph: Graph, batch: TokenBatch) -> np.ndarray:
    inputs = build_padded_inputs(batch, graph.model.config, torch.device("cpu"))
    output = session.run(None, {name: inputs[name].numpy() for name in graph.input_names})[-1]
    if batch.output_indices is None:
        return output
    return output[np.arange(len(batch)).repeat(batch.output_indices.lengths), batch.output_indices.values]


def _build_error(graph: Graph, problem: str) -> ValueError:
    return ValueError(
        f"model={graph.name!r} ({graph.model.config.model_type}) cannot be exported to ONNX: {problem}. "
        "Use a model of another family, or pickle the estimator."
    )
