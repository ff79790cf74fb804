"""From a slow model to a fast one for one camera: python benchmarks/annotate.py VIDEO WORK_DIRECTORY

The teacher labels the video. nano trains on the first two thirds, and is scored against the teacher's labels
on the last third: that is agreement, not accuracy. The same command resumes each step.
"""

import argparse
import json
import statistics
import time
from contextlib import suppress
from pathlib import Path

import dpp
from dpp.annotation.journal import LABEL_FILE
from dpp.data.discover import open_dataset
from dpp.data.images import read_image
from dpp.training.run_directory import AlreadyTrainedError

TIMED_IMAGE_COUNT = 10


def split_by_time(directory: Path) -> tuple[Path, Path]:
    """Write train.json and test.json, so that no training frame is later than a test frame."""
    content = json.loads((directory / LABEL_FILE).read_text())
    boundary = len(content["images"]) * 2 // 3
    for split, images in (("train", content["images"][:boundary]), ("test", content["images"][boundary:])):
        image_ids = {image["id"] for image in images}
        annotations = [item for item in content["annotations"] if item["image_id"] in image_ids]
        (directory / f"{split}.json").write_text(
            json.dumps(content | {"images": images, "annotations": annotations})
        )
    return directory / "train.json", directory / "test.json"


def measure_median_ms(detector: dpp.Detector, images: list) -> float:
    detector(images[0])
    durations = []
    for image in images:
        start_time = time.perf_counter()
        detector(image)
        durations.append(1000 * (time.perf_counter() - start_time))
    return statistics.median(durations)


def main(arguments: argparse.Namespace) -> None:
    labels, run = arguments.work_directory / "labels", arguments.work_directory / "run"
    if not (labels / LABEL_FILE).exists():
        dpp.annotate(
            arguments.video,
            labels,
            arguments.teacher,
            classes=arguments.classes,
            frame_stride=arguments.frame_stride,
        )
    train_file, test_file = split_by_time(labels)
    with suppress(AlreadyTrainedError):
        dpp.train(train_file, run, minutes=arguments.minutes)
    student = dpp.load(run)
    result = dpp.evaluate(test_file, student)
    samples = open_dataset(test_file).split("test")
    images = [read_image(sample.path) for sample in samples[:: max(1, len(samples) // TIMED_IMAGE_COUNT)]]
    student_ms = measure_median_ms(student, images)
    teacher_ms = measure_median_ms(dpp.load(arguments.teacher), images)
    print("| test frames | threshold | agreement F1 | teacher ms | nano ms | speed-up |\n" + "|---" * 6 + "|")
    print(
        f"| {result.images} | {result.threshold:.2f} | {result.f1:.1f} | {teacher_ms:.0f} | {student_ms:.1f} "
        f"| {teacher_ms / student_ms:.0f}× |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", type=Path)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--teacher", default="detr-r50")
    parser.add_argument("--classes", nargs="+", default=["person"])
    parser.add_argument("--frame-stride", type=int, default=4)
    parser.add_argument("--minutes", type=float, default=10)
    main(parser.parse_args())
