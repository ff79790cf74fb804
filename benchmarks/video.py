"""Tracking on video: python benchmarks/video.py VIDEO_DIRECTORY PART... [--nano MODEL]

VIDEO_DIRECTORY holds stadtmitte.mp4, stadtmitte.gt.txt, one-by-one.mp4 and cars.mp4. The parts:

  accuracy   F1 and IDF1 on stadtmitte, against ByteTrack (pip install --no-deps trackers pydeprecate)
  entrances  the delay until each person who enters one-by-one is detected
  speed      --track against inference on each frame, on both clips; run it on an idle machine
  pan        nano's tracks under a moving camera, against inference on each frame
  output     what --out adds to nano's time on 720p video; run it on an idle machine
  memory     resident memory over 20,000 frames, on Linux; about 3 minutes

The first three use detr-r50 and people only. The first two are not timed: they store each frame's
detections in --cache and replay them, so their first run takes minutes. Delete it when the model changes.
"""

import argparse
import os
import tempfile
import time
from collections import Counter
from contextlib import closing, redirect_stdout
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial
from itertools import islice, product
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy.optimize import linear_sum_assignment

import dpp
from dpp.cli import app
from dpp.data.frames import StoredImage
from dpp.data.video import probe_video, read_frame, read_frames
from dpp.data.video_writer import VideoWriter
from dpp.files import get_cache_directory, write_atomically
from dpp.geometry import compute_iou
from dpp.inference.run_summary import RunSummary
from dpp.inference.writers import ResultWriter
from dpp.spec import Category
from dpp.tracking.video_tracker import VideoTracker

SAMPLE_FRAME_COUNT = 10  # DETR's time does not depend on a frame's content
load_detr = cache(lambda: dpp.load("detr-r50"))


def print_table(header, rows):
    for cells in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells), "|")
    print(flush=True)


def create_detections(boxes, scores, min_score):
    mask = scores >= min_score
    return dpp.Detections(
        boxes[mask],
        scores[mask],
        labels=np.zeros(mask.sum(), np.int64),
        proposals=np.flatnonzero(mask),
        classes=(Category(id=1, name="person"),),
        width=0,
        height=0,
        operators=np.zeros((1, 1), np.int64),
        stage_boxes=np.zeros((1, 1, 4), np.float32),
        head_gflops=1.0,
        dense_head_gflops=1.0,
        source=None,
        frame=None,
        read_image=None,
    )


class CachedClip:
    """A clip whose frames each get detr-r50's inference at most once."""

    def __init__(self, path, cache_directory):
        self.path, self.cache_directory = path, cache_directory / path.stem
        self.frame_count, self.frame_rate, *_ = probe_video(path)

    def detect_people(self, index, min_score):
        if not (cache_path := self.cache_directory / f"{index:04}.npz").exists():
            detections = load_detr()(
                read_frame(self.path, index, float(index / self.frame_rate)), threshold=0
            )
            with write_atomically(cache_path) as temporary_path:
                np.savez(
                    temporary_path, boxes=detections.boxes, scores=detections.scores, names=detections.names
                )
        with np.load(cache_path) as stored:
            is_person = stored["names"] == "person"
            return create_detections(stored["boxes"][is_person], stored["scores"][is_person], min_score)

    def track_people(self, threshold, detect_interval, frame_stride=1):
        tracker = VideoTracker(threshold, detect_interval)
        return [
            tracker.update(image, timestamp, partial(self.detect_people, index))
            for index, timestamp, image in read_frames(self.path, frame_stride)
        ]


def compute_f1_and_idf1(tracks, ground_truth_path, frame_stride=1):
    """`tracks` has (ids, boxes) per frame. Both metrics match at IoU 0.5, as MOTChallenge does."""
    rows = np.loadtxt(ground_truth_path, delimiter=",")
    match_count, box_count, pair_counts = 0, 0, Counter()
    for index, (track_ids, boxes) in enumerate(tracks):
        labels = rows[rows[:, 0] == index * frame_stride + 1]
        is_match = compute_iou(np.hstack([labels[:, 2:4], labels[:, 2:4] + labels[:, 4:6]]), boxes) >= 0.5
        match_count += is_match[linear_sum_assignment(is_match, maximize=True)].sum()
        box_count += len(boxes) + len(labels)
        pair_counts.update((int(labels[row, 1]), track_ids[column]) for row, column in np.argwhere(is_match))
    overlaps = np.zeros(np.max(list(pair_counts), axis=0) + 1)
    overlaps[tuple(np.transpose(list(pair_counts)))] = list(pair_counts.values())
    identity_match_count = overlaps[linear_sum_assignment(overlaps, maximize=True)].sum()
    return 200 * match_count / box_count, 200 * identity_match_count / box_count


def run_bytetrack(clip, min_score, **settings):
    import trackers

    tracker, tracks = trackers.ByteTrackTracker(frame_rate=float(clip.frame_rate), **settings), []
    for index in range(clip.frame_count):
        result = tracker.update(clip.detect_people(index, min_score).to_supervision())
        tracks.append((result.tracker_id[result.tracker_id >= 0], result.xyxy[result.tracker_id >= 0]))
    return tracks


def measure_accuracy(arguments):
    clip = CachedClip(arguments.directory / f"{arguments.clip}.mp4", arguments.cache)
    score = partial(compute_f1_and_idf1, ground_truth_path=clip.path.with_suffix(".gt.txt"))
    for threshold in arguments.threshold or [load_detr().threshold]:
        rows = []
        for frame_stride, detect_interval in product((1, 2, 5), ("auto", 1)):
            results = clip.track_people(threshold, detect_interval, frame_stride)
            tracks = [(result.track_ids, result.boxes) for result in results]
            keyframe_count = sum(result.is_keyframe for result in results)
            name = f"--detect-interval {detect_interval} at {float(clip.frame_rate / frame_stride):g} fps"
            rows.append([name, keyframe_count, *score(tracks, frame_stride=frame_stride)])
        settings = {"track_activation_threshold": threshold, "high_conf_det_threshold": threshold}
        for name, tracks in {
            "ByteTrack, its defaults, on the reported detections": run_bytetrack(clip, threshold),
            "ByteTrack, on the low scores too": run_bytetrack(clip, threshold / 2, **settings),
        }.items():
            rows.append([name, clip.frame_count, *score(tracks)])
        print_table([f"{arguments.clip}, threshold {threshold:g}", "keyframes", "F1", "IDF1"], rows)


def measure_entrances(arguments):
    """An entrance is the first frame on which inference finds the person. Inference on all frames is too
    slow, so it runs backward from the start of each track, and on a sample that would show a missed visit.
    """
    clip = CachedClip(arguments.directory / "one-by-one.mp4", arguments.cache)
    threshold = (arguments.threshold or [load_detr().threshold])[0]
    results, rows = clip.track_people(threshold, "auto"), []

    def has_person(index):
        return len(clip.detect_people(index, threshold)) > 0

    for index in range(1, len(results)):
        if len(results[index]) and not any(map(len, results[max(0, index - 10) : index])):
            entrance = index
            while earlier := [frame for frame in range(max(0, entrance - 3), entrance) if has_person(frame)]:
                entrance = earlier[0]
            rows.append([entrance, index, float((index - entrance) / clip.frame_rate)])
    print_table(["entrance, frame", "detected, frame", "delay, s"], rows)
    sample = range(0, len(results), 50)
    print(
        f"{sum(result.is_keyframe for result in results)} keyframes of {len(results)}; "
        f"{max(result.track_ids.max(initial=0) for result in results)} tracks. "
        "Tracking and inference agree on "
        f"whether a person is present in {sum(has_person(i) == bool(len(results[i])) for i in sample)} "
        f"of {len(sample)} sampled frames.\n"
    )


def measure_speed(arguments):
    stream, rows = partial(load_detr().stream, classes=["person"]), []
    for name, baseline_options in (("stadtmitte", {"track": True, "detect_interval": 1}), ("one-by-one", {})):
        path = arguments.directory / f"{name}.mp4"
        with closing(stream(path, **baseline_options)) as results:
            next(results)  # warm-up for this input shape
            start_time = time.perf_counter()
            sample_count = sum(1 for _ in islice(results, SAMPLE_FRAME_COUNT))
            frame_seconds = (time.perf_counter() - start_time) / sample_count
        start_time = time.perf_counter()
        is_keyframe = [result.is_keyframe for result in stream(path, track=True)]
        seconds, baseline_seconds = time.perf_counter() - start_time, frame_seconds * len(is_keyframe)
        rows.append(
            [name, len(is_keyframe), sum(is_keyframe), baseline_seconds, seconds, baseline_seconds / seconds]
        )
    baseline = f"each frame, s (extrapolated from {SAMPLE_FRAME_COUNT})"
    print_table(["clip", "frames", "keyframes", baseline, "--track, s", "speedup"], rows)


def measure_pan(arguments):
    """Pan across a still frame, and score `auto` against inference on each frame."""
    photo, detector = read_frame(arguments.directory / "stadtmitte.mp4", 0), dpp.load(arguments.nano)
    frames = [
        photo.crop((3 * index, 40 + index // 3, 3 * index + 400, 380 + index // 3)) for index in range(80)
    ]
    stream = partial(
        detector.stream, frames, *(arguments.threshold or [])[:1], track=True, fps=25, classes=["person"]
    )
    results, expected = list(stream()), list(stream(detect_interval=1))
    match_count = 0
    for result, reference in zip(results, expected, strict=True):
        is_match = compute_iou(result.boxes, reference.boxes) >= 0.5
        match_count += is_match[linear_sum_assignment(is_match, maximize=True)].sum()
    agreement = 200 * match_count / sum(map(len, results + expected))
    track_counts = [max(result.track_ids.max(initial=0) for result in run) for run in (results, expected)]
    row = [len(frames), sum(result.is_keyframe for result in results), agreement, *track_counts]
    print_table(["frames", "keyframes", "agreement, F1", "tracks", "tracks with --detect-interval 1"], [row])


def time_command(*arguments):
    with Path(os.devnull).open("w") as sink, redirect_stdout(sink):
        start_time = time.perf_counter()
        app(list(map(str, arguments)), standalone_mode=False)
        return time.perf_counter() - start_time


def measure_output(arguments):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "720p.mp4")
        with closing(VideoWriter(path, Fraction(25))) as writer:
            for frame in read_frames(arguments.directory / "cars.mp4"):
                writer.write(frame.image.resize((1280, 720), Image.Resampling.BICUBIC))
        command = "detect", path, "--model", arguments.nano, "--json"
        time_command(*command, "--frame-stride", 100)  # converts the model
        variants = command, (*command, "--out", Path(directory, "out"))
        seconds = np.median([[time_command(*variant) for variant in variants] for _ in range(3)], axis=0)
        plain, with_output = 1000 * seconds / probe_video(path).frame_count
    print_table(
        ["720p, ms per frame", "with --out", "added, %"],
        [[plain, with_output, 100 * (with_output / plain - 1)]],
    )


def measure_memory(_):
    """Everything of `--mot --out` but decoding and the model. A new object appears on every fifth frame."""
    tracker, summary, rows = VideoTracker(0.5), RunSummary([], 1), []
    colors = np.random.default_rng(0).integers(60, 256, (4010, 3)).tolist()
    with (
        tempfile.TemporaryDirectory() as directory,
        ResultWriter(Path(directory), [], ["mot", "csv"]) as writer,
    ):
        for index in range(20_000):
            image, boxes = Image.new("RGB", (160, 120)), []
            for number in range(index // 5, index // 5 + 8):
                left, top = 3 * (index - 5 * number + 35), 20 * (number % 6)
                boxes.append([left, top + 2, left + 16, top + 18])
                ImageDraw.Draw(image).rectangle(boxes[-1], tuple(colors[number]))
            detect = partial(create_detections, np.array(boxes, np.float32), np.ones(len(boxes), np.float32))
            result = tracker.update(image, index / 10, detect)
            result = replace(
                result, source="clip", frame=index, timestamp=index / 10, read_image=StoredImage(image)
            )
            writer.save(result)
            summary.add_result(result)
            if index + 1 in (2000, 10_000, 20_000):
                page_count = int(Path("/proc/self/statm").read_text().split()[1])
                rows.append(
                    [index + 1, result.track_ids.max(), page_count * os.sysconf("SC_PAGE_SIZE") / 1e6]
                )
    print_table(["frames", "tracks", "resident memory, MB"], rows)


PARTS = {
    "accuracy": measure_accuracy,
    "entrances": measure_entrances,
    "speed": measure_speed,
    "pan": measure_pan,
    "output": measure_output,
    "memory": measure_memory,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--nano", default="nano-coco", help="the model of `pan` and `output`")
    parser.add_argument("--clip", default="stadtmitte", help="the labelled clip of `accuracy`")
    parser.add_argument(
        "--threshold", type=float, nargs="+", help="of the untimed parts; by default the model's"
    )
    parser.add_argument("--cache", type=Path, default=get_cache_directory() / "benchmarks" / "video")
    parsed_arguments = parser.parse_args()
    for part in parsed_arguments.parts:
        PARTS[part](parsed_arguments)
