"""Loading a model for inference in PyTorch."""

from pathlib import Path

import torch

from dpp.checkpoints.loader import open_model
from dpp.inference.engines.cuda_engine import CudaEngine
from dpp.inference.engines.torch_engine import TorchEngine, resolve_device, set_thread_count
from dpp.models.factory import Model
from dpp.models.layers.fusion import fuse_conv_bn
from dpp.models.layers.ops import Linear
from dpp.spec import ModelSpec


def prepare_for_inference(model: Model, device: torch.device) -> Model:
    model.requires_grad_(False).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    fuse_conv_bn(model.eval())
    model.prepare_for_inference()
    for layer in model.modules():
        if isinstance(layer, Linear):
            layer.is_final = True
    return model


def load_for_inference(path: Path, device: torch.device) -> tuple[ModelSpec, Model]:
    spec, model = open_model(path)
    return spec, prepare_for_inference(model, device)


def start_torch_engine(
    path: Path, device_name: str, threads: int | None, half: bool
) -> tuple[ModelSpec, TorchEngine]:
    set_thread_count(threads)
    device = resolve_device(device_name)
    spec, model = load_for_inference(path, device)
    engine_class = CudaEngine if device.type == "cuda" else TorchEngine
    return spec, engine_class(model, spec.preprocessing, device, half)
