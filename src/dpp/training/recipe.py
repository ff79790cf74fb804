"""How a model is trained. The defaults are the paper's COCO recipe."""

import math
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from dpp.errors import DppError
from dpp.spec import Settings

Fraction = Annotated[float, Field(ge=0, le=1)]
BatchSize = Annotated[int, Field(ge=1, le=4096)]
_MAX_UNSCALED_SIDE = 320  # pixels; downscaling smaller inputs saves too little time per step


class Recipe(Settings):
    """A stored run lacks newer fields, so each field's default must keep the earlier behaviour."""

    minutes: PositiveFloat | None = None
    """The run's length in minutes. Give one of minutes, epochs and steps."""
    epochs: PositiveFloat | None = None
    """The run's length in passes over the training images."""
    steps: PositiveInt = 540_000
    """The run's length in optimizer steps, if neither minutes nor epochs is set."""
    dense_share: Fraction = 0.5
    """The fraction of the run in which every proposal takes g0."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Seeds the initial weights, the data order, the augmentation and the routing noise."""
    validations: NonNegativeInt = 8
    """The number of validations. In a timed run they take at most about a tenth of the time."""

    pretrained: bool = True
    """Start from pretrained weights. false initializes every weight at random."""
    pretrained_detector: bool = False
    """Start from nano-coco. false starts from the backbone's ImageNet weights alone."""
    frozen_stride: NonNegativeInt = 0
    """Freeze the pretrained backbone's layers up to this stride."""
    frozen_norms: bool = True
    """Freeze the pretrained backbone's batch norms."""
    frozen_depthwise: bool = False
    """Freeze the pretrained backbone's depthwise kernels, whose gradients are slow on a CPU."""
    frozen_detector: bool = False
    """Train only the selectors."""

    batch_size: BatchSize = 16
    """Images per optimizer step, over all processes."""
    gpu_batch_size: BatchSize | None = None
    """Replaces batch_size on a CUDA device, unless batch_size is given; reduced on small data sets."""
    accumulation: PositiveInt = 1
    """The number of forward passes into which each process splits a step."""
    augmentation: Literal["paper", "mosaic", "none"] = "paper"
    """The paper's flips, crops and scales; zoomed crops and mosaics; or none."""
    mosaic_share: Fraction = 0.5
    """With mosaic augmentation, the fraction of inputs that combine four images."""
    zoom: Fraction = 0.35
    """With mosaic augmentation, the maximum absolute log of the zoom factor."""
    color_jitter: Fraction = 0.0
    """With mosaic augmentation, the strength of changes in hue and white balance. 0 keeps hues exact."""
    early_scale: float = Field(1.0, gt=0, le=1)
    """With mosaic augmentation and a size over 320, the initial fraction of the input size."""
    window_size: PositiveInt | None = None
    """With mosaic augmentation, larger inputs train on windows of this side around objects."""
    workers: NonNegativeInt | None = None
    """Threads that prepare batches; by default 0 on a CPU and up to 8 per GPU."""

    optimiser: Literal["adamw", "muon"] = "adamw"
    """AdamW, or Muon for the hidden matrices and AdamW for the other parameters."""
    learning_rate: PositiveFloat = 2.5e-5
    """The peak learning rate."""
    trunk_rate_factor: NonNegativeFloat = 1.0
    """Multiplies the backbone's learning rate."""
    trunk_rate_limit: PositiveFloat | None = None
    """Caps a pretrained backbone's learning rate at this multiple of its median weight RMS."""
    classifier_rate_factor: PositiveFloat = 1.0
    """Multiplies the classification layers' learning rate."""
    selector_rate_factor: PositiveFloat = 1.0
    """Multiplies the selectors' learning rate."""
    routed_rate_factor: NonNegativeFloat = 0.1
    """Multiplies the detector's learning rate in the routed phase."""
    schedule: Literal["steps", "linear"] = "steps"
    """The learning rate's decay: the paper's two steps in each phase, or linear."""
    warmup_share: Fraction = 1000 / 270_000
    """The fraction of the run in which the learning rate rises to its peak."""
    weight_decay: NonNegativeFloat = 1e-4
    """Decoupled weight decay."""
    clip_norm: PositiveFloat = 1.0
    """The maximum norm of the gradient."""
    average_share: Fraction = 0.0
    """The time constant of the weights' moving average, as a fraction of the run so far. 0 disables it."""
    mixed_precision: bool = True
    """Compute in bfloat16 on devices where that is faster."""

    class_loss: Literal["focal", "quality"] = "focal"
    """Focal loss, or quality focal loss, with which a score estimates its box's IoU."""
    cell_loss_weight: NonNegativeFloat = 2.0
    """The weight of the loss on the dense predictions from which proposals are selected."""
    early_head_share: Fraction = 1.0
    """The initial fraction of steps that run the stages. The others have only the cell loss."""
    refinement_weight: NonNegativeFloat = 0.0
    """The weight of the box loss on every proposal that overlaps an object, matched or not."""

    alpha: NonNegativeFloat = 2.0
    """The paper's α: the target number of g0 proposals per object."""
    t_min: NonNegativeFloat = 1.0
    """The paper's T_min: the lower bound of that target per image."""
    lam: NonNegativeFloat = 10.0
    """The paper's λ: the weight of the complexity loss."""
    iou_loss_weight: NonNegativeFloat = 1.0
    """The weight of the paper's L_iou."""
    ranking_weight: NonNegativeFloat = 0.0
    """The weight of the loss that ranks matched and high-scoring proposals first for g0."""
    taper_target: bool = False
    """Lower the target count gradually from stage to stage."""
    detach_selectors: bool = False
    """Stop the selectors' gradient at their input."""
    budget_share: Fraction = 0.0
    """The fraction of routed steps that run at a random budget."""

    def get_micro_batch_size(self, process_count: int) -> int:
        """Return the number of images in one forward pass."""
        micro_batch_count = process_count * self.accumulation
        if self.batch_size % micro_batch_count:
            next_multiple = micro_batch_count * math.ceil(self.batch_size / micro_batch_count)
            raise DppError(
                f"batch_size={self.batch_size} must be a multiple of {process_count} processes × "
                f"accumulation={self.accumulation}; add --set batch_size={next_multiple}"
            )
        return self.batch_size // micro_batch_count


def compute_input_side(recipe: Recipe, progress: float, full_side: int) -> int:
    """Return the input side at `progress`. Early steps learn nearly as much from smaller, cheaper images."""
    if full_side <= _MAX_UNSCALED_SIDE:
        return full_side
    scale = np.interp(progress, (0.35, 0.8), (recipe.early_scale, 1.0))
    return min(full_side, 32 * math.ceil(full_side * scale / 32))


def compute_head_probability(recipe: Recipe, progress: float) -> float:
    """Return the probability that a step runs the stages. They learn faster than the features they read."""
    if recipe.frozen_detector:  # only the selectors learn, and they run with the stages
        return 1.0
    return float(np.interp(progress, (0.7, 0.9), (recipe.early_head_share, 1.0)))


def compute_lr_factor(recipe: Recipe, progress: float, dense_share: float) -> float:
    """The schedule at `progress`, from 0 to 1 over both phases."""
    if recipe.schedule == "linear":
        decay = min(1.0, 0.02 + (1 - progress) / 0.7)
    else:
        # The paper's phases are two trainings, each with the whole schedule.
        routed = progress >= dense_share and dense_share < 1
        progress = (progress - dense_share) / (1 - dense_share) if routed else progress / dense_share
        decay = 0.1 ** ((progress >= 210 / 270) + (progress >= 250 / 270))
    return decay * (min(1.0, 0.01 + progress / recipe.warmup_share) if recipe.warmup_share else 1.0)
