"""The configuration of RT-DETR, and the parts of transformers' JSON files that dpp validates."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat

from dpp.spec import Architecture, Preprocessing, Side, Width

LayerCount = Annotated[int, Field(ge=1, le=24)]


class _PartialConfig(BaseModel):
    """Validates the declared fields, and keeps the others for transformers."""

    model_config = ConfigDict(extra="allow", frozen=True)


class BackboneConfig(_PartialConfig):
    # Other types, such as timm_backbone, would let a model file start a download.
    model_type: Literal["rt_detr_resnet", "hgnet_v2"]


class TransformersConfig(_PartialConfig):
    model_type: Literal["rt_detr", "rt_detr_v2", "d_fine"]
    backbone_config: BackboneConfig
    d_model: Width = 256
    decoder_layers: LayerCount = 6
    num_queries: int = 300
    learn_initial_query: Literal[False] = False  # transformers cannot run such a model either


class LabelConfig(BaseModel):
    # transformers omits its default from config.json.
    id2label: dict[int, str] = Field({0: "LABEL_0", 1: "LABEL_1"}, min_length=1)


class _Size(BaseModel):
    height: Side = Field(multiple_of=32)
    width: Side = Field(multiple_of=32)


class ProcessorConfig(BaseModel):
    """preprocessor_config.json, with the defaults of RTDetrImageProcessor."""

    size: _Size = _Size(height=640, width=640)
    do_resize: Literal[True] = True
    resample: Literal[2] = 2  # bilinear
    pad_size: None = None
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = False
    image_mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    image_std: tuple[float, float, float] = (0.229, 0.224, 0.225)

    def to_preprocessing(self) -> Preprocessing:
        factor = self.rescale_factor if self.do_rescale else 1
        mean, std = (self.image_mean, self.image_std) if self.do_normalize else ((0, 0, 0), (1, 1, 1))
        return Preprocessing.model_validate(
            {
                "resize": "stretch",
                "short_side": self.size.height,
                "long_side": self.size.width,
                "reducing_gap": 100,
                "mean": [value / factor for value in mean],
                "std": [value / factor for value in std],
            }
        )


class RtDetrArchitecture(Architecture):
    family: str = "rt-detr"
    proposals: int = Field(300, ge=1, le=2000)
    """The query count, which is also the maximum number of detections per image."""
    transformers_config: TransformersConfig

    internal_fields = frozenset({"family", "transformers_config"})
