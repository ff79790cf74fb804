"""What `dpp bench` measures: latency, throughput and memory on the user's own machine and images."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from dpp.console import iterate_with_progress
from dpp.data.frames import Frame, StoredImage
from dpp.inference.detector import Detector
from dpp.inference.predictor import Predictor

MAX_IMAGES = 16
_MIN_ROUNDS = 2


@dataclass(frozen=True)
class Timing:
    median_ms: float
    p95_ms: float
    images_per_second: float
    head_gflops: float


@dataclass(frozen=True)
class Benchmark:
    routed: Timing
    dense: Timing | None
    speedup: float | None
    runs: int
    peak_memory_mb: float


def benchmark(
    detector: Detector,
    images: Sequence[Image.Image],
    budget: float | None,
    seconds: float,
    *,
    size: int | None = None,
    tiles: str = "auto",
) -> Benchmark:
    """Routed and dense calls alternate, so that a change in the machine's load affects both."""
    # A fixed-shape export has one budget, so it has no dense mode to compare with.
    budgets = [budget] if detector.engine.input_shape else [budget, 1.0]
    predictors = [detector.create_predictor(budget=value, size=size, tiles=tiles) for value in budgets]
    frames = [Frame(StoredImage(image)) for image in images]
    costs = [np.mean([result.head_gflops for result in item.stream(frames)]).item() for item in predictors]
    latencies: list[list[float]] = []
    deadline = time.perf_counter() + seconds

    def iterate_runs() -> Iterator[Frame]:
        while len(latencies) < _MIN_ROUNDS * len(frames) or time.perf_counter() < deadline:
            yield from frames

    for frame in iterate_with_progress(iterate_runs(), "Timing"):
        latencies.append([_measure_seconds(predictor.predict, [frame]) for predictor in predictors])
    stream = frames * max(1, len(latencies) // len(frames) // 4)

    def summarize(predictor: Predictor, column: np.ndarray, cost: float) -> Timing:
        median, p95 = (1000 * np.quantile(column, [0.5, 0.95])).tolist()
        return Timing(median, p95, len(stream) / _measure_seconds(predictor.stream, stream), cost)

    routed, *others = map(summarize, predictors, np.transpose(latencies), costs, strict=True)
    dense = others[0] if others else None
    speedup = dense.median_ms / routed.median_ms if dense else None
    return Benchmark(routed, dense, speedup, len(latencies), get_peak_memory_mb())


def _measure_seconds(run: Callable[[list[Frame]], Iterable[object]], frames: list[Frame]) -> float:
    start_time = time.perf_counter()
    for _ in run(frames):
        pass
    return time.perf_counter() - start_time


def get_peak_memory_mb() -> float:
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset / 1e6
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e6 / 1024
    )
