"""The detections of one image.

Shapes: D detections, S stages, N proposals.
"""

import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from dpp.data.file_index import normalize_name
from dpp.errors import DppError
from dpp.inference.engines.base import Floats, Predictions, count_operators
from dpp.spec import Category
from dpp.visualization.drawing import draw_detections, draw_routes

if TYPE_CHECKING:
    import supervision

ClassFilter = str | int | Iterable[str | int]

_NOTEBOOK_SIDE = 1280
_MAX_REPR_COUNT = 10


class TileCount(NamedTuple):
    processed: int
    total: int


def find_labels(classes: Sequence[Category], keys: ClassFilter) -> tuple[int, ...]:
    """Return the indices in `classes` of `keys`, which are class names or category ids."""
    labels: list[int] = []
    for key in [keys] if isinstance(keys, str | int | np.integer) else keys:
        matches = [label for label, item in enumerate(classes) if key in (item.name, item.id)] or [
            label
            for label, item in enumerate(classes)
            if normalize_name(item.name) == normalize_name(str(key))
        ]
        if not matches:
            nearest = get_close_matches(str(key), [item.name for item in classes], n=5, cutoff=0)
            raise DppError(f"The model has no class {key!r}; the nearest are {', '.join(nearest)}")
        labels += matches
    return tuple(labels)


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """The objects in one image or video frame, best score first. Index it with a mask to filter it."""

    boxes: Floats  # [D, 4] x1, y1, x2, y2 in pixels of the EXIF-transposed image
    scores: Floats  # [D]
    labels: NDArray[np.int64]  # [D] indices into `classes`
    proposals: NDArray[np.int64]  # [D] the proposal that each came from
    classes: tuple[Category, ...]
    width: int
    height: int
    operators: NDArray[np.int64]  # [S, N] 0 dynamic, 1 static, 2 identity; N counts every tile's proposals
    stage_boxes: Floats  # [S, N, 4] every proposal's box after each stage
    head_gflops: float
    dense_head_gflops: float
    source: str | None
    frame: int | None
    read_image: Callable[[], Image.Image]
    track_ids: NDArray[np.int64] | None = None  # [D] with `track=True`
    timestamp: float | None = None  # seconds, on video
    is_keyframe: bool | None = None  # on video: whether inference ran on this frame
    tiles: TileCount | None = None  # None if the image is too small to tile, or with `tiles="off"`
    page: int | None = None  # the page index in a multi-page TIFF
    multi_label: Predictions | None = None  # for evaluation: several labels per proposal, as papers rank them

    @property
    def names(self) -> list[str]:
        """The class name of each detection."""
        return [self.classes[label].name for label in self.labels]

    @property
    def category_ids(self) -> NDArray[np.int64]:
        """The id that the training data gave to each detection's class."""
        return np.array([self.classes[label].id for label in self.labels], dtype=np.int64)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: ArrayLike | slice) -> Detections:
        """Return the detections selected by a mask, a slice or indices."""
        rows = np.atleast_1d(np.arange(len(self))[index])  # type: ignore[index]
        return replace(
            self,
            boxes=self.boxes[rows],
            scores=self.scores[rows],
            labels=self.labels[rows],
            proposals=self.proposals[rows],
            track_ids=None if self.track_ids is None else self.track_ids[rows],
        )

    def of_class(self, *keys: str | int) -> Detections:
        """Return the detections whose class name or category id is among `keys`."""
        return self[np.isin(self.labels, find_labels(self.classes, keys))]

    def crops(self) -> list[Image.Image]:
        """Return the pixels inside each box, at the image's full resolution."""
        image = self.read_image()
        corners = np.hstack([np.floor(self.boxes[:, :2]), np.ceil(self.boxes[:, 2:])])
        return [image.crop(tuple(box)) for box in corners.astype(int).tolist()]

    def draw(self) -> Image.Image:
        """Return a copy of the image with the boxes on it."""
        return draw_detections(
            self.read_image(), self.boxes, self.labels, self._format_captions(), track_ids=self.track_ids
        )

    def explain(self) -> Image.Image:
        """Return a picture of where the compute went: each stage's proposals, colored by operator."""
        costs = self.head_gflops, self.dense_head_gflops
        annotations = self.boxes, self.labels, self._format_captions()
        return draw_routes(self.read_image(), annotations, self.stage_boxes, self.operators, costs)

    def _format_captions(self) -> list[str]:
        prefixes = [""] * len(self) if self.track_ids is None else [f"#{key} " for key in self.track_ids]
        rows = zip(prefixes, self.names, self.scores, strict=True)
        return [f"{prefix}{name} {score:.2f}" for prefix, name, score in rows]

    def _get_origin(self) -> dict[str, Any]:
        optional = {"page": self.page, "frame": self.frame, "timestamp": self.timestamp}
        return {"source": self.source} | {key: value for key, value in optional.items() if value is not None}

    def _list_objects(self) -> list[dict[str, Any]]:
        columns = {
            "box": self.boxes.astype(np.float64).round(3).tolist(),
            "score": self.scores.astype(np.float64).round(6).tolist(),
            "name": self.names,
            "category_id": self.category_ids.tolist(),
        }
        if self.track_ids is not None:
            columns["track_id"] = self.track_ids.tolist()
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def to_dict(self) -> dict[str, Any]:
        """Return the line that `dpp detect --json` prints."""
        return {
            **self._get_origin(),
            **({} if self.is_keyframe is None else {"is_keyframe": self.is_keyframe}),
            "width": self.width,
            "height": self.height,
            **({} if self.tiles is None else {"tiles": self.tiles._asdict()}),
            "head_gflops": self.head_gflops,
            "dense_head_gflops": self.dense_head_gflops,
            "operators": count_operators(self.operators).tolist(),
            "detections": self._list_objects(),
        }

    def to_records(self) -> list[dict[str, Any]]:
        """Return one flat dictionary per detection, as `pandas.DataFrame` and `csv.DictWriter` take them.

        The keys are source, x1, y1, x2, y2, score, name and category_id, and, where they apply, page,
        frame, timestamp and track_id.
        """
        return [
            self._get_origin() | dict(zip(("x1", "y1", "x2", "y2"), item.pop("box"), strict=True)) | item
            for item in self._list_objects()
        ]

    def to_supervision(self) -> "supervision.Detections":  # noqa: UP037 (`inspect` must not evaluate it)
        """Convert to supervision's type, whose `class_id` indexes `classes`. Needs that package."""
        import supervision

        return supervision.Detections(
            xyxy=self.boxes,
            confidence=self.scores,
            class_id=self.labels,
            tracker_id=self.track_ids,
            data={"class_name": np.array(self.names, dtype=str), "category_id": self.category_ids},
        )

    def __repr__(self) -> str:
        captions = self[:_MAX_REPR_COUNT]._format_captions()
        if len(self) > _MAX_REPR_COUNT:
            captions.append(f"and {len(self) - _MAX_REPR_COUNT} more")
        return f"Detections({', '.join(captions) or 'nothing'}; {self.width}×{self.height})"

    def _repr_jpeg_(self) -> bytes:
        image, buffer = self.draw(), io.BytesIO()
        image.thumbnail((_NOTEBOOK_SIDE, _NOTEBOOK_SIDE))
        image.save(buffer, "JPEG", quality=90)
        return buffer.getvalue()
