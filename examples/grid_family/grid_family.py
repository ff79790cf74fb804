"""A model family and a selector in a package of your own. pyproject.toml registers both.

The detector is a toy: each cell of a coarse grid is a query, and g0 attends to a finer feature map.
"""

from typing import Literal

import torch
from pydantic import Field
from torch import nn

from dpp.models.boxes import apply_deltas, extent, from_centre
from dpp.models.family import ModelFamily
from dpp.models.layers.attention import SelfAttention, compute_attention_macs
from dpp.routing.cost import Prices, linear_macs
from dpp.routing.detector import ClassifierIndices, Proposals, RoutedDetector, add_dynamic
from dpp.routing.registry import create_selectors
from dpp.routing.selector import Selector
from dpp.spec import Architecture, ModelSpec, Preprocessing, Routing
from dpp.training.recipe import Recipe
from dpp.training.run_config import RunConfig

HEAD_COUNT = 2


class GridArchitecture(Architecture):
    family: Literal["grid"] = "grid"
    grid_side: int = Field(8, ge=1, le=32)
    """The number of queries along each side of the image."""
    width: int = Field(32, ge=2, le=512, multiple_of=HEAD_COUNT)
    """The width of a query's embedding."""
    stages: int = Field(4, ge=1, le=12)
    """The number of refinement stages."""


class GridDetector(RoutedDetector):
    def __init__(self, architecture, routing, class_count):
        width, stages, self.grid_side = architecture.width, architecture.stages, architecture.grid_side
        super().__init__(stages, create_selectors(routing, width, HEAD_COUNT), routing.budget_taper)
        self.features = nn.Sequential(nn.Conv2d(3, width, 8, 8), nn.ReLU(), nn.Conv2d(width, width, 3, 1, 1))
        self.attentions = nn.ModuleList(SelfAttention(width, HEAD_COUNT) for _ in range(stages))
        self.classify, self.regress = nn.Linear(width, class_count), nn.Linear(width, 4)
        steps = (torch.arange(self.grid_side) + 0.5) / self.grid_side
        centers = torch.cartesian_prod(steps, steps).flip(1)
        self.anchors = nn.Buffer(from_centre(centers, torch.full_like(centers, 0.2)), persistent=False)

    def encode(self, pixels, sizes):
        features = self.features(pixels)
        queries = nn.functional.interpolate(features, self.grid_side, mode="bilinear")
        return features.flatten(2).transpose(1, 2), queries.flatten(2).transpose(1, 2), extent(sizes)

    def propose(self, context):
        _, queries, extents = context
        return Proposals(queries, self.anchors * extents, self.classify(queries))

    def refine(self, stage, proposals, route, context):
        def attend_to_image(rows):  # called for g0's rows only
            subset = route.select_rows(rows)
            queries = subset.take_queries(proposals.embeddings)
            return subset.drop_padding(self.attentions[stage](queries, context[0]))

        queries = add_dynamic(route.take_live(proposals.embeddings), route, attend_to_image)
        boxes = apply_deltas(route.take_live(proposals.boxes).detach(), self.regress(queries), 0.5, 0.5)
        return proposals.updated(route, Proposals(queries, boxes, self.classify(queries)))

    def prices(self, context):
        query_macs, key_macs = compute_attention_macs(self.regress.in_features, context[0].shape[1])
        static = linear_macs(self.classify, self.regress)
        return [Prices(dynamic=static + query_macs, static=static, shared=key_macs)] * self.stage_count

    def get_classifier_indices(self):  # lets --from change the classes
        return {"classify": ClassifierIndices(range(self.classify.out_features))}


class LinearSelector(Selector):
    """Any family can use it: dpp train DATA --set selector=linear"""

    def __init__(self, config):
        super().__init__()
        self.layer = nn.Linear(config.width, 3)

    def forward(self, embeddings, confidence, previous):
        return self.layer(embeddings)

    def macs(self, proposals):
        return proposals * linear_macs(self)


PRESETS = {
    "grid": RunConfig(
        model=ModelSpec(
            architecture=GridArchitecture(),
            routing=Routing(selector="linear", selector_stages=(0, 2)),
            preprocessing=Preprocessing(short_side=96, long_side=96, resize="stretch"),
        ),
        recipe=Recipe(steps=300, batch_size=4, augmentation="none", schedule="linear", learning_rate=3e-3),
    )
}


class GridFamily(ModelFamily):
    config_class = GridArchitecture
    presets = PRESETS

    def create_model(self, spec, pretrained):
        return GridDetector(spec.architecture, spec.routing, len(spec.classes))
