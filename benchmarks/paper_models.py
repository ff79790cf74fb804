"""Cost and latency of the paper's models and baselines, in PyTorch: python benchmarks/paper_models.py PHOTOS

The trained weights are not needed for this. Each preset is given the routes that its loss aims at in an image
with COCO's mean of 7 objects: g0 for T proposals from the first selector on, and g2 for the rest.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import torch
from common import print_header, print_row, sample_images, time_interleaved
from formula_weights import TIMING_RECIPES
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.detection import fasterrcnn_resnet50_fpn

from dpp.checkpoints.coco_classes import COCO_CLASSES
from dpp.checkpoints.resolver import resolve_model_path
from dpp.data.preprocess import preprocess
from dpp.inference.engines.inference_model import InferenceModel
from dpp.inference.engines.loading import load_for_inference, prepare_for_inference
from dpp.models.factory import create_model
from dpp.routing.budget import select_top_k
from dpp.routing.loss import target_count
from dpp.routing.policy import Adaptive, Dense, Fixed
from dpp.spec import Preprocessing
from dpp.training.presets import get_preset, get_preset_names

OBJECT_COUNT, CPU = 7, torch.device("cpu")


def create_preset_runner(name: str):
    config = get_preset(name)
    model, count = (
        create_model(config.model.model_copy(update={"classes": COCO_CLASSES})),
        config.model.architecture.proposals,
    )
    # Boxes like real objects', which stay as they are, so that the pyramid is read as in use.
    recipe = json.loads((TIMING_RECIPES / "timing-l-r50.keys.json").read_text())
    model.source.boxes.data = torch.tensor(recipe["init_proposal_boxes.weight"]["values"]).view(-1, 4)[:count]
    for stage in model.stages:
        stage.regress.weight.data.zero_()
    target = target_count(torch.tensor(OBJECT_COUNT), count, config.recipe.alpha, config.recipe.t_min)
    first = min(model.selector_stages, default=model.stage_count)
    counts = torch.tensor([[count if stage < first else target] for stage in range(model.stage_count)])
    routes = select_top_k(-torch.arange(count).expand(1, model.stage_count, count), counts)
    return create_runner(prepare_for_inference(model, CPU), config.model.preprocessing, Fixed(routes))


def create_runner(model, preprocessing, policy):
    graph = InferenceModel(model, preprocessing)
    return lambda image: float(graph.run(torch.tensor(preprocess(image, preprocessing))[None], policy)[4])


def create_detr_runner(policy):
    spec, model = load_for_inference(resolve_model_path("detr-r50"), CPU)
    return create_runner(model, spec.preprocessing, policy)


def create_faster_rcnn_runner():
    model = (
        fasterrcnn_resnet50_fpn(weights_backbone=None, num_classes=81)
        .eval()
        .to(memory_format=torch.channels_last)
    )
    heads = [*model.roi_heads.box_head.parameters(), *model.roi_heads.box_predictor.parameters()]

    def run(image):
        model([torch.tensor(preprocess(image, Preprocessing())).permute(2, 0, 1) / 255])
        return 1000 * sum(weight.numel() for weight in heads if weight.dim() == 2) / 1e9  # its 1,000 RoIs

    return run


@torch.no_grad()
def main(images: list) -> None:
    factories = {
        name: partial(create_preset_runner, name)
        for name in get_preset_names()
        if name.startswith(("dpp-", "sparse-rcnn"))
    }
    factories |= {
        "Faster R-CNN R50-FPN": create_faster_rcnn_runner,
        "DETR-R50": partial(create_detr_runner, Dense()),
        "detr-r50": partial(create_detr_runner, Adaptive()),
    }
    print_header("model", "head GFLOPs", "whole GFLOPs", "ms")
    for name, create in factories.items():
        run = create()
        # The counter knows neither oneDNN's linear map nor the fused attention.
        with (
            FlopCounterMode(display=False) as counter,
            torch.backends.mkldnn.flags(enabled=False),
            sdpa_kernel(SDPBackend.MATH),
        ):
            head = run(images[0])
        print_row(
            name, head, counter.get_total_flops() / 2e9, time_interleaved({name: run}, images, rounds=3)[name]
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    main(sample_images(parser.parse_args().photos, 1))
