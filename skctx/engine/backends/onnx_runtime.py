"""Small batches on ONNX Runtime, whose products of few tokens are faster than those of MKL or oneDNN.

Its session holds a second copy of the blocks' weights, so it is created only after a series of small batches.
"""

import ctypes
import os
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skctx.engine.backends.attention import expand_position_bias
from skctx.engine.backends.bert import BertBackend
from skctx.text.batch import TokenBatch

# The tokens of a small batch, beyond which PyTorch is as fast. Several windows attend as one masked square.
_MAX_TOKENS, _MAX_SINGLE_WINDOW_TOKENS, _MAX_INT8_TOKENS = 192, 512, 96
_FLOAT32_TOLERANCE, _INT8_TOLERANCE = 1e-3, 0.25  # relative; int8 amplifies a difference in rounding
_BATCHES_BEFORE_SESSION = 16
_MIN_DIM = 64  # the session changes the rounding of later calls, and a smaller model serves only tests
_MASKED_SCORE = -1e30
_sessions: weakref.WeakSet[Any] = weakref.WeakSet()


def _leak_sessions() -> None:
    """A session's destructor waits for its threads, which a forked child does not have."""
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_sessions)


def is_usable(dim: int) -> bool:
    return dim >= _MIN_DIM and all(map(find_spec, ("onnx", "onnxruntime")))


class OnnxRuntimeBackend:
    """Wraps a frozen BertBackend on the CPU."""

    layout = "packed"

    def __init__(self, backend: BertBackend, *, is_int8: bool) -> None:
        self._backend, self._is_int8, self._lock = backend, is_int8, threading.Lock()
        names = "word_embeddings", "position_embeddings", "token_type_embeddings"  # in the order of the table's rows
        tables = (getattr(backend.embeddings, name) for name in names if hasattr(backend.embeddings, name))
        self._embedding_weights = [table.weight.numpy() for table in tables]
        self._session: Any = None
        self._session_context: tuple[int, int] | None = None  # the process and the thread count that it was made for
        self._small_batch_count = 0  # since the last large one

    def iter_hidden_states(
        self, batch: TokenBatch, layers: Sequence[int], token_indices: Tensor | None = None
    ) -> Iterator[Tensor]:
        limit = _MAX_INT8_TOKENS if self._is_int8 else _MAX_TOKENS if len(batch) > 1 else _MAX_SINGLE_WINDOW_TOKENS
        is_small, context = len(batch.token_ids) <= limit, (os.getpid(), torch.get_num_threads())
        self._small_batch_count = (self._small_batch_count + 1) * is_small
        if self._small_batch_count >= _BATCHES_BEFORE_SESSION and self._lock.acquire(blocking=False):
            self._session, self._session_context = self._create_session(batch), context  # the lock stays acquired
        if not (is_small and self._session and self._session_context == context):
            return self._backend.iter_hidden_states(batch, layers, token_indices)
        outputs = self._run(self._session, batch, layers)
        return map(torch.from_numpy, outputs if token_indices is None else (x[token_indices.numpy()] for x in outputs))

    def _run(self, session: Any, batch: TokenBatch, layers: Sequence[int]) -> list[np.ndarray]:
        """NumPy prepares the inputs, since torch's threads would then keep spinning on the session's cores."""
        table = self._backend.build_table(batch, len(batch.token_ids))
        x: Any = sum(weights[table[i] if i < len(table) else 0] for i, weights in enumerate(self._embedding_weights))
        score_bias = np.full((1, 1, len(x), len(x)), _MASKED_SCORE, dtype=np.float32)
        for start, stop in pairwise(batch.offsets.tolist()):
            score_bias[..., start:stop, start:stop] = 0
        if (position_bias := self._backend.compute_position_bias()) is not None:
            score_bias = score_bias + expand_position_bias(position_bias, len(x)).numpy()
        inputs = {"embeddings": x[None], "score_bias": score_bias, "depth": np.array(layers[-1])}
        return [states[0] for states in session.run([f"layer{layer}" for layer in layers], inputs)]

    def _create_session(self, batch: TokenBatch) -> Any:
        """None, with a warning, if the session fails or differs from the wrapped backend on `batch`."""
        layers = [len(self._backend.blocks)]
        expected = next(self._backend.iter_hidden_states(batch, layers)).numpy()
        try:
            from skctx.engine.backends.onnx_graph import create_session  # imports onnx

            session = create_session(self._backend, torch.get_num_threads())
            _sessions.add(session)
            error = np.linalg.norm(self._run(session, batch, layers)[0] - expected) / np.linalg.norm(expected)
            if error <= (_INT8_TOLERANCE if self._is_int8 else _FLOAT32_TOLERANCE):
                return session
            problem = f"its states differ by {error:.1%}"
        except Exception as exception:
            problem = f"it raised {exception!r:.200}"
        warnings.warn(f"The fast backend on ONNX Runtime failed its check: {problem}. Using PyTorch.", stacklevel=2)
        return None
