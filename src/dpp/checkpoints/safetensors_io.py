"""The project's own format: one safetensors file with a `ModelSpec` in its metadata."""

from collections.abc import Callable, Mapping
from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from dpp.errors import DppError, format_validation_error
from dpp.files import write_atomically
from dpp.models.factory import Model, create_model
from dpp.models.registry import parse_architecture
from dpp.spec import ModelSpec


def save_model(path: Path, spec: ModelSpec, tensors: Mapping[str, Tensor]) -> None:
    content = save({name: value.contiguous() for name, value in tensors.items()}, spec.to_metadata())
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def read_metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except SafetensorError as error:
        raise DppError(f"{path} is corrupt or not a model file ({error})") from error


def load_safetensors(path: Path) -> tuple[ModelSpec, Model]:
    try:
        spec = parse_architecture(ModelSpec.from_metadata(read_metadata(path), path))
    except ValidationError as error:
        raise DppError(f"{path} has an invalid architecture: {format_validation_error(error)}") from error
    return spec, load_weights(create_model(spec), load_file(path), path)


def load_weights(
    model: Model, tensors: Mapping[str, Tensor], path: Path, get_file_key: Callable[[str], str] = str
) -> Model:
    """Load `tensors`, which must be exactly the model's. Errors name the keys as the file does."""
    expected, tensors = _drop_batch_counters(model.get_stored_state()), _drop_batch_counters(tensors)
    model_keys = {get_file_key(key): key for key in expected}
    errors = {
        "missing": [key for key in model_keys if key not in tensors],
        "unexpected": [key for key in tensors if key not in model_keys],
        "mismatched": [
            f"{key} ({list(tensor.shape)}, expected {list(expected[model_keys[key]].shape)})"
            for key, tensor in tensors.items()
            if key in model_keys and tensor.shape != expected[model_keys[key]].shape
        ],
    }
    if any(errors.values()):
        details = (
            f"{len(keys)} {kind}: {', '.join(keys[:5])}{'…' * (len(keys) > 5)}"
            for kind, keys in errors.items()
            if keys
        )
        raise DppError(f"{path}: its tensors do not fit the architecture. {'; '.join(details)}")
    model.load_state_dict({model_key: tensors[key] for key, model_key in model_keys.items()}, strict=False)
    return model.eval()


def _drop_batch_counters(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor for key, tensor in tensors.items() if not key.endswith("num_batches_tracked")}
