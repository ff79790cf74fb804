"""From a model's name, path or hub address to its local file. Needs no PyTorch."""

import os
from pathlib import Path

from dpp.checkpoints.download import AUTHORS_FILES, download_checkpoint
from dpp.checkpoints.hub import (
    HUB_PREFIX,
    MODEL_FILE,
    REPOSITORY_PATTERN,
    TRANSFORMERS_CONFIG_FILES,
    download_repository,
)
from dpp.errors import DppError

__all__ = [
    "DEFAULT_MODEL",
    "MODEL_FILE",
    "ModelLike",
    "get_bundled_path",
    "list_model_files",
    "resolve_model_path",
]

ModelLike = str | os.PathLike[str] | None

DEFAULT_MODEL = "detr-r50"
BUNDLED_MODELS = (DEFAULT_MODEL, "nano-coco")
HUB_MODELS = {
    "dfine-n": "ustc-community/dfine-nano-coco",
    "dfine-s": "ustc-community/dfine-small-coco",
    "dfine-m": "ustc-community/dfine-medium-coco",
    "dfine-l": "ustc-community/dfine-large-coco",
    "dfine-x": "ustc-community/dfine-xlarge-coco",
    "rtdetr-r18": "PekingU/rtdetr_v2_r18vd",
    "rtdetr-r50": "PekingU/rtdetr_v2_r50vd",
}


def resolve_model_path(model: ModelLike) -> Path:
    """Return the model's file. Only a listed name or an `hf://` address causes a request."""
    if model is None:  # the default must not depend on the working directory
        return get_bundled_path(DEFAULT_MODEL)
    name, path = os.fspath(model), Path(model)
    if name.startswith(HUB_PREFIX):
        return download_repository(name.removeprefix(HUB_PREFIX))
    if (path / MODEL_FILE).is_file():
        return path / MODEL_FILE
    if name in BUNDLED_MODELS:
        return get_bundled_path(name)
    if path.is_file():
        return path
    if name in HUB_MODELS:
        return download_repository(HUB_MODELS[name])
    if name in AUTHORS_FILES:
        return download_checkpoint(name)
    if path.is_dir():
        raise DppError(f"{name} holds no {MODEL_FILE}; pass a training directory or a model file")
    address = name if REPOSITORY_PATTERN.fullmatch(name) else "OWNER/NAME"
    raise DppError(
        f"There is no model {name!r}. Pass a training directory, a model file, or one of "
        f"{', '.join([*BUNDLED_MODELS, *HUB_MODELS, *AUTHORS_FILES])}. "
        f"For a Hugging Face repository, write {HUB_PREFIX}{address}."
    )


def get_bundled_path(name: str) -> Path:
    return Path(__file__).with_name(f"{name}.safetensors")


def list_model_files(path: Path) -> list[Path]:
    """Return every file that defines the model: a `save_pretrained` directory has more than the weights."""
    config_paths = map(path.with_name, TRANSFORMERS_CONFIG_FILES if path.name == MODEL_FILE else ())
    return [path, *filter(Path.is_file, config_paths)]
