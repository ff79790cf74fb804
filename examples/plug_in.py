"""Route a detector of your own, and train it with dpp's trainer: plug_in.py DATA [STEPS]

The detector is a toy: one query for each cell of an 8×8 grid, and three layers that attend to the image.
"""

import sys

import torch
from torch import nn

from dpp.cluster import Cluster
from dpp.data.discover import open_dataset
from dpp.models.boxes import extent, from_centre
from dpp.routing.cost import Prices, linear_macs
from dpp.routing.detector import Proposals, RoutedDetector, add_dynamic
from dpp.routing.policy import Adaptive, Budgeted, Dense
from dpp.routing.selector import MlpSelector
from dpp.spec import Preprocessing
from dpp.training.batches import Batches, Order
from dpp.training.learner import Learner
from dpp.training.recipe import Recipe

WIDTH, GRID, STAGES = 32, 8, 3


class Toy(RoutedDetector):
    def __init__(self, classes):
        super().__init__(STAGES, selectors={1: MlpSelector(WIDTH, hidden=16)})
        self.features = nn.Sequential(nn.Conv2d(3, WIDTH, 8, stride=8), nn.ReLU(), nn.AdaptiveAvgPool2d(GRID))
        self.ffns = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()) for _ in range(STAGES))
        self.predict = nn.Linear(WIDTH, 4 + classes)
        steps = (torch.arange(GRID) + 0.5) / GRID
        self.register_buffer("centres", torch.cartesian_prod(steps, steps).flip(1))

    def encode(self, pixels, sizes):
        return self.features(pixels).flatten(2).transpose(1, 2), extent(sizes)

    def propose(self, context):
        cells, extents = context
        boxes = from_centre(self.centres, torch.full_like(self.centres, 0.2)) * extents
        return Proposals(cells, boxes, boxes.new_zeros(*cells.shape[:2], self.predict.out_features - 4))

    def refine(self, stage, proposals, route, context):
        queries, boxes = route.take_live(proposals.embeddings), route.take_live(proposals.boxes).detach()

        def read_image(rows):  # called for g0's rows only
            cells = context[0][route.live[rows] // GRID**2]
            return ((queries[rows, None] @ cells.mT / WIDTH).softmax(-1) @ cells)[:, 0]

        queries = add_dynamic(queries, route, read_image)
        queries = queries + self.ffns[stage](queries)  # g0 and g1
        raw = self.predict(queries).float()
        return proposals.updated(
            route, Proposals(queries, boxes + 4 * raw[:, :4].tanh(), raw[:, 4:])
        )  # the rest is g2

    def prices(self, context):
        static = linear_macs(self.ffns[0], self.predict)
        return [Prices(dynamic=static + 2 * GRID**2 * WIDTH, static=static, shared=0)] * STAGES


dataset, steps = open_dataset(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 300
recipe = Recipe(batch_size=4, augmentation="none", schedule="linear", learning_rate=3e-3, dense_share=0.2)
batches = Batches(dataset.split("train"), Preprocessing(short_side=128, long_side=128), recipe, Cluster())
torch.manual_seed(0)
model = Toy(len(dataset.classes))
learner = Learner(model, recipe, torch.device("cpu"), Cluster())
for step in range(steps):
    learner.step(batches[Order(step, mosaic=False)], progress=step / steps)

[batch] = batches[Order(0, mosaic=False)]
for name, policy in {"dense": Dense(), "adaptive": Adaptive(), "budget": Budgeted(torch.tensor(0.6))}.items():
    trace = model.eval()(batch.pixels, batch.sizes, policy)
    print(name, f"{(trace.macs / trace.dense_macs).mean():.2f}")
