import pytest
import torch
from torchvision.ops import box_iou, generalized_box_iou

from dpp.routing.detector import DensePredictions, Proposals
from dpp.training import matcher
from dpp.training.matcher import assign_dense_targets, compute_iou_and_giou, match_proposals
from dpp.training.targets import Targets


def create_boxes(*shape):
    corners = 90 * torch.rand(*shape, 2)
    return torch.cat([corners, corners + 4 + 30 * torch.rand(*shape, 2)], dim=-1)


def create_dense_predictions(image_count):
    levels = ((8, 16, 16), (16, 8, 8))
    grids = [
        (torch.cartesian_prod(*[torch.arange(side)] * 2).flip(1) + 0.5) * stride for stride, side, _ in levels
    ]
    centers = torch.cat(grids)
    strides = torch.cat([torch.full((side**2, 1), stride) for stride, side, _ in levels])
    boxes = torch.cat([centers - strides, centers + strides], dim=1) + torch.randn(
        image_count, len(centers), 4
    )
    return DensePredictions(boxes, torch.randn(image_count, len(centers), 3), levels)


def test_iou_and_giou_equal_torchvision():
    torch.manual_seed(0)
    boxes, others = create_boxes(20), create_boxes(30)
    expected = box_iou(boxes, others), generalized_box_iou(boxes, others)
    torch.testing.assert_close(compute_iou_and_giou(boxes[:, None], others[None]), expected)


@pytest.mark.parametrize("seed", range(5))
def test_padding_does_not_change_the_assignment(seed):
    torch.manual_seed(seed)
    counts, sizes = (0, 2, 9), torch.full((3, 2), 128)
    boxes, labels = (
        [create_boxes(count) for count in counts],
        [torch.randint(3, (count,)) for count in counts],
    )
    dense, targets = create_dense_predictions(3), Targets.from_images(boxes, labels)
    proposals = Proposals(dense.logits, dense.boxes, dense.logits)
    cell_objects, [proposal_objects] = (
        assign_dense_targets(dense, targets),
        match_proposals([proposals], targets, sizes).objects,
    )
    for index, count in enumerate(counts):
        rows = slice(index, index + 1)
        single_targets = Targets.from_images(boxes[rows], labels[rows])
        single_dense = dense._replace(boxes=dense.boxes[rows], logits=dense.logits[rows])
        single_proposals = Proposals(*(part[rows] for part in proposals[:3]))
        assert torch.equal(cell_objects[rows], assign_dense_targets(single_dense, single_targets))
        expected = match_proposals([single_proposals], single_targets, sizes[rows]).objects[0]
        assert torch.equal(proposal_objects[rows], expected)
        assert sorted(expected[expected >= 0].tolist()) == list(range(count))
        assert cell_objects[index].max() < count


def test_an_exact_cell_is_assigned_to_its_object():
    torch.manual_seed(0)
    dense = create_dense_predictions(1)
    targets = Targets.from_images([dense.boxes[0, [0, 100, 319]]], [[0, 1, 2]])
    assert assign_dense_targets(dense, targets)[0, [0, 100, 319]].tolist() == [0, 1, 2]


def test_chunked_matching_equals_one_chunk(monkeypatch):
    torch.manual_seed(0)
    counts, sizes, dense = (3, 0, 9), torch.full((3, 2), 128), create_dense_predictions(3)
    targets = Targets.from_images(
        [create_boxes(count) for count in counts], [[1] * count for count in counts]
    )
    outputs = [Proposals(dense.logits, dense.boxes, dense.logits)] * 2
    expected = match_proposals(outputs, targets, sizes)
    monkeypatch.setattr(matcher, "MAX_PAIRS_PER_CHUNK", 2 * 9 * dense.boxes.shape[1])
    torch.testing.assert_close(match_proposals(outputs, targets, sizes), expected)
