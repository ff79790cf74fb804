"""Checkpoints in the authors' layout whose values come from a formula, so that no large file is stored.

The recipes in `weights/` are for timing. Their initial boxes have the sizes and positions of real COCO
objects, and their selector biases make real photos take about the routes that the authors' budget aims at.
"""

import json
import re
import zlib
from pathlib import Path

import numpy as np
import torch

TIMING_RECIPES = Path(__file__).with_name("weights")
TIMING_MODELS = ("timing-m-r50", "timing-l-r50", "timing-m-mobilenet")


def create_formula_tensors(recipe: Path, skip: str | None = None) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, entry in json.loads(recipe.read_text()).items():
        if skip and re.search(skip, name):
            continue
        if "values" in entry:
            values = np.array(entry["values"])
        else:
            noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(entry["shape"])
            values = noise * entry["std"] + entry["mean"]
        tensors[name] = torch.from_numpy(values.astype(np.float32))
    return tensors


def timing_checkpoint(name: str, directory: Path) -> Path:
    path = directory / f"{name}.pth"
    if not path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        torch.save(create_formula_tensors(TIMING_RECIPES / f"{name}.keys.json"), path)
    return path
