"""Sparse R-CNN followed by a crop stage: a coarse pass finds the objects, and crops add the detail."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

from torch import Tensor

from dpp.models.layers.backbone import Backbone
from dpp.models.layers.ops import create_constant
from dpp.models.sparse_rcnn.config import SparseRcnnArchitecture
from dpp.models.sparse_rcnn.crop_stage import CropStage, SourceImages
from dpp.models.sparse_rcnn.model import SparseRcnn, SparseRcnnContext
from dpp.routing.cost import Prices
from dpp.routing.detector import ClassifierIndices, Proposals
from dpp.routing.operators import Route
from dpp.routing.registry import create_selectors
from dpp.spec import Routing


@dataclass(kw_only=True)
class CropContext(SparseRcnnContext):
    input_sizes: Tensor  # [B, 2] the height and width of the input area that the source images show
    source: SourceImages | None = None


class SparseRcnnWithCrops(SparseRcnn):
    """The crop stage follows `architecture.stages`, and has a selector unless the model is dense."""

    needs_source_images = True

    def __init__(
        self, architecture: SparseRcnnArchitecture, routing: Routing, class_count: int, pretrained: bool
    ) -> None:
        super().__init__(architecture, routing, class_count, pretrained)
        if self.selector_stages:
            crop_routing = routing.model_copy(update={"selector_stages": (self.stage_count,)})
            [selector] = create_selectors(crop_routing, architecture.width, architecture.heads).values()
            self.selectors[str(self.stage_count)] = selector
            self.selector_stages.append(self.stage_count)
        self.stage_count += 1
        self.crop_stage = CropStage(architecture.width, class_count, pretrained)

    def initialize_crop_stage(self) -> None:
        """Start the crop encoder from the early layers of the trained backbone."""
        backbone = self.crop_stage.encoder.backbone
        if backbone.name == self.trunk.name:
            backbone.load_state_dict(self.trunk.state_dict(), strict=False)

    @override
    def encode(self, pixels: Tensor, sizes: Tensor) -> CropContext:
        context = super().encode(pixels, sizes)
        if self.should_mask_padding:  # the source images are padded like the input
            sizes = create_constant(list(pixels.shape[2:]), pixels.device).expand_as(sizes)
        return CropContext(**vars(context), input_sizes=sizes)

    @override
    def attach_source_images(self, context: SparseRcnnContext, images: Tensor) -> SparseRcnnContext:
        assert isinstance(context, CropContext)
        scales = create_constant(list(images.shape[1:3]), images.device) / context.input_sizes
        context.source = SourceImages(images, scales.flip(1))
        return context

    @override
    def refine(self, stage: int, proposals: Proposals, route: Route, context: SparseRcnnContext) -> Proposals:
        if stage < len(self.stages):
            return super().refine(stage, proposals, route, context)
        assert isinstance(context, CropContext) and context.source, "attach_source_images was not called"
        return self.crop_stage(proposals, route, context.source)

    @override
    def prices(self, context: SparseRcnnContext) -> list[Prices]:
        return [*super().prices(context), self.crop_stage.compute_prices()]

    @override
    def get_classifier_indices(self) -> dict[str, ClassifierIndices]:
        rows = super().get_classifier_indices()
        rows["crop_stage.classify"] = rows.pop(f"stages.{len(self.stages)}.classify")._replace(
            is_residual=True
        )
        return rows

    @override
    def get_backbones(self) -> Sequence[Backbone]:
        return (*super().get_backbones(), self.crop_stage.encoder.backbone)
