"""Importing optional dependencies."""

import os
from types import ModuleType


def import_onnx_runtime() -> ModuleType:
    """ONNX Runtime without its telemetry, which by default uploads usage data and stores a device identifier."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime
