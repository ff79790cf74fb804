"""Creating transformers' RT-DETR and D-FINE models from a validated configuration."""

from annotationlib import Format, get_annotations
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from transformers import CONFIG_MAPPING, AutoModelForObjectDetection

from dpp.errors import DppError
from dpp.models.layers.pretrained import suppress_load_report
from dpp.models.rt_detr.config import TransformersConfig


def create_transformers_model(config: TransformersConfig, class_count: int) -> Any:
    try:
        return AutoModelForObjectDetection.from_config(_convert_config(config, class_count))
    except Exception as error:  # transformers' validation errors share no base class
        raise DppError(f"Invalid {config.model_type} configuration: {error}") from error


def load_transformers_model(directory: Path, config: TransformersConfig, class_count: int) -> Any:
    try:
        with suppress_load_report():
            model, report = AutoModelForObjectDetection.from_pretrained(
                directory,
                config=_convert_config(config, class_count),
                dtype=torch.float32,
                use_safetensors=True,
                local_files_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except Exception as error:  # as above
        raise DppError(f"Cannot load {directory}: {error}") from error
    # transformers would initialize these at random.
    if keys := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise DppError(
            f"{directory}: model.safetensors does not fit config.json; {len(keys)} tensors are missing or "
            f"have other shapes, such as {keys[0]}"
        )
    return model


def _convert_config(config: TransformersConfig, class_count: int) -> Any:
    backbone = _create_config(config.backbone_config)
    # Anchors follow the input size, so none are precomputed for `anchor_image_size`.
    return _create_config(config, backbone_config=backbone, num_labels=class_count, anchor_image_size=None)


def _create_config(config: BaseModel, **overrides: Any) -> Any:
    """Pass on only the architecture's own fields: a general one can name a kernel to download and run."""
    values = config.model_dump()
    config_class = CONFIG_MAPPING[values["model_type"]]
    names = {name.removeprefix("_") for name in get_annotations(config_class, format=Format.STRING)}
    return config_class(**{name: values[name] for name in names & values.keys()} | overrides)
