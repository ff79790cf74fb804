"""int8 files for timing. Speed does not depend on the calibration, so a few images suffice."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from common import BENCHMARK_CACHE
from PIL import Image

from dpp.data.preprocess import preprocess
from dpp.inference.onnx_cache import get_cached_path
from dpp.onnx_export.converter import convert_model, save_graph
from dpp.onnx_export.quantization import quantize
from dpp.spec import ModelSpec


def create_int8_file(model_path: Path, images: Sequence[Image.Image]) -> Path:
    path = BENCHMARK_CACHE / f"int8-{get_cached_path(model_path).name}"
    if not path.exists():
        graph = convert_model(model_path)
        spec = ModelSpec.from_metadata({entry.key: entry.value for entry in graph.metadata_props}, model_path)
        feeds = [
            {"images": preprocess(image, spec.preprocessing)[None], "budget": np.array(0.0)}
            for image in images
        ]
        save_graph(quantize(graph, feeds), path)
    return path
