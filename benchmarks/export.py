"""The dynamic-shape and fixed-shape exports at one budget, in two runtimes: python benchmarks/export.py

Times are of the graph alone, on an input of the fixed shape.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from common import format_speedup, print_header, print_row, time_interleaved
from openvino_runtime import OpenVinoSession
from PIL import Image

import dpp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--models", nargs="+", default=["nano-coco"])
parser.add_argument("--input-shape", nargs=2, type=int, default=(448, 320), metavar=("WIDTH", "HEIGHT"))
parser.add_argument("--budget", type=float, default=0.5)
parser.add_argument("--threads", type=int, default=1)
arguments = parser.parse_args()

shape = tuple(arguments.input_shape)
photo = Image.open(Path(__file__).parents[1] / "examples" / "coffee.jpg")
images = np.array(photo.resize(shape))[None]
print_header("model", "dynamic, ms", "fixed, ms", "dynamic in OpenVINO, ms", "fixed in OpenVINO, ms")
for model in arguments.models:
    with tempfile.TemporaryDirectory() as directory:
        paths = [
            dpp.export(model, Path(directory, "dynamic.onnx")).path,
            dpp.export(model, Path(directory, "fixed.onnx"), budget=arguments.budget, input_shape=shape).path,
        ]
        detectors = [dpp.load(path, threads=arguments.threads) for path in paths * 2]
        for detector, path in zip(detectors[2:], paths, strict=True):
            detector.engine.session = OpenVinoSession(path, arguments.threads)
    options = {"budget": arguments.budget}
    if scale := detectors[0].spec.preprocessing.source_scale:
        options["source_images"] = np.array(photo.resize([scale * side for side in shape]))[None]
    runners = {str(index): partial(detector.engine, **options) for index, detector in enumerate(detectors)}
    dynamic, *others = time_interleaved(runners, [images] * 3, rounds=5).values()
    print_row(model, dynamic, *(format_speedup(dynamic, milliseconds) for milliseconds in others))
