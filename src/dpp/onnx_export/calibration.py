"""Statistics of a float graph's intermediate tensors on calibration inputs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx
import onnxruntime

from dpp.inference.engines.onnx_engine import create_session_options
from dpp.inference.engines.threads import get_default_thread_count

type Feed = Mapping[str, np.ndarray]

# A value's bin is its float32 sign, exponent and first four mantissa bits, so no range is needed beforehand.
_BIN_SHIFT = 19
_BIN_COUNT = 1 << (32 - _BIN_SHIFT)
# Rounding perturbs every cell of a feature map, while clipping changes a few outliers.
_ROUNDING_ERROR_WEIGHT = 16


def measure_channel_means(
    graph: onnx.ModelProto, tensor_names: Iterable[str], feeds: Sequence[Feed]
) -> dict[str, np.ndarray]:
    means = defaultdict(list)
    for name, values in _iterate_tensors(graph, tensor_names, feeds):
        means[name].append(values.mean((0, 2, 3)))
    return {name: np.mean(values, axis=0) for name, values in means.items()}


def measure_ranges(
    graph: onnx.ModelProto, tensor_names: Iterable[str], feeds: Sequence[Feed]
) -> dict[str, tuple[float, float]]:
    """Return for each tensor the uint8 range with the least squared error of clipping and rounding."""
    histograms: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(_BIN_COUNT))
    for name, values in _iterate_tensors(graph, tensor_names, feeds):
        histograms[name] += np.bincount(values.ravel().view(np.uint32) >> _BIN_SHIFT, minlength=_BIN_COUNT)
    return {name: _find_best_range(histogram) for name, histogram in histograms.items()}


def _find_best_range(histogram: np.ndarray) -> tuple[float, float]:
    bins = np.flatnonzero(histogram).astype(np.uint32)
    values = ((bins << _BIN_SHIFT) + (1 << (_BIN_SHIFT - 1))).view(np.float32).astype(np.float64)
    counts, fractions = histogram[bins], np.geomspace(1 / 16, 1.03, 48)
    lows, highs = min(values.min(), 0) * fractions, max(values.max(), 0) * fractions
    low_errors = (lows[:, None] - values).clip(min=0) ** 2 @ counts
    high_errors = (values - highs[:, None]).clip(min=0) ** 2 @ counts
    # Zero is represented exactly; any other value has a uniform rounding error.
    rounding_errors = ((highs - lows[:, None]) / 255) ** 2 / 12 * counts[abs(values) > 1e-30].sum()
    errors = _ROUNDING_ERROR_WEIGHT * rounding_errors + low_errors[:, None] + high_errors
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    return float(lows[low]), float(highs[high])


def _iterate_tensors(
    graph: onnx.ModelProto, tensor_names: Iterable[str], feeds: Sequence[Feed]
) -> Iterator[tuple[str, np.ndarray]]:
    if not (names := list(tensor_names)):
        return
    probe, options = onnx.ModelProto(), create_session_options()
    probe.CopyFrom(graph)
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options.intra_op_num_threads = get_default_thread_count()
    session = onnxruntime.InferenceSession(probe.SerializeToString(), options, ["CPUExecutionProvider"])
    for feed in feeds:
        # A routed operator may get no rows.
        yield from (item for item in zip(names, session.run(names, feed), strict=True) if item[1].size)
