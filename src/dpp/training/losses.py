"""The detection losses, on padded targets: no loop over images, and no shape that depends on the data.

Shapes: B images, N proposals, K classes. Leading dimensions, such as the stages, are summed.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

from dpp.models.boxes import extent
from dpp.routing.detector import DensePredictions
from dpp.training.matcher import (
    CLASS_WEIGHT,
    FOCAL_ALPHA,
    FOCAL_GAMMA,
    GIOU_WEIGHT,
    L1_WEIGHT,
    assign_dense_targets,
    compute_iou_and_giou,
    compute_quality_loss,
)
from dpp.training.targets import Targets


class StageLosses(NamedTuple):
    classes: Tensor
    l1: Tensor
    giou: Tensor

    def compute_total(self) -> Tensor:
        return CLASS_WEIGHT * self.classes + L1_WEIGHT * self.l1 + GIOU_WEIGHT * self.giou


def _create_class_targets(logits: Tensor, labels: Tensor, values: Tensor) -> Tensor:
    """[..., K] `values` at each row's label, and 0 elsewhere. `values` must be 0 where the label is -1."""
    return torch.zeros_like(logits).scatter_(-1, labels.clamp(min=0)[..., None], values[..., None])


def compute_stage_losses(
    logits: Tensor,
    boxes: Tensor,
    objects: Tensor,
    targets: Targets,
    sizes: Tensor,
    object_count: float | Tensor,
    class_loss: str,
) -> StageLosses:
    """`objects` [..., B, N] holds each proposal's object, or -1. `object_count` divides the sums."""
    logits, (target_boxes, labels) = logits.float(), targets.gather(objects)
    is_matched = (labels >= 0).float()
    iou, giou = compute_iou_and_giou(boxes, target_boxes)
    if class_loss == "quality":
        classes = compute_quality_loss(
            logits, _create_class_targets(logits, labels, iou.detach() * is_matched)
        )
    else:
        class_targets = _create_class_targets(logits, labels, is_matched)
        classes = sigmoid_focal_loss(logits, class_targets, FOCAL_ALPHA, FOCAL_GAMMA)
    l1 = ((boxes - target_boxes) / extent(sizes)).abs().sum(-1)
    divisor = object_count.clamp(min=1) if isinstance(object_count, Tensor) else max(object_count, 1)
    return StageLosses(
        *(loss.sum() / divisor for loss in (classes, l1 * is_matched, (1 - giou) * is_matched))
    )


def compute_refinement_loss(boxes: Tensor, objects: Tensor, is_positive: Tensor, targets: Targets) -> Tensor:
    """GIoU of every proposal that covers an object, as one match per object teaches boxes slowly."""
    giou = compute_iou_and_giou(boxes, targets.gather(objects)[0])[1]
    return (((1 - giou) * is_positive).sum((-2, -1)) / is_positive.sum((-2, -1)).clamp(min=1)).sum()


def compute_dense_loss(dense: DensePredictions, targets: Targets) -> Tensor:
    """Supervise every cell of the layer that generates proposals from the image."""
    logits, (target_boxes, labels) = (
        dense.logits.float(),
        targets.gather(assign_dense_targets(dense, targets)),
    )
    iou, giou = compute_iou_and_giou(dense.boxes, target_boxes)
    quality = iou.detach() * (labels >= 0)
    classes = compute_quality_loss(logits, _create_class_targets(logits, labels, quality)).sum()
    return (classes + GIOU_WEIGHT * ((1 - giou) * quality).sum()) / quality.sum().clamp(min=1)
