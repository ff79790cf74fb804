"""What kind of error each false positive and false negative is, at one score threshold and IoU 0.5.

Shapes: D detections, G objects.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from dpp.evaluation.matching import FALSE_POSITIVE, TRUE_POSITIVE, Indices, Mask, Matches, find_overlaps

ERROR_KINDS = ("classification", "localization", "duplicate", "background", "missed")
CLASSIFICATION, LOCALIZATION, DUPLICATE, BACKGROUND, MISSED, CORRECT, NOT_SCORED = range(7)
_MATCH_IOU, _BACKGROUND_IOU = 0.5, 0.1  # as in TIDE (Bolya et al., 2020)


@dataclass(frozen=True)
class ErrorAnalysis:
    matches: Matches
    kinds: Indices  # [D] NOT_SCORED below the threshold and on ignored objects
    nearest_objects: Indices  # [D] for a false positive, the object of highest IoU; -1 on background
    is_missed: Mask  # [G]

    def count_errors(self) -> dict[str, int]:
        """The first four kinds add up to the false positives; `missed` is the false negatives."""
        counts = np.bincount(self.kinds, minlength=len(ERROR_KINDS))
        counts[MISSED] = self.is_missed.sum()
        return dict(zip(ERROR_KINDS, counts.tolist(), strict=False))

    def count_by_class(self) -> Indices:
        """[K, 3] true positives, false positives and false negatives."""
        labels = self.matches.detections.labels
        groups = (
            labels[self.kinds == CORRECT],
            labels[self.kinds < MISSED],
            self.matches.objects.labels[self.is_missed],
        )
        return np.stack([np.bincount(group, minlength=self.matches.class_count) for group in groups], axis=1)

    def count_confusions(self) -> Counter[tuple[int, int]]:
        """The confusion matrix's nonzero cells, by (true label, predicted label); -1 is no object."""
        objects, labels = self.matches.objects, self.matches.detections.labels
        is_confused = self.kinds == CLASSIFICATION
        true_labels = np.where(self.kinds == CORRECT, labels, -1)
        true_labels[is_confused] = objects.labels[self.nearest_objects[is_confused]]
        is_scored, is_undetected = self.kinds != NOT_SCORED, self.is_missed.copy()
        is_undetected[self.nearest_objects[is_confused]] = False
        counts = Counter(zip(true_labels[is_scored].tolist(), labels[is_scored].tolist(), strict=True))
        counts.update((label, -1) for label in objects.labels[is_undetected].tolist())
        return counts

    def find_unlabelled_detections(self) -> Indices:
        """The false positives that no label explains, by descending score: the likely label mistakes."""
        is_unlabelled = self.kinds == BACKGROUND
        # Slight overlap with an object that another detection matched is a neighbour, not a poor box for it.
        is_localization = self.kinds == LOCALIZATION
        is_unlabelled[is_localization] = ~self.is_missed[self.nearest_objects[is_localization]]
        rows = np.flatnonzero(is_unlabelled)
        return rows[np.argsort(-self.matches.detections.scores[rows], kind="stable")]


def analyze_errors(matches: Matches, threshold: float) -> ErrorAnalysis:
    """A false positive's kind follows from the object, of any class, with which its IoU is highest."""
    objects, detections, outcomes = matches.objects, matches.detections, matches.outcomes[:, 0, 0]
    is_passing = detections.scores >= np.float32(threshold)
    is_true = is_passing & (outcomes == TRUE_POSITIVE)
    false_rows = np.flatnonzero(is_passing & (outcomes == FALSE_POSITIVE))
    kinds = np.where(is_true, CORRECT, NOT_SCORED)
    kinds[false_rows] = BACKGROUND

    rows, columns, ious = find_overlaps(
        detections.boxes[false_rows],
        detections.images[false_rows],
        objects,
        np.where(objects.is_crowd, -1, objects.images),
        _BACKGROUND_IOU,
    )
    rows = false_rows[rows]
    is_same_class = detections.labels[rows] == objects.labels[columns]
    order = np.lexsort((~is_same_class, -ious, rows))
    best = order[np.unique(rows[order], return_index=True)[1]]
    kinds[rows[best]] = np.select(
        [ious[best] < _MATCH_IOU, is_same_class[best]], [LOCALIZATION, DUPLICATE], CLASSIFICATION
    )
    nearest_objects = np.full(len(kinds), -1)
    nearest_objects[rows[best]] = columns[best]
    is_missed = objects.is_counted.copy()
    is_missed[matches.matched_objects[is_true]] = False
    return ErrorAnalysis(matches, kinds, nearest_objects, is_missed)
