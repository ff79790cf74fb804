"""Two models on the same images, with paired bootstrap margins."""

import numpy as np

from dpp.evaluation.matching import Values
from dpp.evaluation.metrics import average_classes, compute_margin, resample_class_ap
from dpp.evaluation.result import Comparison, Difference
from dpp.evaluation.scoring import ScoredSplit

_RESAMPLE_COUNT = 200
# On fewer images the resamples barely differ, so a margin would claim a certainty that is not there.
_MIN_IMAGE_COUNT = 5


def compare_splits(scored: ScoredSplit, baseline: ScoredSplit) -> Comparison:
    resampled, baseline_resampled = (
        resample_class_ap(split.analysis.matches, _RESAMPLE_COUNT) for split in (scored, baseline)
    )
    differences, objects = resampled - baseline_resampled, scored.analysis.matches.objects
    pairs = np.unique(np.stack([objects.labels, objects.images])[:, objects.is_counted], axis=1)
    image_counts = np.bincount(pairs[0], minlength=len(scored.class_names))

    def create_difference(ap: float, baseline_ap: float, values: Values, image_count: int) -> Difference:
        margin = compute_margin(values) if image_count >= _MIN_IMAGE_COUNT else None
        return Difference(ap, baseline_ap, ap - baseline_ap, margin)

    first, second = scored.evaluation, baseline.evaluation
    return Comparison(
        create_difference(first.ap, second.ap, average_classes(differences), len(np.unique(pairs[1]))),
        {
            name: create_difference(
                ap, second.class_ap[name] or 0.0, differences[:, label], image_counts[label]
            )
            for label, (name, ap) in enumerate(first.class_ap.items())
            if ap is not None
        },
    )
