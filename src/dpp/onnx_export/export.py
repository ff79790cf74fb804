"""`dpp.export`."""

import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from dpp.checkpoints.resolver import ModelLike, resolve_model_path
from dpp.data.dataset import Dataset
from dpp.data.discover import open_dataset
from dpp.data.preprocess import MAX_SIDE, MIN_SIDE
from dpp.errors import DppError
from dpp.evaluation.evaluate import evaluate_samples
from dpp.inference.detector import Detector
from dpp.inference.engines.onnx_engine import OnnxEngine
from dpp.onnx_export.calibration import Feed
from dpp.onnx_export.converter import FixedShape, convert_model, save_graph
from dpp.onnx_export.quantization import quantize

CALIBRATION_IMAGE_COUNT = 48
_TIMED_IMAGE_COUNT = 8


class Export(NamedTuple):
    path: Path
    split: str | None = None  # with int8: the split on which AP was compared
    float_ap: float | None = None
    int8_ap: float | None = None
    int8_speedup: float | None = None  # of the graph alone, on this machine


def export(
    model: ModelLike,
    out: str | os.PathLike[str],
    int8: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    *,
    budget: float | None = None,
    input_shape: tuple[int, int] | None = None,
) -> Export:
    """Write `model` as one ONNX file; with the data set `int8`, quantized for its training images.

    With `budget` and `input_shape` (width, height), every tensor in the graph has a fixed shape.
    """
    path = Path(out)
    if path.suffix.lower() != ".onnx":
        raise DppError(f"{path}: the exported file's name must end in .onnx")
    fixed_shape = _validate_fixed_shape(budget, input_shape)
    model_path, dataset = resolve_model_path(model), None if int8 is None else open_dataset(int8)
    if model_path.suffix.lower() == ".onnx":
        raise DppError(f"{model_path} is already exported; export the model that it was made from")
    graph = convert_model(model_path, fixed_shape)
    if dataset is None:
        save_graph(graph, path)
        return Export(path)
    return _export_int8(graph, path, dataset, threads)


def _validate_fixed_shape(budget: float | None, input_shape: tuple[int, int] | None) -> FixedShape | None:
    if budget is None and input_shape is None:
        return None
    if budget is None or input_shape is None:
        raise DppError(
            "A fixed-shape export needs both --budget F and --input-shape WxH; give both or neither"
        )
    if not 0 < budget <= 1:
        raise DppError(f"budget must be a fraction above 0 and at most 1, not {budget}")
    if len(input_shape) != 2 or not all(side in range(MIN_SIDE, MAX_SIDE + 1) for side in input_shape):
        raise DppError(
            f"input_shape must be a width and a height from {MIN_SIDE} to {MAX_SIDE}, not {input_shape}"
        )
    return FixedShape(float(budget), *map(int, input_shape))


def _export_int8(graph: onnx.ModelProto, path: Path, dataset: Dataset, threads: int | None) -> Export:
    first_split = "train" if "train" in dataset.splits else next(iter(dataset.splits))
    split, samples = "val" if "val" in dataset.splits else first_split, dataset.splits[first_split]
    samples = samples[:: max(1, len(samples) // CALIBRATION_IMAGE_COUNT)][:CALIBRATION_IMAGE_COUNT]
    float_engine = _start_engine(graph, threads)
    feeds = _collect_feeds(float_engine, [sample.path for sample in samples])
    # One dense pass, so that g0's layers are calibrated even if the selectors never choose them.
    dense_feeds = [{**feeds[0], "budget": np.array(1.0)}] if "budget" in feeds[0] else []
    quantized = quantize(graph, [*dense_feeds, *feeds])
    engines = float_engine, _start_engine(quantized, threads)
    float_ap, int8_ap = (
        evaluate_samples(
            Detector(engine.spec, engine), dataset, dataset.splits[split], None, progress=True
        ).ap
        for engine in engines
    )
    speedups = [
        _measure_seconds(engines[0], feed) / _measure_seconds(engines[1], feed)
        for feed in feeds[:_TIMED_IMAGE_COUNT]
    ]
    save_graph(quantized, path)
    return Export(path, split, float_ap, int8_ap, float(np.median(speedups)))


def _start_engine(graph: onnx.ModelProto, threads: int | None) -> OnnxEngine:
    with tempfile.TemporaryDirectory() as directory:
        save_graph(graph, path := Path(directory, "model.onnx"))
        return OnnxEngine(path, threads)


class _RecordingSession:
    def __init__(self, session: Any) -> None:
        self.session = session
        self.feeds: list[Feed] = []

    def run(self, output_names: Sequence[str], feed: Feed) -> Any:
        self.feeds.append(feed)
        return self.session.run(output_names, feed)


def _collect_feeds(engine: OnnxEngine, image_paths: Sequence[Path]) -> list[Feed]:
    """Return the graph inputs that inference gives for these images, so that calibration sees the same."""
    engine.session = recorder = _RecordingSession(engine.session)
    errors: list[DppError] = []
    for _ in Detector(engine.spec, engine).stream(image_paths, tiles="off", on_error=errors.append):
        pass
    engine.session = recorder.session
    if not recorder.feeds:
        raise DppError(f"No calibration image is readable: {errors[0]}")
    return recorder.feeds


def _measure_seconds(engine: OnnxEngine, feed: Feed) -> float:
    durations = []
    for _ in range(2):
        start_time = time.perf_counter()
        engine.session.run(None, feed)
        durations.append(time.perf_counter() - start_time)
    return min(durations)
