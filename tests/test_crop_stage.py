import numpy as np
import pytest
import torch
from conftest import ROOT, TINY, load_converted, tiny_model
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode
from torchvision.ops import roi_align

import dpp
from dpp.cluster import Cluster
from dpp.data.discover import open_dataset
from dpp.models.sparse_rcnn.crop_stage import CROP_SIDE, extract_crops
from dpp.routing.operators import DYNAMIC, IDENTITY, STATIC, Route
from dpp.training.batches import Batches, Order
from dpp.training.presets import get_preset

PHOTO = Image.open(ROOT / "examples" / "coffee.jpg")


@pytest.mark.parametrize("seed", range(3))
def test_crops_equal_roi_align(seed):
    torch.manual_seed(seed)
    images, indices = torch.randint(256, (2, 90, 120, 3), dtype=torch.uint8), torch.randint(2, (6,))
    corners = 40 * torch.rand(6, 2)
    regions = torch.cat([corners, corners + 1 + 49 * torch.rand(6, 2)], dim=1)
    rois = torch.cat([indices[:, None], regions], dim=1)
    expected = roi_align(images.permute(0, 3, 1, 2).float(), rois, CROP_SIDE, sampling_ratio=1, aligned=True)
    torch.testing.assert_close(extract_crops(images, regions, indices), expected, atol=0.02, rtol=0)


def test_regions_outside_the_image_repeat_its_border():
    images = torch.full((1, 20, 20, 3), 7, dtype=torch.uint8)
    regions = torch.tensor([[-50, -50, 90, 90], [torch.nan] * 4])
    torch.testing.assert_close(
        extract_crops(images, regions, torch.zeros(2).long()).mean(), torch.tensor(7.0)
    )


@pytest.mark.parametrize("dynamic_count", [0, 5])
def test_only_dynamic_rows_are_computed_and_priced(dynamic_count, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # the counter skips oneDNN operators
    _, model = tiny_model(source_scale=2)
    context = model.encode(torch.randn(1, 3, 64, 64), torch.tensor([[64, 64]]))
    context = model.attach_source_images(context, torch.randint(256, (1, 128, 128, 3), dtype=torch.uint8))
    operators = torch.tensor([[DYNAMIC] * dynamic_count + [STATIC] * 4 + [IDENTITY] * (20 - dynamic_count)])
    with (
        FlopCounterMode(display=False) as counter,
        torch.no_grad(),
    ):
        refined = model.refine(2, context.proposals, Route(operators), context)
    assert counter.get_total_flops() // 2 == dynamic_count * model.prices(context)[2].dynamic
    assert torch.equal((refined.boxes != context.proposals.boxes).any(2), operators == DYNAMIC)


def test_source_images_show_the_input_at_a_higher_resolution(demo):
    config = get_preset("nano").with_settings({"size": 96, "source_scale": 3})
    batches = Batches(open_dataset(demo).split("train"), config.model.preprocessing, config.recipe, Cluster())
    [batch] = batches[Order(0, True)]
    mean, std = (
        torch.tensor(getattr(config.model.preprocessing, name))[:, None, None] for name in ("mean", "std")
    )
    reduced = torch.nn.functional.avg_pool2d(batch.source_images.permute(0, 3, 1, 2).float(), 3)
    torch.testing.assert_close(batch.pixels * std + mean, reduced, atol=1, rtol=0)


def test_engines_agree_and_the_budget_covers_the_crops(save):
    path = save(*tiny_model(source_scale=2))
    detectors = load_converted(path), dpp.load(path, engine="torch")
    for budget in (None, 0.3, 1):
        actual, expected = (detector(PHOTO, 0, budget) for detector in detectors)
        assert actual.operators.shape == (3, 24)
        np.testing.assert_allclose(np.sort(actual.boxes, 0), np.sort(expected.boxes, 0), atol=0.05)
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
        assert actual.head_gflops <= (budget or 1.01) * actual.dense_head_gflops


def test_crops_read_detail_that_the_input_lacks(save):
    detector = dpp.load(save(*tiny_model(source_scale=2)), engine="torch")
    checkerboard = np.indices((256, 256, 3))[:2].sum(0) % 2
    gray, patterned = (
        detector((120 + step * (2 * checkerboard - 1)).astype(np.uint8), 0, 1) for step in (0, 100)
    )
    np.testing.assert_array_equal(gray.stage_boxes[:2], patterned.stage_boxes[:2])
    assert not np.array_equal(gray.stage_boxes[2], patterned.stage_boxes[2])


def test_training_updates_the_crop_stage(demo, tmp_path):
    path = dpp.train(demo, tmp_path, settings={**TINY, "source_scale": 2, "steps": 4, "dense_share": 0})
    image = open_dataset(demo).split("val")[0].path
    before, after = dpp.load(path, engine="torch")(image, 0, 1).stage_boxes[1:]
    assert np.isfinite(after).all() and not np.allclose(before, after)
