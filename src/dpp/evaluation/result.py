"""What `dpp.evaluate` returns. `dataclasses.asdict` of it is the output of `dpp eval --json`."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ClassMetrics:
    """One class at the threshold and IoU 0.5, from 0 to 100. A ratio is None where it would be 0/0."""

    objects: int
    precision: float | None
    recall: float | None
    f1: float | None


@dataclass(frozen=True)
class Recommendation:
    reason: str
    command: str


@dataclass(frozen=True)
class Difference:
    """AP against a baseline's. `margin` is half of the difference's 95% bootstrap interval."""

    ap: float
    baseline_ap: float
    difference: float
    margin: float | None

    @property
    def verdict(self) -> str:
        if self.margin is None:
            return "too few images"
        if abs(self.difference) <= self.margin:
            return "within the margin"
        return "better" if self.difference > 0 else "worse"


@dataclass(frozen=True)
class Comparison:
    overall: Difference
    classes: dict[str, Difference]


@dataclass(frozen=True, repr=False)
class Evaluation:
    """A model's accuracy, errors and cost on one split.

    AP, precision, recall and F1 run from 0 to 100. AP is None where there is no object to find.
    Costs are means per image.
    """

    ap: float  # of what `detect` delivers: one label per proposal
    ap50: float
    ap75: float
    ap_small: float | None
    ap_medium: float | None
    ap_large: float | None
    class_ap: dict[str, float | None]
    images: int
    head_gflops: float
    dense_head_gflops: float
    equivalent_proposals: float
    operators: list[list[float]]  # for each stage, the mean counts of g0, g1 and g2
    objects: float  # the mean count per image
    dynamic_object_correlation: float | None  # Pearson's r of the last stage's g0 count with that count
    ap_multi_label: (
        float | None
    )  # as papers rank: several labels per proposal; None in validation and studies
    threshold: float  # the next five fields are at this score threshold and IoU 0.5
    precision: float
    recall: float
    f1: float
    errors: dict[str, int]  # `missed` is the false negatives; the others add up to the false positives
    class_metrics: dict[str, ClassMetrics]
    best_threshold: float  # the threshold with the best smoothed F1 on this split
    best_f1: float  # F1 at `best_threshold`
    unmatched_classes: dict[str, list[str]]  # labelled classes that the model lacks, with its nearest names
    unreadable_images: dict[str, str]  # path -> cause; these images are left out of every figure
    recommendations: list[Recommendation] = field(default_factory=list)
    comparison: Comparison | None = None

    @property
    def cost_share(self) -> float:
        """The head's cost as a fraction of the dense head's."""
        return self.head_gflops / self.dense_head_gflops

    def __repr__(self) -> str:
        return (
            f"Evaluation(AP {self.ap:.1f}, AP50 {self.ap50:.1f}; precision {self.precision:.1f}, "
            f"recall {self.recall:.1f}, F1 {self.f1:.1f} at threshold {self.threshold:g}; "
            f"{self.images} images)"
        )
