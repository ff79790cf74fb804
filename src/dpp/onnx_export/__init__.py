"""ONNX conversion and quantization."""

import dpp.inference.engines.onnx_engine  # noqa: F401  # imports ONNX Runtime first, with telemetry off
