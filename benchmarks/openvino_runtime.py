"""OpenVINO as a second runtime for exported files, without its telemetry."""

import sys
from pathlib import Path
from typing import Any

# `import openvino` sends a usage event. If this package cannot be imported, it uses a stub that sends none.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402


class OpenVinoSession:
    """Has the `run` method of an ONNX Runtime session, so it can replace an `OnnxEngine`'s."""

    def __init__(self, path: Path, thread_count: int) -> None:
        options = {
            "INFERENCE_NUM_THREADS": thread_count,
            "INFERENCE_PRECISION_HINT": "f32",
            "ENABLE_CPU_PINNING": False,
        }
        self.model = openvino.Core().compile_model(path, "CPU", options)

    def run(self, output_names: list[str], feed: dict[str, Any]) -> list[Any]:
        outputs = self.model(feed)
        return [outputs[name] for name in output_names]
