"""Any timm model as a source of feature maps at the pyramid's strides."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import timm
import torch
from torch import Tensor, nn

from dpp.errors import DppError

# Transformers in timm accept one input size by default, and each architecture has its own option for more.
_DYNAMIC_SIZE_OPTIONS: dict[str, dict[str, Any]] = {
    "vision_transformer": {"dynamic_img_size": True, "dynamic_img_pad": True},
    "deit": {"dynamic_img_size": True, "dynamic_img_pad": True},
    "eva": {"dynamic_img_size": True, "dynamic_img_pad": True},
    "swin_transformer": {"strict_img_size": False, "always_partition": True},
    "swin_transformer_v2": {"strict_img_size": False, "always_partition": True},
}


def _is_relevant(record: logging.LogRecord) -> bool:
    """timm warns about the classifier's weights, which a backbone drops on purpose."""
    return not record.getMessage().startswith("Unexpected keys")


def _create_timm_model(name: str, pretrained: bool, **options: Any) -> Any:
    if not timm.is_model(name):
        raise DppError(f"timm has no model {name!r}; timm.list_models(pretrained=True) lists the backbones")
    options |= _DYNAMIC_SIZE_OPTIONS.get(timm.models.model_entrypoint(name).__module__.rpartition(".")[2], {})
    logger = logging.getLogger("timm.models._builder")
    logger.addFilter(_is_relevant)
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except (OSError, RuntimeError) as error:
        hint = " To start from random weights, add --set pretrained=false." if pretrained else ""
        raise DppError(f"Cannot create the backbone {name!r}: {error}{hint}") from error
    finally:
        logger.removeFilter(_is_relevant)


class Backbone(nn.Module):
    def __init__(self, name: str, levels: Sequence[int], final_conv: bool, pretrained: bool) -> None:
        super().__init__()
        self.body = _create_timm_model(name, pretrained, features_only=True)
        self.name, self.levels = name, levels
        self.strides: list[int] = self.body.feature_info.reduction()
        # The deepest map among those nearest in stride: a plain ViT has a single stride.
        self.feature_indices = [
            min(
                range(len(self.strides)),
                key=lambda index: (abs(math.log2(self.strides[index]) - level), -index),
            )
            for level in levels
        ]
        self.channels: list[int] = [
            self.body.feature_info.channels()[index] for index in self.feature_indices
        ]
        self.channels_last = getattr(self.body, "output_fmt", None) == "NHWC"
        self.final: nn.Module = nn.Identity()
        if final_conv:
            classifier = _create_timm_model(name, pretrained)
            if not hasattr(classifier, "bn2"):
                raise DppError(
                    f"The backbone {name!r} has no final convolution: add --set trunk_final_conv=false"
                )
            self.final = nn.Sequential(classifier.conv_head, classifier.bn2)
            self.channels[-1] = classifier.conv_head.out_channels

    def forward(self, pixels: Tensor) -> list[Tensor]:
        features, maps = self.body(pixels), []
        for level, index in zip(self.levels, self.feature_indices, strict=True):
            feature = features[index].permute(0, 3, 1, 2) if self.channels_last else features[index]
            size = [side // 2**level for side in pixels.shape[2:]]
            if list(feature.shape[2:]) != size:
                feature = nn.functional.interpolate(feature, size=size, mode="bilinear")
            maps.append(feature)
        return [*maps[:-1], self.final(maps[-1])]

    def get_normalization(self) -> dict[str, tuple[float, ...]]:
        """Return the `mean` and `std`, for values of 0 to 255, that the published weights expect."""
        config: Any = timm.models.get_pretrained_cfg(self.name)
        return {
            name: tuple(round(255 * value, 4) for value in values)
            for name, values in (("mean", config.mean), ("std", config.std))
        }

    def compute_median_weight_rms(self) -> float:
        """Return the median, over the layers, of the weights' root mean square."""
        layers = (weights.detach() for weights in self.parameters() if weights.dim() > 1)
        return torch.stack([weights.square().mean().sqrt() for weights in layers]).median().item()

    def find_early_modules(self, stride: int) -> list[nn.Module]:
        """Return the modules that run until the last map of at most `stride` is computed, in order."""
        executed: list[nn.Module] = []
        indices = [index for index, value in enumerate(self.strides) if value <= stride]
        if not indices:
            return executed
        last_name = self.body.feature_info.module_name(indices[-1]).replace(".", "_")
        hooks = [
            module.register_forward_hook(lambda module, *_: executed.append(module))
            for module in self.body.modules()
        ]
        was_training = self.body.training
        with torch.no_grad():
            self.body.eval()(torch.zeros(1, 3, 224, 224, device=next(self.parameters()).device))
        self.body.train(was_training)
        for hook in hooks:
            hook.remove()
        # A container such as `blocks.1` may be iterated over and never called.
        last_modules = {
            module
            for name, module in self.body.named_modules()
            if f"{name.replace('.', '_')}_".startswith(f"{last_name}_")
        }
        return executed[
            : max((index + 1 for index, module in enumerate(executed) if module in last_modules), default=0)
        ]
