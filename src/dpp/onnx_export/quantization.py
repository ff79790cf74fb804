"""int8 quantization of an exported graph. Selectors, predictors and box decoding stay in float."""

import logging
import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization

from dpp.onnx_export.bias_correction import correct_biases, is_depthwise
from dpp.onnx_export.calibration import Feed, measure_ranges

# Smaller matrices gain little, and among them are all that choose routes or regress boxes.
_MIN_MATRIX_SIZE = 256 * 1024
# A narrow backbone's first convolutions have few channels, so rounding them costs the most accuracy.
_MAX_FLOAT_STEM_WEIGHTS = 1024
_NO_NODE = ["no node"]  # an empty list would mean every node
_FEATURE_OPERATORS = ("Conv", "Add", "MaxPool", "Relu", "Clip")


class _CalibrationReader:
    def __init__(self, feeds: Sequence[Feed]) -> None:
        self.feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self.feeds, None)


@contextmanager
def _silence_root_logger() -> Iterator[None]:
    """The quantizer logs advice on preprocessing to the root logger, and would install a handler there."""
    handler, root = logging.NullHandler(), logging.getLogger()
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)


def quantize(float_graph: onnx.ModelProto, feeds: Sequence[Feed]) -> onnx.ModelProto:
    """Return an int8 copy of `float_graph`, calibrated on the inputs `feeds`."""
    graph = onnx.ModelProto()
    graph.CopyFrom(float_graph)
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.graph.initializer}
    feature_nodes = _find_feature_nodes(graph, sizes)
    nodes = [node for node in graph.graph.node if node.name in feature_nodes]
    initializers = {tensor.name: tensor for tensor in graph.graph.initializer}
    convolutions = [node for node in nodes if node.op_type == "Conv"]
    activations = {name for node in nodes for name in (node.input[0], node.output[0])}
    overrides: dict[str, Any] = {
        name: [{"rmin": np.float32(low), "rmax": np.float32(high)}]
        for name, (low, high) in measure_ranges(graph, activations, feeds).items()
    }
    for node in convolutions:
        if is_depthwise(node, initializers[node.input[1]]):
            overrides[node.input[1]] = [{"axis": 0, "reduce_range": False}]
    correct_biases(graph, convolutions, feeds)
    weight_options: dict[str, Any] = {
        "weight_type": quantization.QuantType.QInt8,
        "per_channel": True,
        "reduce_range": True,  # see MAX_WEIGHT
    }
    with tempfile.TemporaryDirectory() as directory, _silence_root_logger():
        paths = [Path(directory, f"{name}.onnx") for name in ("float", "static", "dynamic")]
        onnx.save(graph, paths[0])
        quantization.quantize_static(
            paths[0],
            paths[1],
            _CalibrationReader(feeds[:1]),  # required, though the overrides replace its ranges
            op_types_to_quantize=list(_FEATURE_OPERATORS),
            nodes_to_quantize=feature_nodes,
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"TensorQuantOverrides": overrides},
            **weight_options,
        )
        # The head's activations vary too much from row to row for fixed ranges.
        quantization.quantize_dynamic(
            paths[1],
            paths[2],
            op_types_to_quantize=["MatMul"],
            nodes_to_quantize=_find_large_products(graph, sizes),
            **weight_options,
        )
        result = onnx.load(paths[2])
    onnx.helper.set_model_props(result, {entry.key: entry.value for entry in float_graph.metadata_props})
    return result


def _find_feature_nodes(graph: onnx.ModelProto, sizes: dict[str, int]) -> list[str]:
    """Convolutions after a narrow stem, and the sums, poolings and activations between them."""
    maps: set[str] = set()
    names = []
    for node in graph.graph.node:
        if node.op_type == "Conv" and (
            node.input[1] not in sizes or (not maps and sizes[node.input[1]] <= _MAX_FLOAT_STEM_WEIGHTS)
        ):
            continue
        inputs = node.input[:1] if node.op_type in ("Clip", "Resize") else node.input
        if node.op_type == "Conv" or (
            node.op_type in (*_FEATURE_OPERATORS, "Resize") and maps.issuperset(inputs)
        ):
            maps.update(node.output)
            names.append(node.name)
    return names or _NO_NODE


def _find_large_products(graph: onnx.ModelProto, sizes: dict[str, int]) -> list[str]:
    products = (node for node in graph.graph.node if node.op_type == "MatMul")
    return [node.name for node in products if sizes.get(node.input[1], 0) >= _MIN_MATRIX_SIZE] or _NO_NODE
