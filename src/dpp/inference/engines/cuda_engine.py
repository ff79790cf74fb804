"""Running a model with final weights on an NVIDIA GPU: one upload, one graph replay and one download."""

import threading
from collections import deque
from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dpp.inference.engines.base import EngineOutput
from dpp.inference.engines.cuda_graphs import GraphCache
from dpp.inference.engines.torch_engine import PackedOutput, TorchEngine
from dpp.models.factory import Model
from dpp.routing.operators import DYNAMIC, IDENTITY
from dpp.routing.policy import Adaptive, Budgeted
from dpp.spec import Preprocessing

type Capacities = tuple[tuple[int, tuple[int, int]], ...]  # the items of `Adaptive.capacities`

# Below this dense cost per batch, the kernels that gather rows cost more than the rows that they skip.
MIN_GFLOPS_TO_SKIP = 4.0
_HISTORY_LENGTH = 16
_LOCK = threading.Lock()  # for all engines: PyTorch supports one capture at a time per process


class CapacityPlanner:
    """Predicts from recent batches how many rows the selectors will need, rounded up to a few sizes."""

    def __init__(self, selector_stages: Sequence[int]) -> None:
        self.stages = list(selector_stages)
        self.capacities: Capacities | None = None  # None computes all rows
        self._history: deque[NDArray[np.int64]] = deque(maxlen=_HISTORY_LENGTH)

    def record(self, output: EngineOutput) -> bool:
        """Update `capacities`, and return whether the previous ones sufficed for `output`."""
        if self.capacities is None and (
            not self.stages or output.dense_head_gflops.sum() < MIN_GFLOPS_TO_SKIP
        ):
            return True
        operators = output.operators[:, self.stages]
        counts = np.stack([operators == DYNAMIC, operators != IDENTITY], axis=2).sum(3).max(0)
        did_fit = self.capacities is None or (counts <= [limits for _, limits in self.capacities]).all()
        self._history.append(counts)
        sizes = np.ceil(operators.shape[2] / np.array([8, 4, 2, 1])).astype(int)
        limits = sizes[np.searchsorted(sizes, np.max(self._history, axis=0))].tolist()
        self.capacities = tuple(zip(self.stages, map(tuple, limits), strict=True))
        return bool(did_fit)


def resize_images(images: Tensor, size: tuple[int, int], reducing_gap: float) -> Tensor:
    """Resize uint8 [B, H, W, 3] to `size` (width, height) as Pillow's bilinear filter does."""
    source_sides, sides = images.shape[1:3], size[::-1]
    if source_sides == sides:
        return images
    pixels = images.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
    ratios = [source_side / side for source_side, side in zip(source_sides, sides, strict=True)]
    factors = [max(1, int(ratio / reducing_gap)) for ratio in ratios]
    if factors != [1, 1]:
        pixels = nn.functional.avg_pool2d(pixels, factors, ceil_mode=True)
    # Scales, not a size: a partial last block extends past the image. The epsilon offsets truncation.
    scales = [factor / ratio * (1 + 1e-9) for factor, ratio in zip(factors, ratios, strict=True)]
    pixels = nn.functional.interpolate(pixels, scale_factor=scales, mode="bilinear", antialias=True)
    pixels = pixels[..., : sides[0], : sides[1]].round().permute(0, 2, 3, 1)
    return pixels.to(torch.uint8, memory_format=torch.contiguous_format)


@cache
def _get_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class CudaEngine(TorchEngine):
    resizes_on_device = True

    def __init__(self, model: Model, preprocessing: Preprocessing, device: torch.device, half: bool) -> None:
        super().__init__(model, preprocessing, device, half)
        if half:  # autocast would cast every weight in every call
            for layer in model.modules():
                if isinstance(layer, nn.Conv2d | nn.Linear):
                    layer.half()
        self.graph_cache = GraphCache[PackedOutput]()
        self.planner = CapacityPlanner(model.selector_stages)
        self._stream = _get_stream(device)
        self._stream.wait_stream(torch.cuda.current_stream(device))  # the weights' upload and casts

    @torch.inference_mode()
    def __call__(
        self,
        images: NDArray[np.uint8],
        budget: float | None,
        source_images: NDArray[np.uint8] | None = None,
        size: tuple[int, int] | None = None,
    ) -> EngineOutput:
        """With `size` (width, height), the device resizes `images` to it."""
        with _LOCK, torch.cuda.stream(self._stream):
            inputs = [self._upload(array) for array in (images, source_images) if array is not None]
            if size is not None:
                inputs[0] = resize_images(inputs[0], size, self.graph.preprocessing.reducing_gap)
            if budget:
                return self.graph_cache.run(
                    budget, partial(self.run_packed, Budgeted(budget)), *inputs
                ).download()
            output = self._run_adaptive(self.planner.capacities, inputs)
            if not self.planner.record(output):
                output = self._run_adaptive(None, inputs)
            return output

    def _run_adaptive(self, capacities: Capacities | None, inputs: Sequence[Tensor]) -> EngineOutput:
        policy = Adaptive(None if capacities is None else dict(capacities))
        return self.graph_cache.run(capacities, partial(self.run_packed, policy), *inputs).download()
