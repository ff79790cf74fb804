"""What every engine gives for a batch, and how that becomes detections.

Shapes: B images, S stages, N proposals, K classes.
"""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from dpp.errors import DppError

Floats = NDArray[np.float32]


class EngineOutput(NamedTuple):
    """An engine's results, with a leading batch axis; the same names as an exported file's outputs."""

    boxes: Floats  # [N, 4] x1, y1, x2, y2 as fractions of the image, unclipped
    scores: Floats  # [N, K]
    operators: NDArray[np.int64]  # [S, N]
    stage_boxes: Floats  # [S, N, 4] as `boxes`, after each stage
    head_gflops: Floats
    dense_head_gflops: Floats
    budget_floor: Floats  # the smallest fraction of the dense cost that the model can keep to

    def per_image(self) -> list[EngineOutput]:
        return [EngineOutput(*parts) for parts in zip(*self, strict=True)]


class Engine(Protocol):
    """Runs a model. Subclass it to inherit the attributes' defaults.

    With `Preprocessing.source_scale`, it is passed the keyword `source_images`: the same images, larger.
    """

    batch_size: int = 1
    # The width and height of a fixed-shape graph, to which the engine pads.
    input_shape: tuple[int, int] | None = None
    # Whether it takes images before resizing, with the keyword `size`, a width and height.
    resizes_on_device: bool = False

    def __call__(self, images: NDArray[np.uint8], budget: float | None) -> EngineOutput:
        """Run resized images [B, H, W, 3]."""


def validate_thread_count(threads: int) -> int:
    if not 1 <= threads <= 1024:
        raise DppError(f"threads must lie between 1 and 1024, not {threads}")
    return threads


class Predictions(NamedTuple):
    boxes: Floats
    scores: Floats
    labels: NDArray[np.int64]
    proposals: NDArray[np.int64]

    def where(self, mask: NDArray[np.bool_]) -> Predictions:
        return Predictions(self.boxes[mask], self.scores[mask], self.labels[mask], self.proposals[mask])


def postprocess_detections(
    outputs: EngineOutput, width: int, height: int, several_labels: bool = False
) -> Predictions:
    """Return one image's detections in its own pixels, best first.

    A proposal gives its best label. With `several_labels`, the N best of all N·K scores are taken
    instead, as in the published evaluations.
    """
    scores = outputs.scores
    proposal_count, class_count = scores.shape
    if several_labels:
        proposals, labels = np.divmod(
            np.argpartition(-scores.ravel(), proposal_count - 1)[:proposal_count], class_count
        )
    else:
        proposals, labels = np.arange(proposal_count), scores.argmax(1)
    limits = np.array([width, height] * 2, dtype=np.float32)
    boxes = (outputs.boxes[proposals] * limits).clip(0, limits)
    order = np.argsort(-scores[proposals, labels], kind="stable")
    order = order[(boxes[order, 2:] > boxes[order, :2]).all(1)]
    return Predictions(boxes[order], scores[proposals, labels][order], labels[order], proposals[order])


def count_operators(operators: NDArray[np.int64]) -> NDArray[np.int64]:
    """[S, N] -> [S, 3] how many proposals took g0, g1 and g2."""
    return (operators[..., None] == np.arange(3)).sum(1)
