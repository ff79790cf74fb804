"""Tracing a model into one ONNX graph that includes the routing."""

import io
import tempfile
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from dpp.errors import DppError
from dpp.files import write_atomically
from dpp.inference.engines.base import EngineOutput
from dpp.inference.engines.inference_model import InferenceModel
from dpp.inference.engines.loading import load_for_inference
from dpp.inference.engines.onnx_engine import create_session_options
from dpp.inference.onnx_cache import ConversionError
from dpp.routing.policy import Budgeted
from dpp.routing.shapes import force_fixed_shapes

BUDGET_METADATA_KEY = "dpp_budget"
DATA_DEPENDENT_OPERATORS = frozenset({"NonZero", "NonMaxSuppression", "If", "Loop"})


class FixedShape(NamedTuple):
    """What a fixed-shape export holds constant."""

    budget: float
    width: int
    height: int


class _DynamicShapeGraph(nn.Module):
    def __init__(self, model: InferenceModel) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, images: Tensor, budget: Tensor, source_images: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        return self.model.run(images, Budgeted(budget), source_images=source_images)

    def create_inputs(self, shape: tuple[int, int, int], budget: float) -> dict[str, Tensor]:
        inputs = {"images": _create_noise(*shape), "budget": torch.tensor(budget, dtype=torch.float64)}
        if self.model.model.needs_source_images:
            inputs["source_images"] = _create_noise(shape[0], 2 * shape[1], 2 * shape[2])
        return inputs


class _FixedShapeGraph(nn.Module):
    def __init__(self, model: InferenceModel, shape: FixedShape) -> None:
        super().__init__()
        self.model, self.shape = model, shape
        # A stretched image fills the input, so nothing needs a mask.
        model.model.has_padded_input = model.preprocessing.resize != "stretch"
        multiple = model.preprocessing.pad_multiple
        if model.model.needs_source_images and (shape.width % multiple or shape.height % multiple):
            raise DppError(f"This model needs an input_shape of multiples of {multiple}, not {shape[1:]}")
        floor = self(**self.create_inputs())[EngineOutput._fields.index("budget_floor")].item()
        if shape.budget < floor:
            raise DppError(
                f"budget={shape.budget:g} is below this model's floor of {np.ceil(floor * 1000) / 1000:g}"
            )

    def forward(
        self, images: Tensor, sizes: Tensor, source_images: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        return self.model.run(images, Budgeted(self.shape.budget), sizes, source_images)

    def create_inputs(self) -> dict[str, Tensor]:
        sides = self.shape.height, self.shape.width
        inputs = {"images": _create_noise(1, *sides), "sizes": torch.tensor([sides])}
        if self.model.model.needs_source_images:
            scale = self.model.preprocessing.source_scale or 1
            inputs["source_images"] = _create_noise(1, scale * sides[0], scale * sides[1])
        return inputs


@torch.no_grad()
def convert_model(path: Path, fixed_shape: FixedShape | None = None) -> onnx.ModelProto:
    """Return the model at `path` as a graph in standard operators, checked against PyTorch."""
    spec, detector = load_for_inference(path, torch.device("cpu"))
    model, metadata = InferenceModel(detector, spec.preprocessing), spec.to_metadata()
    module: _DynamicShapeGraph | _FixedShapeGraph
    if fixed_shape is None:
        module = _DynamicShapeGraph(model).eval()
        # A batch of two and odd sides, so that no size is mistaken for a constant. Some backbones fix their
        # input size when they are traced, so the check uses another.
        inputs, check_inputs = (
            module.create_inputs((2, 131, 197), 0.5),
            module.create_inputs((1, 230, 101), 1),
        )
        axes = {name: {0: "batch"} for name in EngineOutput._fields}
        axes["images"] = {0: "batch", 1: "height", 2: "width"}
        axes["source_images"] = {0: "batch", 1: "source_height", 2: "source_width"}
    else:
        module = _FixedShapeGraph(model.eval(), fixed_shape).eval()
        inputs = check_inputs = module.create_inputs()
        axes, metadata[BUDGET_METADATA_KEY] = {}, repr(fixed_shape.budget)

    try:
        with force_fixed_shapes() if fixed_shape else nullcontext():
            traced = _trace_module(module, inputs, axes)
        graph, scores = _fold_constants(traced, check_inputs)
    except Exception as error:  # neither library's errors share a base class
        raise ConversionError(f"{path} cannot be converted to ONNX: {str(error)[:300]}") from error
    if not _are_scores_close(scores, module(**check_inputs)[EngineOutput._fields.index("scores")].numpy()):
        raise ConversionError(f"{path} cannot be converted to ONNX: the graph's scores differ from PyTorch's")
    if fixed_shape and (operators := DATA_DEPENDENT_OPERATORS & {node.op_type for node in graph.graph.node}):
        raise ConversionError(f"{path} has no fixed-shape form: it uses {', '.join(sorted(operators))}")
    onnx.helper.set_model_props(graph, metadata)
    return graph


def save_graph(graph: onnx.ModelProto, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(graph.SerializeToString())


def _create_noise(batch_size: int, height: int, width: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (batch_size, height, width, 3), dtype=torch.uint8, generator=generator)


def _are_scores_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Compare by the median, since a near tie may swap a few proposals."""
    return bool(np.median(np.isclose(np.sort(actual, None), np.sort(expected, None), rtol=1e-2, atol=1e-9)))


def _trace_module(module: nn.Module, inputs: dict[str, Tensor], axes: dict[str, dict[int, str]]) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        # The deprecated tracer, since a user's first run waits for it: on nano, dynamo takes 9× as long.
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            buffer,  # type: ignore[arg-type]
            dynamo=False,
            autograd_inlining=False,
            opset_version=18,
            input_names=list(inputs),
            output_names=list(EngineOutput._fields),
            dynamic_axes=axes,
        )
    return buffer.getvalue()


def _fold_constants(graph: bytes, inputs: dict[str, Tensor]) -> tuple[onnx.ModelProto, np.ndarray]:
    """Return `graph` with its constants folded into weights, and its scores for `inputs`."""
    options = create_session_options()
    options.intra_op_num_threads = torch.get_num_threads()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as directory:
        options.optimized_model_filepath = str(Path(directory, "graph.onnx"))
        # The quantizer handles MatMul, not Gemm; sessions fuse them again when they load.
        [scores] = onnxruntime.InferenceSession(
            graph, options, ["CPUExecutionProvider"], disabled_optimizers=["MatMulAddFusion"]
        ).run(["scores"], {name: tensor.numpy() for name, tensor in inputs.items()})
        folded = onnx.load(options.optimized_model_filepath)
    del folded.opset_import[1:]  # ONNX Runtime lists its own domains, though no node uses them
    return folded, scores
