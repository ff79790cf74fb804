"""The few operations whose fastest form depends on where they run. Models need not choose."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import nms

from dpp.models.boxes import compute_pairwise_intersection
from dpp.routing.shapes import requires_fixed_shapes

# Below this many multiply-adds, oneDNN's set-up costs more than it saves.
_ONEDNN_MIN_MACS = 2_000_000
_TYPICAL_ROW_COUNT = 32
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# The longest chain of boxes, each suppressing the next, that fixed-shape NMS resolves exactly.
_NMS_ITERATIONS = 14


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Where it is only emulated, float32 is faster."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def keep_slow_kernels_in_float32(model: nn.Module) -> None:
    """oneDNN's gradient of a strided depthwise convolution is 50× slower in bfloat16 than in float32."""
    contexts = ExitStack()

    def disable_autocast(_: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
        if not inputs[0].requires_grad:
            return None
        contexts.enter_context(torch.autocast("cpu", enabled=False))
        return inputs[0].float()

    def restore_autocast(_: nn.Module, inputs: object, output: Tensor | None) -> Tensor | None:
        contexts.close()
        if output is None or not torch.is_autocast_enabled("cpu"):
            return None
        return output.to(torch.get_autocast_dtype("cpu"))

    for module in model.modules():
        if isinstance(module, nn.Conv2d) and module.groups > 1 and max(module.stride) > 1:
            module.register_forward_pre_hook(disable_autocast)
            module.register_forward_hook(restore_autocast, always_call=True)


def _should_use_onednn(inputs: Tensor, weight: Tensor) -> bool:
    return (
        not torch.jit.is_tracing()
        and inputs.device.type == "cpu"
        and inputs.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and inputs.numel() * weight.shape[0] >= _ONEDNN_MIN_MACS
        and torch.backends.mkl.is_available()
        and bool(torch.backends.mkldnn.enabled)
    )


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear map, through oneDNN on CPUs with AVX-512, which MKL, the default, does not use on AMD's."""
    if torch.jit.is_tracing():  # as MatMul, since the quantizer fails on a Gemm whose weights are shared
        return inputs @ weight.T if bias is None else inputs @ weight.T + bias
    if not (_HAS_AVX512 and _should_use_onednn(inputs, weight)):
        return nn.functional.linear(inputs, weight, bias)
    rows = inputs.reshape(-1, weight.shape[1]).contiguous()
    return nn.functional.linear(rows.to_mkldnn(), weight, bias).to_dense().view(*inputs.shape[:-1], -1)


class Linear(nn.Linear):
    """The only user of private PyTorch operators: no public one keeps weights in oneDNN's layout.

    That layout makes Sparse R-CNN's largest product 1.7× faster.
    """

    is_final = False  # set once the weights will not change again

    @cached_property
    def _packed_weight(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight, _TYPICAL_ROW_COUNT)

    def forward(self, input: Tensor) -> Tensor:
        if self.is_final and _should_use_onednn(input, self.weight):
            return torch.ops.mkldnn._linear_pointwise(input, self._packed_weight, self.bias, "none", [], "")
        return linear(input, self.weight, self.bias)


def sum_weighted_rows(table: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """[R, C] sums of the rows `index` [R, T] of `table` [cells, C], weighted by `weights` [R, T]."""
    if torch.jit.is_tracing():  # embedding_bag exports as a slow loop
        return (weights[:, None] @ nn.functional.embedding(index, table)).squeeze(1)
    return nn.functional.embedding_bag(index, table, per_sample_weights=weights, mode="sum")


class _BatchedNms(torch.autograd.Function):
    """Rows of (image, 0, box), as ONNX's NonMaxSuppression gives them, for a batch of any size."""

    @staticmethod
    def forward(ctx: Any, boxes: Tensor, scores: Tensor, limit: int, iou: float) -> Tensor:
        kept = [nms(*image, iou)[:limit] for image in zip(boxes, scores[:, 0], strict=True)]
        return torch.cat(
            [torch.stack([box * 0 + image, box * 0, box], dim=1) for image, box in enumerate(kept)]
        )

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, limit: int, iou: float) -> Any:
        constants = (graph.op("Constant", value_t=torch.tensor([value])) for value in (limit, iou))
        return graph.op("NonMaxSuppression", boxes, scores, *constants)


def compute_nms_keep_mask(boxes: Tensor, scores: Tensor, limit: int, iou: float) -> Tensor:
    """[B, C] 1 for the boxes that NMS keeps, else 0. `boxes` [B, C, 4] are sorted by descending `scores`.

    Boxes after an image's first `limit` kept ones may be reported either way.
    """
    if requires_fixed_shapes(boxes.device):
        return _compute_cluster_nms(boxes.float(), iou).to(scores.dtype)
    kept = _BatchedNms.apply(boxes.float(), scores.float()[:, None], limit, iou)
    flags = torch.zeros_like(scores).flatten()
    rows = kept[:, 0] * scores.shape[1] + kept[:, 2]
    return flags.index_put((rows,), torch.ones_like(rows, dtype=scores.dtype)).view_as(scores)


def _compute_cluster_nms(boxes: Tensor, iou: float) -> Tensor:
    """Cluster-NMS (Zheng et al., 2020) has fixed shapes, and converges to greedy NMS."""
    intersection, area = compute_pairwise_intersection(boxes)
    area = area * (iou / (1 + iou))  # IoU > t if and only if intersection > t / (1 + t) · (a + b)
    dtype = torch.float32 if boxes.device.type == "cpu" else torch.float16  # exact for 0 and 1
    suppresses = (intersection > area[:, None] + area[..., None]).to(dtype).triu(1)
    # The first box is always kept, so is_kept @ transition = 1 − is_kept @ suppresses, in one kernel.
    transition = (torch.arange(area.shape[1], device=boxes.device) == 0).to(dtype)[:, None] - suppresses
    is_kept = torch.ones_like(area[:, None], dtype=dtype)
    for _ in range(_NMS_ITERATIONS):
        is_kept = (is_kept @ transition).relu()
    return is_kept[:, 0]


def create_constant(values: Sequence[float | Tensor], device: torch.device) -> Tensor:
    """Return a small read-only vector. Unlike `torch.tensor`, a repeated call is safe in a CUDA graph."""
    if any(isinstance(value, Tensor) for value in values):  # traced sizes
        return torch.stack([torch.as_tensor(value) for value in values])
    if device.type == "cpu":
        return torch.tensor(values)
    return _upload_constant(device, *values)


# Unbounded, since CUDA graphs keep pointers to these tensors.
@lru_cache(maxsize=None, typed=True)
def _upload_constant(device: torch.device, *values: float) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, device=device)
