"""Running a model eagerly in PyTorch, on any device."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dpp.errors import DppError
from dpp.inference.engines.base import Engine, EngineOutput, validate_thread_count
from dpp.inference.engines.inference_model import InferenceModel
from dpp.models.factory import Model
from dpp.routing.policy import Adaptive, Budgeted, Policy
from dpp.spec import Preprocessing

_DEVICE_CHOICES = "auto, cpu, cuda, cuda:N or mps"


def resolve_device(name: str) -> torch.device:
    """`auto` is CUDA if it is available, else the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise DppError(f"There is no device {name!r}; choose {_DEVICE_CHOICES}") from error
    if device.type not in ("cpu", "cuda", "mps"):
        raise DppError(f"The device {name!r} is not supported; choose {_DEVICE_CHOICES}")
    if device.type != "cpu" and (device.index or 0) >= torch.get_device_module(device.type).device_count():
        raise DppError(f"PyTorch finds no GPU {name!r} here; use --device cpu")
    return device


def set_thread_count(threads: int | None) -> None:
    if threads is not None:
        torch.set_num_threads(validate_thread_count(threads))


class PackedOutput(NamedTuple):
    """The fields of `EngineOutput` in one tensor, so that one transfer brings them to the host."""

    values: Tensor  # float32
    shapes: list[torch.Size]

    @classmethod
    def pack(cls, outputs: Sequence[Tensor]) -> Self:
        return cls(torch.cat([part.flatten().float() for part in outputs]), [part.shape for part in outputs])

    def download(self) -> EngineOutput:
        values, parts = self.values.to("cpu", copy=True).numpy(), []
        for shape in self.shapes:
            parts.append(values[: math.prod(shape)].reshape(shape))
            values = values[math.prod(shape) :]
        output = EngineOutput(*parts)
        return output._replace(operators=output.operators.astype(np.int64))


class TorchEngine(Engine):
    def __init__(
        self, model: Model, preprocessing: Preprocessing, device: torch.device, half: bool = False
    ) -> None:
        self.graph, self.device = InferenceModel(model, preprocessing).eval(), device
        self.batch_size = 1 if device.type == "cpu" else 16
        # float16 is more precise, but CPUs are fast only in bfloat16.
        self.half_dtype = (torch.bfloat16 if device.type == "cpu" else torch.float16) if half else None

    @torch.inference_mode()
    def __call__(
        self, images: NDArray[np.uint8], budget: float | None, source_images: NDArray[np.uint8] | None = None
    ) -> EngineOutput:
        inputs = (self._upload(array) for array in (images, source_images) if array is not None)
        return self.run_packed(Budgeted(budget) if budget else Adaptive(), *inputs).download()

    def run_packed(self, policy: Policy, images: Tensor, source_images: Tensor | None = None) -> PackedOutput:
        # The cache of cast weights must not outlive a CUDA graph capture.
        with torch.autocast(
            self.device.type, self.half_dtype, self.half_dtype is not None, cache_enabled=False
        ):
            outputs = self.graph.run(images, policy, source_images=source_images)
        return PackedOutput.pack(outputs)

    def _upload(self, images: NDArray[np.uint8]) -> Tensor:
        staging = torch.empty(images.shape, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        np.copyto(staging.numpy(), images)
        return staging.to(self.device, non_blocking=self.device.type == "cuda")
