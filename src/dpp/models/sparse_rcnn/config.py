"""The configuration of Sparse R-CNN, of which nano is a small instance."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from dpp.spec import Architecture, Width

Depth = Annotated[int, Field(ge=0, le=24)]
# The paper's largest model has 79 million parameters in its head, and 4 million RoI values per image.
MAX_HEAD_PARAMETERS = 300_000_000
MAX_ROI_VALUES = 50_000_000


class SparseRcnnArchitecture(Architecture):
    """The defaults are Sparse R-CNN on ResNet-50 as published."""

    family: Literal["sparse-rcnn"] = "sparse-rcnn"
    # A plain timm name: "hf-hub:" and "local-dir:" sources would let a model file start a download.
    trunk: str = Field("resnet50.a1_in1k", pattern=r"^[\w.\-]+$")
    """The backbone: the name of any timm model that returns feature maps."""
    trunk_final_conv: bool = False
    """Keep the backbone's last 1×1 convolution, as the paper's MobileNetV2 does."""
    levels: tuple[Annotated[int, Field(ge=2, le=5)], ...] = Field((2, 3, 4, 5), min_length=1)
    """The feature pyramid's levels. Level n has stride 2^n."""
    pyramid: Literal["plain", "separable", "normalised", "lateral"] = "plain"
    """The pyramid's output layers: 3×3, depthwise separable, 3×3 with normalization, or none."""
    pyramid_width: int = Field(256, ge=1, le=1024)
    """The pyramid's channel count."""
    proposal_source: Literal["learned", "image"] = "learned"
    """The initial proposals: learned constants, or the best dense predictions on the image."""
    proposals: int = Field(100, ge=1, le=2000)
    """The proposal count, which is also the maximum number of detections per image."""
    stages: int = Field(6, ge=1, le=24)
    """The number of refinement stages."""
    width: Width = 256
    """The width of a proposal's embedding."""
    heads: int = Field(8, ge=1, le=64)
    """The number of self-attention heads."""
    ffn_width: Width = 2048
    """The hidden width of each stage's feed-forward network."""
    dynamic_width: Width = 64
    """The hidden width of the dynamic convolution."""
    roi_size: int = Field(7, ge=1, le=28)
    """RoIAlign's bins per side."""
    roi_samples: int = Field(2, ge=1, le=4)
    """RoIAlign's samples per side of a bin."""
    level4_box_side: PositiveFloat = 224
    """The side in pixels of a box that is sampled from level 4."""
    class_layers: Depth = 1
    """The number of hidden layers before each classifier."""
    box_layers: Depth = 3
    """The number of hidden layers before each box regressor."""
    max_log_growth: PositiveFloat = math.log(100000 / 16)
    """The maximum increase of a box's log size in one stage."""
    max_log_shrink: PositiveFloat | None = None
    """The maximum decrease of a box's log size in one stage."""

    @model_validator(mode="after")
    def _validate_shapes(self) -> Self:
        if self.levels != tuple(range(self.levels[0], self.levels[-1] + 1)):
            raise ValueError("levels must be consecutive and rising, such as [3, 4, 5]")
        if self.width % self.heads:
            raise ValueError("width must be a multiple of heads")
        return self

    @model_validator(mode="after")
    def _validate_size(self) -> Self:
        bin_count, layer_count = self.roi_size**2, 4 + self.class_layers + self.box_layers
        dynamic_rows = self.pyramid_width * (2 * self.dynamic_width + bin_count)
        parameter_count = (
            self.stages * self.width * (dynamic_rows + 2 * self.ffn_width + layer_count * self.width)
        )
        if parameter_count > MAX_HEAD_PARAMETERS:
            raise ValueError(
                f"the head would have {parameter_count:,} parameters, over the limit of "
                f"{MAX_HEAD_PARAMETERS:,}; "
                "lower width, ffn_width, dynamic_width, pyramid_width, roi_size or stages"
            )
        value_count = self.proposals * bin_count * max(self.pyramid_width, self.dynamic_width)
        if value_count > MAX_ROI_VALUES:
            raise ValueError(
                f"a stage would hold {value_count:,} RoI values per image, over the limit of "
                f"{MAX_ROI_VALUES:,}; "
                "lower proposals, roi_size, pyramid_width or dynamic_width"
            )
        return self


# Where the paper's MobileNetV2 models differ from those defaults.
MOBILENET_V2 = {
    "trunk": "mobilenetv2_100.ra_in1k",
    "trunk_final_conv": True,
    "levels": (4, 5),
    "pyramid": "separable",
}
