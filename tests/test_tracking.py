"""The tracker on synthetic scenes, with a detector that returns the ground truth."""

from dataclasses import replace

import numpy as np
import pytest
import video as video_benchmark
from PIL import Image, ImageDraw

from dpp import DppError
from dpp.geometry import compute_iou
from dpp.spec import Category
from dpp.tracking.keyframes import KeyframePolicy
from dpp.tracking.reduced_frame import ReducedFrame
from dpp.tracking.tracks import Track
from dpp.tracking.video_tracker import VideoTracker

SIZE = (320, 240)
CLASSES = (Category(id=1, name="car"), Category(id=2, name="truck"))


def create_texture(seed, size=SIZE):
    cells = np.random.default_rng(seed).integers(30, 226, (size[1] // 8 + 1, size[0] // 8 + 1, 3), np.uint8)
    return Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC)


BACKGROUND = create_texture(0)
FLAT_BACKGROUND = Image.new("RGB", SIZE, (120, 120, 120))


def create_box(left, top, width=40, height=40):
    return [round(left), round(top), round(left) + width, round(top) + height]


def render_scene(boxes, background=BACKGROUND, colors=None):
    image = background.copy()
    for index, (left, top, right, bottom) in enumerate(boxes):
        if colors:
            ImageDraw.Draw(image).rectangle((left, top, right - 1, bottom - 1), colors[index])
        else:
            image.paste(create_texture(index + 1, (right - left, bottom - top)), (left, top))
    return image


def create_detections(boxes, min_score, score=0.9, label=0):
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    detections = video_benchmark.create_detections(boxes, np.full(len(boxes), score, np.float32), min_score)
    return replace(detections, labels=detections.labels + label, classes=CLASSES)


def run_tracker(frames, fps=25, detect_interval="auto", threshold=0.5):
    """`frames` holds (image, boxes), optionally followed by the score and the label."""
    tracker = VideoTracker(threshold, detect_interval)
    return [
        tracker.update(image, index / fps, lambda min_score: create_detections(boxes, min_score, *options))  # noqa: B023
        for index, (image, boxes, *options) in enumerate(frames)
    ]


def count_keyframes(results):
    return sum(result.is_keyframe for result in results)


def collect_track_ids(results):
    return {key for result in results for key in result.track_ids.tolist()}


def compute_min_iou(results, frames):
    return min(
        compute_iou(np.array(frame[1], float), result.boxes).max(1, initial=0).min()
        for result, frame in zip(results, frames, strict=True)
    )


def test_still_scene_with_sensor_noise_gets_inference_only_at_the_max_interval():
    boxes, generator = [create_box(50, 50)], np.random.default_rng(0)
    pixels = np.asarray(render_scene(boxes)).clip(12, 243)
    images = [
        Image.fromarray((pixels + generator.integers(-12, 13, pixels.shape)).astype(np.uint8))
        for _ in range(5)
    ]
    results = run_tracker([(images[index % 5], boxes) for index in range(110)], fps=10)
    assert [index for index, result in enumerate(results) if result.is_keyframe] == [0, 100]
    assert all(np.allclose(result.boxes, boxes, atol=1) for result in results)
    assert [result.head_gflops for result in results[:2]] == [1, 0]


@pytest.mark.parametrize("fps", [5, 25, 60])
@pytest.mark.parametrize(
    ("background", "colors"),
    [(BACKGROUND, None), (FLAT_BACKGROUND, ["red", "yellow"]), (BACKGROUND, ["red", "yellow"])],
    ids=["textured", "flat", "flat-on-texture"],
)
def test_flow_follows_moving_objects(fps, background, colors):
    paths = [
        [create_box(20 + 90 * t, 30 + 10 * t), create_box(250 - 20 * t, 160)]
        for t in np.arange(2 * fps) / fps
    ]
    frames = [(render_scene(boxes, background, colors), boxes) for boxes in paths]
    results = run_tracker(frames, fps)
    assert collect_track_ids(results) == {1, 2}
    assert compute_min_iou(results, frames) > 0.6
    assert count_keyframes(results) <= 5


@pytest.mark.parametrize("fps", [2, 10, 30])
@pytest.mark.parametrize("seed", range(4))
def test_new_object_is_detected_within_half_a_second(fps, seed):
    generator = np.random.default_rng(seed)
    start, side = generator.integers(1, 2 * fps), (10, 40)[seed % 2]
    table = [10, 10, 310, 230]  # the new object appears inside a stationary track
    cup = create_box(*generator.integers(20, 180, 2), side, side)
    before = render_scene([table])
    after = render_scene([cup], before, ["lime"])
    results = run_tracker([(before, [table])] * start + [(after, [table, cup])] * fps, fps)
    assert [len(result) for result in results].index(2) - start <= fps / 2


def test_object_that_differs_only_in_hue_is_detected():
    boxes = [create_box(100, 100)]
    image = render_scene(boxes, FLAT_BACKGROUND, [(200, 79, 120)])
    assert image.convert("L").getextrema() == (120, 120)
    assert len(run_tracker([(FLAT_BACKGROUND, [])] * 20 + [(image, boxes)])[-1]) == 1


@pytest.mark.parametrize("speed", [0, 3])
def test_object_that_vanishes_is_dropped_within_half_a_second(speed):
    paths = [[create_box(50 + speed * index, 50)] for index in range(20)]
    results = run_tracker([(render_scene(boxes), boxes) for boxes in paths] + [(BACKGROUND, [])] * 13)
    assert (len(results[19]), len(results[-1])) == (1, 0)


def test_panning_camera_keeps_ids_and_boxes():
    world_boxes = np.array([create_box(200, 40), create_box(260, 150, 50, 70)])
    world = render_scene(world_boxes.tolist(), create_texture(9, (640, 300)))
    offsets = [(3 * index, index // 2) for index in range(50)]
    frames = [
        (world.crop((x, y, x + 320, y + 240)), (world_boxes - (x, y, x, y)).tolist()) for x, y in offsets
    ]
    results = run_tracker(frames)
    assert collect_track_ids(results) == {1, 2} and compute_min_iou(results, frames) > 0.9
    assert 3 <= count_keyframes(results) <= 6  # the view that the pan uncovers may hold a new object


def test_scene_change_is_a_keyframe_with_new_ids():
    boxes = [create_box(50, 50)]
    results = run_tracker(
        [(render_scene(boxes), boxes)] * 3 + [(render_scene(boxes, create_texture(7)), boxes)]
    )
    assert results[-1].is_keyframe and results[-1].track_ids.tolist() == [2]


def test_exposure_change_is_neither_a_scene_change_nor_a_new_object():
    boxes = [create_box(50, 50)]
    images = [
        render_scene(boxes).point(lambda level, gain=gain: level * gain)
        for gain in np.linspace(1, 0.8, 30).tolist()
    ]
    results = run_tracker([(image, boxes) for image in images])
    assert count_keyframes(results) == 1


@pytest.mark.parametrize("size", [(1, 1), (3, 700), (1921, 2), (160, 120)])
def test_frame_size_may_be_extreme_and_may_change(size):
    frames = [(create_texture(seed, size), [[0, 0, *size]]) for seed in range(3)]
    results = run_tracker([(BACKGROUND, [create_box(0, 0)]), *frames], fps=2)
    assert results[1].is_keyframe and results[1].track_ids.tolist() == [2]


@pytest.mark.parametrize("detect_interval", [1, "auto"])
def test_id_lasts_through_an_occlusion(detect_interval):
    frames = []
    for left in range(20, 260, 4):
        box = create_box(left, 100)
        image = render_scene([box])
        image.paste(create_texture(5, (70, 240)), (120, 0))
        frames.append((image, [] if 100 < left < 170 else [box]))
    results = run_tracker(frames, detect_interval=detect_interval)
    assert collect_track_ids(results) == {1} and len(results[-1]) == 1
    assert min(map(len, results)) == 0


def test_crossing_objects_keep_their_ids():
    paths = [[create_box(40 + 5 * index, 100), create_box(240 - 5 * index, 104)] for index in range(40)]
    results = run_tracker([(render_scene(boxes), boxes) for boxes in paths], detect_interval=1)
    assert all(result.track_ids.tolist() == [1, 2] for result in results)


@pytest.mark.parametrize("threshold", [0.1, 0.5, 0.9])
def test_low_scores_continue_a_track_but_are_not_reported_and_start_none(threshold):
    boxes = [create_box(50, 50)]
    scores = [0.7 * threshold, threshold + 0.01, *[0.7 * threshold] * 4, threshold + 0.01]
    results = run_tracker([(render_scene(boxes), boxes, score) for score in scores], 1, 1, threshold)
    assert [result.track_ids.tolist() for result in results] == [[], [1], [], [], [], [], [1]]


def test_missed_detection_in_a_still_scene_is_retried():
    boxes = [create_box(50, 50)]
    image = render_scene(boxes)
    results = run_tracker([(image, [] if index == 100 else boxes) for index in range(106)], fps=10)
    assert len(results[100]) == 0 and results[-1].track_ids.tolist() == [1]


def test_class_flicker_keeps_the_id():
    boxes = [create_box(50, 50)]
    results = run_tracker(
        [(render_scene(boxes), boxes, 0.9, label) for label in (0, 1, 0)], detect_interval=1
    )
    assert collect_track_ids(results) == {1} and results[1].names == ["truck"]


def test_expired_tracks_are_freed_and_ids_are_not_reused():
    tracker = VideoTracker(0.5, 1)
    for index in range(200):
        boxes = [create_box(20 + 100 * (index % 3), 20 + 45 * (index % 5), 10, 10)]
        result = tracker.update(BACKGROUND, index, lambda min_score: create_detections(boxes, min_score))  # noqa: B023
    assert result.track_ids.tolist() == [200] and len(tracker._track_set.tracks) <= 3


def test_fixed_interval_makes_every_nth_frame_a_keyframe():
    frames = [(create_texture(seed // 5), []) for seed in range(10)]
    assert [result.is_keyframe for result in run_tracker(frames, detect_interval=4)] == [
        index % 4 == 0 for index in range(10)
    ]


def test_detection_count_above_the_limit_is_refused_unless_the_scores_are_low():
    boxes = [create_box(10, 10)] * 2001
    assert len(run_tracker([(BACKGROUND, boxes, 0.3)])[0]) == 0
    with pytest.raises(DppError, match=r"2,001 detections .* limit of 2,000"):
        run_tracker([(BACKGROUND, boxes)])


@pytest.mark.parametrize("detect_interval", [0, -1, 1.5, "fast"])
def test_invalid_detect_interval_is_refused(detect_interval):
    with pytest.raises(DppError, match="detect_interval must be"):
        VideoTracker(0.5, detect_interval)


def test_box_whose_colors_changed_is_checked_although_flow_has_no_error():
    paths = [[create_box(100 + index, 100)] for index in range(3)]
    frames = [(render_scene(boxes), boxes) for boxes in paths]
    image = frames[-1][0].copy()
    for _ in range(18):  # it fades so slowly that flow stays locked
        image.paste(image.crop(paths[-1][0]).point(lambda level: level - 3), paths[-1][0])
        frames.append((image.copy(), []))
    results = run_tracker(frames + frames[-1:] * 13)
    assert (len(results[3]), len(results[-1])) == (1, 0)


@pytest.mark.parametrize(("speed", "expected"), [(100, True), (-100, False)])
def test_track_that_is_leaving_the_frame_is_rechecked(speed, expected):
    frame, box = ReducedFrame.from_image(BACKGROUND), np.array(create_box(280, 100), float)
    track = Track(1, box, 0, np.zeros(18), box, 0.0, 0, velocity=np.array([speed, 0]))
    policy = KeyframePolicy(frame, 0.0, [track], has_missed_track=False, has_candidate=False)
    assert policy.needs_keyframe(frame, 0.5, 0.1) == expected


def test_benchmark_scores_an_id_switch_and_a_miss(tmp_path):
    (tmp_path / "gt.txt").write_text("".join(f"{frame},1,0,0,10,10\n" for frame in (1, 2, 3, 4)))
    box = np.array([[0, 0, 10, 10]], float)
    tracks = [([7], box), ([7], box), ([8], box), ([8], box + 20)]
    assert video_benchmark.compute_f1_and_idf1(tracks, tmp_path / "gt.txt") == (75, 50)
