"""Importing the `.pth` files of DPP, Sparse R-CNN and MMDetection's Sparse R-CNN."""

import math
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from dpp.checkpoints import key_mapping
from dpp.checkpoints.coco_classes import COCO_CLASSES
from dpp.checkpoints.safetensors_io import load_weights
from dpp.checkpoints.unpickling import read_checkpoint
from dpp.errors import DppError, format_validation_error
from dpp.models.factory import Model, create_model
from dpp.models.sparse_rcnn.config import MOBILENET_V2, SparseRcnnArchitecture
from dpp.spec import Category, ModelSpec, Routing


def load_pth(path: Path) -> tuple[ModelSpec, Model]:
    content = read_checkpoint(path)
    tensors = content.get("model", content.get("state_dict", content)) if isinstance(content, dict) else None
    if not isinstance(tensors, dict) or not any("init_proposal" in str(name) for name in tensors):
        raise DppError(f"{path} is not a checkpoint of DPP or Sparse R-CNN")
    if invalid_keys := [
        name for name, value in tensors.items() if not isinstance(name, str) or not isinstance(value, Tensor)
    ]:
        raise DppError(f"{path}: {invalid_keys[0]} is not a tensor")
    if all(name.startswith("module.") for name in tensors):
        tensors = {name.removeprefix("module."): tensor for name, tensor in tensors.items()}

    rules, settings = _identify_layout(tensors)
    get_file_key = partial(key_mapping.rename_key, rules)

    def get_matrix_shape(name: str) -> torch.Size:
        if get_file_key(name) not in tensors or tensors[get_file_key(name)].dim() != 2:
            raise DppError(f"{path}: the matrix {get_file_key(name)} is missing")
        return tensors[get_file_key(name)].shape

    stages = {
        name: int(match[1]) for name in tensors if (match := re.search(r"(?:series|bbox_head)\.(\d+)", name))
    }
    proposal_count, width = get_matrix_shape("source.embeddings")
    try:
        spec = ModelSpec(
            architecture=SparseRcnnArchitecture(
                proposals=proposal_count,
                width=width,
                stages=max(stages.values(), default=0) + 1,
                ffn_width=get_matrix_shape("stages.0.ffn.0.weight")[0],
                **settings,
            ),
            routing=Routing(
                selector="released",
                selector_stages=tuple(
                    sorted({stage for name, stage in stages.items() if "score_predictor" in name})
                ),
            ),
            classes=_read_classes(content, get_matrix_shape("stages.0.classify.weight")[0]),
        )
    except ValidationError as error:
        raise DppError(f"{path}: {format_validation_error(error)}") from error
    return spec, load_weights(create_model(spec), tensors, path, get_file_key)


def _identify_layout(tensors: dict[str, Tensor]) -> tuple[key_mapping.Rules, dict[str, Any]]:
    def has_key(part: str) -> bool:
        return any(part in name for name in tensors)

    settings: dict[str, Any] = {"trunk": "resnet101"} if has_key("res4.22.") or has_key("layer3.22.") else {}
    if has_key("roi_head."):
        limit = math.log(1000 / 16)
        return key_mapping.MMDETECTION, {**settings, "max_log_growth": limit, "max_log_shrink": limit}
    head = {
        **key_mapping.AUTHORS_HEAD,
        **(key_mapping.TORCH_ATTENTION if has_key("in_proj_") else key_mapping.DPP_ATTENTION),
    }
    return (
        ({**key_mapping.MOBILENET, **head}, MOBILENET_V2)
        if has_key("backbone.body.")
        else ({**key_mapping.RESNET, **head}, settings)
    )


def _read_classes(content: dict[str, Any], class_count: int) -> tuple[Category, ...]:
    """MMDetection stores class names. The others store none, and were published for COCO."""
    stored: Any = content
    for key in ("meta", "dataset_meta", "classes"):
        stored = stored.get(key) if isinstance(stored, dict) else None
    class_names = (
        list(map(str, stored)) if isinstance(stored, list | tuple) and len(stored) == class_count else None
    )
    if class_count == len(COCO_CLASSES) and class_names in (
        None,
        [category.name for category in COCO_CLASSES],
    ):
        return COCO_CLASSES
    return tuple(
        Category(id=key, name=class_names[key] if class_names else f"class {key}")
        for key in range(class_count)
    )
