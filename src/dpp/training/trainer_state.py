"""The part of a checkpoint that is not tensors. Field names are stored keys."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class TrainerState:
    step: int = 0
    progress: float = 0.0
    seconds: float = 0.0
    skipped_steps: int = 0
    is_validation_due: bool = False
    best: list[float] = field(default_factory=list)  # whether the saved model is routed, and its AP
    best_step: int = 0
    best_class_ap: dict[str, float | None] = field(default_factory=dict)
    start_class_ap: dict[str, float] = field(default_factory=dict)  # of the --from model's classes
    validation_seconds: list[float] = field(default_factory=list)
    records: list[dict[str, Any]] = field(default_factory=list)
