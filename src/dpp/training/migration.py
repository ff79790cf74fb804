"""Resuming directories of formats 1 and 2, which store a run's configuration but not its command."""

from collections.abc import Mapping
from typing import Any

from dpp.data.dataset import Dataset
from dpp.training.presets import get_preset

# The values that told the presets apart in those formats. The paper's presets never change.
_PRESET_TRAITS: dict[str, dict[str, Any]] = {
    "nano": {"proposal_source": "image", "width": 128, "selector_stages": (0, 1)},
    "nano-dense": {"proposal_source": "image", "width": 128, "selector_stages": ()},
    "base": {"proposal_source": "image", "width": 256, "selector_stages": (0, 1, 2)},
    "detr-r50": {"frozen_detector": True},
}
_PAPER_TRAITS = {"trunk", "proposal_source", "proposals", "selector_stages", "t_min"}
_DETR_DIGEST = "9428fee41a50ab7deb17013095e84220fb983b0be3c2f253f4345005df7e05b4"


def upgrade_start(start: str | None) -> str | None:
    """Those formats identified the bundled detr-r50 by the digest that its file had then."""
    return "detr-r50" if start == _DETR_DIGEST else start


def get_implied_settings(preset: str | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that a stored configuration has if this command wrote it."""
    traits = _PRESET_TRAITS.get(preset or "", {})
    if preset and not traits:
        traits = {
            name: value for name, value in get_preset(preset).get_settings().items() if name in _PAPER_TRAITS
        }
    return {"seed": 0, **traits, **settings}


def choose_legacy_holdout(dataset: Dataset, seed: int) -> tuple[str, ...]:
    if "val" in dataset.splits:
        return ()
    return tuple(sample.name for sample in dataset.with_held_out(seed).split("val"))


def upgrade_learner_state(state: dict[str, Any]) -> dict[str, Any]:
    """Add `trunk_rate_factor`, which came from the initial weights and is implied by the learning rates."""
    rates = {group["part"]: group["lr"] for item in state["optimisers"] for group in item["param_groups"]}
    factor = rates["trunk"] / rates["rest"] if "trunk" in rates and rates.get("rest") else 0.0
    return {"trunk_rate_factor": factor, **state}
