"""Imports ONNX Runtime and OpenVINO with their telemetry off. Both have it on by default."""

import os
import sys
from functools import cache
from importlib import import_module
from typing import Any

from gcdm_fast.graph.nodes import UnsupportedModelError

LIBRARIES = ("onnxruntime", "openvino")


@cache
def load(name: str) -> Any:
    try:
        return _import_openvino() if name == "openvino" else _import_onnxruntime()
    except ImportError as error:
        missing = getattr(error, "name", None) == name
        raise UnsupportedModelError(
            f"{name} is not installed" if missing else f"{name} did not load ({error})"
        ) from error


def _import_onnxruntime() -> Any:
    # Read when it starts, which is before its own switch can be reached.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    library = import_module("onnxruntime")
    library.disable_telemetry_events()
    return library


def _import_openvino() -> Any:
    """It reports its own import, unless the package that sends the report seems to be missing."""
    sender = "openvino_telemetry"
    modules: dict[str, Any] = sys.modules
    earlier, modules[sender] = modules.get(sender), None
    try:
        return import_module("openvino")
    finally:
        del modules[sender]
        if earlier:
            modules[sender] = earlier
