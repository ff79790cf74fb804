"""From a model's spec to the model, and from pixels to its input."""

from typing import Any

from torch import Tensor, nn

from dpp.models.layers.ops import create_constant
from dpp.models.registry import get_family
from dpp.routing.detector import RoutedDetector
from dpp.spec import ModelSpec, Preprocessing

Model = RoutedDetector[Any]


def create_model(spec: ModelSpec, pretrained: bool = False) -> Model:
    """Create the model of `spec`'s family. `pretrained` loads the backbone's published weights."""
    return get_family(spec).create_model(spec, pretrained)


def normalize_images(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """uint8 [B, H, W, 3] -> float [B, 3, H', W'], padded with zeros at the bottom and the right."""
    # Along whole rows: broadcasting over the three channels is several times slower.
    mean, std = (
        create_constant(values, images.device).repeat(images.shape[2])
        for values in (preprocessing.mean, preprocessing.std)
    )
    pixels = ((images.flatten(2).float() - mean) / std).view(images.shape).permute(0, 3, 1, 2)
    multiple = preprocessing.pad_multiple
    bottom, right = ((multiple - side % multiple) % multiple for side in pixels.shape[2:])
    return nn.functional.pad(pixels, (0, right, 0, bottom))
