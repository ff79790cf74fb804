"""The head alone, beside the masked baseline: python benchmarks/head.py PHOTOS"""

import argparse
from pathlib import Path

import baseline
import torch
from common import BENCHMARK_CACHE, format_speedup, print_header, print_row, sample_images, time_interleaved
from formula_weights import TIMING_MODELS, timing_checkpoint

from dpp.checkpoints.loader import open_model
from dpp.data.preprocess import preprocess
from dpp.inference.engines.loading import load_for_inference
from dpp.models.factory import normalize_images
from dpp.models.sparse_rcnn.fpn import DenseLevel
from dpp.routing.policy import Adaptive, Dense


@torch.inference_mode()
def compare_heads(name: str, images: list) -> None:
    path = timing_checkpoint(name, BENCHMARK_CACHE)
    spec, model = load_for_inference(path, torch.device("cpu"))
    baseline_model = baseline.with_plain_layers(open_model(path)[1])
    inputs = []
    for image in images:
        resized = torch.tensor(preprocess(image, spec.preprocessing))[None]
        maps = baseline.compute_pyramid_maps(model, normalize_images(resized, spec.preprocessing))
        # Each side gets the pyramid in the layout that its own backbone gives.
        inputs.append((torch.tensor([resized.shape[1:3]]), [level.contiguous() for level in maps], maps))

    def run_masked(item):
        return baseline.run_masked_head(baseline_model, item[1], baseline_model.source([], item[0]).proposals)

    def run_skipping(item, policy):
        return model.run_head(model.create_context([DenseLevel(level) for level in item[2]], item[0]), policy)

    stages, routes = run_masked(inputs[0])
    output = run_skipping(inputs[0], Adaptive())
    assert torch.equal(output.operators, routes)
    torch.testing.assert_close(output.stages[-1].boxes, stages[-1].boxes, atol=0.1, rtol=0)
    runners = {
        "masked": run_masked,
        "dense": lambda x: run_skipping(x, Dense()),
        "routed": lambda x: run_skipping(x, Adaptive()),
    }
    ms = time_interleaved(runners, inputs, rounds=3)
    print_row(
        name,
        ms["masked"],
        format_speedup(ms["masked"], ms["dense"]),
        format_speedup(ms["masked"], ms["routed"]),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, default=6)
    parser.add_argument("--models", nargs="+", default=TIMING_MODELS)
    arguments = parser.parse_args()
    print_header("weights", "masked baseline, ms", "dpp with every proposal on g0, ms", "dpp routed, ms")
    for model in arguments.models:
        compare_heads(model, sample_images(arguments.photos, arguments.count))
