import numpy as np
import pytest
from PIL import Image
from rectangle_detector import PROPOSAL_COUNT, create_detector, draw_rectangles

from dpp import DppError
from dpp.geometry import compute_area, intersect_boxes
from dpp.inference.engines.base import Predictions
from dpp.inference.tiling.grid import plan_tiles
from dpp.inference.tiling.merge import merge_views
from dpp.spec import Preprocessing

SIZE = (2000, 1500)
SMALL_BOXES = [(100, 100, 112, 112), (1500, 700, 1516, 712), (900, 1400, 910, 1420)]


def assert_boxes_match(detections, expected, tolerance):
    assert len(detections) == len(expected)
    distances = np.abs(detections.boxes[:, None] - np.array(expected)).max(-1)
    assert distances.min(0).max() <= tolerance
    assert detections.labels[distances.argmin(0)].tolist() == [index % 3 for index in range(len(expected))]


def create_noise(size):
    """A textured background that is too dark to be an object."""
    pixels = np.random.default_rng(0).integers(0, 120, (size[1] // 16, size[0] // 16, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST)


@pytest.mark.parametrize("seed", range(25))
def test_all_tiles_give_each_object_once_and_whole(seed):
    random, boxes = np.random.default_rng(seed), []
    for _ in range(40):  # from smaller than the overlap to larger than two tiles
        sides = np.exp(random.uniform(np.log(8), np.log(300), 2)).astype(int)
        corner = random.integers(0, np.array((640, 480)) - sides)
        box = np.array([*corner, *(corner + sides)])
        if not any(
            compute_area(intersect_boxes(box + np.array((-12, -12, 12, 12)), other)) for other in boxes
        ):
            boxes.append(box)
    detections = create_detector()(draw_rectangles((640, 480), boxes), tiles="all")
    assert detections.tiles == (30, 30)
    assert_boxes_match(detections, boxes, tolerance=5)  # one pixel of the coarse pass


@pytest.mark.parametrize("seed", range(20))
def test_grid_covers_the_image_with_overlap(seed):
    size = tuple(np.random.default_rng(seed).integers(1, 9000, 2).tolist())
    grid = plan_tiles("all", size, Preprocessing(), 640)
    assert len(np.unique(grid[:, 2:] - grid[:, :2], axis=0)) == 1
    for axis in (0, 1):
        starts, ends = np.unique(grid[:, axis]), np.unique(grid[:, axis + 2])
        assert (starts[0], ends[-1]) == (0, size[axis])
        assert (ends[:-1] - starts[1:] >= 0.2 * (ends[0] - starts[0]) - 1).all()


def test_auto_runs_only_tiles_with_objects():
    detector, image = create_detector(256), draw_rectangles(SIZE, SMALL_BOXES)
    assert len(detector(image, tiles="off")) == 0 and detector(image, tiles="off").tiles is None
    detector.engine.inputs.clear()
    detections = detector(image)
    assert_boxes_match(detections, SMALL_BOXES, tolerance=0)
    assert detections.to_dict()["tiles"] == {"processed": 3, "total": 80}
    assert len(detector.engine.inputs) == 4 and (detections.head_gflops, detections.dense_head_gflops) == (
        4,
        8,
    )
    assert detections.operators.shape == (1, 4 * PROPOSAL_COUNT)
    np.testing.assert_allclose(detections.stage_boxes[-1, detections.proposals], detections.boxes)
    assert detections.explain().width > 0


def test_auto_follows_the_coarse_pass_on_a_textured_image():
    boxes = [(100, 100, 130, 130), (1500, 700, 1530, 724)]
    detections = create_detector(256)(draw_rectangles(SIZE, boxes, create_noise(SIZE)))
    assert detections.tiles.processed == 2
    assert_boxes_match(detections, boxes, tolerance=0)


@pytest.mark.parametrize(
    "image",
    [
        lambda: draw_rectangles(SIZE, [(300, 300, 600, 600), *SMALL_BOXES], create_noise(SIZE)),
        lambda: draw_rectangles((200, 150), [(50, 50, 56, 56)]).resize(SIZE, Image.Resampling.BICUBIC),
        lambda: create_noise(SIZE),
        lambda: Image.new("RGB", SIZE),
    ],
    ids=["large subject", "enlarged", "no object", "blank"],
)
def test_auto_runs_no_tile_on_an_ordinary_photo(image):
    detector = create_detector(256)
    detections = detector(image(), 0)
    assert detections.tiles.processed == 0 and len(detector.engine.inputs) == 1
    assert np.array_equal(detections.boxes, detector(image(), 0, tiles="off").boxes)


@pytest.mark.parametrize(
    ("image_size", "training_image_side", "tile_side"),
    [
        ((1920, 1080), 640, None),
        ((2560, 2560), 2560, None),
        ((3840, 2160), 1920, None),
        ((4000, 3000), None, None),
        ((4000, 3000), 640, 640),
        ((10000, 8000), 2560, 2560),
    ],
)
def test_auto_keeps_the_training_scale(image_size, training_image_side, tile_side):
    grid = plan_tiles("auto", image_size, Preprocessing(short_side=448, long_side=448), training_image_side)
    assert (None if grid is None else grid[0, 2]) == tile_side


def test_budget_limits_the_tile_count():
    boxes = [(x, y, x + 14, y + 14) for x in range(50, 2000, 300) for y in range(50, 1500, 400)]
    detector, image = create_detector(256), draw_rectangles(SIZE, boxes)
    assert detector(image).tiles.processed > 20
    assert detector(image, budget=0.1).tiles == (8, 80)


def test_result_is_independent_of_threshold_and_batch_size():
    detector, image = create_detector(256), draw_rectangles(SIZE, SMALL_BOXES)
    expected = detector(image, 0.5).boxes
    detector.engine.batch_size = 2
    [unfiltered] = detector.create_predictor(0, multi_label=True).predict([image])
    assert np.array_equal(unfiltered[unfiltered.scores >= 0.5].boxes, expected)
    assert np.array_equal(unfiltered.multi_label.boxes[unfiltered.multi_label.scores >= 0.5], expected)


def merge(*views):
    """Merge (box, score, label) rows of a 180×100 image and of two tiles that share x = 80 to 100."""
    regions = np.array([(0, 0, 180, 100), (0, 0, 100, 100), (80, 0, 180, 100)], dtype=float)
    predictions = [
        Predictions(
            np.array([row[0] for row in rows], np.float32).reshape(-1, 4),
            np.array([row[1] for row in rows], np.float32),
            np.array([row[2] for row in rows], np.int64),
            np.arange(len(rows)),
        )
        for rows in views
    ]
    merged = merge_views(predictions, regions, min_coarse_side=0)
    return merged.boxes[merged.scores >= 0.5].tolist()


def test_merge_joins_parts_that_the_coarse_pass_missed():
    assert merge([], [((40, 10, 100, 50), 0.9, 0)], [((80, 10, 150, 50), 0.8, 0)]) == [[40, 10, 150, 50]]


def test_merge_drops_a_part_with_another_label_or_no_continuation():
    assert merge([((40, 10, 150, 50), 0.8, 0)], [((40, 10, 100, 50), 0.9, 1)], []) == [[40, 10, 150, 50]]
    assert merge([], [((40, 10, 100, 50), 0.9, 0)], []) == []


def test_merge_keeps_overlapping_objects_of_one_view():
    rows = [((82, 10, 96, 50), 0.9, 0), ((84, 10, 98, 50), 0.8, 0)]
    assert merge(rows, rows, rows) == [list(row[0]) for row in rows]


def test_invalid_options_are_refused():
    with pytest.raises(DppError, match="off, auto, all"):
        create_detector().stream([], tiles="some")
    with pytest.raises(DppError, match="limit of 10,000"):
        create_detector(32, 32)(Image.new("RGB", (300_000, 1)), tiles="all")
