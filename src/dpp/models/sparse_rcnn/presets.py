"""nano, base, and the paper's models with its recipe."""

from collections.abc import Iterator
from typing import Any

from dpp.models.sparse_rcnn.config import MOBILENET_V2, SparseRcnnArchitecture
from dpp.spec import ModelSpec, Preprocessing, Routing
from dpp.training.recipe import Recipe
from dpp.training.run_config import RunConfig

NANO = RunConfig(
    model=ModelSpec(
        architecture=SparseRcnnArchitecture(
            trunk="mobilenetv4_conv_small.e2400_r224_in1k",
            levels=(3, 4, 5),
            pyramid="lateral",
            pyramid_width=64,
            proposal_source="image",
            proposals=100,
            stages=2,
            width=128,
            heads=4,
            ffn_width=256,
            dynamic_width=32,
            roi_size=7,
            roi_samples=1,
            level4_box_side=112,
            class_layers=1,
            box_layers=1,
            max_log_growth=2,
            max_log_shrink=2,
        ),
        routing=Routing(selector_stages=(0, 1), selector_width=64, selector_cues=True, budget_taper=False),
        preprocessing=Preprocessing(short_side=448, long_side=448, reducing_gap=1),
    ),
    recipe=Recipe(
        minutes=20,
        dense_share=0.25,
        pretrained_detector=True,
        batch_size=8,
        gpu_batch_size=32,
        augmentation="mosaic",
        color_jitter=1,
        early_scale=0.6,
        early_head_share=0.4,
        frozen_stride=8,
        frozen_depthwise=True,
        optimiser="muon",
        learning_rate=5e-3,
        trunk_rate_factor=0.25,
        trunk_rate_limit=0.008,
        selector_rate_factor=1,
        routed_rate_factor=1,
        schedule="linear",
        warmup_share=0.03,
        weight_decay=0.05,
        clip_norm=10,
        average_share=0.04,
        class_loss="quality",
        refinement_weight=3,
        detach_selectors=True,
        ranking_weight=10,
        budget_share=0.25,
    ),
)

BASE = NANO.with_settings(
    {
        "trunk": "resnet50.a1_in1k",
        "size": 640,
        "pyramid": "normalised",
        "pyramid_width": 128,
        "proposals": 300,
        "stages": 3,
        "width": 256,
        "heads": 8,
        "ffn_width": 1024,
        "level4_box_side": 160,
        "selector_stages": (0, 1, 2),
        "minutes": 30,
        "pretrained_detector": False,
        "batch_size": 16,
        "gpu_batch_size": None,
        "frozen_stride": 4,
        "frozen_depthwise": False,
        "learning_rate": 2e-3,
        "early_head_share": 1,
        "color_jitter": 0,
    }
)

_PAPER_BACKBONES: dict[str, dict[str, Any]] = {"r50": {"frozen_stride": 4}, "mobilenet": MOBILENET_V2}
# The proposal count and T_min, from the authors' configuration files.
_PAPER_SIZES = {
    "r50": {"s": (50, 1), "m": (100, 1), "l": (300, 1), "xl": (300, 120)},
    "mobilenet": {"s": (100, 1), "m": (100, 30), "l": (200, 30), "xl": (200, 50)},
}


def _create_paper_presets() -> Iterator[tuple[str, RunConfig]]:
    defaults = RunConfig(model=ModelSpec(architecture=SparseRcnnArchitecture()), recipe=Recipe())
    for backbone, sizes in _PAPER_SIZES.items():
        for size, (proposal_count, t_min) in sizes.items():
            dense = defaults.with_settings({**_PAPER_BACKBONES[backbone], "proposals": proposal_count})
            yield f"dpp-{size}-{backbone}", dense.with_settings({"t_min": t_min})
            yield (
                f"sparse-rcnn-{backbone}-{proposal_count}",
                dense.with_settings({"selector_stages": (), "steps": 270_000}),
            )


PRESETS = {
    "nano": NANO,
    "nano-dense": NANO.with_settings({"selector_stages": ()}),
    "base": BASE,
    **dict(_create_paper_presets()),
}
