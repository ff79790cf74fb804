"""Assignment of predictions to objects, for a whole batch at once and without gradients.

Shapes: O outputs of the head, B images, N proposals, G padded objects, A dense cells, C candidate cells.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from dpp.models.boxes import extent
from dpp.routing.detector import DensePredictions, Proposals
from dpp.training.targets import Targets

CLASS_WEIGHT, L1_WEIGHT, GIOU_WEIGHT = 2.0, 5.0, 2.0
FOCAL_ALPHA, FOCAL_GAMMA = 0.25, 2.0
_CANDIDATE_RADIUS = 3  # in cells; beyond it, the distance cost exceeds every other term
_MAX_CELLS_PER_OBJECT = 13
MAX_PAIRS_PER_CHUNK = 2**22


class Matches(NamedTuple):
    objects: Tensor  # [O, B, N] the object of the one-to-one assignment, or -1
    best_ious: Tensor  # [O, B, N] the paper's u: the best IoU with any object
    best_objects: Tensor  # [O, B, N] the object that has it


def compute_iou_and_giou(boxes: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """Broadcast over the leading dimensions, which torchvision's functions do not."""
    # Per coordinate: kernels are several times slower on a last dimension of 2.
    left, top, right, bottom = boxes.movedim(-1, 0).contiguous()
    other_left, other_top, other_right, other_bottom = others.movedim(-1, 0).contiguous()
    width, other_width = right - left, other_right - other_left
    height, other_height = bottom - top, other_bottom - other_top
    common_width = torch.minimum(right, other_right) - torch.maximum(left, other_left)
    common_height = torch.minimum(bottom, other_bottom) - torch.maximum(top, other_top)
    intersection = common_width.relu() * common_height.relu()
    union = width * height + (other_width * other_height + 1e-7) - intersection
    hull = (width + other_width - common_width) * (height + other_height - common_height) + 1e-7
    iou = intersection / union
    return iou, iou - 1 + union / hull


def compute_quality_loss(logits: Tensor, quality: Tensor) -> Tensor:
    """Quality focal loss (Li et al., 2020): a score learns its box's IoU, so that better boxes rank first."""
    entropy = nn.functional.binary_cross_entropy_with_logits(logits, quality, reduction="none")
    return entropy * (quality - logits.sigmoid()).square()


@torch.no_grad()
def match_proposals(outputs: Sequence[Proposals], targets: Targets, sizes: Tensor) -> Matches:
    """Solve the Hungarian assignment of every output and image, with one transfer from the device.

    A very crowded batch is split by images, which bounds the memory of the [B, G, N] costs.
    """
    image_count, proposal_count = outputs[0].boxes.shape[:2]
    chunk_size = max(1, MAX_PAIRS_PER_CHUNK // (targets.labels.shape[1] * proposal_count))
    if chunk_size >= image_count:
        return _match_chunk(outputs, targets, sizes)
    chunks = [
        _match_chunk(
            [Proposals(item.embeddings[rows], item.boxes[rows], item.logits[rows]) for item in outputs],
            Targets(targets.boxes[rows], targets.labels[rows], targets.counts[rows]),
            sizes[rows],
        )
        for rows in (slice(start, start + chunk_size) for start in range(0, image_count, chunk_size))
    ]
    return Matches(*(torch.cat(parts, dim=1) for parts in zip(*chunks, strict=True)))


def _match_chunk(outputs: Sequence[Proposals], targets: Targets, sizes: Tensor) -> Matches:
    extents, costs, overlaps = extent(sizes), [], []
    labels = targets.labels.clamp(min=0)[..., None].expand(-1, -1, outputs[0].boxes.shape[1])
    for output in outputs:
        boxes, p = output.boxes.float(), output.logits.float().sigmoid()
        positive_cost = FOCAL_ALPHA * (1 - p) ** FOCAL_GAMMA * -(p + 1e-8).log()
        negative_cost = (1 - FOCAL_ALPHA) * p**FOCAL_GAMMA * -(1 - p + 1e-8).log()
        iou, giou = compute_iou_and_giou(targets.boxes[:, :, None], boxes[:, None])  # [B, G, N]
        l1 = sum(
            (first[:, :, None] - second[:, None]).abs()
            for first, second in zip(
                *((part / extents).unbind(2) for part in (targets.boxes, boxes)), strict=True
            )
        )
        class_cost = (positive_cost - negative_cost).mT.gather(1, labels)
        costs.append(CLASS_WEIGHT * class_cost + L1_WEIGHT * l1 - GIOU_WEIGHT * giou)
        overlaps.append(iou.nan_to_num().max(1))
    # A step with non-finite outputs is skipped later; the solver must not stop the run first.
    host_costs = torch.stack(costs).nan_to_num_(1e6, 1e6, -1e6).cpu().numpy()
    objects = np.full((*host_costs.shape[:2], host_costs.shape[3]), -1)
    for index, image in np.ndindex(objects.shape[:2]):
        rows, columns = linear_sum_assignment(host_costs[index, image, : targets.counts[image]])
        objects[index, image, columns] = rows
    best_ious, best_objects = (torch.stack(part) for part in zip(*overlaps, strict=True))
    return Matches(torch.from_numpy(objects).to(sizes.device), best_ious, best_objects)


@torch.no_grad()
def assign_dense_targets(dense: DensePredictions, targets: Targets) -> Tensor:
    """[B, A] each cell's object, or -1: RTMDet's soft-label assignment (Lyu et al., 2022)."""
    cells, distances = _find_candidate_cells(dense, targets.boxes)
    image_count, cell_count = dense.boxes.shape[:2]
    images = torch.arange(image_count, device=cells.device)[:, None, None]
    ious = compute_iou_and_giou(targets.boxes[:, :, None], dense.boxes[images, cells])[0].nan_to_num()
    ious = ious * distances.isfinite()
    logits = dense.logits[images, cells, targets.labels[..., None]].float()
    distance_cost = (np.log(10) * (distances - _CANDIDATE_RADIUS)).exp()
    cost = compute_quality_loss(logits, ious) - 3 * (ious + 1e-7).log() + distance_cost

    dynamic_k = ious.topk(_MAX_CELLS_PER_OBJECT).values.sum(2, keepdim=True).floor().clamp(min=1)
    top_k_costs, top_k = cost.topk(_MAX_CELLS_PER_OBJECT, largest=False)
    ranks = torch.arange(_MAX_CELLS_PER_OBJECT, device=cost.device)
    is_unused = (ranks >= dynamic_k) | (targets.labels[..., None] < 0)
    top_k_costs, cells = top_k_costs.masked_fill(is_unused, torch.inf), cells.gather(2, top_k).flatten(1)

    # A cell that several objects select goes to the one with the lowest cost.
    min_costs = cost.new_full((image_count, cell_count), torch.inf)
    min_costs.scatter_reduce_(1, cells, top_k_costs.flatten(1), "amin")
    is_assigned = top_k_costs.isfinite() & (top_k_costs == min_costs.gather(1, cells).view_as(top_k_costs))
    objects = torch.where(is_assigned, torch.arange(cost.shape[1], device=cost.device)[:, None], -1)
    return cells.new_full((image_count, cell_count), -1).scatter_reduce_(1, cells, objects.flatten(1), "amax")


def _find_candidate_cells(dense: DensePredictions, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """[B, G, C] the cells around each box's center, and their distances in cells; infinite off the map."""
    steps = torch.arange(-_CANDIDATE_RADIUS, _CANDIDATE_RADIUS + 1, device=boxes.device)
    centers, cells, distances, start = (boxes[..., :2, None] + boxes[..., 2:, None]) / 2, [], [], 0
    for stride, height, width in dense.levels:
        positions = (centers / stride).long() + steps
        squares = (positions + 0.5 - centers / stride).square()
        columns, rows = positions[:, :, 0].clamp(0, width - 1), positions[:, :, 1].clamp(0, height - 1)
        squares = squares.masked_fill(torch.stack([columns, rows], dim=2) != positions, torch.inf)
        cells.append((start + width * rows[..., None] + columns[..., None, :]).flatten(2))
        distances.append((squares[:, :, 1, :, None] + squares[:, :, 0, None, :]).flatten(2))
        start += height * width
    return torch.cat(cells, dim=2), torch.cat(distances, dim=2).sqrt()
