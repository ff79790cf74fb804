"""Opening a model file of any kind in PyTorch."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from dpp.checkpoints.hub import MODEL_FILE
from dpp.checkpoints.pth_converter import load_pth
from dpp.checkpoints.safetensors_io import load_safetensors, read_metadata
from dpp.errors import DppError, format_validation_error
from dpp.models.factory import Model
from dpp.models.registry import iterate_families
from dpp.spec import METADATA_KEY, ModelSpec


class _TransformersConfig(BaseModel):
    model_type: str


def open_model(path: Path) -> tuple[ModelSpec, Model]:
    if path.suffix.lower() == ".onnx":
        raise DppError(
            f"{path} is an exported file, which only the onnx engine runs; pass the model it came from"
        )
    if path.suffix.lower() in (".pth", ".pt"):
        return load_pth(path)
    config_path = path.with_name("config.json")
    if path.name == MODEL_FILE and config_path.is_file() and METADATA_KEY not in read_metadata(path):
        return _import_pretrained(config_path)
    return load_safetensors(path)


def _import_pretrained(config_path: Path) -> tuple[ModelSpec, Model]:
    supported_types: list[str] = []
    try:
        model_type = _TransformersConfig.model_validate_json(config_path.read_bytes()).model_type
        for family in iterate_families():
            if model_type in family.transformers_model_types:
                return family.import_pretrained(config_path.parent)
            supported_types += sorted(family.transformers_model_types)
    except ValidationError as error:
        raise DppError(
            f"{config_path.parent} has an unsupported configuration: {format_validation_error(error)}"
        ) from error
    raise DppError(f"{config_path} has model_type {model_type!r}; dpp imports {', '.join(supported_types)}")
