"""Sparse R-CNN (Sun et al., CVPR 2021). With selectors it is DPP."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from dpp.errors import DppError
from dpp.models.layers.backbone import Backbone
from dpp.models.sparse_rcnn.config import SparseRcnnArchitecture
from dpp.models.sparse_rcnn.fpn import FeaturePyramidNetwork, Level
from dpp.models.sparse_rcnn.proposals import (
    ImageProposals,
    LearnedProposals,
    ProposalGenerator,
)
from dpp.models.sparse_rcnn.roi_align import MultiScaleRoIAlign
from dpp.models.sparse_rcnn.stage import DynamicHeadStage, FirstStageCache
from dpp.routing.cost import Prices
from dpp.routing.detector import ClassifierIndices, DensePredictions, Proposals, RoutedDetector
from dpp.routing.operators import Route
from dpp.routing.registry import create_selectors
from dpp.routing.shapes import requires_fixed_shapes
from dpp.spec import Routing


@dataclass
class SparseRcnnContext:
    extract_rois: Callable[[Tensor, Tensor], Tensor]  # boxes and their images -> RoIs
    proposals: Proposals
    dense_predictions: DensePredictions | None = None
    overlaps: Tensor | None = None


class SparseRcnn(RoutedDetector[SparseRcnnContext]):
    def __init__(
        self, architecture: SparseRcnnArchitecture, routing: Routing, classes: int, pretrained: bool = False
    ) -> None:
        width, levels, channels = architecture.width, architecture.levels, architecture.pyramid_width

        selectors = create_selectors(routing, width, architecture.heads)
        super().__init__(architecture.stages, selectors, routing.budget_taper)
        self.class_count = classes
        self.trunk = Backbone(architecture.trunk, levels, architecture.trunk_final_conv, pretrained)
        self.pyramid = FeaturePyramidNetwork(self.trunk.channels, levels, channels, architecture.pyramid)
        self.source: ProposalGenerator
        if architecture.proposal_source == "image":
            self.source = ImageProposals(architecture.proposals, width, classes, channels, levels)
        elif 0 in selectors:
            raise DppError(
                f"selector_stages={list(selectors)} must not include 0 with proposal_source='learned': "
                "stage 0 has no image features."
            )
        else:
            self.source = LearnedProposals(architecture.proposals, width, classes)
        self.sampler = MultiScaleRoIAlign(
            levels, architecture.roi_size, architecture.roi_samples, architecture.level4_box_side
        )
        self.stages = nn.ModuleList(
            DynamicHeadStage(architecture, classes) for _ in range(architecture.stages)
        )
        self.first_stage_cache: FirstStageCache | None = None

    def encode(self, pixels: Tensor, sizes: Tensor) -> SparseRcnnContext:
        # The number of cells that a lazy level computes depends on the data.
        lazy = not self.source.reads_image and not requires_fixed_shapes(pixels.device)
        return self.create_context(self.pyramid(self.trunk(pixels), lazy), sizes)

    def create_context(self, pyramid: Sequence[Level], sizes: Tensor) -> SparseRcnnContext:
        return SparseRcnnContext(
            self.sampler.bind(pyramid), *self.source(pyramid, sizes, self.has_padded_input)
        )

    def propose(self, context: SparseRcnnContext) -> Proposals:
        return context.proposals

    def refine(self, stage: int, proposals: Proposals, route: Route, context: SparseRcnnContext) -> Proposals:
        if stage > 0:
            proposals = proposals._replace(boxes=proposals.boxes.detach())
        cache = self.first_stage_cache if stage == 0 else None
        return self.stages[stage](proposals, route, context.extract_rois, context.overlaps, cache)

    def prices(self, context: SparseRcnnContext) -> list[Prices]:
        return [stage.compute_prices() for stage in self.stages if isinstance(stage, DynamicHeadStage)]

    def get_deciding_stages(self) -> Sequence[int]:
        return self.selector_stages or range(0 if self.source.reads_image else 1, self.stage_count)

    def get_classifier_indices(self) -> dict[str, ClassifierIndices]:
        rows = {
            f"stages.{stage}.classify": ClassifierIndices(
                range(self.class_count), is_residual=self.source.reads_image
            )
            for stage in range(self.stage_count)
        }
        return rows | {"source.predict": ClassifierIndices(range(4, 4 + self.class_count), others=range(4))}

    def get_dense_predictions(self, context: SparseRcnnContext) -> DensePredictions | None:
        return context.dense_predictions

    def get_backbones(self) -> Sequence[Backbone]:
        return (self.trunk,)

    def prepare_for_inference(self) -> None:
        first = self.stages[0]
        if isinstance(self.source, LearnedProposals) and isinstance(first, DynamicHeadStage):
            self.first_stage_cache = first.create_cache(self.source.embeddings)
