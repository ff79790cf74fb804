"""Bias correction (Nagel et al., ICCV 2019): cancel the shift in a mean that rounding the weights causes."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from dpp.onnx_export.calibration import Feed, measure_channel_means

# Without VNNI, AVX2 sums pairs of products in 16 bits, which 8-bit weights would saturate. Depthwise
# kernels are summed in 32 bits.
MAX_WEIGHT, MAX_DEPTHWISE_WEIGHT = 64, 127


def is_depthwise(node: onnx.NodeProto, weight: onnx.TensorProto) -> bool:
    return weight.dims[1] == 1 and any(
        item.name == "group" and item.i == weight.dims[0] for item in node.attribute
    )


def correct_biases(
    graph: onnx.ModelProto, convolutions: Sequence[onnx.NodeProto], feeds: Sequence[Feed]
) -> None:
    """Change the biases of `convolutions` in place, for the rounding that the quantizer will apply."""
    initializers = {tensor.name: tensor for tensor in graph.graph.initializer}
    use_counts = Counter(name for node in graph.graph.node for name in node.input)
    input_means = measure_channel_means(graph, {node.input[0] for node in convolutions}, feeds)
    for node in convolutions:
        if len(node.input) < 3 or use_counts[node.input[2]] > 1 or node.input[0] not in input_means:
            continue
        weight, bias = (initializers[name] for name in node.input[1:])
        values = numpy_helper.to_array(weight)  # [output channels, input channels per group, H, W]
        max_weight = MAX_DEPTHWISE_WEIGHT if is_depthwise(node, weight) else MAX_WEIGHT
        step = np.abs(values).max((1, 2, 3), keepdims=True).clip(min=1e-12) / max_weight
        error = (values - (values / step).round() * step).sum((2, 3))
        means = input_means[node.input[0]].reshape(-1, 1, values.shape[1])  # by group
        shift = (error.reshape(len(means), -1, values.shape[1]) * means).sum(2).ravel()
        bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) + shift, bias.name))
