"""Running an exported graph in ONNX Runtime on a CPU."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dpp.errors import DppError
from dpp.inference.engines.base import Engine, EngineOutput
from dpp.inference.engines.threads import get_default_thread_count
from dpp.spec import ModelSpec

# ONNX Runtime reads this variable once, during its import; the host program's environment is then restored.
_TELEMETRY_VARIABLE = "ORT_DISABLE_TELEMETRY"
_was_set = _TELEMETRY_VARIABLE in os.environ
os.environ.setdefault(_TELEMETRY_VARIABLE, "1")
try:
    import onnxruntime
finally:
    if not _was_set:
        del os.environ[_TELEMETRY_VARIABLE]

_PROVIDERS = ["CPUExecutionProvider"]


def create_input_feed(images: NDArray[np.uint8], budget: float | None) -> dict[str, np.ndarray]:
    return {"images": images, "budget": np.array(budget or 0, dtype=np.float64)}


def create_session_options() -> onnxruntime.SessionOptions:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors arrive as exceptions
    return options


def start_session(path: Path, threads: int | None) -> onnxruntime.InferenceSession:
    options = create_session_options()
    options.intra_op_num_threads = threads or get_default_thread_count()
    # Row counts change with every image's routes, so a memory plan never fits twice.
    options.enable_mem_pattern = False
    try:
        return onnxruntime.InferenceSession(path, options, _PROVIDERS)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise DppError(f"{path} is corrupt or not an ONNX file ({error})") from error


class OnnxEngine(Engine):
    """Feeds only the inputs, and requests only the outputs, that the file has."""

    def __init__(self, path: Path, threads: int | None) -> None:
        self.path, self.session = path, start_session(path, threads)
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.spec = ModelSpec.from_metadata(metadata, path)
        self._input_shapes = {node.name: node.shape for node in self.session.get_inputs()}
        output_names = {node.name for node in self.session.get_outputs()}
        self._output_names = [name for name in EngineOutput._fields if name in output_names]
        required = {"images", *EngineOutput._fields} - EngineOutput._field_defaults.keys()
        if missing := required - output_names - self._input_shapes.keys():
            raise DppError(f"{path} lacks {', '.join(sorted(missing))}; write it again with `dpp export`")
        _, height, width, _ = self._input_shapes["images"]
        self.input_shape = (width, height) if isinstance(width, int) and isinstance(height, int) else None
        self.fixed_budget = float(metadata["dpp_budget"]) if "dpp_budget" in metadata else None

    def __call__(
        self, images: NDArray[np.uint8], budget: float | None, source_images: NDArray[np.uint8] | None = None
    ) -> EngineOutput:
        if "budget" not in self._input_shapes and budget not in (None, self.fixed_budget):
            raise DppError(
                f"budget={budget:g} cannot apply: {self.path} was exported with budget={self.fixed_budget}"
            )
        feed = create_input_feed(images, budget)
        feed["sizes"] = np.array([images.shape[1:3]] * len(images), dtype=np.int64)
        if source_images is not None:
            feed["source_images"] = source_images
        if self.input_shape:
            for name in {"images", "source_images"} & self._input_shapes.keys():
                padding = np.subtract(self._input_shapes[name], feed[name].shape).tolist()
                feed[name] = np.pad(feed[name], [(0, count) for count in padding])
        outputs = self.session.run(self._output_names, {name: feed[name] for name in self._input_shapes})
        return EngineOutput(**dict(zip(self._output_names, outputs, strict=True)))
